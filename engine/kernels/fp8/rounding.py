"""Quantizing activations to FP8, with a scale for each token. A row's *peak* is its amax, or a bound on that.

A token's scale is a power of two. So any bound on its values gives the same result as their exact peak does, but for
values that are tiny beside the bound. That lets a kernel round a tile before it has seen the rest of the row.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.launch import next_power_of_2

FP8 = torch.float8_e4m3fn
FP8_MAX = tl.constexpr(448.0)
# Keeps a row of zeros from dividing by zero.
SMALLEST_PEAK = tl.constexpr(1e-30)
_MANTISSA = tl.constexpr(0x007FFFFF)
_EXPONENT = tl.constexpr(0x7F800000)
_TWICE_THE_BIAS = tl.constexpr(0x7F000000)
_ROW_BLOCK = 16384


class Fp8(NamedTuple):
    """A row is `values * peaks[row] / 448`. No value of it is further from 0 than its peak."""

    values: Tensor
    peaks: Tensor


def decode_fp8(rows: Fp8) -> Tensor:
    return rows.values.float() * (rows.peaks / FP8_MAX.value)[:, None]


@triton.jit
def scale_of(peak):
    """448 / peak, which is a power of two. Triton's division is slower, and might miss it."""
    exponent = peak.to(tl.int32, bitcast=True) & _EXPONENT
    inverse = (_TWICE_THE_BIAS - exponent).to(tl.float32, bitcast=True)
    return inverse * 256  # the power of two in 448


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
    largest = tl.full((), SMALLEST_PEAK, tl.float32)
    for start in tl.static_range(0, last_start, BLOCK):
        largest = tl.maximum(largest, tl.max(tl.abs(_load_scaled(row, scales_ptr, start + columns, WIDTH))))
    last = _load_scaled(row, scales_ptr, last_start + columns, WIDTH)
    # As `peaks_for`.
    least = tl.maximum(largest, tl.max(tl.abs(last))) * (1 / FP8_MAX)
    peak = ((least.to(tl.int32, bitcast=True) + _MANTISSA) & _EXPONENT).to(tl.float32, bitcast=True) * FP8_MAX
    scale = scale_of(peak)
    tl.store(peaks_ptr + token, peak)
    tl.store(out + last_start + columns, last * scale, last_start + columns < WIDTH)
    for start in tl.static_range(0, last_start, BLOCK):
        tl.store(out + start + columns, _load_scaled(row, scales_ptr, start + columns, WIDTH) * scale)


def rounding_bytes(in_triton: frozenset[str], tokens: int, width: int) -> int:
    """The rows in FP8. The fallback makes them by way of two fp32 copies."""
    return tokens * width * (1 if "fp8" in in_triton else 9)


def peaks_for(bounds: Tensor) -> Tensor:
    """Raise each fp32 bound to 448 times a power of two."""
    least = bounds.clamp(min=SMALLEST_PEAK.value) * (1 / FP8_MAX.value)
    # Any bit of the mantissa carries into the exponent.
    return ((least.view(torch.int32) + _MANTISSA.value) & _EXPONENT.value).view(torch.float32) * FP8_MAX.value


def empty_rows(peaks: Tensor, width: int) -> Fp8:
    return Fp8(peaks.new_empty(len(peaks), width, dtype=FP8), peaks)


def round_into(out: Fp8, x: Tensor, scales: Tensor | None = None) -> None:
    """For rows whose peaks are known."""
    exact = x.float() if scales is None else x * scales
    out.values.copy_(exact * (torch.full_like(out.peaks, FP8_MAX.value) / out.peaks)[:, None])


def round_in_torch(x: Tensor, scales: Tensor | None = None) -> Fp8:
    """Round each row of `x * scales`. `scales` has a factor for each column."""
    exact = x.float() if scales is None else x * scales
    rounded = empty_rows(peaks_for(exact.abs().amax(1)), x.shape[1])
    round_into(rounded, exact)
    return rounded


def round_in_triton(x: Tensor, scales: Tensor | None = None) -> Fp8:
    tokens, width = x.shape
    rounded = empty_rows(x.new_empty(tokens, dtype=torch.float32), width)
    block = min(next_power_of_2(width), _ROW_BLOCK)
    _round_rows[(tokens,)](x, scales, *rounded, x.stride(0), width, block, num_warps=max(block // 1024, 1))
    return rounded
