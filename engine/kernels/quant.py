"""Decodes rows of a quantized matrix into a buffer that the caller gives.

The formats are bitsandbytes' NF4 and int8, block-scaled FP8 and MXFP4. Floats of 8 and 4 bits are converted with
integer operations, since most GPUs have no such types.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.launch import cdiv

# Weights that share a scale.
NF4_BLOCK = 64
MXFP4_BLOCK = 32
# With double quantization, scales that share a scale of their own.
SCALE_BLOCK = 256
# The 4-bit kernels read 32-bit words of eight weights, and a word must not span two rows.
ROW_MULTIPLE = 8
# How many weights the PyTorch fallback holds in fp32 at a time.
FALLBACK_VALUES = 1 << 24
_WORDS_PER_PROGRAM = 512
_INT8_VALUES_PER_PROGRAM = 2048
_FP8_VALUES_PER_PROGRAM = 4096
_NARROWEST_TILE = 64
# The bits of an fp32 that take a narrower float's sign, exponent and mantissa. They then give its value over a power
# of two, also where it is subnormal.
_FP8_IN_FP32 = tl.constexpr(-(1 << 31) | 0x7F << 20)
_FP4_IN_FP32 = tl.constexpr(-(1 << 31) | 0x7 << 22)


class Nf4(NamedTuple):
    """One row-major matrix, two weights a byte with the first in the high nibble, and one scale a block.

    With double quantization, a block's scale is `scale_code[scales[block]] * scale_scales[block // 256] + offset`.
    """

    packed: Tensor
    code: Tensor
    scales: Tensor
    scale_code: Tensor | None = None
    scale_scales: Tensor | None = None
    offset: Tensor | None = None

    def scales_of(self, blocks: range) -> Tensor:
        """In fp32."""
        scales = self.scales[blocks.start : blocks.stop]
        if self.scale_code is None or self.scale_scales is None or self.offset is None:
            return scales
        groups = torch.arange(blocks.start, blocks.stop, dtype=torch.int32, device=scales.device) // SCALE_BLOCK
        return self.scale_code[scales.int()] * self.scale_scales[groups] + self.offset


class Int8(NamedTuple):
    """A row's weights are `values * peaks[row] / 127`."""

    values: Tensor
    peaks: Tensor


class BlockFp8(NamedTuple):
    """A weight is `values[row, column] * scales[row // block[0], column // block[1]]`."""

    values: Tensor  # the bytes of e4m3 floats
    scales: Tensor
    block: tuple[int, int]


class Mxfp4(NamedTuple):
    """One row-major matrix of e2m1 floats, the first of a byte in its low nibble.

    Each block is multiplied by `2 ** (exponent - 127)`.
    """

    packed: Tensor
    exponents: Tensor


Quantized = Nf4 | Int8 | BlockFp8 | Mxfp4


@triton.jit
def _tile(rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's rows and columns of the output, and which of them exist."""
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < rows) & (column < WIDTH)


