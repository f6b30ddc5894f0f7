"""RMSNorm, fused with the residual addition before it and with the residual's gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.splits import next_power_of_2


@triton.jit
def _normalize(
    x_ptr, delta_ptr, copy_ptr, weight_ptr, out_ptr, rstd_ptr, x_stride, delta_stride, out_stride, eps,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ADD: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    x = tl.load(x_ptr + token * x_stride + columns, inside, 0.0).to(tl.float32)
    if ADD:
        delta_at = delta_ptr + token * delta_stride + columns
        # Rounded first, so that backward sees the very values that were normalized.
        total = (x + tl.load(delta_at, inside, 0.0).to(tl.float32)).to(delta_ptr.dtype.element_ty)
        x = total.to(tl.float32)
    rstd = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    weight = tl.load(weight_ptr + columns, inside, 0.0).to(tl.float32)
    if ADD:
        tl.store(delta_at, total, inside)
        if copy_ptr is not None:
            tl.store(copy_ptr + token * WIDTH + columns, total, inside)
    tl.store(out_ptr + token * out_stride + columns, x * rstd * weight, inside)
    tl.store(rstd_ptr + token, rstd)


@triton.jit
def _normalize_backward(
    grad_ptr, x_ptr, weight_ptr, rstd_ptr, skip_ptr, out_ptr, grad_stride, x_stride, skip_stride, out_stride,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ADD: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    rstd = tl.load(rstd_ptr + token)
    unit = tl.load(x_ptr + token * x_stride + columns, inside, 0.0).to(tl.float32) * rstd
    grad = tl.load(grad_ptr + token * grad_stride + columns, inside, 0.0).to(tl.float32)
    grad *= tl.load(weight_ptr + columns, inside, 0.0).to(tl.float32)
    result = rstd * (grad - unit * (tl.sum(grad * unit) / WIDTH))
    if ADD:
        result += tl.load(skip_ptr + token * skip_stride + columns, inside, 0.0).to(tl.float32)
    tl.store(out_ptr + token * out_stride + columns, result, inside)


def _row_shape(width: int, per_warp: int) -> dict[str, int]:
    block = next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // per_warp, 1), 16)}


class TorchNorm:
    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        eps: float,
        out: Tensor,
        delta: Tensor | None = None,
        copy: Tensor | None = None,
    ) -> Tensor:
        """Write norm(x) to `out` and return 1/rms. With `delta`, do `delta += x` and normalize that sum.

        `copy`, which has no spare columns, gets the sum too.
        """
        exact = (x if delta is None else delta.add_(x)).float()
        if copy is not None:
            copy.copy_(exact)
        rstd = torch.rsqrt(exact.square().mean(1) + eps)
        out.copy_(exact * rstd[:, None] * weight)
        return rstd

    def backward(
        self, grad: Tensor, x: Tensor, weight: Tensor, rstd: Tensor, out: Tensor, skip: Tensor | None = None
    ) -> None:
        """Write the gradient of the normalized `x` to `out`, plus `skip`, the gradient that bypassed the norm."""
        unit, weighted = x.float() * rstd[:, None], grad.float() * weight
        result = rstd[:, None] * (weighted - unit * (weighted * unit).mean(1, keepdim=True))
        out.copy_(result if skip is None else result.add_(skip))


class TritonNorm:
    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        eps: float,
        out: Tensor,
        delta: Tensor | None = None,
        copy: Tensor | None = None,
    ) -> Tensor:
        tokens, width = x.shape
        rstd = x.new_empty(tokens, dtype=torch.float32)
        added = x if delta is None else delta
        _normalize[(tokens,)](
            x, added, copy, weight, out, rstd, x.stride(0), added.stride(0), out.stride(0), eps,
            ADD=delta is not None, **_row_shape(width, 1024),
        )  # fmt: skip
        return rstd

    def backward(
        self, grad: Tensor, x: Tensor, weight: Tensor, rstd: Tensor, out: Tensor, skip: Tensor | None = None
    ) -> None:
        tokens, width = x.shape
        added = grad if skip is None else skip
        _normalize_backward[(tokens,)](
            grad, x, weight, rstd, added, out, grad.stride(0), x.stride(0), added.stride(0), out.stride(0),
            ADD=skip is not None, **_row_shape(width, 512),
        )  # fmt: skip
