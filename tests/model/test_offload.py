import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import engine
from engine.model.offload import PAGE_BYTES, HostPool
from tests.support import reference, tiny

ROWS = tiny.make_rows()


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    base = tiny.write_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=6)
    adapter = tiny.write_adapter(base, tmp_path_factory.mktemp("adapter"))
    return base, adapter, reference.gradients(reference.load(base, adapter), ROWS)[1]


def load(deep, **settings):
    return engine.load(deep[0], init_adapter=deep[1], dtype="fp32", recompute="offload", **settings)


def inputs_let_go(model, rows):
    """Trains on the rows, and says which layers' inputs were gone from the device by the end of forward."""
    inputs = []
    gone = []
    hooks = [
        layer.register_forward_pre_hook(lambda _, given: inputs.append(StorageWeakRef(given[0].untyped_storage())))
        for layer in model.decoder.layers
    ]
    hooks.append(model.decoder.register_forward_hook(lambda *_: gone.extend(each.expired() for each in inputs)))
    model.forward_backward(rows)
    for hook in hooks:
        hook.remove()
    return gone


@pytest.mark.parametrize(("pages", "offloaded"), [(100, 5), (2.5, 2), (0, 0)])
def test_the_pool_is_bounded_by_host_memory_and_reused(deep, pages, offloaded):
    model = load(deep, host_memory=pages * PAGE_BYTES / 2**30)
    before = [page.data_ptr() for page in model.decoder.pool.pages]
    assert len(before) == offloaded
    for _ in range(2):
        model.adapters.gradient.zero_()
        assert inputs_let_go(model, ROWS) == [1 <= layer <= offloaded for layer in range(6)]
        reference.assert_same(reference.engine_gradients(model), deep[2])
    assert [page.data_ptr() for page in model.decoder.pool.pages] == before


def test_the_pool_is_bounded_by_what_the_host_has(deep, monkeypatch):
    set_aside = 2**30 + load(deep).plan.job.checkpoint_bytes
    monkeypatch.setattr("engine.training.setup.cluster.available_memory", lambda: set_aside + 3 * PAGE_BYTES)
    assert len(load(deep, host_memory=50).decoder.pool.pages) == 3


def test_what_a_full_pool_cannot_take_stays_on_the_gpu(deep):
    model = load(deep)
    del model.decoder.pool.free[3:]
    assert inputs_let_go(model, ROWS) == [False, True, True, True, False, False]
    reference.assert_same(reference.engine_gradients(model), deep[2])


def test_a_tensor_of_several_pages_comes_back_whole():
    pool = HostPool(reference.DEVICE)
    pool.reserve(6 * PAGE_BYTES)
    tensors = [torch.randn(PAGE_BYTES // 7, 8, device=reference.DEVICE).half() for _ in range(2)]
    parked = [pool.offload(tensor) for tensor in tensors]
    assert pool.offload(tensors[0]) is None
    assert all(torch.equal(each.fetch(), tensor) for each, tensor in zip(parked, tensors, strict=True))
    assert len(pool.free) == 6


def test_pinning_that_fails_on_the_third_call(deep, monkeypatch, caplog):
    empty = torch.empty
    start = HostPool.__init__
    calls = []

    def pin_twice(*shape, pin_memory=False, **options):
        calls.extend([shape] * pin_memory)
        if pin_memory and len(calls) >= 3:
            raise RuntimeError("CUDA error: invalid argument")
        return empty(*shape, pin_memory=pin_memory and torch.cuda.is_available(), **options)

    monkeypatch.setattr(torch, "empty", pin_twice)
    monkeypatch.setattr(HostPool, "__init__", lambda pool, device: start(pool, device) or setattr(pool, "pinned", True))
    model = load(deep)
    assert inputs_let_go(model, ROWS) == [False] + [True] * 5
    reference.assert_same(reference.engine_gradients(model), deep[2])
    assert len(calls) == 3
    (warning,) = [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]
    assert "invalid argument" in warning
    assert "pageable" in warning


@pytest.mark.gpu
def test_copies_that_outlast_their_layer_are_waited_for(deep):
    model = load(deep)
    assert all(page.is_pinned() for page in model.decoder.pool.pages)
    copying = model.decoder.pool.copying

    def late_copying():
        with torch.cuda.stream(model.decoder.pool.stream):
            torch.cuda._sleep(10**8)
        return copying()

    model.decoder.pool.copying = late_copying
    model.forward_backward(ROWS)
    reference.assert_same(reference.engine_gradients(model), deep[2])
