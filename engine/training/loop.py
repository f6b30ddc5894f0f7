"""The training run that a config describes."""

import logging
import math
import os
import resource
import time
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch

from engine.config.read import read_config
from engine.config.schema import Config, OptimizerSettings, check
from engine.data.example import batches
from engine.data.packing import Group, tokens_in
from engine.errors import TrainingError
from engine.hardware.profile import CardProfile, dtype_name
from engine.training.dataset import Dataset, share_of
from engine.training.model import Model
from engine.training.optimizer import Optimizer
from engine.training.records import Recorder, claim_folder
from engine.training.tasks import Dpo, NextToken, eval_batches

log = logging.getLogger(__name__)

_FAILED_STEPS_ALLOWED = 3  # in a row


def train(
    config: Mapping[str, Any] | str | os.PathLike[str] | Config, *, card: CardProfile | None = None
) -> list[dict[str, float]]:
    """Train as a mapping of config keys, or a YAML file, says. Returns the lines of metrics.jsonl."""
    if not isinstance(config, Config):
        config = check(Config, config) if isinstance(config, Mapping) else read_config(Path(config))
    return run(config, Model(config, card))


def run(config: Config, model: Model) -> list[dict[str, float]]:
    folder = Path(config.output_dir).expanduser()
    data = Dataset.read(config, model.blueprint)
    if data.has_pairs and model.blueprint.lora.dropout:
        log.warning("lora_dropout is off under DPO, as in TRL: the reference could not drop the same inputs.")
        model.blueprint = replace(model.blueprint, lora=replace(model.blueprint.lora, dropout=0.0))
    plan = model.make_plan(data.workload(config, model.blueprint), config.optimizer)
    if model.ranks.rank == 0:
        claim_folder(folder)
    model.load_weights(plan, sample=data.train[:2])
    steps = config.max_steps or share_of(math.ceil(len(data.train) / config.global_batch_size), config.epochs)
    optimizer = Optimizer(model, total_steps=steps, **config.model_dump(include=set(OptimizerSettings.model_fields)))
    model.rehearse()
    log.info("The worst micro-batch fits. %d rows, %d held out; %d steps.", len(data.train), len(data.held_out), steps)
    task = Dpo(model, config.dpo_beta) if data.has_pairs else NextToken(model)
    task.prepare(chain(_batches(config, data, steps, epochs=1), eval_batches(data.held_out)))

    history = []
    recorder = Recorder(folder, steps) if model.ranks.rank == 0 else None
    with recorder.running(_resolved(config, model)) if recorder else nullcontext():
        for metrics in _steps(config, task, optimizer, data, steps):
            history.append(metrics)
            if recorder:
                recorder.record(metrics)
    model.save_adapter(folder)
    log.info("Saved the adapter to %s", folder)
    return history


def _batches(config: Config, data: Dataset, steps: int, epochs: int) -> Iterator[list[Group]]:
    return islice(batches(data.train, config.global_batch_size, config.seed, config.shuffle, epochs), steps)


def _steps(
    config: Config, task: NextToken, optimizer: Optimizer, data: Dataset, steps: int
) -> Iterator[dict[str, float]]:
    model, failures, updates = task.model, 0, 0
    for step, batch in enumerate(_batches(config, data, steps, epochs=steps), start=1):
        start, learning_rate, can_back_off = time.perf_counter(), optimizer.learning_rate, model.scaler.can_back_off
        loss_on_device = task.forward_backward(batch)
        grad_norm, loss, tokens = optimizer.step(), loss_on_device.item(), sum(map(tokens_in, batch))
        metrics = {
            "step": step,
            "loss": loss,
            "grad_norm": grad_norm,
            "learning_rate": learning_rate,
            "tokens": tokens,
            "tokens_per_second": tokens / (time.perf_counter() - start),
            "peak_memory_gib": max(model.ranks.gather(_peak_memory(model.device))) / 2**30,
            **task.metrics(batch),
        }
        if data.held_out and (step == steps or (config.eval_steps and step % config.eval_steps == 0)):
            metrics |= {f"eval_{name}": value for name, value in task.evaluate(data.held_out).items()}
        yield metrics
        updates += math.isfinite(grad_norm)
        # An fp16 gradient that overflows is routine: the loss scale backs off.
        failures = 0 if math.isfinite(loss) and (math.isfinite(grad_norm) or can_back_off) else failures + 1
        if failures == _FAILED_STEPS_ALLOWED or (step == steps and not updates):
            raise TrainingError(
                f"Step {step}: the loss or its gradient keeps being NaN or infinite, so nothing is learned. "
                "Lower learning_rate; in fp16, also try more steps, or dtype: bf16 or fp32."
            )


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _resolved(config: Config, model: Model) -> dict[str, Any]:
    """The config with what decides the numbers filled in. It runs again on any layout."""
    lora = model.blueprint.lora
    return config.model_dump(mode="json") | {
        "dtype": dtype_name(model.dtype),
        "lora_r": lora.r,
        "lora_alpha": lora.alpha,
        "lora_target_modules": list(lora.target_modules),
        "use_rslora": lora.use_rslora,
    }
