"""Adapters that outweigh all else, as those on experts may: what each rank really holds for them."""

import gc

import pytest
import torch

import engine
from engine.config.schema import ModelSettings, check
from engine.parallel.modes import zero
from engine.planner.memory import mode_cost
from engine.planner.workload import Workload
from engine.training import flat_optimizer
from engine.training.load import fetch_weights, load_model
from engine.training.setup.model_setup import check_setup, plan_model
from tests.support import reference, tiny
from tests.support.allocations import trace
from tests.support.layouts import BATCHES, assert_same_run, merged, reference_steps, steps_through, train_steps
from tests.support.ranks import run_ranks

STATE_PER_VALUE = {"adamw": 8, "adamw_8bit": 2}
# bitsandbytes gives each piece two codebooks, which only show with pieces as small as these tests make them.
STATE_PER_PIECE = {"adamw": 0, "adamw_8bit": 2 * 256 * 4}


def treat_as_large(piece_values):
    flat_optimizer.PIECE_VALUES = piece_values
    zero._MOST_COPIED_BYTES = 0


def live_bytes():
    # gloo's threads drop their tensors late. On torch 2.7, one that they drop during the scan is left undefined.
    torch.distributed.barrier()
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    storages = {tensor.untyped_storage() for tensor in tensors if not tensor.is_meta}
    return sum(storage.nbytes() for storage in storages)


def measure(base, mode, optimizer_name):
    setup = check_setup(check(ModelSettings, {"model": base, "dtype": "fp32", "lora_r": 512, "parallel": mode}))
    plan = plan_model(setup, Workload.assumed(64, 4), optimizer_name)
    model = load_model(setup, plan, fetch_weights(setup))
    model.forward_backward(BATCHES[0])
    before = live_bytes()
    optimizer = engine.Optimizer(model, optimizer=optimizer_name)
    optimizer.step()
    model.forward_backward(BATCHES[1])
    in_step = trace(optimizer.step).peak
    rank = model.recovery.current
    pieces = len(optimizer._adapters.optimizer.pieces)
    return {
        "values": len(model.adapters.flat),
        "state": live_bytes() - before - pieces * STATE_PER_PIECE[optimizer_name],
        "planned": rank.memory.training,
        "in_step": in_step,
        "planned_in_step": mode_cost(plan.job, rank.placement, plan.job.workload.usual_shape(64)).update,
    }


def measure_each(base, mode):
    results = {("adamw", "small"): measure(base, mode, "adamw")}
    treat_as_large(piece_values=1 << 14)
    return results | {(name, "large"): measure(base, mode, name) for name in STATE_PER_VALUE}


@pytest.mark.parametrize(
    ("mode", "state_shards"),
    [
        ("fsdp", 2),
        ("zero3", 2),
        pytest.param("zero1", 2, marks=pytest.mark.slow),
        pytest.param("zero2", 2, marks=pytest.mark.slow),
        pytest.param("ddp", 1, marks=pytest.mark.slow),
        pytest.param("pipeline", 1, marks=pytest.mark.slow),
    ],
)
def test_a_rank_holds_its_share_of_the_state_and_no_copy_that_is_not_planned(base, mode, state_shards):
    for results in run_ranks(2, measure_each, base, mode):
        for (optimizer_name, size), result in results.items():
            values = result["values"]
            assert result["state"] / values == pytest.approx(STATE_PER_VALUE[optimizer_name] / state_shards, abs=0.1)
            assert result["planned"] == pytest.approx(8 * values + result["state"], rel=0.01)
            # Each value's share of the blocks' norms, and of one piece's temporaries.
            assert result["in_step"] == pytest.approx(result["planned_in_step"], abs=0.3 * values)
            if size == "large":
                assert result["planned_in_step"] == 0


def adam_steps(base, adapter, optimizer_name, checkpoints=None, **layout):
    def make():
        model = engine.load(base, init_adapter=adapter, dtype="fp32", **layout)
        return model, engine.Optimizer(model, 1e-3, optimizer=optimizer_name)

    model, optimizer = steps_through(checkpoints, make)
    moments = {key: value for key, value in optimizer.state_dict().items() if "exp_avg" in key}
    return reference.engine_weights(model) | moments


def whole_and_in_pieces(base, adapter, mode, folder):
    whole = {name: adam_steps(base, adapter, name, parallel=mode) for name in STATE_PER_VALUE}
    # A rank gets two pieces, which cut a tensor. bitsandbytes would keep one below 4,096 values in fp32.
    treat_as_large(piece_values=5120)
    in_pieces = {name: adam_steps(base, adapter, name, folder / name, parallel=mode) for name in STATE_PER_VALUE}
    sgd = train_steps(engine.load(base, init_adapter=adapter, dtype="fp32", parallel=mode))
    return whole, in_pieces, sgd


@pytest.mark.parametrize("mode", ["fsdp", "zero2"])
def test_pieces_change_neither_the_run_nor_its_checkpoints(base, tmp_path, mode):
    adapter = tiny.write_adapter(base, tmp_path / "adapter", r=5)
    whole, in_pieces, sgd = zip(*run_ranks(2, whole_and_in_pieces, base, adapter, mode, tmp_path), strict=True)
    assert_same_run(sgd, reference_steps(reference.load(base, adapter)))
    for name in STATE_PER_VALUE:
        reference.assert_same(merged(each[name] for each in in_pieces), merged(each[name] for each in whole), 1e-5)
