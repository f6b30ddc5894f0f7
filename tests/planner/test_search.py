import re
from dataclasses import replace

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import engine
from benchmarks.shapes import SHAPES
from engine.data.packing import plan_step
from engine.hardware.data_sheets import GPUS
from engine.hardware.profile import GIB
from engine.planner.leaner import leaner
from engine.planner.remedies import make_plan
from engine.planner.search import best_plan, fits
from engine.planner.workload import Workload
from tests.support.jobs import job_for

KEYS = st.fixed_dictionaries(
    {},
    optional={
        "parallel": st.sampled_from(["ddp", "fsdp", "zero2", "zero3", "pipeline"]),
        "quantize": st.just("nf4"),
        "recompute": st.sampled_from(["none", "all", "offload", 5]),
        "micro_batch_tokens": st.integers(1, 20000),
        "gpu_memory": st.integers(3, 40),
        "host_memory": st.integers(0, 8),
        "lora_r": st.sampled_from([4, 128]),
        "train_embeddings": st.just("all"),
    },
)
UNQUANTIZED = [name for name, fields in SHAPES.items() if "quantization_config" not in fields]
LENGTHS = st.lists(st.integers(2, 600) | st.integers(2, 20000), min_size=1, max_size=40)


@settings(max_examples=50)
@given(st.sampled_from(UNQUANTIZED), st.lists(st.sampled_from(list(GPUS)), min_size=1, max_size=6), KEYS, LENGTHS)
def test_a_plan_covers_every_layer_once_and_exceeds_no_gpu(shape, names, keys, lengths):
    job = replace(job_for(shape, ",".join(names), **keys), workload=Workload.of(lengths, 16))
    # A pipeline with more ranks than layers is refused before planning.
    assume(keys.get("parallel") != "pipeline" or len(names) <= job.spec.layers)
    try:
        plan = make_plan(job)
    except engine.InputError:
        assert not fits(job)
        return
    stages = plan.layout.stages
    assert all(stages)
    assert [layer for stage in stages for layer in stage] == list(range(job.spec.layers))
    assert len(stages) * len(plan.layout.speeds) == len(plan.ranks) == len(names)
    assert sum(rank.memory.pinned for rank in plan.ranks) <= keys.get("host_memory", 1e9) * GIB
    for number, (name, rank) in enumerate(zip(names, plan.ranks, strict=True)):
        assert rank.memory.peak + rank.placement.gpu.context <= min(GPUS[name].gib, keys.get("gpu_memory", 1e9)) * GIB
        layers = len(stages[number % len(stages)])
        policies = rank.largest.policies(layers)
        assert len(policies) == layers
        assert (policies.count("keep"), policies.count("offload")) == rank.largest
        # Explicit settings win.
        if "recompute" in keys:
            kept = {"none": layers, "all": 0, "offload": 0, 5: max(layers - 5, 0)}[keys["recompute"]]
            assert rank.largest.kept == rank.usual.kept == kept
        assert rank.budget == keys.get("micro_batch_tokens", rank.budget)
    assert plan.layout.name == keys.get("parallel", plan.layout.name)


@given(LENGTHS, st.integers(1, 12), st.integers(1, 30000), st.integers(0, 9))
def test_no_real_micro_batch_exceeds_the_worst(lengths, batch_size, budget, seed):
    worst = Workload.of(lengths, batch_size).worst(budget)
    assert max(worst) == max(lengths)
    assert sum(worst) <= max(budget, *lengths)
    for batch in engine.batches([engine.Example([1] * length) for length in lengths], batch_size, seed):
        assert max(micro.tokens for micro in plan_step(batch, [1], budget, 1e4)[0]) <= sum(worst)


SHORT_LENGTHS = st.lists(st.integers(2, 8) | st.integers(2, 200), min_size=1, max_size=80)


@given(SHORT_LENGTHS, st.integers(1, 80), st.integers(1, 600), st.integers(0, 9))
def test_no_real_micro_batch_has_more_rows_than_planned(lengths, batch_size, budget, seed):
    workload = Workload.of(lengths, batch_size)
    most_rows = workload.worst_shape(budget, padded=False).rows
    for batch in engine.batches([engine.Example([1] * length) for length in lengths], batch_size, seed):
        assert max(len(micro.rows) for micro in plan_step(batch, [1], budget, 1e4)[0]) <= most_rows


@pytest.mark.parametrize(("length", "group", "rows"), [(4, 1, [8] * 5), (4, 2, [8] * 10), (40, 1, [6] * 5 + [5] * 2)])
def test_a_programs_own_short_rows_are_packed_within_the_planned_count(base, length, group, rows):
    model = engine.load(base, max_length=64, micro_batch_tokens=256)
    assert model.plan.job.workload.worst_shape(256, padded=False).rows == 9
    seen = []
    model.decoder.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0].segments.lengths)))
    model.forward_backward([(engine.Example([5] * length),) * group] * 40)
    assert seen == rows


