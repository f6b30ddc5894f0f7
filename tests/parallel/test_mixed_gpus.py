"""GPUs of different ages and sizes together, and links that fail."""

import logging
import re
import time
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import engine
from engine.data.packing import NO_SHARING
from engine.diagnostics.checkup import examine
from engine.hardware.profile import GpuProfile
from engine.parallel import buffer_sharding, links
from engine.parallel.ranks import join
from engine.planner.description import describe
from engine.weights.base import BaseWeights
from tests.support import reference, tiny
from tests.support.layouts import SHORT_BATCHES, assert_same_run, merged, reference_steps, train_steps
from tests.support.other_gpu import load_as
from tests.support.ranks import run_ranks, run_to_failure


def three_generations(base, adapter):
    gpu = GpuProfile.named(["gtx1070", "v100-16gb", "rtx3090"][join().rank])
    model = load_as(gpu, base, init_adapter=adapter, parallel="pipeline")
    kernels = {name for name, kernel in vars(model.kernels).items() if type(kernel).__name__.startswith("Triton")}
    return {
        "dtype": str(model.dtype),
        "kernels": kernels,
        "said": describe(model.plan),
        "loss": model.forward_backward(SHORT_BATCHES[0]).item(),
        "grads": reference.engine_gradients(model),
    }


@pytest.mark.slow
def test_capabilities_61_70_and_86_agree_on_fp16_and_say_which_kernels_they_run(base, adapter):
    results = run_ranks(3, three_generations, base, adapter)
    loss, gradients = reference.gradients(reference.load(base, adapter), SHORT_BATCHES[0])
    common = {"attention_gate", "glu", "loss", "norm", "quant", "rope", "softcap", "staging"}
    common |= {"attention_sinks", "convolution", "gated_norm", "routing", "expert_activation", "combine"}
    common |= {"cached_attention", "recurrent_delta_rule", "sampling", "repeats"}
    assert [result["kernels"] for result in results] == [
        common,
        common,
        common | {"lora", "wide_attention", "window_attention", "grouped_matmul", "outer_products"},
    ]
    for result in results:
        assert result["dtype"] == "torch.float16"
        assert result["loss"] == pytest.approx(loss, rel=2e-3)
        said = result["said"]
        assert "Ranks 0-1: Triton kernels: glu, loss, norm, repeats, rope. PyTorch fallbacks: lora." in said
        assert "Rank 2: Triton kernels: glu, lora, loss, norm, repeats, rope. PyTorch fallbacks: none." in said
    reference.assert_same(merged(result["grads"] for result in results), gradients, tolerance=0.02)


def one_fast_gpu(base, adapter, mode):
    gpu = GpuProfile.detect(reference.DEVICE)
    gpu = replace(gpu, speed=gpu.speed._replace(flops=[1e9, 2e8][join().rank]))
    model = load_as(gpu, base, init_adapter=adapter, dtype="fp32", parallel=mode)
    by_replica = model.mode.split([engine.Example([1] * 9)] * 12, 4096, NO_SHARING)
    rows = sum(len(micro.groups) for micro in by_replica[model.mode.replica])
    return train_steps(model) | {"share": (len(model.mode.layers), rows)}


@pytest.mark.parametrize(("mode", "shares"), [("pipeline", [(5, 12), (1, 12)]), ("ddp", [(6, 10), (6, 2)])])
def test_a_faster_gpu_gets_more_work_and_the_run_is_the_same(tmp_path, mode, shares):
    base = tiny.write_model(tmp_path / "base", num_hidden_layers=6)
    adapter = tiny.write_adapter(base, tmp_path / "adapter")
    results = run_ranks(2, one_fast_gpu, base, adapter, mode)
    assert [result["share"] for result in results] == shares
    assert_same_run(results, reference_steps(reference.load(base, adapter)))


def break_the_link_from_1_to_2(fault):
    """The real transfers run; then what rank 2 got from rank 1 is wiped, or never arrives."""
    transfer = dist.batch_isend_irecv
    gather = buffer_sharding._all_gather

    def faulty_transfer(operations):
        for work in transfer(operations):
            work.wait()
        for operation in operations:
            if operation.op is dist.irecv and operation.peer == 1:
                if fault == "hang":
                    time.sleep(600)
                else:
                    operation.tensor.zero_()
        return []

    def faulty_gather(out, part, group):
        gather(out, part, group=group)
        out.chunk(3)[1].zero_()

    if join().rank == 2 and fault == "collective":
        buffer_sharding._all_gather = faulty_gather
    elif join().rank == 2:
        dist.batch_isend_irecv = faulty_transfer


def load_over_a_bad_link(base, mode, fault):
    break_the_link_from_1_to_2(fault)
    if fault == "hang":
        join().sum(torch.ones(1, device=join().device))  # NCCL takes its time over the first call
        links._SECONDS = 10 if join().device.type == "cuda" else 2
    logging.getLogger("engine").setLevel(logging.ERROR)
    BaseWeights.__init__ = None  # no weight may be read
    engine.load(base, parallel=mode)


@pytest.mark.parametrize(
    ("mode", "fault", "message"),
    [
        ("pipeline", "direct", r"What rank 1 \(.*\) sends to rank 2 \(.*\) arrives corrupted"),
        ("fsdp", "collective", r"What rank 1 \(.*\) sends to rank 2 \(.*\) arrives corrupted"),
        ("pipeline", "hang", r"rank 2 \(.*\) got no answer from rank 1"),
    ],
    ids=["direct", "collective", "hang"],
)
def test_a_bad_link_stops_the_run_before_it_starts(base, mode, fault, message):
    statuses, output = run_to_failure(3, load_over_a_bad_link, base, mode, fault)
    assert statuses == [1, 1, 1]
    assert re.search(message, output), output
    assert output.count("lorafleet: ") == output.count("NCCL_P2P_DISABLE=1") == 1, output


def examine_a_bad_link():
    break_the_link_from_1_to_2("direct")
    return [finding.text for finding in examine(join()) if not finding.fine]


def test_the_doctor_finds_a_bad_link():
    for (failure,) in run_ranks(3, examine_a_bad_link):
        assert re.match(r"What rank 1 \(.*\) sends to rank 2 \(.*\) arrives corrupted. Set NCCL_P2P", failure)
