"""Plans for models and rows that are larger than the GPUs."""

import re
from dataclasses import replace

import pytest

from engine.errors import InputError
from engine.hardware.profile import GIB
from engine.parallel.links import LinkSpeeds
from engine.planner.description import as_json, describe
from engine.planner.leaner import leaner
from engine.planner.rank_plan import fit, with_graphs
from engine.planner.remedies import check_hardware_keys, make_plan
from engine.planner.search import fits
from tests.support import tiny
from tests.support.jobs import job_for

NF4 = {"quantize": "nf4"}
LARGE = {"shape": "llama-3-70b", "gpu_names": "rtx3090", "global_batch_size": 8, **NF4}
LONG = {"shape": "llama-3-8b", "max_length": 131072, "global_batch_size": 1, **NF4}


def refusal(job):
    with pytest.raises(InputError) as raised:
        make_plan(job)
    return str(raised.value)


def with_host_link(job, rate):
    gpus = [replace(gpu, speed=gpu.speed._replace(host_link=rate, measured=True)) for gpu in job.found]
    return replace(job, found=tuple(gpus))


@pytest.mark.parametrize(
    "keys",
    [
        LARGE,
        {"shape": "qwen3-32b", "gpu_names": "gtx1070", "max_length": 512, **NF4},
        {"shape": "qwen3-30b-a3b", "gpu_names": "rtx3060", "global_batch_size": 16, **NF4},
        LONG | {"gpu_names": "rtx3090"},
    ],
    ids=lambda keys: keys["shape"],
)
def test_as_many_layers_stay_resident_as_fit(keys):
    plan = make_plan(job_for(**keys))
    (rank,) = plan.ranks
    streamed = rank.placement.streamed
    assert fit(plan.job, replace(rank.placement, streamed=streamed - 1), rank.budget).shortfall
    assert not rank.placement.state_on_host
    assert rank.graph_tokens == 0
    assert f"to host memory: the weights of {streamed} of" in describe(plan)
    assert plan.offloaded_bytes / GIB < as_json(plan)["host_gib"] < 48


def test_what_fits_the_gpus_stays_there():
    for job in (job_for("llama-3-8b", "rtx3090"), job_for("llama-7b", "gtx1070x5", "five-1070.yaml")):
        plan = make_plan(job)
        assert (plan.offloaded_bytes, plan.layout.context, plan.ranks[0].placement.group) == (0, 1, 1)


def test_a_gpu_that_holds_all_weights_records_no_graphs_of_its_neighbours_fetch_groups():
    job = job_for("llama-3-8b", "h100", max_length=128, micro_batch_tokens=128)
    (rank,) = make_plan(job).ranks
    assert rank.graph_tokens
    assert not with_graphs(job, fit(job, replace(rank.placement, group=2), rank.budget)).graph_tokens


def test_a_slower_link_gets_more_tokens_for_each_fetch():
    job = job_for(**LARGE | {"global_batch_size": 32})
    fast, slow, slowest = (make_plan(with_host_link(job, rate)) for rate in (24e9, 1e9, 1e7))
    tokens = [plan.ranks[0].placement.group * plan.ranks[0].budget for plan in (fast, slow)]
    assert tokens[0] < tokens[1]
    assert slow.seconds < 1.3 * fast.seconds

    # Where nothing hides, a step takes as long as its bytes do: only forward's inputs go the other way.
    (rank,) = slowest.ranks
    fetches = 32 * 2048 / (rank.placement.group * rank.budget)
    layers = job.cost_on(job.gpus[0]).layer_weights[0] * (rank.placement.streamed - 2)
    inputs = rank.memory.pinned
    ends = 2 * job.cost_on(job.gpus[0]).embedding
    assert slowest.seconds == pytest.approx(fetches * (max(layers, inputs) + layers + inputs + ends) / 1e7, rel=0.05)


def test_the_ranks_of_a_node_count_one_copy():
    keys = LARGE | {"offload_weights": "all", "parallel": "ddp", "recompute": "all", "micro_batch_tokens": 2048}
    one, four = (
        make_plan(job_for(**keys | {"gpu_names": f"rtx3090x{count}", "global_batch_size": count})) for count in (1, 4)
    )
    assert one.offloaded_bytes == four.offloaded_bytes > 36 * GIB


