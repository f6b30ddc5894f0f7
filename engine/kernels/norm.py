"""RMSNorm. Forward can first add a sublayer's output to the residual, and backward can add the residual's gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.splits import next_power_of_2


@triton.jit
def _normalize(
    x_ptr,
    delta_ptr,
    copy_ptr,
    weight_ptr,
    out_ptr,
    rstd_ptr,
    x_stride,
    delta_stride,
    out_stride,
    eps,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ADD: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH
    x = tl.load(x_ptr + token * x_stride + columns, mask, 0.0).to(tl.float32)
    if ADD:
        delta_ptrs = delta_ptr + token * delta_stride + columns
        # The sum is rounded before it is normalized, so that backward sees the same values.
        total = (x + tl.load(delta_ptrs, mask, 0.0).to(tl.float32)).to(delta_ptr.dtype.element_ty)
        x = total.to(tl.float32)
    rstd = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    weight = tl.load(weight_ptr + columns, mask, 0.0).to(tl.float32)
    if ADD:
        tl.store(delta_ptrs, total, mask)
        if copy_ptr is not None:
            tl.store(copy_ptr + token * WIDTH + columns, total, mask)
    tl.store(out_ptr + token * out_stride + columns, x * rstd * weight, mask)
    tl.store(rstd_ptr + token, rstd)


@triton.jit
def _normalize_backward(
    grad_ptr,
    x_ptr,
    weight_ptr,
    rstd_ptr,
    skip_ptr,
    out_ptr,
    grad_stride,
    x_stride,
    skip_stride,
    out_stride,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ADD: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH
    rstd = tl.load(rstd_ptr + token)
    normalized = tl.load(x_ptr + token * x_stride + columns, mask, 0.0).to(tl.float32) * rstd
    grad = tl.load(grad_ptr + token * grad_stride + columns, mask, 0.0).to(tl.float32)
    grad *= tl.load(weight_ptr + columns, mask, 0.0).to(tl.float32)
    result = rstd * (grad - normalized * (tl.sum(grad * normalized) / WIDTH))
    if ADD:
        result += tl.load(skip_ptr + token * skip_stride + columns, mask, 0.0).to(tl.float32)
    tl.store(out_ptr + token * out_stride + columns, result, mask)


def _launch_options(width: int, columns_per_warp: int) -> dict[str, int]:
    block = next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // columns_per_warp, 1), 16)}


def rstd_bytes(tokens: int) -> int:
    """Forward returns each token's 1 / RMS in fp32, for backward."""
    return 4 * tokens


def norm_scratch_bytes(in_triton: frozenset[str], tokens: int, width: int) -> int:
    """The PyTorch fallback's backward holds five fp32 copies."""
    return 0 if "norm" in in_triton else 20 * tokens * width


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

        The sum is also written to `copy`, which must be contiguous.
        """
        x_fp32 = (x if delta is None else delta.add_(x)).float()
        if copy is not None:
            copy.copy_(x_fp32)
        rstd = torch.rsqrt(x_fp32.square().mean(1) + eps)
        out.copy_(x_fp32 * rstd[:, None] * weight)
        return rstd

    def backward(
        self, grad: Tensor, x: Tensor, weight: Tensor, rstd: Tensor, out: Tensor, skip: Tensor | None = None
    ) -> None:
        """Write the gradient of the normalized `x` to `out`, plus `skip`, the gradient that bypassed the norm."""
        normalized = x.float() * rstd[:, None]
        weighted = grad.float() * weight
        result = rstd[:, None] * (weighted - normalized * (weighted * normalized).mean(1, keepdim=True))
        if skip is not None:
            result += skip
        out.copy_(result)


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
        added = x if delta is None else delta  # without ADD the kernel ignores it
        _normalize[(tokens,)](
            x,
            added,
            copy,
            weight,
            out,
            rstd,
            x.stride(0),
            added.stride(0),
            out.stride(0),
            eps,
            ADD=delta is not None,
            **_launch_options(width, 1024),
        )
        return rstd

    def backward(
        self, grad: Tensor, x: Tensor, weight: Tensor, rstd: Tensor, out: Tensor, skip: Tensor | None = None
    ) -> None:
        tokens, width = x.shape
        added = grad if skip is None else skip  # without ADD the kernel ignores it
        _normalize_backward[(tokens,)](
            grad,
            x,
            weight,
            rstd,
            added,
            out,
            grad.stride(0),
            x.stride(0),
            added.stride(0),
            out.stride(0),
            ADD=skip is not None,
            **_launch_options(width, 512),
        )
