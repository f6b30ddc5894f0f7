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


@every_version
def test_scales_bring_each_tokens_product_within_fp16(kind, dtype):
    def formula(gate_up, grad):
        exact = gate_up.to(torch.promote_types(gate_up.dtype, torch.float32), copy=True).requires_grad_()
        gate, up = exact.chunk(2, dim=1)
        out = ACT2FN["gelu_pytorch_tanh"](gate).to(gate_up.dtype).to(up.dtype) * up * scales[:, None]
        results = out, torch.autograd.grad(out, exact, grad.to(out.dtype))[0], out
        return [result.to(gate_up.dtype) for result in results]

    gate_up = random(11, 2 * 1100, dtype=dtype, scale=300)
    gate_up[0] /= 1000
    grad = random(11, 1100, dtype=dtype)
    glu = kernels(kind).glu
    out = poisoned(11, 1100, dtype)
    d_gate_up = inset(gate_up)
    out_again = inset(grad)
    scales = glu.scales(*inset(gate_up).chunk(2, dim=1), gelu=True)
    glu.forward(*inset(gate_up).chunk(2, dim=1), out, True, scales)
    glu.backward(*d_gate_up.chunk(2, dim=1), out_again, True, True, scales)
    assert scales[0] == 1
    assert (16 / scales[1:] > torch.finfo(torch.float16).max).all()
    assert out[1:].abs().amax(1).tolist() == pytest.approx([16] * 10, rel=0.02)
    assert_accurate([out, d_gate_up, out_again], formula, gate_up, grad)
