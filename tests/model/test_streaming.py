"""Weights and optimizer state in host memory, in one process. tests/parallel/test_host_weights.py has several."""

import gc
import os
from contextlib import contextmanager

import pytest
import torch

import engine
from engine.hardware import pinning
from engine.hardware.pinning import HostMemory
from engine.model.streaming import DoubleBuffer, streamed_layers
from engine.training import flat_optimizer
from tests.support import reference, tiny
from tests.support.layouts import BATCHES, assert_same_run, in_groups, reference_steps, train_steps, with_state_on_host

ROWS = tiny.make_rows([1, 3, 9, 27, 14, 6])


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    base = tiny.write_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=7)
    return base, tiny.write_adapter(base, tmp_path_factory.mktemp("adapter"))


def load(base, adapter, **keys):
    return engine.load(base, **{"init_adapter": adapter, "dtype": "fp32", "micro_batch_tokens": 20} | keys)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("llama", {"offload_weights": 2, "recompute": "offload"}),
        ("qwen3", {"quantize": "nf4", "recompute": 1}),
        ("gemma4", {"offload_weights": 4, "recompute": 3}),
        ("qwen3-moe", {"quantize": "nf4"}),
        ("gpt-oss", {}),
        ("gpt2", {"recompute": 2}),
    ],
    ids=str,
)
def test_three_steps_equal_transformers(zoo, name, keys):
    model = load(*zoo(name), **{"offload_weights": "all"} | keys)
    expected = reference_steps(reference.load(*zoo(name), keys.get("quantize", "none")), max_grad_norm=0.1)
    assert_same_run([train_steps(model, max_grad_norm=0.1)], expected)


def test_streamed_weights_are_on_the_host_and_never_written(deep):
    model = load(*deep, offload_weights=4, add_tokens=["<new>"])
    streamed = [unit for unit in model.decoder.units() if unit.copy_in]
    assert streamed == [*model.decoder.embeddings, *model.decoder.layers[::2]]
    assert all(unit.frozen.is_cpu for unit in streamed)
    before = [unit.frozen.view(torch.uint8).clone() for unit in streamed]
    train_steps(model)
    assert all(torch.equal(unit.frozen.view(torch.uint8), old) for unit, old in zip(streamed, before, strict=True))


@pytest.mark.parametrize("layers", [range(7), range(20, 68), range(80)])
def test_a_larger_count_adds_layers_and_keeps_them_spread(layers):
    for count in range(1, len(layers)):
        chosen = streamed_layers(layers, count)
        assert set(chosen) < set(streamed_layers(layers, count + 1))
        gaps = [later - earlier for earlier, later in zip(chosen, [*chosen[1:], layers.stop], strict=True)]
        assert max(gaps) <= 2 * len(layers) / count


@pytest.mark.parametrize(("group", "passes"), [(1, 4), (4, 1)])
def test_each_copy_starts_a_layer_ahead_and_serves_a_whole_group(deep, group, passes, monkeypatch):
    events = []
    fetch = DoubleBuffer.fetch
    copying = DoubleBuffer.copying
    wait = DoubleBuffer.wait
    monkeypatch.setattr(DoubleBuffer, "fetch", lambda *given: (fetch(*given), events.append("use"))[0])
    monkeypatch.setattr(DoubleBuffer, "copying", lambda buffers: events.append("copy") or copying(buffers))
    monkeypatch.setattr(DoubleBuffer, "wait", lambda buffers: events.append("wait") or wait(buffers))
    model = in_groups(load(*deep, offload_weights="all"), group)
    rows = [engine.Example([5] * 20)] * 4
    model.forward_backward(rows)
    events.clear()
    model.forward_backward(rows)
    # The first two layers of each direction are still in their buffers.
    one_way = ["wait", "use", *["wait", "copy", "use"] * 5, "wait", "use"]
    assert events == one_way * 2 * passes


