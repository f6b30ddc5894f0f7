"""Decoding of bitsandbytes' NF4 and int8 into a buffer of ours."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.splits import cdiv

NF4_BLOCK = 64
SCALE_BLOCK = 256
# The kernel reads 32-bit words of eight weights, and a word must not span two rows.
ROW_MULTIPLE = 8
FALLBACK_VALUES = 1 << 24  # that the twin holds in fp32 at a time
_WORDS, _BYTES = 512, 2048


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
    words_ptr, code_ptr, scales_ptr, scale_code_ptr, scale_scales_ptr, offset_ptr, out_ptr, out_stride,
    WORDS: tl.constexpr, ROW_WORDS: tl.constexpr, BLOCK: tl.constexpr, NESTED: tl.constexpr,
):  # fmt: skip
    word = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = word < WORDS
    block = word // 8
    if NESTED:
        scale = tl.load(scale_code_ptr + tl.load(scales_ptr + block, inside, 0).to(tl.int32))
        scale = scale * tl.load(scale_scales_ptr + block // 256, inside, 0.0) + tl.load(offset_ptr)
    else:
        scale = tl.load(scales_ptr + block, inside, 0.0)
    place = tl.arange(0, 8)[None, :]
    nibbles = (tl.load(words_ptr + word, inside, 0)[:, None] >> ((place ^ 1) * 4)) & 15
    start = (word // ROW_WORDS).to(tl.int64) * out_stride + word % ROW_WORDS * 8
    tl.store(out_ptr + start[:, None] + place, tl.load(code_ptr + nibbles) * scale[:, None], inside[:, None])


class TorchQuant:
    def decode(self, weight: Nf4 | Int8, out: Tensor) -> None:
        width = out.shape[1]
        # Whole blocks of NF4 in each run of rows.
        step = max(FALLBACK_VALUES // width // NF4_BLOCK, 1) * NF4_BLOCK
        if isinstance(weight, Int8):
            parts = (each.split(step) for each in (weight.values.view(out.shape), weight.peaks, out))
            for values, peaks, rows in zip(*parts, strict=True):
                rows.copy_(values * (peaks / 127)[:, None])
            return
        scales = weight.scales
        if weight.scale_code is not None and weight.scale_scales is not None and weight.offset is not None:
            outer = weight.scale_scales.repeat_interleave(SCALE_BLOCK)[: len(scales)]
            scales = weight.scale_code[scales.int()] * outer + weight.offset
        pairs = torch.cartesian_prod(weight.code, weight.code)
        runs = weight.packed.split(step * width // 2), scales.split(step * width // NF4_BLOCK), out.split(step)
        for packed, its_scales, rows in zip(*runs, strict=True):
            values = pairs.index_select(0, packed.int()).flatten()
            values = torch.nn.functional.pad(values, (0, -len(values) % NF4_BLOCK)).view(-1, NF4_BLOCK)
            rows.copy_(values.mul_(its_scales[:, None]).flatten()[: rows.numel()].view(rows.shape))


class TritonQuant:
    def decode(self, weight: Nf4 | Int8, out: Tensor) -> None:
        if isinstance(weight, Int8):
            rows, width = out.shape
            _decode_int8[(rows, cdiv(width, _BYTES))](*weight, out, out.stride(0), width, _BYTES)
            return
        words = weight.packed.view(torch.int32)
        _decode_nf4[(cdiv(len(words), _WORDS),)](
            words, *weight[1:], out, out.stride(0),
            len(words), out.shape[1] // ROW_MULTIPLE, _WORDS, weight.offset is not None,
        )  # fmt: skip
