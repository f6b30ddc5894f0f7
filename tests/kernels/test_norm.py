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
