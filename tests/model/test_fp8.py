"""FP8 changes the numbers, so the bar is PEFT with the same rounding: ours may err twice as much as that."""

import pytest
import torch

import engine
from engine.hardware.profile import CardProfile
from tests.support import reference, tiny
from tests.support.reference import DEVICE, engine_gradients, error

pytestmark = pytest.mark.skipif(DEVICE.type == "cuda" and not CardProfile.detect(DEVICE).fp8, reason="needs FP8")
# On the CPU, the twins stand in for the card.
CARD = {} if DEVICE.type == "cuda" else {"card": CardProfile.named("h100"), "kernels": "torch"}


def round_activations(module, inputs):
    (x,) = inputs
    return x + (reference.decoded(x.detach().flatten(0, 1), "fp8").view_as(x) - x.detach())


def round_gradient(module, inputs, output):
    if output.requires_grad:
        output.register_hook(lambda dy: reference.decoded(dy.flatten(0, 1), "fp8").view_as(dy))


@pytest.mark.parametrize("name", ["llama", "qwen2", "gemma3", "phi3"])
@pytest.mark.parametrize("recompute", ["none", "all"])
def test_gradients(base, adapter, zoo, name, recompute):
    (base, adapter), rows = (base, adapter) if name == "llama" else zoo(name), tiny.make_rows([30, 50, 70])
    model = engine.load(base, init_adapter=adapter, quantize="fp8", dtype="bf16", recompute=recompute, **CARD)
    model.forward_backward(rows)
    plain = reference.load(base, adapter, "fp8", rounded=torch.bfloat16)
    exact = reference.gradients(plain, rows)[1]
    for path, module in plain.named_modules():
        if path.endswith("base_layer"):
            module.register_forward_pre_hook(round_activations)
            module.register_forward_hook(round_gradient)
    theirs, ours = reference.gradients(plain, rows)[1], engine_gradients(model)
    for key in exact:
        assert error(ours[key], exact[key]) <= 2 * error(theirs[key], exact[key]), key
    assert model.plan.ranks[0].memory.weights >= sum(unit.frozen.nbytes for unit in model.decoder.units())


def test_it_is_refused_on_older_cards_and_on_the_generic_path(base, zoo):
    with pytest.raises(engine.InputError, match=r"8\.9 or newer, which rtx3090 lacks"):
        engine.load(base, quantize="fp8", card=CardProfile.named("rtx3090"))
    with pytest.raises(engine.InputError, match="fp8 needs the fused block"):
        engine.load(zoo("gpt2")[0], quantize="fp8", card=CardProfile.named("rtx4090"))