def test_graphs_have_room_for_many_short_rows():
    def graph_bytes(length):
        job = replace(job_for("llama-3-8b", "h100"), workload=Workload.of([length] * (1024 // length), 1024 // length))
        return make_plan(job).ranks[0].graph_bytes

    assert graph_bytes(8) > graph_bytes(64) > 0


def test_no_graphs_for_a_step_that_keeps_the_gpu_busy():
    """They would double the memory of its activations."""
    job = job_for("gemma-4-e4b", "h200")
    # As it is measured, before the GPU reaches its power limit.
    gpu = replace(job.gpus[0], speed=job.gpus[0].speed._replace(flops=800e12))
    (rank,) = make_plan(replace(job, found=(gpu,), workload=Workload.of([2048] * 4, 4))).ranks
    assert rank.budget > rank.graph_tokens > 0


def layer_counts(plan):
    return [len(stage) for stage in plan.layout.stages]


def test_five_1070s_form_a_pipeline_in_fp16_unless_the_model_is_quantized():
    plan = make_plan(job_for("llama-7b", "gtx1070x5", "five-1070.yaml"))
    assert (plan.layout.name, plan.job.dtype, len(layer_counts(plan))) == ("pipeline", torch.float16, 5)
    assert make_plan(job_for("llama-7b", "gtx1070x5", "five-1070.yaml", quantize="nf4")).layout.name == "ddp"


@pytest.mark.parametrize(("gpus", "v100"), [("v100-16gb,gtx1070x2", 0), ("gtx1070,v100-16gb,gtx1070", 1)])
def test_the_v100_gets_most_layers(gpus, v100):
    assert layer_counts(make_plan(job_for("llama-7b", gpus, "v100-and-1070s.yaml")))[v100] >= 24


def test_memory_bounds_a_fast_gpus_share():
    def first_stage(**keys):
        return layer_counts(make_plan(job_for("llama-7b", "rtx4090,p40", parallel="pipeline", **keys)))[0]

    assert first_stage(gpu_memory="8,22") < 16 < first_stage()


def test_the_stage_with_the_head_gets_fewer_layers():
    assert layer_counts(make_plan(job_for("llama-3-8b", "h100x4", parallel="pipeline", global_batch_size=64)))[-1] < 8


def test_in_ddp_a_faster_gpu_gets_more_rows():
    slow, fast = make_plan(job_for("llama-3.2-1b", "gtx1070,v100-16gb", parallel="ddp")).layout.speeds
    assert fast > 4 * slow


def test_less_memory_means_smaller_micro_batches_then_recompute_then_offload():
    ranks = [
        make_plan(job_for("llama-3-8b", "h100", quantize="nf4", max_length=4096, gpu_memory=gib)).ranks[0]
        for gib in (60, 30, 18, 8.5)
    ]
    assert [rank.budget for rank in ranks] == [8192, 4096, 4096, 4096]
    assert [rank.largest.kept for rank in ranks[:2]] == [32, 32]
    assert 0 < ranks[2].largest.kept < 32
    assert [rank.largest.offloaded > 0 for rank in ranks] == [False, False, False, True]


def test_long_rows_need_no_host_memory_and_keep_within_what_is_given():
    assert make_plan(job_for("mistral-7b", "a6000", "long-rows.yaml")).ranks[0].memory.pinned == 0
    forced = make_plan(job_for("mistral-7b", "a6000", "long-rows.yaml", recompute="offload", host_memory=2))
    assert 1.8 * GIB < forced.ranks[0].memory.pinned <= 2 * GIB


def test_leaner_plans_shrink_until_there_is_none():
    job = job_for("llama-3-8b", "h100")
    plans = [make_plan(job).ranks[0]]
    while plan := leaner(job, plans[-1], 2048):
        assert plan.memory.activations <= plans[-1].memory.activations
        assert plan.budget <= plans[-1].budget
        plans.append(plan)
    assert 5 < len(plans) < 20
    assert (plans[-1].budget, plans[-1].largest.kept, plans[-1].largest.offloaded) == (2048, 0, 31)


def test_a_row_beyond_max_length_gets_a_plan_of_its_size_at_once():
    job = job_for("llama-3-8b", "rtx3090", quantize="nf4")
    plan = leaner(job, make_plan(job).ranks[0], 30000)
    assert (plan.budget, plan.shortfall) == (30000, 0)


@pytest.mark.parametrize(
    ("gpus", "keys", "expected"),
    [
        ("rtx3060", {}, "quantize: nf4"),
        ("rtx3060", {"host_memory": 2}, "host_memory: "),
        ("rtx3090", {"max_length": 8192, "recompute": "none"}, "recompute: auto"),
        ("rtx3090", {"max_length": 65536}, "max_length: "),
        ("rtx3060x2", {"parallel": "ddp"}, "parallel: auto"),
        ("h100", {"gpu_memory": 16}, "gpu_memory: auto"),
        ("gtx1070", {"lora_r": 32, "train_embeddings": "all"}, " and train_embeddings: none"),
    ],
)
def test_each_remedy_of_a_refusal_fits(gpus, keys, expected):
    keys = {"host_memory": 0} | keys
    job = job_for("llama-3-8b", gpus, **keys)
    with pytest.raises(engine.InputError, match=f"it is {best_plan(job).shortfall / GIB:.2f} GiB short") as refusal:
        make_plan(job)
    remedies = str(refusal.value).partition("It would fit with ")[2].removesuffix(".")
    assert expected in remedies
    for remedy in remedies.split("; or with "):
        changed = keys | dict(re.findall(r"(\w+): ([\w.]+)", remedy))
        more = re.search(r"(\d+) more (\S+)", remedy)
        make_plan(job_for("llama-3-8b", f"{gpus},{more[2]}x{more[1]}" if more else gpus, **changed))
        if "max_length" in remedy:
            assert not fits(job_for("llama-3-8b", gpus, **changed | {"max_length": int(changed["max_length"]) + 128}))
