"""Plans for mixtures of experts at their published sizes."""

import json
import shutil
from dataclasses import replace

import pytest

import engine
from engine.hardware.profile import GIB
from engine.planner.remedies import make_plan
from engine.planner.search import best_plan
from tests.support.jobs import config_only, job_for

QWEN = "qwen3-30b-a3b"
ON_EXPERTS = {"lora_target_parameters": "experts.gate_up_proj,experts.down_proj"}
# With r=16 on attention and on the experts.
ADAPTER_VALUES = 48 * 16 * (17408 + 128 * (2048 + 1536 + 768 + 2048))


@pytest.mark.parametrize(
    ("shape", "gpus", "keys"),
    [
        (QWEN, "rtx3090", {"quantize": "nf4"}),
        (QWEN, "gtx1070x4", {"quantize": "nf4", "max_length": 512, "parallel": "pipeline"}),
        (QWEN, "rtx3090x2", {"quantize": "nf4", **ON_EXPERTS}),
        (QWEN, "rtx3090", {"quantize": "nf4", "optimizer": "adamw_8bit", **ON_EXPERTS}),
        ("gpt-oss-20b-mxfp4", "t4x2", {}),
    ],
    ids=str,
)
def test_they_fit_cheap_gpus(shape, gpus, keys):
    plan = best_plan(job_for(shape, gpus, **{"max_length": 2048, "offload_weights": "none", "host_memory": 1} | keys))
    assert (plan.shortfall, plan.uses_host) == (0, False)


@pytest.mark.parametrize(
    ("keys", "bytes_per_value"),
    [
        ({"parallel": "ddp"}, 16),
        ({"parallel": "ddp", "optimizer": "adamw_8bit"}, 10),
        ({"parallel": "fsdp"}, 10),
        ({"parallel": "zero1"}, 10),
        ({"parallel": "zero3", "optimizer": "adamw_8bit"}, 8.5),
        ({"parallel": "pipeline"}, 4),
    ],
    ids=str,
)
def test_the_experts_adapters_are_counted_with_their_share_of_the_state(keys, bytes_per_value):
    plan = make_plan(job_for(QWEN, "h200x4", **ON_EXPERTS, **keys))
    mean = sum(rank.memory.training for rank in plan.ranks) / 4
    assert mean == pytest.approx(bytes_per_value * ADAPTER_VALUES, rel=0.005)


def test_a_refusal_names_what_shrinks_the_adapters():
    remedies = "optimizer: adamw_8bit; or with lora_r: 8; or with 1 more rtx3090"
    with pytest.raises(engine.InputError, match=remedies):
        make_plan(
            job_for(
                QWEN, "rtx3090", quantize="nf4", max_length=2048, host_memory=2, offload_weights="none", **ON_EXPERTS
            )
        )


def test_offloading_leaves_the_host_room_for_a_checkpoint():
    job = replace(job_for(QWEN, "h200", **ON_EXPERTS), spare_host_memory=8 * GIB)
    assert job.offload_limit == 8 * GIB - 12 * ADAPTER_VALUES


def test_experts_get_large_micro_batches():
    assert make_plan(job_for(QWEN, "h200", max_length=2048, global_batch_size=16)).ranks[0].budget > 8192
    # There, a dense model would rather keep all its activations.
    (rank,) = make_plan(job_for(QWEN, "rtx3090", quantize="nf4", max_length=2048, global_batch_size=16)).ranks
    assert rank.budget > 4096
    assert rank.usual.kept < 24


def test_a_pipeline_of_experts_gains_from_fewer_and_larger_micro_batches():
    keys = {"quantize": "nf4", "max_length": 512, "parallel": "pipeline", "global_batch_size": 16}
    plan = make_plan(job_for(QWEN, "gtx1070x4", **keys))
    assert plan.seconds < 0.9 * make_plan(job_for(QWEN, "gtx1070x4", micro_batch_tokens=512, **keys)).seconds
    assert all(10 <= len(stage) <= 14 for stage in plan.layout.stages)


def test_the_balancing_loss_costs_a_forward_pass_and_the_graphs(tmp_path):
    base = shutil.copytree(config_only(QWEN), tmp_path / "base")
    fields = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(fields | {"output_router_logits": True}))
    plain = make_plan(job_for(QWEN, "h200"))
    balanced = make_plan(job_for(QWEN, "h200", model=base))
    assert 1.3 < balanced.seconds / plain.seconds < 1.5
    assert plain.ranks[0].graph_tokens > balanced.ranks[0].graph_tokens == 0
