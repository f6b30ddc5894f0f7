"""`lorafleet doctor --benchmark`: a random model trains in each mode, and the plan is held against what happened."""

import gc
import importlib.util
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from engine.config.schema import ModelSettings
from engine.data.example import Example
from engine.diagnostics.random_model import LAYERS, write_random_model
from engine.errors import InputError
from engine.hardware.profile import GIB, GpuProfile
from engine.parallel.modes.choice import possible_stages
from engine.parallel.ranks import Ranks
from engine.planner.memory import MemoryModel
from engine.planner.workload import Workload
from engine.training.load import fetch_weights, load_model
from engine.training.model import Model
from engine.training.optimizer import Optimizer
from engine.training.setup.model_setup import check_setup, plan_model

_ROWS_A_RANK = 8
_WARM_UP_STEPS = 2
_FEWEST_STEPS = 3
_ALONE = "one rank"


class _Size(NamedTuple):
    hidden: int
    vocab: int
    length: int


class _Result(NamedTuple):
    tokens_per_second: float
    planned_tokens_per_second: float
    peak: int | None  # of the fullest rank; a CPU has no allocator to ask
    planned_peak: int


def benchmark(ranks: Ranks, seconds: float) -> Iterator[str]:
    """The lines of a Markdown table, the same on every rank. The modes share the `seconds`."""
    size = _size_for(ranks.gather(GpuProfile.detect(ranks.device, ranks.node_size)))
    modes = _modes(ranks.size)
    yield (
        f"A random Llama of {LAYERS} layers, {size.hidden:,} wide; r=16; {_ROWS_A_RANK} rows of {size.length:,} tokens "
        f"for each rank and step; ranks: {ranks.size}, with {ranks.node_size} on each node."
    )
    yield ""
    yield "| Mode | Tokens/s | Planned | Against one rank | Peak GiB | Planned |"
    yield "|---|---|---|---|---|---|"
    with tempfile.TemporaryDirectory() as own:
        # One copy for each node.
        folder = next(filter(os.path.isdir, ranks.gather(own)))
        ranks.on_each(lambda: write_random_model(Path(own), size.hidden, size.vocab) if folder == own else None)
        each = seconds / (len(modes) + 1)
        alone = ranks.on_first(lambda: _train(Ranks(0, 1, 0, ranks.device), folder, "ddp", size, each))
        yield _line(_ALONE, alone, alone)
        for mode in modes:
            try:
                yield _line(mode, _train(ranks, folder, mode, size, each), alone)
            except InputError as error:  # such as when it does not fit
                yield f"| {mode} | {str(error).replace(folder, 'random')} | | | | |"
        ranks.wait()


def _size_for(gpus: list[GpuProfile]) -> _Size:
    if gpus[0].capability is None:
        return _Size(128, 1024, 64)
    # Wide enough that the GPU, and not Python, sets the pace.
    return _Size(4096 if min(gpu.memory for gpu in gpus) > 10 * GIB else 2048, 32000, 1024)


def _modes(ranks: int) -> list[str]:
    if ranks == 1:
        return []
    pipeline = ["pipeline"] if possible_stages(LAYERS, ranks)[-1] > 1 else []
    zero = ["zero1", "zero2", "zero3"] if importlib.util.find_spec("deepspeed") else []
    return ["ddp", "fsdp", *pipeline, *zero]


def _train(ranks: Ranks, folder: str, mode: str, size: _Size, seconds: float) -> _Result:
    on_gpu = ranks.device.type == "cuda"
    gc.collect()  # the mode before
    if on_gpu:
        torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved() if on_gpu else 0
    stages = possible_stages(LAYERS, ranks.size)[-1] if mode == "pipeline" else "auto"
    settings = {"model": folder, "max_length": size.length, "parallel": mode, "pipeline_stages": stages}
    setup = check_setup(ModelSettings.model_validate(settings), ranks=ranks)
    rows = _ROWS_A_RANK * ranks.size
    plan = plan_model(setup, Workload.of([size.length] * rows, rows))
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    model = load_model(setup, plan, fetch_weights(setup))
    batch = [Example(ids) for ids in np.random.default_rng(0).integers(size.vocab, size=(rows, size.length))]
    step_seconds = _median_step(model, batch, seconds)
    peak = max(ranks.gather(torch.cuda.max_memory_reserved() - before)) if on_gpu else None
    model.mode.unload()
    tokens = rows * size.length
    return _Result(tokens / step_seconds, tokens / model.plan.seconds, peak, max(ranks.gather(planned_peak(model))))


def planned_peak(model: Model) -> int:
    """CUDA graphs get spare memory in case small micro-batches recur. Where none did, that is left out."""
    plan = model.plan.ranks[model.ranks.rank]
    if model.decoder.graphs and model.decoder.graphs.replays:
        return plan.memory.peak
    return MemoryModel(model.plan.job, plan.placement, plan.budget).estimate(plan.kept, plan.offloaded).peak


def _median_step(model: Model, batch: list[Example], seconds: float) -> float:
    optimizer = Optimizer(model, 1e-5)
    times: list[float] = []
    while len(times) < _WARM_UP_STEPS + _FEWEST_STEPS or sum(times[_WARM_UP_STEPS:]) < seconds:
        start = time.perf_counter()
        model.forward_backward(batch)
        optimizer.step()
        times.append(max(model.ranks.gather(time.perf_counter() - start)))
    return statistics.median(times[_WARM_UP_STEPS:])


def _line(mode: str, result: _Result, alone: _Result) -> str:
    cells = [
        mode,
        f"{result.tokens_per_second:,.0f}",
        f"{result.planned_tokens_per_second:,.0f}",
        f"{result.tokens_per_second / alone.tokens_per_second:.2f}x",
        "-" if result.peak is None else f"{result.peak / GIB:.2f}",
        f"{result.planned_peak / GIB:.2f}",
    ]
    return f"| {' | '.join(cells)} |"