@pytest.mark.parametrize("gpus", ["rtx3090", "rtx3060x2"])
def test_a_refusal_names_the_least_host_memory_that_will_do(gpus):
    keys = LARGE | {"gpu_names": gpus}
    needed = float(re.search(r"fit with host_memory: ([\d.]+)", refusal(job_for(**keys, host_memory=5)))[1])
    assert make_plan(job_for(**keys, host_memory=needed)).offloaded_bytes <= needed * GIB
    assert not fits(job_for(**keys, host_memory=needed - 0.1))

    job = job_for(**keys)
    job = replace(job, spare_host_memory=job.checkpoint_bytes + 5 * GIB)
    assert f"{needed - 5:.1f} GiB more free host memory on each node, to offload {needed:g} GiB" in refusal(job)


def test_weights_that_are_sent_to_a_host_without_room_are_refused():
    message = refusal(job_for("llama-3-8b", "h100", offload_weights="all", host_memory=4))
    assert "needs 15.22 GiB of host memory" in message
    assert "can have 4.00. It would fit with host_memory: 15.3; or with offload_weights: auto" in message


@pytest.mark.parametrize(("gpus", "mode", "rank"), [("rtx3060", "ddp", 16), ("v100-16gbx2", "fsdp", 12)])
def test_optimizer_state_goes_to_the_host_last(gpus, mode, rank):
    keys = {
        "lora_target_parameters": ",".join(tiny.EXPERTS),
        "parallel": mode,
        "lora_r": rank,
        "max_length": 512,
        **NF4,
    }
    plan = make_plan(job_for("qwen3-30b-a3b", gpus, **keys))
    assert all(each.placement.state_on_host for each in plan.ranks)
    assert sum(each.memory.host_state for each in plan.ranks) == 2 * plan.job.adapter_bytes
    assert "the optimizer's state" in describe(plan)
    assert not make_plan(job_for("qwen3-30b-a3b", gpus, **keys | {"lora_r": 2})).ranks[0].placement.state_on_host


def test_a_leaner_plan_leaves_the_weights_where_they_are():
    plan = make_plan(with_host_link(job_for(**LARGE), 3e9))
    before = plan.ranks[0]
    after = leaner(plan.job, before, 2048)
    assert after.placement == replace(before.placement, group=after.placement.group)
    assert after.memory.activations < before.memory.activations


def test_two_gpus_share_a_row_that_is_too_long_for_one():
    def longest(gpus, **keys):
        return int(re.search(r"max_length: (\d+)", refusal(job_for(**LONG, gpu_names=gpus, host_memory=0, **keys)))[1])

    alone = longest("rtx3090")
    assert longest("rtx3090x2", context_parallel=2, parallel="ddp") >= 1.7 * alone
    plan = make_plan(job_for(**LONG | {"max_length": int(1.7 * alone)}, gpu_names="rtx3090x2", host_memory=0))
    assert plan.layout.context == 2
    assert "context parallel over 2 ranks" in describe(plan)
    assert "3 more rtx3090" in refusal(job_for(**LONG, gpu_names="rtx3090", host_memory=0))


@pytest.mark.parametrize(("rows", "rate", "context"), [(1, 100e9, 2), (2, 100e9, 1), (1, 1e8, 1)])
def test_rows_are_shared_for_speed_if_ranks_would_idle_and_the_link_allows(rows, rate, context):
    job = job_for("llama-3-8b", "h100x2", max_length=16384, global_batch_size=rows)
    assert make_plan(replace(job, links=LinkSpeeds(rate, (rate,)))).layout.context == context


@pytest.mark.parametrize(
    ("shape", "gpus", "keys", "message"),
    [
        ("llama-3-8b", "t4x3", {"context_parallel": 3}, "the rank count, 3, and the model's 32 heads. Set it to 1,"),
        ("llama-3-8b", "t4x4", {"context_parallel": 8}, "Set it to 1 or 2 or 4,"),
        ("llama-3-8b", "t4x4", {"context_parallel": 2, "pipeline_stages": 2}, "a pipeline cannot split rows"),
        ("pythia-1.4b", "t4x2", {"context_parallel": 2}, "context_parallel needs the fused layers"),
        ("llama-3-8b", "t4x2", {"offload_weights": 3, "parallel": "fsdp"}, "offload_weights is set, but parallel is"),
    ],
)
def test_combinations_that_cannot_run_are_refused(shape, gpus, keys, message):
    job = job_for(shape, gpus, **keys)
    with pytest.raises(InputError, match=re.escape(message)):
        check_hardware_keys(job.settings, job.spec, job.gpus)
