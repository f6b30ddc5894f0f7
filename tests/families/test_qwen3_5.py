"""What DeltaNet's state and its small values could break. test_families.py has what all families must do."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import engine
from engine.hardware.profile import GpuProfile
from tests.support import reference, tiny
from tests.support.layouts import merged
from tests.support.other_gpu import load_as
from tests.support.ranks import run_ranks
from tests.support.reference import assert_same, engine_gradients

# They span chunks of the delta rule, and start in the middle of one.
ROWS = tiny.make_rows([3, 140, 9, 70])


def with_weights(base, folder, change):
    shutil.copytree(base, folder)
    weights = load_file(folder / "model.safetensors")
    save_file({name: change(name, values) for name, values in weights.items()}, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def remembering(zoo, tmp_path_factory):
    """In a random model, the state is forgotten within a few tokens."""
    base, adapter = zoo("qwen3.5-with-images")
    folder = tmp_path_factory.mktemp("remembering") / "base"
    return with_weights(base, folder, lambda name, values: values - 4 if "A_log" in name else values), adapter


@pytest.fixture(scope="module")
def expected(remembering):
    return reference.gradients(reference.load(*remembering), ROWS)


def gradients(model, mode, policies):
    results = []
    for recompute in policies:
        loaded = engine.load(model[0], init_adapter=model[1], dtype="fp32", parallel=mode, recompute=recompute)
        results.append((loaded.forward_backward(ROWS).item(), engine_gradients(loaded)))
    return results


@pytest.mark.parametrize(("mode", "ranks"), [("auto", 1), ("fsdp", 2), ("zero3", 2), ("pipeline", 3)])
def test_long_memory_in_each_mode(remembering, expected, mode, ranks):
    policies = ["none", "all", "offload"] if ranks == 1 else ["none", "all"]
    for by_rank in zip(*run_ranks(ranks, gradients, remembering, mode, policies), strict=True):
        assert [loss for loss, _ in by_rank] == pytest.approx([expected[0]] * ranks, rel=1e-5)
        assert_same(merged(its_gradients for _, its_gradients in by_rank), expected[1])


def test_changing_one_packed_row_moves_no_other(remembering):
    model = engine.load(remembering[0], init_adapter=remembering[1], dtype="fp32")
    changed = engine.Example((ROWS[1].input_ids + 1) % tiny.VOCAB, ROWS[1].labels)
    before = model.logprobs(ROWS)
    after = model.logprobs([ROWS[0], changed, *ROWS[2:]])
    assert [torch.equal(*pair) for pair in zip(before, after, strict=True)] == [True, False, True, True]


@pytest.mark.parametrize("quantize", ["nf4", "int8"])
def test_quantized(zoo, quantize):
    base, adapter = zoo("qwen3.5")
    model = engine.load(base, init_adapter=adapter, dtype="fp32", quantize=quantize)
    model.forward_backward(ROWS)
    assert_same(engine_gradients(model), reference.gradients(reference.load(base, adapter, quantize), ROWS)[1])


@pytest.mark.parametrize(
    "factors",
    [
        # The delta rule's output is small, so the norm after it magnifies its gradient.
        {"conv1d": 1e-2, "out_proj": 300},
        # The convolution's output is large.
        {"in_proj_qkv": 300, "conv1d": 1e3},
    ],
    ids=["backward", "forward"],
)
def test_what_overflows_plain_fp16_trains_on_fp16_weights(zoo, factors, tmp_path):
    def scaled(name, values):
        return values * next((factor for part, factor in factors.items() if part in name), 1)

    base = with_weights(zoo("qwen3.5")[0], tmp_path / "base", scaled)
    adapter = zoo("qwen3.5")[1]
    gpu = GpuProfile.named("t4")
    gpu = gpu if torch.cuda.is_available() else replace(gpu, triton_kernels=frozenset())
    model = load_as(gpu, base, init_adapter=adapter, max_length=256)
    assert model.dtype == torch.float16
    model.forward_backward(ROWS)
    exact = reference.gradients(reference.load(base, adapter), ROWS)[1]
    assert_same(engine_gradients(model), exact, 5e-2)

    plain = reference.load(base, adapter).half()
    # Our own loss scale multiplies the summed loss by 32.
    (reference.loss(plain, ROWS) * 32 * sum(row.target_count for row in ROWS)).backward()
    in_layers = [parameter.grad for name, parameter in reference.parameters(plain).items() if "mlp" in name]
    assert not all(gradient.isfinite().all() for gradient in in_layers)
