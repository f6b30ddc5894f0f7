import os
import sys

import pytest
import torch

import engine
from engine.hardware.profile import GIB, GpuProfile
from engine.kernels.selftest import results as selftest_results
from tests.support import reference, tiny
from tests.support.other_gpu import load_as

GPU = GpuProfile.named("rtx3090")
# The real self-test, over kernels that fail as they do on old GPUs.
BROKEN = """
import os, sys
from engine.kernels import TritonGlu, TritonRope
from engine.kernels.selftest import compare
TritonGlu.forward = lambda self, gate, up, out, **_: out.zero_()
TritonRope.forward = lambda *_, **__: print("LLVM ERROR: Cannot select", file=sys.stderr, flush=True) or os.abort()
compare.main(sys.argv[1:])
"""
PRETENDING = """
import sys
with open({log!r}, "a") as log:
    print(*sys.argv[5:], file=log)
print("@selftest ready")
for name in sys.argv[5:]:
    if name in "bd":
        sys.exit(3 if name == "b" else 4)
    print("@selftest passed")
"""


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def use_child(monkeypatch, code):
    monkeypatch.setattr(selftest_results, "_CHILD", [sys.executable, "-c", code])


@pytest.mark.slow
def test_kernels_that_are_wrong_or_abort_fall_back_and_the_result_is_cached(base, adapter, monkeypatch, caplog):
    use_child(monkeypatch, BROKEN)
    model = load_as(GPU, base, init_adapter=adapter, dtype="fp32")
    rows = tiny.make_rows([4])
    assert model.kernels.in_triton == GPU.triton_kernels - {"glu", "rope", "delta_rule"}
    assert "glu failed: its results are wrong" in caplog.text
    assert "rope failed: it ended the process (Aborted: LLVM ERROR: Cannot select)" in caplog.text
    model.forward_backward(rows)
    reference.assert_same(
        reference.engine_gradients(model), reference.gradients(reference.load(base, adapter), rows)[1]
    )

    use_child(monkeypatch, "print('@selftest ready'); print('@selftest passed')")
    with pytest.raises(engine.InputError, match=r"kernels: triton, but on rank 0 \(rtx3090\): the self-test of glu"):
        load_as(GPU, base, dtype="fp32", kernels="triton")
    assert selftest_results.failed_kernels(["glu"], GPU, reference.DEVICE, torch.float32, again=True) == {}


@pytest.mark.parametrize(("gib", "shares"), [(24, ["a d", "b e", "c", "e"]), (3, ["a b c d e", "c d e", "e"])])
def test_children_share_the_kernels_where_there_is_room_and_each_kernel_gets_its_result(
    gib, shares, tmp_path, monkeypatch
):
    use_child(monkeypatch, PRETENDING.format(log=str(tmp_path / "shares")))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    monkeypatch.setattr(selftest_results, "available_memory", lambda: 64 * GIB)
    failed = selftest_results.failed_kernels("abcde", GPU.limited_to(gib), reference.DEVICE, torch.float16)
    assert failed == {"b": "it ended the process (status 3)", "d": "it ended the process (status 4)"}
    assert sorted((tmp_path / "shares").read_text().splitlines()) == sorted(shares)


def test_a_damaged_or_unwritable_cache_only_costs_time(tmp_path, monkeypatch):
    def failed(said):
        use_child(monkeypatch, f"print('@selftest ready'); print('@selftest {said}')")
        return selftest_results.failed_kernels(["glu"], GPU, reference.DEVICE, torch.float16)

    assert failed("CUDA out of memory") == {"glu": "CUDA out of memory"}
    assert failed("passed") == failed("not asked") == {}
    (cached,) = tmp_path.glob("lorafleet/*.json")
    cached.write_bytes(b"\xff{")
    assert failed("first") == failed("not asked") == {"glu": "first"}
    monkeypatch.setenv("XDG_CACHE_HOME", str(cached))
    assert [failed("one"), failed("two")] == [{"glu": "one"}, {"glu": "two"}]


def test_a_child_that_cannot_use_the_gpu_says_nothing_about_the_kernels(base, monkeypatch, caplog):
    use_child(monkeypatch, "raise SystemExit('CUDA-capable device is busy')")
    assert load_as(GPU, base, dtype="fp32").kernels.in_triton == GPU.triton_kernels - {"delta_rule"}
    assert "go untested" in caplog.text
    assert "device is busy" in caplog.text
