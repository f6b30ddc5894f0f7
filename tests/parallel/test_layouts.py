"""How a model is laid out over ranks: loading, nodes, prefetching, stages, and what is refused."""

import ctypes
import importlib.util
import os
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import engine
from benchmarks.traffic import gathers_issued_ahead
from engine.config.schema import ModelSettings, check
from engine.planner.search import best_plan
from engine.planner.workload import Workload
from engine.training.load import fetch_weights, load_model
from engine.training.setup.model_setup import check_setup, plan_model
from engine.weights.base import BaseWeights
from engine.weights.store import LayerStore
from tests.support import reference, tiny
from tests.support.layouts import BATCHES, assert_same_run, merged, reference_steps, train_steps
from tests.support.ranks import run_ranks

_M_MMAP_THRESHOLD = -3


@pytest.fixture(scope="module")
def many_files(tmp_path_factory):
    shape = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 12}
    return tiny.write_model(tmp_path_factory.mktemp("large"), shard_size="20MB", **shape)


def memory(field):
    """A size from /proc/self/status, in bytes."""
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def load_and_watch(small, large, mode):
    # Freed blocks go back to the system, so that the resident size tells what is held.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 16)
    engine.load(small, parallel=mode, dtype="fp32")
    names_read = set()
    read = BaseWeights.read

    def recording_read(weights, name):
        names_read.add(name)
        return read(weights, name)

    sent = []
    broadcast = torch.distributed.broadcast

    def broadcast_and_keep(*arguments, **options):
        """The backend's thread drops its references to sent tensors at some later time. This one never does."""
        sent.append(arguments)  # DeepSpeed's own calls have only keywords
        return broadcast(*arguments, **options)

    BaseWeights.read = recording_read
    torch.distributed.broadcast = broadcast_and_keep
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak, VmHWM
    before = memory("VmRSS")
    model = engine.load(large, parallel=mode, dtype="fp32", lora=engine.Lora(r=1, target_modules="q_proj"))
    return {
        "host": memory("VmHWM") - before,
        "gpu": torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0,
        "layer": model.decoder.layers[0].layout.bytes,
        "layers_read": {int(number) for name in names_read for number in re.findall(r"layers\.(\d+)", name)},
    }


@pytest.mark.parametrize("mode", ["fsdp", "zero3", "pipeline"])
def test_a_rank_reads_its_share_and_holds_one_layer_more(base, many_files, mode):
    results = run_ranks(3, load_and_watch, base, many_files, mode)
    assert sorted(layer for result in results for layer in result["layers_read"]) == list(range(12))
    for result in results:
        assert len(result["layers_read"]) == 4
        # Beyond the share of four layers and the one being read: one mapped tensor, the embedding, the LM head
        # and the adapters.
        assert max(result["host"], result["gpu"]) < (4 + 1 + 0.75) * result["layer"]


def on_two_nodes(base, adapter, tight):
    settings = check(ModelSettings, {"model": base, "init_adapter": adapter, "dtype": "fp32", "parallel": "fsdp"})
    setup = check_setup(settings)
    workload = Workload.assumed(40, 8)
    if tight:
        job = plan_model(setup, workload).job
        least = best_plan(replace(job, found=tuple(replace(gpu, memory=0) for gpu in job.found))).shortfall
        gpus = tuple(replace(gpu, memory=least) for gpu in job.found)
        setup = replace(setup, cluster=replace(setup.cluster, gpus=gpus))
    model = load_model(setup, plan_model(setup, workload), fetch_weights(setup))
    return train_steps(model) | {"shard_ranks": model.decoder.layers[0].frozen.device_mesh.mesh.tolist()}


@pytest.mark.parametrize(("tight", "groups"), [(False, [[0, 1], [2, 3]]), (True, [[0, 1, 2, 3]] * 2)])
def test_fsdp_shards_inside_a_node_when_the_model_fits_one(base, adapter, tight, groups):
    results = run_ranks(4, on_two_nodes, base, adapter, tight, node_size=2)
    assert [result["shard_ranks"] for result in results[::2]] == groups
    assert_same_run(results, reference_steps(reference.load(base, adapter)))


