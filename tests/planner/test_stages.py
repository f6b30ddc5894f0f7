"""Each stage is charged for the layers that it has, in models whose layers differ."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.families.registry import FAMILIES
from engine.layers.cost import BatchShape
from engine.model.fused.spec import FusedSpec
from engine.parallel.layout import RankPlacement
from engine.planner.memory import MemoryModel, Recompute
from engine.planner.remedies import make_plan
from engine.planner.stages import Burden, split_layers
from engine.planner.step_time import rank_seconds
from tests.support.jobs import job_for, llama_with_wide_layers

WIDE = range(24, 32)


@pytest.fixture
def uneven(monkeypatch):
    """Llama's last eight layers get MLPs four times as wide."""
    monkeypatch.setitem(FAMILIES, "llama", llama_with_wide_layers(WIDE, 4))


def estimate(job, layers, kept):
    placement = RankPlacement(job.gpus[0], "pipeline", layers, stage=1, stages=3)
    memory = MemoryModel(job, placement, BatchShape.of([2048])).estimate(Recompute(kept))
    return memory, rank_seconds(job, placement, Recompute(kept), 2048, 2048)


@pytest.mark.parametrize("kept", [0, 3, 8])
def test_a_stage_costs_what_it_would_in_a_model_with_only_its_kind_of_layer(kept, monkeypatch):
    def job_with(wide):
        with monkeypatch.context() as patch:
            patch.setitem(FAMILIES, "llama", llama_with_wide_layers(wide, 4))
            return job_for("llama-7b", "a6000x3", quantize="nf4")

    mixed = job_with(range(16, 24))
    assert estimate(mixed, range(8, 16), kept) == estimate(job_with([]), range(8, 16), kept)
    assert estimate(mixed, range(16, 24), kept) == estimate(job_with(range(32)), range(16, 24), kept)


def test_the_stage_with_the_wide_layers_gets_fewer(uneven):
    plan = make_plan(job_for("llama-7b", "a6000x2", parallel="pipeline"))
    # A wide layer takes about 2.7 times as long, and the LM head half as long as a narrow one.
    assert plan.layout.stages == (range(23), range(23, 32))


def test_a_model_fits_gpus_that_each_have_room_only_for_their_own_layers(uneven):
    plan = make_plan(job_for("llama-7b", "a6000x3", parallel="pipeline", gpu_memory=10.5, max_length=512))
    assert len(plan.layout.stages[0]) > 2 * len(plan.layout.stages[-1])


def test_a_wider_boundary_is_charged_to_the_stages_on_both_sides(monkeypatch):
    def buffers():
        job = job_for("llama-7b", "a6000x3")
        return [estimate(job, range(start, start + 8), 0)[0].buffers for start in (0, 8, 16, 24)]

    before = buffers()
    monkeypatch.setattr(FusedSpec, "boundary_width", lambda spec, layer: spec.hidden * (3 if layer == 16 else 1))
    assert [new > old for new, old in zip(buffers(), before, strict=True)] == [False, True, True, False]


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=4, max_size=16),
    st.lists(st.tuples(st.integers(9, 40), st.integers(1, 5)), min_size=1, max_size=4),
)
def test_no_split_is_better_than_the_one_found(sizes_and_works, rooms_and_speeds):
    def burden(stage, layers):
        room, speed = rooms_and_speeds[stage]
        size = sum(sizes_and_works[layer][0] for layer in layers)
        work = sum(sizes_and_works[layer][1] for layer in layers)
        return Burden(max(size - room, 0), work / speed)

    def highest(split):
        return max(burden(stage, layers) for stage, layers in enumerate(split))

    count = len(sizes_and_works)
    stages = len(rooms_and_speeds)
    every_split = [
        list(itertools.starmap(range, itertools.pairwise([0, *cuts, count])))
        for cuts in itertools.combinations(range(1, count), stages - 1)
    ]
    found = split_layers(count, stages, burden)
    assert list(found) in every_split
    # The search does not look for the lightest layer to give to a stage that one layer can overburden.
    of_one_layer = max(burden(stage, range(layer, layer + 1)) for stage in range(stages) for layer in range(count))
    assert highest(found) <= max(min(map(highest, every_split)), of_one_layer)
