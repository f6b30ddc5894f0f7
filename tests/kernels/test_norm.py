import pytest
import torch

from tests.support.kernels import assert_accurate, every_version, inset, kernels, poisoned, random


@every_version
@pytest.mark.parametrize("width", [72, 4096])
@pytest.mark.parametrize("residual", [False, True])
def test_forward_and_backward(kind, dtype, width, residual):
    def formula(x, delta, grad, skip, weight):
        total = (x + delta if residual else x.clone()).requires_grad_()
        exact = total.to(torch.promote_types(total.dtype, torch.float32))
        out = weight * (exact * torch.rsqrt(exact.square().mean(1, keepdim=True) + 1e-2)).to(total.dtype)
        (dx,) = torch.autograd.grad(out, total, grad)
        return out, dx + skip if residual else dx

    x, delta, grad, skip = (random(19, width, dtype=dtype) for _ in range(4))
    weight = random(width, dtype=dtype)
    norm = kernels(kind).norm
    out = poisoned(19, width, dtype)
    dx = poisoned(19, width, dtype)
    total = inset(delta if residual else x)
    copy = total.contiguous()
    if residual:
        rstd = norm.forward(inset(x), weight, 1e-2, out, total, copy)
    else:
        rstd = norm.forward(inset(x), weight, 1e-2, out)
    assert torch.equal(copy, total)
    norm.backward(inset(grad), total, weight, rstd, dx, skip=inset(skip) if residual else None)
    assert_accurate([out, dx], formula, x, delta, grad, skip, weight)


@every_version
@pytest.mark.parametrize("is_plain", [True, False], ids=["plain", "with a factor and scales"])
def test_adding_the_result_to_the_stream(kind, dtype, is_plain):
    factor = None if is_plain else random(1, dtype=torch.float32)
    # Powers of two, which change no rounding.
    scales = None if is_plain else 2 ** -random(19, dtype=torch.float32).abs().ceil()

    def formula(y, stream, grad, weight):
        y = y.clone().requires_grad_()
        stream = stream.clone().requires_grad_()
        exact = y.to(torch.promote_types(y.dtype, torch.float32))
        exact = exact if is_plain else exact / scales[:, None]
        out = stream + weight * (exact * torch.rsqrt(exact.square().mean(1, keepdim=True) + 0.5)).to(y.dtype)
        out = out if is_plain else (out * factor).to(y.dtype)
        return out, *torch.autograd.grad(out, (y, stream), grad)

    y, stream, grad = (random(19, 72, dtype=dtype) for _ in range(3))
    weight = random(72, dtype=dtype)
    norm = kernels(kind).norm
    out = poisoned(19, 72, dtype)
    dy = poisoned(19, 72, dtype)
    d_stream = inset(grad)
    rstd = norm.add_normalized(inset(y), weight, 0.5, inset(stream), out, factor, scales)
    norm.backward(d_stream, inset(y), weight, rstd, dy, factor=factor)
    assert_accurate([out, dy, d_stream], formula, y, stream, grad, weight)
