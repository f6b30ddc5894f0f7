"""From settings to a complete `Model`: check the setup, plan, fetch the weights, and load them."""

import gc
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from engine.adapters.lora import Lora
from engine.config.schema import ModelSettings, OptimizerSettings, check
from engine.config.values import PathLike
from engine.data.example import Example
from engine.data.packing import Group, rows_of
from engine.hardware.cuda import limit_allocator
from engine.hardware.profile import GpuProfile
from engine.model import untrained
from engine.model.build import build_decoder
from engine.model.decoder import DecoderPlacement
from engine.parallel.modes.registry import start_mode
from engine.planner.description import describe
from engine.planner.search import Plan
from engine.planner.workload import Workload
from engine.training.loaded_base import LoadedBase
from engine.training.model import Model
from engine.training.setup.model_setup import ModelSetup, check_setup, plan_model
from engine.training.setup.rank_checks import check_same_weights

log = logging.getLogger(__name__)

# Shows whether a model overflows fp16, if there are no rows to try yet.
_SAMPLE_TEXT = "Dear reader,\n\nIn 1873, the harbour froze over. Why? Nobody knows (yet).\n"


def load(
    model: PathLike,
    *,
    revision: str | None = None,
    lora: Lora | None = None,
    init_adapter: PathLike | None = None,
    add_tokens: Sequence[str] | PathLike = (),
    train_embeddings: str = "auto",
    quantize: str | None = None,
    parallel: str = "auto",
    pipeline_stages: int | str = "auto",
    context_parallel: int | str = "auto",
    dtype: str = "auto",
    max_length: int = 2048,
    gpu_memory: float | Sequence[float] | str = "auto",
    host_memory: float | str = "auto",
    offload_weights: bool | int | str = "auto",
    micro_batch_tokens: int | str = "auto",
    recompute: bool | int | str = "auto",
    kernels: str = "auto",
    seed: int = 0,
    optimizer: str = "adamw",
) -> Model:
    """Load a model with adapters, for your own training loop. The arguments are the config keys of those names.

    `optimizer` is the one whose state the plan leaves room for.
    """
    optimizer = check(OptimizerSettings, {"optimizer": optimizer}).optimizer
    settings = model_settings(
        model,
        revision=revision,
        lora=lora,
        init_adapter=init_adapter,
        add_tokens=add_tokens,
        train_embeddings=train_embeddings,
        quantize=quantize,
        parallel=parallel,
        pipeline_stages=pipeline_stages,
        context_parallel=context_parallel,
        dtype=dtype,
        max_length=max_length,
        gpu_memory=gpu_memory,
        host_memory=host_memory,
        offload_weights=offload_weights,
        micro_batch_tokens=micro_batch_tokens,
        recompute=recompute,
        kernels=kernels,
        seed=seed,
    )
    return load_for_custom_loop(check_setup(settings), optimizer)


def load_for_inference(settings: ModelSettings, assumed_gpu: GpuProfile | None = None) -> Model:
    """A model for `generate` and `logprobs` only. Without init_adapter it has no adapter.

    Its plan has no gradients, optimizer state or kept activations, but a cache for one row of `max_length` at least.
    """
    setup = check_setup(settings, assumed_gpu, trains=False)
    if not setup.definition.stored:
        setup = replace(setup, definition=replace(setup.definition, modules=[]))
    workload = Workload.assumed(setup.definition.max_length, setup.ranks.size)
    job = setup.cluster.job(setup.settings, setup.definition, workload, optimizer="sgd")  # which has no state
    plan = setup.cluster.plan(replace(job, trains=False))
    return load_model(setup, plan, fetch_weights(setup, trains=False))


def model_settings(model: PathLike, lora: Lora | None = None, **keys: Any) -> ModelSettings:
    """The arguments of `load`, as checked settings."""
    lora = lora or Lora()
    values = {
        "model": model,
        "lora_r": lora.r,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "lora_target_modules": lora.target_modules,
        "lora_target_parameters": lora.target_parameters,
        "lora_exclude_modules": lora.exclude_modules,
        "use_rslora": lora.use_rslora,
    }
    return check(ModelSettings, values | keys)


