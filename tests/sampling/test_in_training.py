"""The sampler between the steps of a run."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

import engine
from engine.hardware.profile import GIB
from engine.planner.data_workloads import of_answers
from engine.planner.remedies import make_plan
from engine.planner.sampling import SamplingLoad
from engine.sampling import graph_memory, sampler
from engine.sampling.sizing import checked_sizes
from engine.training.load import fetch_weights, load_model, model_settings
from engine.training.setup.model_setup import check_setup, plan_model
from tests.support import tiny
from tests.support.allocations import trace
from tests.support.jobs import job_for
from tests.support.ranks import run_ranks
from tests.support.sampling import errors_against_logprobs, load, make_prompts

PROMPTS = make_prompts([4, 9, 6])
OPTIONS = {"max_new_tokens": 4, "temperature": 1.0, "n": 2}
ROWS = tiny.make_rows([3, 9, 4, 6])


def step_with_and_without_sampling(base, adapter, settings):
    """Sampling comes before a step, between its two batches, and after it."""

    def step(samples):
        model = load(base, adapter, lora=engine.Lora(dropout=0.3), train_embeddings="all", **settings)
        optimizer = engine.Optimizer(model, 0.5, optimizer="sgd")
        answers = []
        for rows in (ROWS[:2], ROWS[2:]):
            answers += [model.generate(PROMPTS, **OPTIONS)] if samples else []
            model.forward_backward(rows)
        optimizer.step()
        return model, answers, [model.adapters.flat.data, model.adapters.row_values], optimizer.counters()

    _, _, expected, counters = step(samples=False)
    model, (before, _), weights, counters_with_sampling = step(samples=True)
    assert all(map(torch.equal, weights, expected))
    assert counters_with_sampling == counters
    progress = model.decoder.passes_run()
    after = model.generate(PROMPTS, **OPTIONS)
    assert model.decoder.passes_run() > progress
    return [errors_against_logprobs(model, PROMPTS, answers).max().item() for answers in (before, after)]


def in_each(base, adapter, layouts):
    return [step_with_and_without_sampling(base, adapter, layout) for layout in layouts]


def test_every_mode_samples_with_what_the_last_step_has_trained_and_trains_as_without_sampling(
    short_base, short_adapter
):
    layouts = [{"parallel": mode} for mode in ("zero1", "zero2", "zero3", "fsdp", "pipeline")]
    layouts.append({"parallel": "ddp", "offload_weights": "all"})
    for errors in run_ranks(2, in_each, short_base, short_adapter, layouts):
        for stale, fresh in errors:
            assert fresh < 1e-4 < 0.01 < stale


def test_fp16s_loss_scale_and_sampling_do_not_meet(short_base, short_adapter):
    stale, fresh = step_with_and_without_sampling(short_base, short_adapter, {"dtype": "fp16"})
    assert fresh < 0.1 * stale


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's operators hide their workspaces from the trace")
def test_a_call_keeps_to_the_planned_peak_also_with_more_prompts_than_a_step_has(base, monkeypatch, said):
    chosen = []
    monkeypatch.setattr(sampler, "checked_sizes", lambda *given: chosen.append(checked_sizes(*given)) or chosen[-1])
    setup = check_setup(model_settings(base, dtype="fp32", recompute="all", micro_batch_tokens=64))
    workload = of_answers([40] * 4, 4, 8, 4, setup.definition.spec)
    plan = plan_model(setup, workload, sampling=SamplingLoad(4, 8, 40, 40, 4))
    model = load_model(setup, plan, fetch_weights(setup))
    memory = plan.ranks[0].memory
    assert memory.sampling > memory.activations
    said.clear()

    assert trace(lambda: model.generate(make_prompts([40] * 4), max_new_tokens=4, n=8)).peak <= memory.sampling
    assert chosen[-1].cache.rows == plan.answers_at_once == 32
    assert trace(lambda: model.generate(make_prompts([40] * 48), max_new_tokens=2)).peak <= memory.sampling
    assert 1 < chosen[-1].cache.rows < 48
    assert not said.records


@pytest.fixture
def cuda(monkeypatch):
    """Stands in for torch.cuda and for recording. Each graph has the pool that it was recorded into."""
    cuda = Mock(graph_pool_handle=object, stream=lambda _: nullcontext())
    cuda.mem_get_info.return_value = (50 * GIB, 80 * GIB)
    cuda.memory_reserved.return_value = 0

    @contextmanager
    def capture(stream, pool):
        yield SimpleNamespace(pool=lambda: pool)

    monkeypatch.setattr(graph_memory, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(graph_memory, "capture", capture)
    monkeypatch.setattr(graph_memory, "_recording_stream", Mock())
    monkeypatch.setattr(graph_memory, "_kept_graphs", {})
    return cuda


def pool_of_a_call(job, rank, while_recording=lambda: None):
    memory = graph_memory.GraphMemory(job, rank, 64, "gpu")
    with memory.warming_up():
        pass
    with memory.capture() as graph:
        while_recording()
    return graph.pool()


def test_later_calls_record_into_the_same_pool_and_leave_trainings_memory_cached_if_there_is_room(cuda):
    job = replace(job_for("qwen3-1.7b", "h100"), sampling=SamplingLoad(8, 8, 256, 256, 256))
    (rank,) = make_plan(job).ranks
    first = pool_of_a_call(job, rank)
    assert pool_of_a_call(job, rank) is first
    assert cuda.empty_cache.call_count == 1
    cuda.memory_reserved.return_value = rank.placement.gpu.memory
    assert pool_of_a_call(job, rank) is first
    assert cuda.empty_cache.call_count == 2

    with pytest.raises(ZeroDivisionError):
        pool_of_a_call(job, rank, lambda: 1 / 0)
    assert pool_of_a_call(job, rank) is not first

    # This plan has not counted on sampling, and has nothing to spare.
    unplanned = replace(job, sampling=None)
    full = replace(rank, memory=rank.memory._replace(activations=rank.placement.gpu.memory))
    assert pool_of_a_call(unplanned, full) is not pool_of_a_call(unplanned, full)
