"""The memory that the sampler plans for."""

from dataclasses import replace
from functools import reduce

import numpy as np
import pytest
import torch

import engine
from engine.layers.cache.storage import Cache, CacheCost
from engine.planner.memory import sampling_bytes
from engine.planner.remedies import make_plan
from engine.planner.sampling import MOST_ROWS
from engine.planner.workload import Workload
from engine.sampling import sampler, scheduler
from engine.sampling.requests import Answer, Request
from engine.sampling.sizing import checked_sizes, planned_room
from tests.support.allocations import trace
from tests.support.jobs import job_for
from tests.support.sampling import load, make_prompts


def sizes_for(plan, prompts, length, new_tokens, n=1):
    requests = [
        Request(np.zeros(length, np.int32), [Answer(prompt, number, 0) for number in range(n)], new_tokens)
        for prompt in range(prompts)
    ]
    stages = plan.ranks[: len(plan.layout.stages)]
    return checked_sizes(plan.job, stages, list(map(planned_room, stages)), requests)


def for_inference(job):
    workload = Workload.assumed(job.definition.max_length, len(job.gpus))
    return make_plan(replace(job, workload=workload, optimizer="sgd", trains=False))


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's operators hide their workspaces from the trace")
@pytest.mark.parametrize("name", ["llama", "gemma4", "qwen3.5-with-images", "gpt-oss", "gpt2"])
def test_a_call_takes_no_more_than_was_declared(zoo, name, monkeypatch):
    chosen = []
    caches = []
    monkeypatch.setattr(scheduler, "Cache", lambda *given: caches.append(Cache(*given)) or caches[0])
    monkeypatch.setattr(sampler, "checked_sizes", lambda *given: chosen.append(checked_sizes(*given)) or chosen[0])
    model = load(*zoo(name))
    length = 40
    peak = trace(lambda: model.generate(make_prompts([length] * 6), max_new_tokens=2, temperature=1.0, n=8)).peak
    ((cache, shape),) = chosen
    assert peak <= sampling_bytes(model.plan.job, model.plan.ranks[0].placement, chosen[0])
    if caches:
        cost = reduce(CacheCost.plus, (layer.cache_cost(cache, shape) for layer in model.decoder.layers))
        held = sum(tensor.nbytes for tensor in (*caches[0]._tensors.values(), *caches[0]._tables.values()))
        assert held <= cost.total - cost.scratch + cache.table_bytes <= 1.1 * held


def test_the_rows_come_from_the_memory_that_training_leaves():
    """Llama-3-8B's keys and values take 128 KiB a token."""
    plan = make_plan(job_for("llama-3-8b", "rtx3090"))
    room = planned_room(plan.ranks[0])
    cache = sizes_for(plan, prompts=500, length=1000, new_tokens=1000).cache
    assert cache.rows < MOST_ROWS
    assert 0.6 * room < cache.tokens * (128 << 10) < room
    assert sizes_for(plan, prompts=500, length=1000, new_tokens=100, n=8).cache.rows > 6 * cache.rows
    assert sizes_for(plan, prompts=500, length=10, new_tokens=10).cache.rows == MOST_ROWS
    with pytest.raises(
        engine.InputError, match=r"prompts\[0\]: its 60,000 tokens and 10 new ones .* higher max_length"
    ):
        sizes_for(plan, prompts=1, length=60_000, new_tokens=10)


def test_sliding_windows_take_a_ring_and_not_the_whole_row():
    """Without its rings, Gemma 3 1B would take 26 KiB a token."""
    plan = for_inference(job_for("gemma-3-1b", "gtx1070"))
    cache = sizes_for(plan, prompts=MOST_ROWS, length=100, new_tokens=8000).cache
    assert cache.tokens * (26 << 10) > 3 * planned_room(plan.ranks[0])


@pytest.mark.parametrize(
    ("gpus", "mode", "is_streamed"),
    [("rtx3090x2", "ddp", False), ("rtx3060x2", "pipeline", False), ("rtx3060", "ddp", True)],
)
def test_a_plan_for_inference_is_quick_for_each_token_and_has_room_for_a_full_row(gpus, mode, is_streamed):
    plan = for_inference(job_for("llama-3-8b", gpus, max_length=8192))
    assert (plan.layout.name, any(plan.layout.streamed)) == (mode, is_streamed)
    assert sizes_for(plan, prompts=1, length=8191, new_tokens=1).cache.rows == 1
    assert sizes_for(plan, prompts=1, length=1, new_tokens=8191).cache.rows == 1
