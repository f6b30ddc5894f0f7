import pytest
import torch
from transformers.activations import ACT2FN

from tests.support.kernels import assert_accurate, every_version, inset, kernels, poisoned, random


@every_version
@pytest.mark.parametrize(("width", "gelu", "remake"), [(72, False, True), (2304, False, False), (1100, True, True)])
def test_forward_and_backward(kind, dtype, width, gelu, remake):
    def formula(gate_up, grad):
        gate_up = gate_up.clone().requires_grad_()
        gate, up = gate_up.chunk(2, dim=1)
        out = ACT2FN["gelu_pytorch_tanh" if gelu else "silu"](gate) * up
        return out, torch.autograd.grad(out, gate_up, grad)[0], out if remake else grad

    gate_up = random(11, 2 * width, dtype=dtype, scale=3)
    grad = random(11, width, dtype=dtype)
    out = poisoned(11, width, dtype)
    d_gate_up = inset(gate_up)
    out_again = inset(grad)
    kernels(kind).glu.forward(*inset(gate_up).chunk(2, dim=1), out, gelu)
    kernels(kind).glu.backward(*d_gate_up.chunk(2, dim=1), out_again, gelu, remake)
    assert_accurate([out, d_gate_up, out_again], formula, gate_up, grad)
