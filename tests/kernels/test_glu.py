import pytest
import torch

from tests.support.kernels import assert_accurate, every_version, inset, kernels, poisoned, random


def formula(gate_up, grad):
    gate_up = gate_up.clone().requires_grad_()
    gate, up = gate_up.chunk(2, dim=1)
    out = torch.nn.functional.silu(gate) * up
    return out, torch.autograd.grad(out, gate_up, grad)[0], out


@every_version
@pytest.mark.parametrize("width", [72, 2304])
def test_forward_and_backward(kind, dtype, width):
    gate_up, grad = random(11, 2 * width, dtype=dtype, scale=3), random(11, width, dtype=dtype)
    out, d_gate_up, out_again = poisoned(11, width, dtype), inset(gate_up), inset(grad)
    kernels(kind).glu.forward(inset(gate_up), out)
    kernels(kind).glu.backward(d_gate_up, out_again)
    assert_accurate([out, d_gate_up, out_again], formula, gate_up, grad)
