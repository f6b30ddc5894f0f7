"""The training run that a config describes."""

import logging
import math
import os
import resource
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from engine.config.read import read_config
from engine.config.schema import Config, OptimizerSettings, check
from engine.data.example import Example, batches
from engine.data.rows import read_examples
from engine.errors import InputError, TrainingError
from engine.hardware.profile import CardProfile, dtype_name
from engine.model.blueprint import Blueprint
from engine.planner.workload import Workload
from engine.training.model import Model
from engine.training.optimizer import Optimizer
from engine.training.records import Recorder, claim_folder

log = logging.getLogger(__name__)

_FAILED_STEPS_ALLOWED = 3  # in a row
_EVAL_ROWS = 1024  # whose log-probabilities are held at once


def train(
    config: Mapping[str, Any] | str | os.PathLike[str] | Config, *, card: CardProfile | None = None
) -> list[dict[str, float]]:
    """Train as a mapping of config keys, or a YAML file, says. Returns the lines of metrics.jsonl."""
    if not isinstance(config, Config):
        config = check(Config, config) if isinstance(config, Mapping) else read_config(Path(config))
    return run(config, Model(config, card))


def run(config: Config, model: Model) -> list[dict[str, float]]:
    folder = Path(config.output_dir).expanduser()
    examples, held_out = read_data(config, model.blueprint)
    plan = model.make_plan(workload_of(config, examples, held_out), config.optimizer)
    if model.ranks.rank == 0:
        claim_folder(folder)
    model.load_weights(plan)
    steps = config.max_steps or _share_of(math.ceil(len(examples) / config.global_batch_size), config.epochs)
    optimizer = Optimizer(model, total_steps=steps, **config.model_dump(include=set(OptimizerSettings.model_fields)))
    model.rehearse()
    log.info("The worst micro-batch fits. %d rows, %d held out; %d steps.", len(examples), len(held_out), steps)

    history = []
    recorder = Recorder(folder, steps) if model.ranks.rank == 0 else None
    with recorder.running(_resolved(config, model)) if recorder else nullcontext():
        for metrics in _steps(config, model, optimizer, examples, held_out, steps):
            history.append(metrics)
            if recorder:
                recorder.record(metrics)
    model.save_adapter(folder)
    log.info("Saved the adapter to %s", folder)
    return history


def _steps(
    config: Config, model: Model, optimizer: Optimizer, examples: list[Example], held_out: list[Example], steps: int
) -> Iterator[dict[str, float]]:
    order = batches(examples, config.global_batch_size, config.seed, config.shuffle, epochs=steps)
    failures = updates = 0
    for step, batch in enumerate(islice(order, steps), start=1):
        start, learning_rate, can_back_off = time.perf_counter(), optimizer.learning_rate, model.scaler.can_back_off
        loss_on_device = model.forward_backward(batch)
        grad_norm, loss, tokens = optimizer.step(), loss_on_device.item(), sum(map(len, batch))
        metrics = {
            "step": step,
            "loss": loss,
            "grad_norm": grad_norm,
            "learning_rate": learning_rate,
            "tokens": tokens,
            "tokens_per_second": tokens / (time.perf_counter() - start),
            "peak_memory_gib": max(model.ranks.gather(_peak_memory(model.device))) / 2**30,
        }
        if held_out and (step == steps or (config.eval_steps and step % config.eval_steps == 0)):
            metrics["eval_loss"] = _evaluate(model, held_out)
        yield metrics
        updates += math.isfinite(grad_norm)
        # An fp16 gradient that overflows is routine: the loss scale backs off.
        failures = 0 if math.isfinite(loss) and (math.isfinite(grad_norm) or can_back_off) else failures + 1
        if failures == _FAILED_STEPS_ALLOWED or (step == steps and not updates):
            raise TrainingError(
                f"Step {step}: the loss or its gradient keeps being NaN or infinite, so nothing is learned. "
                "Lower learning_rate; in fp16, also try more steps, or dtype: bf16 or fp32."
            )


def _evaluate(model: Model, examples: Sequence[Example]) -> float:
    rows = (row for batch in batches(examples, _EVAL_ROWS, shuffle=False) for row in model.logprobs(batch))
    return -sum(row.double().sum().item() for row in rows) / sum(example.target_count for example in examples)


def workload_of(config: Config, examples: Sequence[Example], held_out: Sequence[Example]) -> Workload:
    return Workload.of([len(row) for row in (*examples, *held_out)], min(config.global_batch_size, len(examples)))


def read_data(config: Config, blueprint: Blueprint) -> tuple[list[Example], list[Example]]:
    def read(path: str) -> list[Example]:
        examples = read_examples(
            Path(path).expanduser(), blueprint.tokenizer, config.max_length, chat_template=config.chat_template,
            train_on_inputs=config.train_on_inputs or config.objective == "pretrain",
        )  # fmt: skip
        for example in examples:
            example.check_vocabulary(blueprint.spec.vocab)
        return examples

    if config.eval_data and config.val_size:
        raise InputError("eval_data and val_size are both set. Keep one of them.")
    examples = read(config.data)
    if config.eval_data:
        return examples, read(config.eval_data)
    count = int(config.val_size) if config.val_size >= 1 else _share_of(len(examples), config.val_size)
    if count >= len(examples):
        raise InputError(f"val_size: holding out {count} of {len(examples)} rows leaves none to train on. Lower it.")
    order = (
        np.random.default_rng(config.seed).permutation(len(examples)) if config.shuffle else np.arange(len(examples))
    )
    kept, held_out = np.split(order, [len(examples) - count])
    return [examples[index] for index in np.sort(kept)], [examples[index] for index in np.sort(held_out)]


def _share_of(count: int, fraction: float) -> int:
    """Rounded up, but not by floating-point error: 1.1 times 10 is 11."""
    return math.ceil(Fraction(str(fraction)) * count)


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