def load_for_custom_loop(setup: ModelSetup, optimizer: str = "adamw") -> Model:
    """The rows are not known yet, so it plans for the longest, and takes the chat template's tokens to occur."""
    plan = plan_model(setup, Workload.unknown(setup.definition.max_length, setup.ranks.size), optimizer)
    fingerprint = fetch_weights(setup)
    setup, plan = train_unlearned_tokens(setup, plan, untrained.template_tokens(setup.definition))
    refused_tokens: list[int] = []
    if setup.settings.train_embeddings == "auto":
        control_tokens = list(setup.definition.tokenizer.get_added_vocab().values())
        refused_tokens = setup.ranks.on_first(lambda: untrained.unlearned(setup.definition, control_tokens))
    return load_model(setup, plan, fingerprint, refused_tokens=refused_tokens)


def fetch_weights(setup: ModelSetup, trains: bool = True) -> str:
    """Download the base's weights if need be, and return their fingerprint."""
    setup.ranks.per_node_first(setup.definition.source.fetch_weights)
    fingerprint = check_same_weights(setup.ranks, setup.definition)
    stored = setup.definition.stored
    # The commands that only read an adapter say this in their own words.
    if trains and stored and stored.file.metadata.get("weights", fingerprint) != fingerprint:
        log.warning("init_adapter was trained on different weights than those of %s.", setup.definition.source.name)
    return fingerprint


def train_unlearned_tokens(setup: ModelSetup, plan: Plan, tokens: Sequence[int]) -> tuple[ModelSetup, Plan]:
    """Also train the embedding rows of those `tokens` that the base has never learned. Its weights must be fetched."""
    unlearned = setup.ranks.on_first(lambda: untrained.rows_to_train(setup.definition, setup.settings, tokens))
    if not unlearned:
        return setup, plan
    job = replace(plan.job, definition=plan.job.definition.with_unlearned_rows(unlearned))
    return replace(setup, definition=setup.definition.with_unlearned_rows(unlearned)), setup.cluster.plan(job)


def load_model(
    setup: ModelSetup,
    plan: Plan,
    fingerprint: str,
    sample: Sequence[Group] = (),
    refused_tokens: Sequence[int] = (),
) -> Model:
    """Load the weights as planned. `fingerprint` is what `fetch_weights` has returned.

    If `dtype: auto` came to fp16 and the model overflows it on `sample`, it is planned and loaded again in fp32.
    """
    model = _build_model(setup, plan, fingerprint, refused_tokens)
    may_overflow = setup.settings.dtype == "auto" and setup.dtype == torch.float16
    if not may_overflow or not _overflows(model, sample):
        return model
    verb = "trains" if plan.job.trains else "runs"
    log.warning("The model's activations overflow fp16, and not every GPU has bf16. It %s in fp32.", verb)
    del model
    gc.collect()
    setup = setup.with_dtype(torch.float32)
    plan = setup.cluster.plan(replace(plan.job, overflows_fp16=True))
    return _build_model(setup, plan, fingerprint, refused_tokens)


def _build_model(setup: ModelSetup, plan: Plan, fingerprint: str, refused_tokens: Sequence[int]) -> Model:
    ranks = setup.ranks
    log.info("%s", describe(plan))
    if ranks.device.type == "cuda" and setup.settings.gpu_memory != "auto":
        allowed = plan.ranks[ranks.rank].placement.gpu.memory
        limit_allocator(ranks.device, torch.cuda.memory_allocated(ranks.device) + allowed)
    mode = start_mode(plan.layout, ranks, setup.definition.spec)
    gpu = plan.job.gpus[ranks.rank]
    placement = DecoderPlacement(
        mode.layers, ranks.size, ranks.device, gpu, setup.settings.kernels, setup.dtype, plan.job.trains, plan.job.kinds
    )
    decoder = ranks.on_each(lambda: build_decoder(setup.definition, placement))
    mode.load(decoder)
    ranks.wait()
    torch.cuda.empty_cache()
    return Model(setup, LoadedBase(plan, mode, decoder, fingerprint), refused_tokens)


def _overflows(model: Model, sample: Sequence[Group]) -> bool:
    rows = [Example(row.input_ids) for group in sample for row in rows_of(group)]
    if not rows:
        ids = model.tokenizer(_SAMPLE_TEXT)["input_ids"][: model.definition.max_length]
        rows = [Example(np.array(ids) % model.definition.spec.vocab)]
    return not all(logprobs.isfinite().all() for logprobs in model.logprobs(rows))