@pytest.mark.gpu
@pytest.mark.parametrize("late", ["copies", "compute"])
def test_copies_and_compute_wait_for_each_other(deep, late, monkeypatch):
    copying = DoubleBuffer.copying
    fetch = DoubleBuffer.fetch

    @contextmanager
    def late_copying(buffers):
        with copying(buffers):
            torch.cuda._sleep(10**8)
            yield

    if late == "copies":
        monkeypatch.setattr(DoubleBuffer, "copying", late_copying)
    else:
        monkeypatch.setattr(DoubleBuffer, "fetch", lambda *given: (fetch(*given), torch.cuda._sleep(10**8))[0])
    model = load(*deep, offload_weights="all", micro_batch_tokens=128)
    assert all(unit.frozen.is_pinned() for unit in model.decoder.units())
    model.forward_backward(ROWS)
    reference.assert_same(reference.engine_gradients(model), reference.gradients(reference.load(*deep), ROWS)[1])


def test_pinning_that_fails_on_the_third_unit(deep, monkeypatch, caplog):
    calls = []
    released = []
    start = HostMemory.__init__

    def register_twice(device, address, size):
        calls.append(address)
        if len(calls) >= 3:
            raise RuntimeError("out of memory")

    monkeypatch.setattr(pinning, "_register", register_twice)
    monkeypatch.setattr(pinning, "_unregister", lambda device, address, mapping: released.append(address))
    monkeypatch.setattr(HostMemory, "__init__", lambda *given: start(*given) or setattr(given[0], "pins", True))
    model = load(*deep, offload_weights="all")
    model.forward_backward(ROWS)
    reference.assert_same(reference.engine_gradients(model), reference.gradients(reference.load(*deep), ROWS)[1])
    (warning,) = [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]
    assert "out of memory" in warning
    assert "pageable" in warning
    assert (len(calls), released) == (3, [])
    del model
    gc.collect()
    assert sorted(released) == sorted(calls[:2])


@pytest.mark.gpu
def test_a_refusal_by_cuda_does_not_reach_the_next_kernel(monkeypatch):
    register = pinning._register
    monkeypatch.setattr(pinning, "_register", lambda device, address, size: register(device, 0, size))
    memory = HostMemory(reference.DEVICE, "a test")
    values = memory.allocate(4096).fill_(1)
    assert not memory.pins
    assert values.cuda().sum().item() == 4096


def test_the_host_memory_goes_with_the_model(deep):
    def files_in_memory():
        gc.collect()
        paths = [os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")]
        return sum("lorafleet-" in path for path in paths)

    before = files_in_memory()
    model = load(*deep, offload_weights="all")
    assert files_in_memory() > before
    del model
    assert files_in_memory() == before


@pytest.mark.parametrize("optimizer", ["adamw", "adamw_8bit"])
def test_optimizer_state_on_the_host_gives_the_same_run_and_checkpoint(base, adapter, optimizer, tmp_path, monkeypatch):
    monkeypatch.setattr(flat_optimizer, "PIECE_VALUES", 4096)

    def start(on_host):
        model = load(base, adapter)
        if on_host:
            with_state_on_host(model)
        return model, engine.Optimizer(model, 1e-2, optimizer=optimizer)

    def step(model, optimizer, batch):
        model.forward_backward(batch)
        optimizer.step()

    resident = start(on_host=False)
    for batch in BATCHES:
        step(*resident, batch)
    stopped = start(on_host=True)
    addresses = [each.values.data_ptr() for each in stopped[1].local_slices()]
    step(*stopped, BATCHES[0])
    assert all(each.values.is_cpu for each in stopped[1].local_slices())
    assert [each.values.data_ptr() for each in stopped[1].local_slices()] == addresses
    engine.save_checkpoint(tmp_path, *stopped)
    resumed = start(on_host=True)
    engine.load_checkpoint(tmp_path, *resumed)
    for batch in BATCHES[1:]:
        step(*resumed, batch)
    reference.assert_same(reference.engine_weights(resumed[0]), reference.engine_weights(resident[0]))
