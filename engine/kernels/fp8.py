"""Matmuls with a frozen weight in FP8 (e4m3). The activations are rounded to FP8 too, with a scale for each token.

The tensor cores multiply rows that are scaled to a peak (largest absolute value) of 1. One more pass puts the scales
back, and adds LoRA's term in 16 bits, because in FP8 an adapter's small updates would round away.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.splits import Tile, cdiv, next_power_of_2

FP8 = torch.float8_e4m3fn
# Both sides of a matrix must be multiples of this for torch's FP8 matmul.
MULTIPLE = 16
_FP8_MAX = tl.constexpr(448.0)
# Keeps a row of zeros from dividing by zero.
_SMALLEST_PEAK = tl.constexpr(1e-30)
# In longer sums, the low precision of the tensor cores' fast accumulation costs more than half a percent.
_LONGEST_FAST_SUM = 16384
_ROW_BLOCK = 16384
_TRANSPOSE_BLOCK = 128
_RESCALE_TILE = Tile(tokens=64, columns=64, warps=4, stages=1)


class Fp8(NamedTuple):
    """A row is `values * peaks[row] / 448`."""

    values: Tensor
    peaks: Tensor


class Terms(NamedTuple):
    """What is added to a matmul's result: LoRA's `left @ right`, and `start`, which is a bias or a residual."""

    left: Tensor | None = None
    right: Tensor | None = None
    start: Tensor | None = None


@triton.jit
def _load_scaled(row, scales_ptr, columns, WIDTH: tl.constexpr):
    values = tl.load(row + columns, columns < WIDTH, 0.0).to(tl.float32)
    if scales_ptr is not None:
        values *= tl.load(scales_ptr + columns, columns < WIDTH, 0.0)
    return values


@triton.jit
def _round_rows(x_ptr, scales_ptr, out_ptr, peaks_ptr, x_stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Round one row to FP8. Its last block stays in registers while the peak is found; any others are read twice."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    row = x_ptr + token * x_stride
    out = out_ptr + token * WIDTH
    last_start: tl.constexpr = (WIDTH - 1) // BLOCK * BLOCK
    peak = tl.full((), _SMALLEST_PEAK, tl.float32)
    for start in tl.static_range(0, last_start, BLOCK):
        peak = tl.maximum(peak, tl.max(tl.abs(_load_scaled(row, scales_ptr, start + columns, WIDTH))))
    last = _load_scaled(row, scales_ptr, last_start + columns, WIDTH)
    peak = tl.maximum(peak, tl.max(tl.abs(last)))
    tl.store(peaks_ptr + token, peak)
    tl.store(out + last_start + columns, last * (_FP8_MAX / peak), last_start + columns < WIDTH)
    for start in tl.static_range(0, last_start, BLOCK):
        tl.store(out + start + columns, _load_scaled(row, scales_ptr, start + columns, WIDTH) * (_FP8_MAX / peak))


@triton.jit
def _transpose(source_ptr, out_ptr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr):
    rows = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]).to(tl.int64)
    columns = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]).to(tl.int64)
    mask = (rows < ROWS) & (columns < COLUMNS)
    tl.store(out_ptr + columns * ROWS + rows, tl.load(source_ptr + rows * COLUMNS + columns, mask), mask)


@triton.jit(do_not_specialize=["tokens"])
def _rescale(
    out_ptr,
    row_peaks_ptr,
    column_peaks_ptr,
    left_ptr,
    right_ptr,
    start_ptr,
    left_stride,
    right_rank_stride,
    right_column_stride,
    start_stride,
    tokens,
    WIDTH: tl.constexpr,
    LORA_WIDTH: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
):
    """out = out * row_peaks * column_peaks + start + left @ right"""
    blocks = (WIDTH + BLOCK_C - 1) // BLOCK_C
    columns = (tl.program_id(0) % blocks * BLOCK_C + tl.arange(0, BLOCK_C))[None, :]
    rows = ((tl.program_id(0) // blocks).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T))[:, None]
    out_ptrs = out_ptr + rows * WIDTH + columns
    mask = (rows < tokens) & (columns < WIDTH)
    total = tl.load(out_ptrs, mask, 0.0).to(tl.float32) * tl.load(row_peaks_ptr + rows, rows < tokens, 0.0)
    if column_peaks_ptr is not None:
        total *= tl.load(column_peaks_ptr + columns, columns < WIDTH, 0.0)
    if start_ptr is not None:
        total += tl.load(start_ptr + rows * start_stride + columns, mask, 0.0).to(tl.float32)
    for first in tl.static_range(0, LORA_WIDTH, 16):
        ranks = first + tl.arange(0, 16)
        left = tl.load(left_ptr + rows * left_stride + ranks[None, :], rows < tokens, 0.0)
        right_ptrs = right_ptr + ranks[:, None] * right_rank_stride + columns * right_column_stride
        total = tl.dot(left, tl.load(right_ptrs, columns < WIDTH, 0.0), total, input_precision="ieee")
    tl.store(out_ptrs, total, mask)


class TorchFp8:
    def forward(self, x: Tensor, weight: Fp8, terms: Terms, out: Tensor | None = None) -> Tensor:
        """x @ weight.T + terms. `out` must be contiguous."""
        return self._matmul(self.round_rows(x), weight.values, weight.peaks, terms, x.dtype, out)

    def backward(self, dy: Tensor, weight: Fp8, terms: Terms) -> Tensor:
        """dy @ weight + terms. An FP8 matmul needs the summed axis contiguous, so the weight is transposed."""
        return self._matmul(self.round_rows(dy, weight.peaks), self.transpose(weight.values), None, terms, dy.dtype)

    def round_rows(self, x: Tensor, scales: Tensor | None = None) -> Fp8:
        """Round each row of `x * scales` to FP8. `scales` has a factor for each column."""
        exact = x.float() if scales is None else x * scales
        peaks = exact.abs().amax(1).clamp_(min=_SMALLEST_PEAK.value)
        return Fp8((exact * (_FP8_MAX.value / peaks)[:, None]).to(FP8), peaks)

    def transpose(self, values: Tensor) -> Tensor:
        return values.T.contiguous()

    def rescale(self, out: Tensor, row_peaks: Tensor, column_peaks: Tensor | None, terms: Terms) -> None:
        """Multiply `out` by the peaks that its operands were divided by, and add the terms."""
        total = out * row_peaks[:, None]
        if column_peaks is not None:
            total *= column_peaks
        if terms.left is not None and terms.right is not None:
            total += terms.left @ terms.right
        if terms.start is not None:
            total += terms.start
        out.copy_(total)

    def _matmul(
        self, x: Fp8, matrix: Tensor, peaks: Tensor | None, terms: Terms, dtype: torch.dtype, out: Tensor | None = None
    ) -> Tensor:
        if out is None:
            out = matrix.new_empty(len(x.values), len(matrix), dtype=dtype)
        scale = _inverse_fp8_max(matrix.device)
        if matrix.is_cuda:
            is_short_sum = matrix.shape[1] <= _LONGEST_FAST_SUM
            torch._scaled_mm(x.values, matrix.T, scale, scale, out_dtype=dtype, use_fast_accum=is_short_sum, out=out)
        else:
            out.copy_((x.values.float() * scale) @ (matrix.float() * scale).T)
        self.rescale(out, x.peaks, peaks, terms)
        return out


class TritonFp8(TorchFp8):
    def round_rows(self, x: Tensor, scales: Tensor | None = None) -> Fp8:
        tokens, width = x.shape
        rounded = Fp8(x.new_empty(x.shape, dtype=FP8), x.new_empty(tokens, dtype=torch.float32))
        block = min(next_power_of_2(width), _ROW_BLOCK)
        _round_rows[(tokens,)](x, scales, *rounded, x.stride(0), width, block, num_warps=max(block // 1024, 1))
        return rounded

    def transpose(self, values: Tensor) -> Tensor:
        rows, columns = values.shape
        out = values.new_empty(columns, rows)
        grid = (cdiv(columns, _TRANSPOSE_BLOCK), cdiv(rows, _TRANSPOSE_BLOCK))
        _transpose[grid](values.view(torch.uint8), out.view(torch.uint8), rows, columns, _TRANSPOSE_BLOCK, num_warps=8)
        return out

    def rescale(self, out: Tensor, row_peaks: Tensor, column_peaks: Tensor | None, terms: Terms) -> None:
        tokens, width = out.shape
        left, right, start = terms
        tile = _RESCALE_TILE
        lora_strides = (0, 0, 0) if left is None or right is None else (left.stride(0), *right.stride())
        lora_width = 0 if right is None else len(right)
        # A bias has one axis, and a row stride of 0 repeats it for every token.
        start_stride = 0 if start is None or start.ndim == 1 else start.stride(0)
        _rescale[(cdiv(tokens, tile.tokens) * cdiv(width, tile.columns),)](
            out,
            row_peaks,
            column_peaks,
            left,
            right,
            start,
            *lora_strides,
            start_stride,
            tokens,
            width,
            lora_width,
            **tile.options(),
        )


def decode_fp8(weight: Fp8) -> Tensor:
    return weight.values.float() * (weight.peaks / _FP8_MAX.value)[:, None]


@functools.cache
def _inverse_fp8_max(device: torch.device) -> Tensor:
    return torch.full((), 1 / _FP8_MAX.value, dtype=torch.float32, device=device)
