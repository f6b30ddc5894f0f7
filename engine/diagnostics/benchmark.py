"""`lorafleet doctor --benchmark`: train a random model in each mode, and compare the plan with the measurements."""

import gc
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from engine.config.schema import ModelSettings
from engine.data.example import Example
from engine.diagnostics.random_model import LAYERS, write_random_model
from engine.errors import InputError
from engine.hardware.profile import GIB, GpuProfile
from engine.parallel.modes.registry import settings_of_every_mode
from engine.parallel.ranks import Ranks
from engine.planner.workload import Workload
from engine.training.load import fetch_weights, load_model
from engine.training.model import Model
from engine.training.optimizer import Optimizer
from engine.training.setup.model_setup import check_setup, plan_model

_ROWS_PER_RANK = 8
_WARM_UP_STEPS = 2
_FEWEST_TIMED_STEPS = 3


class _Shape(NamedTuple):
    hidden: int
    vocab: int
    row_length: int


class _Measurement(NamedTuple):
    tokens_per_second: float
    planned_tokens_per_second: float
    peak: int | None  # bytes on the fullest rank, or None on a CPU, which has no allocator to ask
    planned_peak: int


def benchmark(ranks: Ranks, seconds: float) -> Iterator[str]:
    """The lines of a Markdown table, the same on every rank. The modes share the `seconds`."""
    shape = _shape_for(ranks.gather(GpuProfile.detect(ranks.device, ranks.node_size)))
    modes = settings_of_every_mode(LAYERS, ranks.size) if ranks.size > 1 else {}
    seconds_each = seconds / (len(modes) + 1)
    yield (
        f"A random model of {LAYERS} layers, {shape.hidden:,} wide; r=16; {_ROWS_PER_RANK} rows of "
        f"{shape.row_length:,} tokens for each rank and step; ranks: {ranks.size}, with {ranks.node_size} on each node."
    )
    yield ""
    yield "| Mode | Tokens/s | Planned | Against one rank | Peak GiB | Planned |"
    yield "|---|---|---|---|---|---|"
    with _random_model_on_each_node(ranks, shape) as folder:
        one_rank = Ranks(rank=0, size=1, local_rank=0, device=ranks.device)
        baseline = ranks.on_first(lambda: _measure(one_rank, folder, {}, shape, seconds_each))
        yield _table_row("one rank", baseline, baseline)
        for mode, keys in modes.items():
            try:
                yield _table_row(mode, _measure(ranks, folder, keys, shape, seconds_each), baseline)
            except InputError as error:  # such as when it does not fit
                yield f"| {mode} | {str(error).replace(folder, 'random')} | | | | |"


def planned_peak(model: Model) -> int:
    """CUDA graphs get spare memory in case small micro-batches recur. Where none did, that is left out."""
    plan = model.plan.ranks[model.ranks.rank]
    return plan.memory.peak if model.decoder.graph_replays else plan.peak_without_graphs


def _shape_for(gpus: list[GpuProfile]) -> _Shape:
    if gpus[0].capability is None:
        return _Shape(hidden=128, vocab=1024, row_length=64)
    # Wide enough that the GPU, and not Python, sets the pace.
    hidden = 4096 if min(gpu.memory for gpu in gpus) > 10 * GIB else 2048
    return _Shape(hidden=hidden, vocab=32000, row_length=1024)


@contextmanager
def _random_model_on_each_node(ranks: Ranks, shape: _Shape) -> Iterator[str]:
    """Yields the model's folder. Ranks that can see each other's temporary folders share the first one's."""
    with tempfile.TemporaryDirectory() as own_folder:
        folder = next(filter(os.path.isdir, ranks.gather(own_folder)))

        def write_if_own() -> None:
            if folder == own_folder:
                write_random_model(Path(folder), shape.hidden, shape.vocab)

        ranks.on_each(write_if_own)
        yield folder
        ranks.wait()  # so that no rank deletes what another still reads


def _measure(ranks: Ranks, folder: str, keys: dict[str, object], shape: _Shape, seconds: float) -> _Measurement:
    on_gpu = ranks.device.type == "cuda"
    gc.collect()  # frees the model of the mode before
    reserved_before = 0
    if on_gpu:
        torch.cuda.empty_cache()
        reserved_before = torch.cuda.memory_reserved()
    keys = {"model": folder, "max_length": shape.row_length, **keys}
    setup = check_setup(ModelSettings.model_validate(keys), ranks=ranks)
    rows = _ROWS_PER_RANK * ranks.size
    plan = plan_model(setup, Workload.of([shape.row_length] * rows, rows))
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()  # planning has tested the links, which is not part of a run's peak
    model = load_model(setup, plan, fetch_weights(setup))

    token_ids = np.random.default_rng(0).integers(shape.vocab, size=(rows, shape.row_length))
    step_seconds = _median_step_seconds(model, [Example(ids) for ids in token_ids], seconds)
    peak = max(ranks.gather(torch.cuda.max_memory_reserved() - reserved_before)) if on_gpu else None
    return _Measurement(
        tokens_per_second=token_ids.size / step_seconds,
        planned_tokens_per_second=token_ids.size / model.plan.seconds,
        peak=peak,
        planned_peak=max(ranks.gather(planned_peak(model))),
    )


def _median_step_seconds(model: Model, batch: list[Example], seconds: float) -> float:
    optimizer = Optimizer(model, learning_rate=1e-5)

    def timed_step() -> float:
        """Every rank returns the slowest one's time, so that all take the same number of steps."""
        start = time.perf_counter()
        model.forward_backward(batch)
        optimizer.step()
        return max(model.ranks.gather(time.perf_counter() - start))

    for _ in range(_WARM_UP_STEPS):
        timed_step()
    times: list[float] = []
    while len(times) < _FEWEST_TIMED_STEPS or sum(times) < seconds:
        times.append(timed_step())
    return statistics.median(times)


def _table_row(name: str, measured: _Measurement, baseline: _Measurement) -> str:
    cells = [
        name,
        f"{measured.tokens_per_second:,.0f}",
        f"{measured.planned_tokens_per_second:,.0f}",
        f"{measured.tokens_per_second / baseline.tokens_per_second:.2f}x",
        "-" if measured.peak is None else f"{measured.peak / GIB:.2f}",
        f"{measured.planned_peak / GIB:.2f}",
    ]
    return f"| {' | '.join(cells)} |"
