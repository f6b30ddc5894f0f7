"""RMSNorm, with the additions to the residual stream before and after it, and to the stream's gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.launch import next_power_of_2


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
def _add_normalized(
    y_ptr,
    y_scales_ptr,
    weight_ptr,
    stream_ptr,
    factor_ptr,
    out_ptr,
    rstd_ptr,
    y_stride,
    stream_stride,
    out_stride,
    eps,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH
    y = tl.load(y_ptr + token * y_stride + columns, mask, 0.0).to(tl.float32)
    stream = tl.load(stream_ptr + token * stream_stride + columns, mask, 0.0).to(tl.float32)
    weight = tl.load(weight_ptr + columns, mask, 0.0).to(tl.float32)
    if y_scales_ptr is not None:
        y_scale = tl.load(y_scales_ptr + token)
        eps = eps * y_scale * y_scale
    rstd = tl.rsqrt(tl.sum(y * y) / WIDTH + eps)
    # The update is rounded before it is added, as in transformers.
    total = stream + (y * rstd * weight).to(out_ptr.dtype.element_ty).to(tl.float32)
    if factor_ptr is not None:
        total *= tl.load(factor_ptr)
    tl.store(out_ptr + token * out_stride + columns, total, mask)
    tl.store(rstd_ptr + token, rstd)


@triton.jit
def _normalize_backward(
    grad_ptr,
    x_ptr,
    weight_ptr,
    rstd_ptr,
    skip_ptr,
    factor_ptr,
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
    if factor_ptr is not None:
        grad *= tl.load(factor_ptr)
        tl.store(grad_ptr + token * grad_stride + columns, grad, mask)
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

        The sum is also written to `copy`, which must be contiguous and needs a `delta`.
        """
        assert copy is None or delta is not None
        x_fp32 = (x if delta is None else delta.add_(x)).float()
        if copy is not None:
            copy.copy_(x_fp32)
        rstd = torch.rsqrt(x_fp32.square().mean(1) + eps)
        out.copy_(x_fp32 * rstd[:, None] * weight)
        return rstd

    def add_normalized(
        self,
        y: Tensor,
        weight: Tensor,
        eps: float,
        stream: Tensor,
        out: Tensor,
        factor: Tensor | None = None,
        y_scales: Tensor | None = None,
    ) -> Tensor:
        """Write (stream + norm(y)) * factor to `out` and return 1/rms. `factor` has one fp32 value.

        If each token of `y` has been multiplied by one of `y_scales`, the result is as if it had not.
        """
        y_fp32 = y.float()
        rstd = torch.rsqrt(y_fp32.square().mean(1) + (eps if y_scales is None else eps * y_scales.square()))
        out.copy_(y_fp32 * rstd[:, None] * weight)
        out += stream
        if factor is not None:
            out *= factor
        return rstd

    def backward(
        self,
        grad: Tensor,
        x: Tensor,
        weight: Tensor,
        rstd: Tensor,
        out: Tensor,
        skip: Tensor | None = None,
        factor: Tensor | None = None,
    ) -> None:
        """Write the gradient of the normalized `x` to `out`, plus `skip`, the gradient that bypassed the norm.

        With the `factor` of `add_normalized`, `grad` is first multiplied by it in place.
        """
        if factor is not None:
            grad *= factor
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

    def add_normalized(
        self,
        y: Tensor,
        weight: Tensor,
        eps: float,
        stream: Tensor,
        out: Tensor,
        factor: Tensor | None = None,
        y_scales: Tensor | None = None,
    ) -> Tensor:
        tokens, width = y.shape
        rstd = y.new_empty(tokens, dtype=torch.float32)
        _add_normalized[(tokens,)](
            y,
            y_scales,
            weight,
            stream,
            factor,
            out,
            rstd,
            y.stride(0),
            stream.stride(0),
            out.stride(0),
            eps,
            **_launch_options(width, 1024),
        )
        return rstd

    def backward(
        self,
        grad: Tensor,
        x: Tensor,
        weight: Tensor,
        rstd: Tensor,
        out: Tensor,
        skip: Tensor | None = None,
        factor: Tensor | None = None,
    ) -> None:
        tokens, width = x.shape
        added = grad if skip is None else skip  # without ADD the kernel ignores it
        _normalize_backward[(tokens,)](
            grad,
            x,
            weight,
            rstd,
            added,
            factor,
            out,
            grad.stride(0),
            x.stride(0),
            added.stride(0),
            out.stride(0),
            ADD=skip is not None,
            **_launch_options(width, 512),
        )
