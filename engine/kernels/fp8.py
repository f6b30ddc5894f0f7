"""Products with a frozen matrix in FP8 (e4m3). The other side is rounded to FP8 too, a token at a time.

The tensor cores multiply rows that are scaled to a peak of 1. One more pass puts the scales back, and adds LoRA's term
in 16 bits: in FP8, an adapter's small updates would round away.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.splits import Tile, cdiv, next_power_of_2

FP8, MULTIPLE = torch.float8_e4m3fn, 16  # both sides of a matrix
_LARGEST, _TINY = tl.constexpr(448.0), tl.constexpr(1e-30)
_FAST_SUM = 16384  # terms, beyond which the tensor cores' few digits cost more than half a percent
_ROW_BLOCK, _SQUARE, _RESCALE = 16384, 128, Tile(64, 64, 4, 1)


class Fp8(NamedTuple):
    """A row is `values * peaks[row] / 448`."""

    values: Tensor
    peaks: Tensor


class Terms(NamedTuple):
    """What is added to a product: `left @ right`, and a bias or a residual."""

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
    """The last block stays in registers. Any others are read again, from the cache."""
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row, out = x_ptr + token * x_stride, out_ptr + token * WIDTH
    last_start: tl.constexpr = (WIDTH - 1) // BLOCK * BLOCK
    peak = tl.full((), _TINY, tl.float32)
    for start in tl.static_range(0, last_start, BLOCK):
        peak = tl.maximum(peak, tl.max(tl.abs(_load_scaled(row, scales_ptr, start + columns, WIDTH))))
    last = _load_scaled(row, scales_ptr, last_start + columns, WIDTH)
    peak = tl.maximum(peak, tl.max(tl.abs(last)))
    tl.store(peaks_ptr + token, peak)
    tl.store(out + last_start + columns, last * (_LARGEST / peak), last_start + columns < WIDTH)
    for start in tl.static_range(0, last_start, BLOCK):
        tl.store(out + start + columns, _load_scaled(row, scales_ptr, start + columns, WIDTH) * (_LARGEST / peak))


@triton.jit
def _transpose(source_ptr, out_ptr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr):
    rows = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]).to(tl.int64)
    columns = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]).to(tl.int64)
    inside = (rows < ROWS) & (columns < COLUMNS)
    tl.store(out_ptr + columns * ROWS + rows, tl.load(source_ptr + rows * COLUMNS + columns, inside), inside)


@triton.jit(do_not_specialize=["tokens"])
def _rescale(
    out_ptr, row_peaks_ptr, column_peaks_ptr, left_ptr, right_ptr, start_ptr,
    left_stride, right_rank_stride, right_column_stride, start_stride, tokens,
    WIDTH: tl.constexpr, STACK: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    blocks = (WIDTH + BLOCK_C - 1) // BLOCK_C
    columns = (tl.program_id(0) % blocks * BLOCK_C + tl.arange(0, BLOCK_C))[None, :]
    rows = ((tl.program_id(0) // blocks).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T))[:, None]
    out_at, inside = out_ptr + rows * WIDTH + columns, (rows < tokens) & (columns < WIDTH)
    total = tl.load(out_at, inside, 0.0).to(tl.float32) * tl.load(row_peaks_ptr + rows, rows < tokens, 0.0)
    if column_peaks_ptr is not None:
        total *= tl.load(column_peaks_ptr + columns, columns < WIDTH, 0.0)
    if start_ptr is not None:
        total += tl.load(start_ptr + rows * start_stride + columns, inside, 0.0).to(tl.float32)
    for first in tl.static_range(0, STACK, 16):
        ranks = first + tl.arange(0, 16)
        left = tl.load(left_ptr + rows * left_stride + ranks[None, :], rows < tokens, 0.0)
        right_at = right_ptr + ranks[:, None] * right_rank_stride + columns * right_column_stride
        total = tl.dot(left, tl.load(right_at, columns < WIDTH, 0.0), total, input_precision="ieee")
    tl.store(out_at, total, inside)


class TorchFp8:
    def forward(self, x: Tensor, weight: Fp8, terms: Terms, out: Tensor | None = None) -> Tensor:
        """x @ weight' + terms. `out` has no spare columns."""
        return self._product(self.round_rows(x), weight.values, weight.peaks, terms, x.dtype, out)

    def backward(self, dy: Tensor, weight: Fp8, terms: Terms) -> Tensor:
        """dy @ weight + terms. FP8 products need both sides' sums along their rows, so the weight is turned."""
        return self._product(self.round_rows(dy, weight.peaks), self.transpose(weight.values), None, terms, dy.dtype)

    def round_rows(self, x: Tensor, scales: Tensor | None = None) -> Fp8:
        """Of x with its columns times `scales`."""
        exact = x.float() if scales is None else x * scales
        peaks = exact.abs().amax(1).clamp_(min=_TINY.value)
        return Fp8((exact * (_LARGEST.value / peaks)[:, None]).to(FP8), peaks)

    def transpose(self, values: Tensor) -> Tensor:
        return values.T.contiguous()

    def rescale(self, out: Tensor, row_peaks: Tensor, column_peaks: Tensor | None, terms: Terms) -> None:
        total = out * row_peaks[:, None]
        if column_peaks is not None:
            total *= column_peaks
        if terms.left is not None and terms.right is not None:
            total += terms.left @ terms.right
        out.copy_(total if terms.start is None else total.add_(terms.start))

    def _product(
        self, x: Fp8, matrix: Tensor, peaks: Tensor | None, terms: Terms, dtype: torch.dtype, out: Tensor | None = None
    ) -> Tensor:
        out = matrix.new_empty(len(x.values), len(matrix), dtype=dtype) if out is None else out
        unit = _unit(matrix.device)
        if matrix.is_cuda:
            is_short = matrix.shape[1] <= _FAST_SUM
            torch._scaled_mm(x.values, matrix.T, unit, unit, out_dtype=dtype, use_fast_accum=is_short, out=out)
        else:
            out.copy_((x.values.float() * unit) @ (matrix.float() * unit).T)
        self.rescale(out, x.peaks, peaks, terms)
        return out


