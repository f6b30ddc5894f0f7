"""Decodes weights from bitsandbytes' NF4 and int8 formats into a buffer that the caller gives."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.splits import cdiv

# Weights that share a scale.
NF4_BLOCK = 64
# With double quantization, scales that share a scale of their own.
SCALE_BLOCK = 256
# The kernel reads 32-bit words of eight weights, and a word must not span two rows.
ROW_MULTIPLE = 8
# How many weights the PyTorch fallback holds in fp32 at a time.
FALLBACK_VALUES = 1 << 24
_NF4_WORDS_PER_PROGRAM = 512
_INT8_VALUES_PER_PROGRAM = 2048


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


class Int8(NamedTuple):
    """A row's weights are `values * peaks[row] / 127`."""

    values: Tensor
    peaks: Tensor


@triton.jit
def _decode_int8(values_ptr, peaks_ptr, out_ptr, out_stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(values_ptr + row * WIDTH + columns, columns < WIDTH, 0).to(tl.float32)
    tl.store(out_ptr + row * out_stride + columns, values * (tl.load(peaks_ptr + row) / 127.0), columns < WIDTH)


@triton.jit
def _decode_nf4(
    words_ptr,
    code_ptr,
    scales_ptr,
    scale_code_ptr,
    scale_scales_ptr,
    offset_ptr,
    out_ptr,
    out_stride,
    WORDS: tl.constexpr,
    ROW_WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
    DOUBLE_QUANTIZED: tl.constexpr,
):
    word = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = word < WORDS
    block = word // 8
    if DOUBLE_QUANTIZED:
        scale = tl.load(scale_code_ptr + tl.load(scales_ptr + block, mask, 0).to(tl.int32))
        scale = scale * tl.load(scale_scales_ptr + block // 256, mask, 0.0) + tl.load(offset_ptr)
    else:
        scale = tl.load(scales_ptr + block, mask, 0.0)
    in_word = tl.arange(0, 8)[None, :]
    # A byte's first weight is in its high nibble, so `^ 1` swaps each pair.
    nibbles = (tl.load(words_ptr + word, mask, 0)[:, None] >> ((in_word ^ 1) * 4)) & 15
    start = (word // ROW_WORDS).to(tl.int64) * out_stride + word % ROW_WORDS * 8
    tl.store(out_ptr + start[:, None] + in_word, tl.load(code_ptr + nibbles) * scale[:, None], mask[:, None])


class TorchQuant:
    def decode(self, weight: Nf4 | Int8, out: Tensor) -> None:
        width = out.shape[1]
        # A multiple of NF4_BLOCK rows, so that no block of weights spans two chunks.
        chunk_rows = max(FALLBACK_VALUES // width // NF4_BLOCK, 1) * NF4_BLOCK
        if isinstance(weight, Int8):
            chunks = (tensor.split(chunk_rows) for tensor in (weight.values.view(out.shape), weight.peaks, out))
            for values, peaks, rows in zip(*chunks, strict=True):
                rows.copy_(values * (peaks / 127)[:, None])
            return
        scales = weight.scales
        if weight.scale_code is not None and weight.scale_scales is not None and weight.offset is not None:
            scale_scales = weight.scale_scales.repeat_interleave(SCALE_BLOCK)[: len(scales)]
            scales = weight.scale_code[scales.int()] * scale_scales + weight.offset
        weights_of_byte = torch.cartesian_prod(weight.code, weight.code)
        packed_chunks = weight.packed.split(chunk_rows * width // 2)
        scale_chunks = scales.split(chunk_rows * width // NF4_BLOCK)
        for packed, its_scales, rows in zip(packed_chunks, scale_chunks, out.split(chunk_rows), strict=True):
            values = weights_of_byte.index_select(0, packed.int()).flatten()
            values = torch.nn.functional.pad(values, (0, -len(values) % NF4_BLOCK)).view(-1, NF4_BLOCK)
            rows.copy_(values.mul_(its_scales[:, None]).flatten()[: rows.numel()].view(rows.shape))


class TritonQuant:
    def decode(self, weight: Nf4 | Int8, out: Tensor) -> None:
        if isinstance(weight, Int8):
            rows, width = out.shape
            _decode_int8[(rows, cdiv(width, _INT8_VALUES_PER_PROGRAM))](
                *weight, out, out.stride(0), width, _INT8_VALUES_PER_PROGRAM
            )
            return
        words = weight.packed.view(torch.int32)
        _decode_nf4[(cdiv(len(words), _NF4_WORDS_PER_PROGRAM),)](
            words,
            weight.code,
            weight.scales,
            weight.scale_code,
            weight.scale_scales,
            weight.offset,
            out,
            out.stride(0),
            len(words),
            out.shape[1] // ROW_MULTIPLE,
            _NF4_WORDS_PER_PROGRAM,
            weight.offset is not None,
        )
