"""A sweep in each mode against its runs alone, and what its adapters share."""

import functools
import signal

import pytest
import torch.distributed as dist

import engine
from engine.hardware.copy_stream import CopyStream
from engine.parallel.modes.pipeline_schedule import Schedule
from tests.support.ranks import run_ranks, run_to_failure
from tests.support.runs import checkpoints_in, train_until
from tests.support.sweeps import assert_same_runs, sweep_config, train_alone

LAYOUTS = {
    "fsdp": {"parallel": "fsdp", "micro_batch_tokens": 24},
    "zero2": {"parallel": "zero2"},
    "zero3": {"parallel": "zero3"},
    "pipeline": {"parallel": "pipeline", "micro_batch_tokens": 8},
    "streamed pipeline": {"parallel": "pipeline", "offload_weights": "all"},
    "shared rows": {"parallel": "fsdp", "context_parallel": 2},
}


@pytest.fixture(scope="module")
def runs(tied_base, tmp_path_factory):
    """The sweep's config, and the folder with its runs alone."""
    folder = tmp_path_factory.mktemp("runs")
    config = sweep_config(tied_base, folder)
    return config, train_alone(config, folder / "alone")


def train_each(config, folder, names):
    for name in names:
        engine.train(config | LAYOUTS[name] | {"output_dir": folder / name})


def assert_layouts_agree(runs, folder, ranks, names):
    config, alone = runs
    run_ranks(ranks, train_each, config, folder, names)
    for name in names:
        assert_same_runs(folder / name, alone)


@pytest.mark.parametrize(
    ("ranks", "names"), [(2, ["fsdp", "zero3", "streamed pipeline", "shared rows"]), (3, ["pipeline"])], ids=str
)
def test_each_run_equals_its_own_alone(runs, tmp_path, ranks, names):
    assert_layouts_agree(runs, tmp_path, ranks, names)


@pytest.mark.gpu
def test_each_run_equals_its_own_alone_over_nccl(runs, tmp_path):
    assert_layouts_agree(runs, tmp_path, 3, ["pipeline", "fsdp"])


def test_a_run_that_diverges_leaves_no_trace_in_the_others(base, tmp_path):
    """The narrower adapters use columns beside the weights that the diverged one has filled with huge values."""
    grid = {"learning_rate": [1e30, 0.05], "lora_r": [40, 2]}
    config = sweep_config(base, tmp_path, sweep=grid, max_grad_norm=0, max_steps=5, keep_best=True, eval_steps=2)
    alone = train_alone(config | {"sweep": grid | {"learning_rate": [0.05]}}, tmp_path / "alone")
    names = ["zero2", "pipeline"]
    run_ranks(2, train_each, config, tmp_path, names)
    for name in names:
        assert len(list((tmp_path / name).glob("*/diverged.json"))) == 2
        assert_same_runs(tmp_path / name, alone, 2)


def test_a_stopped_sweep_resumes_in_another_layout(runs, tmp_path):
    config, alone = runs
    config = config | {"output_dir": tmp_path}
    two_pipelines = {"parallel": "pipeline", "pipeline_stages": 2}
    statuses, printed = run_to_failure(4, train_until, config | two_pipelines, 2, signal.SIGTERM, 1)
    assert statuses == [75] * 4, printed
    assert printed.count("lorafleet: Stopped by SIGTERM. Each run's last completed step is saved.") == 1
    # The first run is a step ahead of the last, whose micro-batches were in the pipeline when that was updated.
    assert sorted(checkpoints_in(tmp_path / run.name) for run in alone.iterdir()) == [[1], [1], [2], [2]]
    assert "at step 2 of 4" in (tmp_path / "report.html").read_text()
    engine.train(config)
    assert_same_runs(tmp_path, alone)


def gaps_in_the_pipeline(config, folder):
    """Also returns how many steps each run had taken at its updates, in their order."""
    entered = []
    steps = []
    advance = Schedule.advance
    step = engine.Optimizer.step
    Schedule.advance = lambda schedule, entering: (entered.append(entering), advance(schedule, entering))
    engine.Optimizer.step = lambda optimizer: steps.append(optimizer.steps) or step(optimizer)
    gaps = {}
    for count in (1, 3):
        entered.clear()
        steps.clear()
        engine.train(config | {"sweep": {"seed": list(range(count))}, "output_dir": folder / str(count)})
        gaps[count] = (entered.count(None), len(entered))
    return gaps, steps


def test_a_pipeline_does_not_drain_between_steps(base, tmp_path):
    config = sweep_config(base, tmp_path, val_size=0, parallel="pipeline", micro_batch_tokens=1)
    gaps, steps = run_ranks(3, gaps_in_the_pipeline, config, tmp_path)[0]
    # Four steps of four micro-batches. Draining three stages takes two gaps.
    assert gaps == {1: (8, 16 + 8), 3: (2, 48 + 2)}
    assert steps == sorted(steps), "no run should get ahead, or the last would end up alone"


def frozen_bytes_moved(config, folder):
    """By one adapter and by four: what fsdp gathers of the units, and what is copied from the host."""
    moved = []

    def counting(move, size_of):
        @functools.wraps(move)
        def counted(*arguments, **options):
            moved.append(size_of(*arguments, **options))
            return move(*arguments, **options)

        return counted

    for name in ("all_gather_into_tensor", "all_gather_single"):
        if hasattr(dist, name):  # the adapters' own gathers do not look it up here
            setattr(
                dist, name, counting(getattr(dist, name), lambda *given, **named: [*given, *named.values()][0].nbytes)
            )
    CopyStream.copy = staticmethod(counting(CopyStream.copy, lambda out, _: out.nbytes))
    totals = {}
    for layout in ({"parallel": "fsdp"}, {"parallel": "ddp", "offload_weights": "all"}):
        for count, grid in {1: {"lora_r": [8]}, 4: {"learning_rate": [0.3, 0.1], "lora_r": [4, 8]}}.items():
            moved.clear()
            output = folder / f"{layout['parallel']}-{count}"
            engine.train(config | layout | {"sweep": grid, "output_dir": output})
            totals[layout["parallel"], count] = sum(moved)
    return totals


def test_four_adapters_move_the_frozen_bytes_of_one(base, tmp_path):
    totals = run_ranks(2, frozen_bytes_moved, sweep_config(base, tmp_path, val_size=0), tmp_path)[0]
    weights = (base / "model.safetensors").stat().st_size
    for mode in ("fsdp", "ddp"):
        assert totals[mode, 1] > 2 * weights, "four steps should move the weights several times"
        assert totals[mode, 4] <= 1.2 * totals[mode, 1]
