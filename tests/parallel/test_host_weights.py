"""Streamed weights on several ranks, and groups of micro-batches that share a fetch."""

import logging.handlers
import os
from dataclasses import replace

import pytest
import torch

import engine
from engine.parallel import host_weights
from engine.parallel.ranks import join
from engine.planner.workload import Workload
from engine.training.load import fetch_weights, load_model, model_settings
from engine.training.setup.model_setup import check_setup, plan_model
from engine.weights.store import LayerStore
from tests.support import reference, tiny
from tests.support.layouts import assert_same_run, in_groups, reference_steps, train_steps, with_state_on_host
from tests.support.ranks import run_ranks
from tests.support.runs import ROWS, SETTINGS, adapter_of, metrics_of, stop_after


def stream_and_watch(base, adapter, keys, counts, node_size):
    read = LayerStore.read
    layers_read = []
    LayerStore.read = lambda store, *given: layers_read.append(store._layer) or read(store, *given)
    if node_size:
        # The ranks of the other node are beyond reach, as they would be on another machine.
        own_node = join().gather(os.getpid())[join().rank // node_size * node_size :][:node_size]
        host_weights._File.is_on_this_node = property(lambda file: int(file.path.split("/")[2]) in own_node)
    setup = check_setup(model_settings(base, init_adapter=adapter, dtype="fp32", micro_batch_tokens=20, **keys))
    plan = plan_model(setup, Workload.assumed(40, 8))
    if counts:
        plan = replace(plan, layout=replace(plan.layout, streamed=counts))
    model = load_model(setup, plan, fetch_weights(setup))
    result = train_steps(model, max_grad_norm=0.1)

    # Whoever shares the memory sees this mark.
    first = model.decoder.layers[0]
    model.ranks.wait()
    if model.ranks.rank == 0:
        first.frozen.data[0] = 12345
    model.ranks.wait()
    return result | {"read": layers_read, "shares": first.frozen[0].item() == 12345}


@pytest.mark.parametrize(
    ("name", "keys", "counts", "node_size", "shares", "reads"),
    [
        ("gemma4", {"parallel": "ddp"}, (5, 2, 0), None, [True, True, False], 5 + 3 + 5),
        ("qwen3-moe", {"pipeline_stages": 2}, None, None, [True, False, True, False], 3),
        ("llama", {"parallel": "zero2"}, None, 1, [True, False], 2 * 3),
    ],
    ids=["unlike-gpus", "two-pipelines", "two-nodes"],
)
def test_the_ranks_of_a_node_share_one_copy(zoo, name, keys, counts, node_size, shares, reads):
    keys = keys | {"offload_weights": "all"}
    results = run_ranks(len(shares), stream_and_watch, *zoo(name), keys, counts, node_size, node_size=node_size)
    assert_same_run(results, reference_steps(reference.load(*zoo(name)), max_grad_norm=0.1))
    assert [result["shares"] for result in results] == shares
    assert sum(len(result["read"]) for result in results) == reads


def warnings_of_loading(base, in_own_container):
    if in_own_container:
        host_weights._File.is_on_this_node = property(lambda file: int(file.path.split("/")[2]) == os.getpid())
    records = logging.handlers.BufferingHandler(capacity=100)
    records.setLevel(logging.ERROR)  # all that a command shows of its later ranks
    host_weights.log.addHandler(records)
    engine.load(base, dtype="fp32", parallel="ddp", offload_weights="all")
    return [record.getMessage() for record in records.buffer]


def warnings_in_one_container_and_in_two(base):
    return warnings_of_loading(base, in_own_container=False), warnings_of_loading(base, in_own_container=True)


def test_a_rank_that_needs_a_copy_of_its_own_says_so(base):
    first, (together, (apart,)) = run_ranks(2, warnings_in_one_container_and_in_two, base)
    assert first == ([], [])
    assert together == []
    assert apart.startswith("Rank 1 cannot share the offloaded weights")


def adamw_steps(base, adapter):
    results = []
    for mode in ("fsdp", "zero2"):
        model = engine.load(base, init_adapter=adapter, dtype="fp32", parallel=mode)
        results += [train_steps(with_state_on_host(model), optimizer="adamw")]
    return results


def test_each_ranks_part_of_the_optimizer_state_can_be_on_the_host(base, adapter):
    expected = train_steps(engine.load(base, init_adapter=adapter, dtype="fp32"), optimizer="adamw")
    for results in run_ranks(2, adamw_steps, base, adapter):
        for result in results:
            assert result["losses"] == pytest.approx(expected["losses"], rel=1e-4)
            reference.assert_same(result["weights"][-1], expected["weights"][-1])


def count_gathers(base, adapter, mode):
    """The bytes that a step of eight micro-batches gathers: in groups as planned, and one at a time."""
    model = engine.load(base, init_adapter=adapter, dtype="fp32", parallel=mode, max_length=20, micro_batch_tokens=20)
    rows = [engine.Example(torch.randint(tiny.VOCAB, (20,), generator=torch.manual_seed(row))) for row in range(16)]

    def gathered():
        model.adapters.gradient.zero_()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
            model.forward_backward(rows)
        gathers = [event for event in profile.events() if event.name.startswith("c10d::_allgather_base")]
        return sum(event.input_shapes[0][0] for event in gathers), reference.engine_gradients(model)

    planned = gathered()
    in_groups(model, 1)
    return planned, gathered()


@pytest.mark.parametrize("mode", ["fsdp", "zero3"])
def test_a_group_of_micro_batches_gathers_each_layer_once(base, adapter, mode):
    for (grouped, gradients), (one_at_a_time, expected) in run_ranks(2, count_gathers, base, adapter, mode):
        assert one_at_a_time == 8 * grouped > 0
        reference.assert_same(gradients, expected)


def test_a_run_with_dropout_goes_on_across_streaming_groups_and_shared_rows(zoo, tmp_path):
    config = SETTINGS | {"model": zoo("qwen3.5")[0], "data": tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)}
    engine.train(config | {"output_dir": tmp_path / "unbroken"})
    config |= {"output_dir": tmp_path / "run", "micro_batch_tokens": 12}
    streamed = {"offload_weights": "all"}
    assert "to host memory: the weights of 3 of 3" in stop_after(config | streamed, step=2, ranks=1)
    assert "for each fetch" in stop_after(config | {"parallel": "fsdp", "context_parallel": 2}, step=4, ranks=2)
    assert "context parallel over 2" in stop_after(config | streamed | {"context_parallel": 2}, step=6, ranks=2)
    run_ranks(2, engine.train, config | streamed | {"parallel": "pipeline"})
    reference.assert_same(adapter_of(tmp_path / "run"), adapter_of(tmp_path / "unbroken"))
    for line, unbroken_line in zip(metrics_of(tmp_path / "run"), metrics_of(tmp_path / "unbroken"), strict=True):
        assert line == pytest.approx(unbroken_line, rel=1e-4)