@triton.jit(do_not_specialize=["first_row", "rows"])
def _decode_int8(
    values_ptr,
    peaks_ptr,
    out_ptr,
    out_stride,
    first_row,
    rows,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row, column, mask = _tile(rows, WIDTH, ROWS, COLUMNS)
    values = tl.load(values_ptr + (first_row + row).to(tl.int64) * WIDTH + column, mask, 0).to(tl.float32)
    peaks = tl.load(peaks_ptr + first_row + row, row < rows, 0.0)
    tl.store(out_ptr + row.to(tl.int64) * out_stride + column, values * (peaks / 127.0), mask)


@triton.jit(do_not_specialize=["first_row", "rows"])
def _decode_fp8(
    values_ptr,
    scales_ptr,
    out_ptr,
    out_stride,
    first_row,
    rows,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    """A tile's columns lie within one block."""
    row, column, mask = _tile(rows, WIDTH, ROWS, COLUMNS)
    bits = tl.load(values_ptr + (first_row + row).to(tl.int64) * WIDTH + column, mask, 0).to(tl.int32)
    values = ((bits << 20) & _FP8_IN_FP32).to(tl.float32, bitcast=True) * 2.0**120
    values = tl.where(tl.abs(values) > 448.0, float("nan"), values)
    blocks: tl.constexpr = (WIDTH + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    block = tl.program_id(0) % tl.cdiv(WIDTH, COLUMNS) * COLUMNS // BLOCK_COLUMNS
    scales = tl.load(scales_ptr + (first_row + row) // BLOCK_ROWS * blocks + block, row < rows, 0.0)
    tl.store(out_ptr + row.to(tl.int64) * out_stride + column, values * scales, mask)


@triton.jit
def _store_words(out_ptr, out_stride, word, values, mask, ROW_WORDS: tl.constexpr):
    start = (word // ROW_WORDS).to(tl.int64) * out_stride + word % ROW_WORDS * 8
    tl.store(out_ptr + start[:, None] + tl.arange(0, 8)[None, :], values, mask[:, None])


@triton.jit(do_not_specialize=["first_row", "rows"])
def _decode_nf4(
    words_ptr,
    code_ptr,
    scales_ptr,
    scale_code_ptr,
    scale_scales_ptr,
    offset_ptr,
    out_ptr,
    out_stride,
    first_row,
    rows,
    ROW_WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
    DOUBLE_QUANTIZED: tl.constexpr,
):
    word = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = word < rows * ROW_WORDS
    stored_word = first_row * ROW_WORDS + word
    block = stored_word // 8
    if DOUBLE_QUANTIZED:
        scale = tl.load(scale_code_ptr + tl.load(scales_ptr + block, mask, 0).to(tl.int32))
        scale = scale * tl.load(scale_scales_ptr + block // 256, mask, 0.0) + tl.load(offset_ptr)
    else:
        scale = tl.load(scales_ptr + block, mask, 0.0)
    # A byte's first weight is in its high nibble, so `^ 1` swaps each pair.
    nibbles = (tl.load(words_ptr + stored_word, mask, 0)[:, None] >> ((tl.arange(0, 8)[None, :] ^ 1) * 4)) & 15
    _store_words(out_ptr, out_stride, word, tl.load(code_ptr + nibbles) * scale[:, None], mask, ROW_WORDS)


@triton.jit(do_not_specialize=["first_row", "rows"])
def _decode_mxfp4(
    words_ptr, exponents_ptr, out_ptr, out_stride, first_row, rows, ROW_WORDS: tl.constexpr, BLOCK: tl.constexpr
):
    word = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = word < rows * ROW_WORDS
    stored_word = first_row * ROW_WORDS + word
    exponent = tl.load(exponents_ptr + stored_word // 4, mask, 0).to(tl.int32)
    # An exponent of 0 stands for 2^-127, which is subnormal.
    scale = tl.maximum(exponent << 23, 1 << 22).to(tl.float32, bitcast=True)
    at_top = tl.load(words_ptr + stored_word, mask, 0)[:, None] << (28 - tl.arange(0, 8)[None, :] * 4)
    values = ((at_top >> 6) & _FP4_IN_FP32).to(tl.float32, bitcast=True) * 2.0**126
    _store_words(out_ptr, out_stride, word, values * scale[:, None], mask, ROW_WORDS)


class TorchQuant:
    def decode(self, weight: Quantized, out: Tensor, first_row: int = 0) -> None:
        """Fill `out` with the rows from `first_row` on. The matrix has fewer than 2^34 weights."""
        width = out.shape[1]
        for chunk in out.split(max(FALLBACK_VALUES // width, 1)):
            chunk.copy_(_decoded(weight, range(first_row, first_row + len(chunk)), width))
            first_row += len(chunk)


class TritonQuant:
    def decode(self, weight: Quantized, out: Tensor, first_row: int = 0) -> None:
        rows, width = out.shape
        target = (out, out.stride(0), first_row, rows)
        if isinstance(weight, Int8):
            grid, tile = _tiling(out, _INT8_VALUES_PER_PROGRAM, width)
            _decode_int8[grid](*weight, *target, width, *tile)
        elif isinstance(weight, BlockFp8):
            grid, tile = _tiling(out, _FP8_VALUES_PER_PROGRAM, weight.block[1])
            _decode_fp8[grid](weight.values.view(torch.int8), weight.scales, *target, width, *tile, *weight.block)
        else:
            words = weight.packed.view(torch.int32)
            row_words = width // ROW_MULTIPLE
            grid = (cdiv(rows * row_words, _WORDS_PER_PROGRAM),)
            if isinstance(weight, Nf4):
                _decode_nf4[grid](words, *weight[1:], *target, row_words, _WORDS_PER_PROGRAM, weight.offset is not None)
            else:
                _decode_mxfp4[grid](words, weight.exponents, *target, row_words, _WORDS_PER_PROGRAM)


def _tiling(out: Tensor, values: int, block_columns: int) -> tuple[tuple[int], tuple[int, int]]:
    """The grid, and the shape of tiles of this many values whose columns share a scale."""
    rows, width = out.shape
    # A power of two that divides the width leaves no thread idle.
    columns = max(math.gcd(width, values), _NARROWEST_TILE)
    if block_columns < width:
        columns = math.gcd(block_columns, columns)
    return (cdiv(rows, values // columns) * cdiv(width, columns),), (values // columns, columns)


def _decoded(weight: Quantized, rows: range, width: int) -> Tensor:
    """In fp32."""
    if isinstance(weight, Nf4):
        return _decoded_nf4(weight, rows, width)
    if isinstance(weight, Mxfp4):
        return _decoded_mxfp4(weight, rows, width)
    values = weight.values.view(-1, width)[rows.start : rows.stop]
    if isinstance(weight, Int8):
        return values.float().mul_((weight.peaks[rows.start : rows.stop] / 127)[:, None])
    block_rows, block_columns = weight.block
    scales = weight.scales[torch.arange(rows.start, rows.stop, device=values.device) // block_rows]
    scales = scales[:, torch.arange(width, device=values.device) // block_columns]
    return values.view(torch.float8_e4m3fn).float().mul_(scales)


def _decoded_nf4(weight: Nf4, rows: range, width: int) -> Tensor:
    # Blocks may span rows, so the first and the last can hold weights that are not wanted.
    first_block, skipped = divmod(rows.start * width, NF4_BLOCK)
    blocks = range(first_block, cdiv(rows.stop * width, NF4_BLOCK))
    packed = weight.packed[blocks.start * NF4_BLOCK // 2 : blocks.stop * NF4_BLOCK // 2]
    values = torch.cartesian_prod(weight.code, weight.code).index_select(0, packed.int()).flatten()
    values = torch.nn.functional.pad(values, (0, -len(values) % NF4_BLOCK)).view(-1, NF4_BLOCK)
    values *= weight.scales_of(blocks)[:, None]
    return values.flatten()[skipped : skipped + len(rows) * width].view(-1, width)


def _decoded_mxfp4(weight: Mxfp4, rows: range, width: int) -> Tensor:
    packed = weight.packed.view(-1, width // 2)[rows.start : rows.stop]
    exponents = weight.exponents.view(-1, width // MXFP4_BLOCK)[rows.start : rows.stop]
    # The code is computed, as a CUDA graph cannot copy it from the host: 0 to 2 by halves, and then 3, 4 and 6.
    index = torch.arange(8, device=packed.device)
    magnitudes = torch.where(index < 2, index / 2, (2 + index % 2) * (1 << index // 2) / 4)
    code = torch.cat([magnitudes, -magnitudes])
    values = torch.cartesian_prod(code, code).flip(1).index_select(0, packed.flatten().int())
    scales = (exponents.int() << 23).clamp_(min=1 << 22).view(torch.float32)
    return values.view(-1, MXFP4_BLOCK).mul_(scales.view(-1, 1)).view(-1, width)