class TritonFp8(TorchFp8):
    def round_rows(self, x: Tensor, scales: Tensor | None = None) -> Fp8:
        (tokens, width), rounded = (
            x.shape,
            Fp8(x.new_empty(x.shape, dtype=FP8), x.new_empty(len(x), dtype=torch.float32)),
        )
        block = min(next_power_of_2(width), _ROW_BLOCK)
        _round_rows[(tokens,)](x, scales, *rounded, x.stride(0), width, block, num_warps=max(block // 1024, 1))
        return rounded

    def transpose(self, values: Tensor) -> Tensor:
        rows, columns = values.shape
        out = values.new_empty(columns, rows)
        grid = cdiv(columns, _SQUARE), cdiv(rows, _SQUARE)
        _transpose[grid](values.view(torch.uint8), out.view(torch.uint8), rows, columns, _SQUARE, num_warps=8)
        return out

    def rescale(self, out: Tensor, row_peaks: Tensor, column_peaks: Tensor | None, terms: Terms) -> None:
        (tokens, width), (left, right, start), tile = out.shape, terms, _RESCALE
        strides = (0, 0, 0) if left is None or right is None else (left.stride(0), *right.stride())
        _rescale[(cdiv(tokens, tile.tokens) * cdiv(width, tile.columns),)](
            out, row_peaks, column_peaks, *terms, *strides, 0 if start is None or start.ndim == 1 else start.stride(0),
            tokens, width, 0 if right is None else len(right), **tile.options(),
        )  # fmt: skip


def decode_fp8(weight: Fp8) -> Tensor:
    return weight.values.float() * (weight.peaks / _LARGEST.value)[:, None]


@functools.cache
def _unit(device: torch.device) -> Tensor:
    return torch.full((), 1 / _LARGEST.value, dtype=torch.float32, device=device)
