"""FP8 changes the numbers, so the bar is PEFT with the same rounding: ours may err twice as much as that."""

from collections import ChainMap

import pytest
import torch

import engine
from engine.hardware.profile import GpuProfile
from tests.support import reference, tiny
from tests.support.other_gpu import load_as
from tests.support.ranks import run_ranks
from tests.support.reference import DEVICE, engine_gradients, error
from tests.support.zoo import FUSED

pytestmark = pytest.mark.skipif(DEVICE.type == "cuda" and not GpuProfile.detect(DEVICE).fp8, reason="needs FP8")
# Whether a value rounds up or down is chance, and in one batch a few of them can double a small tensor's error.
BATCHES = [tiny.make_rows([30, 50, 70], seed) for seed in range(4)]
# On the CPU, the PyTorch references stand in for the GPU.
GPU = None if DEVICE.type == "cuda" else GpuProfile.named("h100")
KERNELS = "auto" if DEVICE.type == "cuda" else "torch"


def round_activations(module, inputs):
    (x,) = inputs
    return x + (reference.decoded(x.detach().flatten(0, 1), "fp8").view_as(x) - x.detach())


def round_gradient(module, inputs, output):
    if output.requires_grad:
        output.register_hook(lambda dy: reference.decoded(dy.flatten(0, 1), "fp8").view_as(dy))


def gradients(base, adapter, settings):
    model = load_as(GPU, base, init_adapter=adapter, quantize="fp8", dtype="bf16", kernels=KERNELS, **settings)
    found = []
    for rows in BATCHES:
        model.trainable.clear_gradient()
        model.forward_backward(rows)
        found.append(engine_gradients(model))
    return found


@pytest.mark.parametrize(
    ("name", "ranks", "settings"),
    [
        *((name, 1, {"recompute": 1}) for name in ("llama", "qwen2", "gemma3", "gemma4", "phi3")),
        *(
            pytest.param("llama", 2, {"parallel": mode}, marks=pytest.mark.gpu)
            for mode in ("fsdp", "zero3", "pipeline")
        ),
    ],
    ids=str,
)
def test_gradients(zoo, name, ranks, settings):
    assert_gradients_are_accurate(*zoo(name), ranks, settings)


def test_deltanets_gradients(tmp_path):
    # FP8 needs rows in multiples of 16, and each value head adds two.
    base = tiny.write_model(tmp_path / "base", **FUSED["qwen3.5"] | {"linear_num_value_heads": 8})
    assert_gradients_are_accurate(base, tiny.write_adapter(base, tmp_path / "adapter"), 1, {"recompute": 1})


def assert_gradients_are_accurate(base, adapter, ranks, settings):
    found = run_ranks(ranks, gradients, base, adapter, settings) if ranks > 1 else [gradients(base, adapter, settings)]
    ours = [ChainMap(*of_ranks) for of_ranks in zip(*found, strict=True)]
    plain = reference.load(base, adapter, "fp8", rounded=torch.bfloat16)
    exact = [reference.gradients(plain, rows)[1] for rows in BATCHES]
    for path, module in plain.named_modules():
        if path.endswith("base_layer"):
            module.register_forward_pre_hook(round_activations)
            module.register_forward_hook(round_gradient)
    theirs = [reference.gradients(plain, rows)[1] for rows in BATCHES]

    def summed_error(results, key):
        return sum(error(got[key], wanted[key]) for got, wanted in zip(results, exact, strict=True))

    for key in exact[0]:
        assert summed_error(ours, key) <= 2 * summed_error(theirs, key), key


def test_the_plan_has_the_weights_in_8_bits(base):
    model, dense = (
        load_as(GPU, base, quantize=quantize, dtype="bf16", kernels=KERNELS) for quantize in ("fp8", "none")
    )
    held = sum(unit.frozen.nbytes for unit in model.decoder.units())
    assert held <= model.plan.ranks[0].memory.weights < min(1.05 * held, 0.6 * dense.plan.ranks[0].memory.weights)


def test_it_is_refused_on_older_gpus_and_on_the_generic_path(base, zoo):
    with pytest.raises(engine.InputError, match=r"8\.9 or newer, which rtx3090 lacks"):
        load_as(GpuProfile.named("rtx3090"), base, quantize="fp8")
    with pytest.raises(engine.InputError, match="fp8 needs the fused layers"):
        load_as(GpuProfile.named("rtx4090"), zoo("gpt2")[0], quantize="fp8")
