"""Each micro-batch recomputes only as much as its own size needs."""

from dataclasses import replace

import pytest
import torch

import engine
from engine.hardware.profile import GIB
from engine.layers.cost import BatchShape
from engine.planner.description import describe
from engine.planner.memory import MemoryModel, Recompute
from engine.planner.rank_plan import policies_for
from engine.planner.remedies import make_plan
from engine.planner.workload import Workload
from engine.training.load import fetch_weights, load_model, model_settings
from engine.training.setup.model_setup import check_setup, plan_model
from tests.support import reference, tiny
from tests.support.allocations import trace
from tests.support.jobs import job_for
from tests.support.layouts import merged
from tests.support.ranks import run_ranks

SHORT_ROWS = [40 + 7 * number % 500 for number in range(400)]


def plan_for(lengths, gpus="h100", batch_size=8, **keys):
    job = job_for("llama-3-8b", gpus, quantize="nf4", gpu_memory=23, max_length=16384, **keys)
    return make_plan(replace(job, workload=Workload.of(lengths, batch_size)))


@pytest.mark.parametrize("batch_size", [8, 32])
def test_one_long_row_leaves_the_others_plan_as_it_is(batch_size):
    (without,) = plan_for(SHORT_ROWS, batch_size=batch_size).ranks
    plan = plan_for([*SHORT_ROWS, 16384], batch_size=batch_size)
    (rank,) = plan.ranks
    assert (rank.budget, rank.usual, rank.graph_tokens) == (without.budget, Recompute(32), without.graph_tokens)
    assert rank.largest.kept < 8
    assert policies_for(plan.job, rank, BatchShape.of([16384])) == rank.largest.policies(32)
    assert policies_for(plan.job, rank, BatchShape.of([rank.budget // 8] * 8)) == ["keep"] * 32
    assert f"of 16,384 tokens, has {32 - rank.largest.kept} of 32 layers recomputed" in describe(plan)


def test_a_setting_holds_for_every_micro_batch():
    plan = plan_for([*SHORT_ROWS, 16384], recompute="all")
    assert policies_for(plan.job, plan.ranks[0], BatchShape.of([100])) == ["recompute"] * 32


@pytest.mark.parametrize(("gpus", "mode"), [("h100", "ddp"), ("rtx3060x2", "pipeline")])
def test_no_micro_batches_together_exceed_the_plan(gpus, mode):
    plan = plan_for([*SHORT_ROWS, 16384], gpus, parallel=mode)
    rank = plan.ranks[0]
    held = []
    peaks = []
    for length in range(16384, 0, -127):
        shape = BatchShape.of([length])
        policies = policies_for(plan.job, rank, shape)
        recompute = Recompute(policies.count("keep"), policies.count("offload"))
        model = MemoryModel(plan.job, rank.placement, shape)
        assert model.estimate(recompute).pinned <= rank.memory.pinned
        assert model.estimate(recompute).peak <= rank.peak_without_graphs
        held.append(model.held(recompute))
        peaks.append(model.peak_of_one_pass(recompute))
    if rank.placement.in_flight == 2:
        assert max(held) + max(peaks) <= rank.memory.activations


LONG_AND_SHORT = tiny.make_rows([700, *[20] * 11, 300])


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    base = tiny.write_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=8)
    return base, tiny.write_adapter(base, tmp_path_factory.mktemp("adapter"))


def load_with_little_memory(deep, **keys):
    """There is room for the long row only if most of its layers recompute."""
    workload = Workload.of([len(row) for row in LONG_AND_SHORT], len(LONG_AND_SHORT))

    def plan_with(**more):
        arguments = {"init_adapter": deep[1], "dtype": "fp32", "micro_batch_tokens": 128} | keys | more
        setup = check_setup(model_settings(deep[0], **arguments))
        return setup, plan_model(setup, workload)

    _, lean = plan_with(recompute=6 // (2 if keys.get("parallel") == "pipeline" else 1))
    setup, plan = plan_with(
        gpu_memory=[(rank.memory.peak + rank.placement.gpu.context + 64) / GIB for rank in lean.ranks]
    )
    return load_model(setup, plan, fetch_weights(setup))


def step_and_watch(deep, mode):
    model = load_with_little_memory(deep, parallel=mode)
    recomputed = {}

    def note(_, inputs):
        batch = inputs[0]
        recomputed[len(batch.ids)] = sum(policy != "keep" for policy in batch.policies.values())

    model.decoder.register_forward_pre_hook(note)
    model.forward_backward(LONG_AND_SHORT)
    return recomputed, reference.engine_gradients(model)


@pytest.mark.parametrize(("ranks", "mode"), [(1, "ddp"), (2, "fsdp"), (2, "pipeline")])
def test_a_step_mixes_policies_and_has_the_same_gradient(deep, ranks, mode):
    results = run_ranks(ranks, step_and_watch, deep, mode)
    recomputed = results[0][0]
    assert recomputed[len(LONG_AND_SHORT[0])] > 0
    assert recomputed[min(recomputed)] == 0
    expected = reference.gradients(reference.load(*deep), LONG_AND_SHORT)[1]
    reference.assert_same(merged(gradients for _, gradients in results), expected)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's operators hide their workspaces from the trace")
def test_weights_that_stay_decoded_make_way_for_a_long_row(deep):
    model = load_with_little_memory(deep, quantize="int8")

    def medium_row_and_then_long_row():
        model.forward_backward([engine.Example([5] * 250)])
        assert all(layer.store.held for layer in model.decoder.layers[2:])
        held_at_start = []
        model.decoder.layers[0].register_forward_pre_hook(
            lambda *_: held_at_start.extend(bool(layer.store.held) for layer in model.decoder.layers)
        )
        model.forward_backward(LONG_AND_SHORT[:1])
        assert held_at_start == [False] * 6 + [True] * 2

    memory = model.plan.ranks[0].memory
    assert trace(medium_row_and_then_long_row).peak <= memory.activations + memory.buffers + memory.slack