def profile_gathers(base):
    model = engine.load(base, parallel="fsdp")
    return gathers_issued_ahead(lambda: model.forward_backward(BATCHES[0]), layers=3)


def test_fsdp_gathers_a_layer_ahead(base):
    assert run_ranks(2, profile_gathers, base) == [(4, 4)] * 2


def gather_every_byte_pattern(base, mode):
    """Frozen bytes pose as fp32, so signalling NaNs and denormals must arrive unchanged."""
    patterns = torch.arange(1 << 16, dtype=torch.int32)
    patterns = torch.cat([patterns << 16 | 1, patterns]).to(reference.DEVICE)

    def read(store, base, buffer):
        buffer.data.view(torch.int32)[: len(patterns)] = patterns

    LayerStore.read = read
    seen = []
    model = engine.load(base, parallel=mode, dtype="fp32", lora=engine.Lora(target_modules="lm_head"))
    for layer in model.decoder.layers:
        layer.register_forward_pre_hook(
            lambda b, _: seen.append(b.frozen.data.view(torch.int32)[: len(patterns)].clone())
        )
    model.logprobs(BATCHES[0])
    return len(seen) == 3 and all(torch.equal(found, patterns) for found in seen)


@pytest.mark.parametrize("mode", ["fsdp", "zero3"])
def test_sharding_keeps_every_byte_pattern(tmp_path, mode):
    assert all(run_ranks(3, gather_every_byte_pattern, tiny.write_model(tmp_path, intermediate_size=768), mode))


def many_micro_batches(base, adapter, rows):
    model = engine.load(base, init_adapter=adapter, dtype="fp32", parallel="pipeline", micro_batch_tokens=1)
    model.forward_backward(rows)
    return reference.engine_gradients(model)


def test_a_pipeline_takes_many_micro_batches_of_any_lengths(base, adapter):
    rows = tiny.make_rows([1 + number * 7 % 23 for number in range(35)])
    gradients = merged(run_ranks(2, many_micro_batches, base, adapter, rows))
    reference.assert_same(gradients, reference.gradients(reference.load(base, adapter), rows)[1])


@pytest.mark.parametrize("mode", ["fsdp", "zero1", "zero3", "pipeline"])
def test_a_mode_can_be_forced_on_one_rank_without_a_launcher(base, adapter, mode):
    results = run_ranks(1, steps_in, base, adapter, mode)
    assert_same_run(results, reference_steps(reference.load(base, adapter)))


def steps_in(base, adapter, mode):
    for variable in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        del os.environ[variable]
    return train_steps(engine.load(base, init_adapter=adapter, dtype="fp32", parallel=mode))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"parallel": "pipeline", "pipeline_stages": 4}, "only 3 layers. Set pipeline_stages to 1"),
        ({"parallel": "pipeline", "pipeline_stages": 2}, "the rank count is 1. Set pipeline_stages to 1"),
        ({"parallel": "fsdp", "pipeline_stages": 1}, "use parallel: pipeline"),
        ({"parallel": "zero2"}, r'needs the package deepspeed. Run pip install "\.\[deepspeed\]"'),
    ],
)
def test_impossible_layouts_are_refused_before_weights_load(base, monkeypatch, settings, message):
    find_spec = importlib.util.find_spec

    def find_all_but_deepspeed(name, package=None):
        return None if name == "deepspeed" else find_spec(name, package)

    monkeypatch.setattr(importlib.util, "find_spec", find_all_but_deepspeed)
    monkeypatch.setattr(BaseWeights, "__init__", lambda *_: pytest.fail("opened the weights"))
    with pytest.raises(engine.InputError, match=message):
        engine.load(base, **settings)
