"""The epilogue of an FP8 matmul: its operands' scales are put back, and further terms are added.

LoRA's term is in 16 bits, because in FP8 an adapter's small updates would round away.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.launch import cdiv
from engine.kernels.splits import Tile

# A matmul can also give its result's largest absolute value in each block of this many columns.
PEAK_BLOCK = 256
_TILE = Tile(tokens=64, columns=64, warps=4, stages=1)


class Terms(NamedTuple):
    """LoRA's `left @ right`, and `start`, which is a bias or a residual."""

    left: Tensor | None = None
    right: Tensor | None = None
    start: Tensor | None = None

    @property
    def lora_width(self) -> int:
        return 0 if self.right is None else len(self.right)

    def arguments(self) -> tuple[Tensor | int | None, ...]:
        """The pointers and strides that `add_terms` takes."""
        left, right, start = self
        lora_strides = (0, 0, 0) if left is None or right is None else (left.stride(0), *right.stride())
        # A bias has one axis, and a row stride of 0 repeats it for every token.
        start_stride = 0 if start is None or start.ndim == 1 else start.stride(0)
        return left, right, start, *lora_strides, start_stride


@triton.jit
def add_terms(
    total,
    factor,
    rows,
    columns,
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
):
    """total * factor * row_peaks * column_peaks + start + left @ right, for one tile."""
    total *= tl.load(row_peaks_ptr + rows, rows < tokens, 0.0) * factor
    if column_peaks_ptr is not None:
        total *= tl.load(column_peaks_ptr + columns, columns < WIDTH, 0.0)
    if start_ptr is not None:
        mask = (rows < tokens) & (columns < WIDTH)
        total += tl.load(start_ptr + rows * start_stride + columns, mask, 0.0).to(tl.float32)
    for first in tl.static_range(0, LORA_WIDTH, 16):
        ranks = first + tl.arange(0, 16)
        left = tl.load(left_ptr + rows * left_stride + ranks[None, :], rows < tokens, 0.0)
        right_ptrs = right_ptr + ranks[:, None] * right_rank_stride + columns * right_column_stride
        total = tl.dot(left, tl.load(right_ptrs, columns < WIDTH, 0.0), total, input_precision="ieee")
    return total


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
    blocks = (WIDTH + BLOCK_C - 1) // BLOCK_C
    columns = (tl.program_id(0) % blocks * BLOCK_C + tl.arange(0, BLOCK_C))[None, :]
    rows = ((tl.program_id(0) // blocks).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T))[:, None]
    out_ptrs = out_ptr + rows * WIDTH + columns
    mask = (rows < tokens) & (columns < WIDTH)
    total = add_terms(
        tl.load(out_ptrs, mask, 0.0).to(tl.float32),
        1.0,
        rows,
        columns,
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
        WIDTH,
        LORA_WIDTH,
    )
    tl.store(out_ptrs, total, mask)


def rescale_in_torch(out: Tensor, row_peaks: Tensor, column_peaks: Tensor | None, terms: Terms) -> None:
    """Multiply `out` by the peaks that its operands were divided by, and add the terms."""
    total = out * row_peaks[:, None]
    if column_peaks is not None:
        total *= column_peaks
    if terms.left is not None and terms.right is not None:
        total += terms.left @ terms.right
    if terms.start is not None:
        total += terms.start
    out.copy_(total)


def rescale_in_triton(out: Tensor, row_peaks: Tensor, column_peaks: Tensor | None, terms: Terms) -> None:
    tokens, width = out.shape
    _rescale[(cdiv(tokens, _TILE.tokens) * cdiv(width, _TILE.columns),)](
        out, row_peaks, column_peaks, *terms.arguments(), tokens, width, terms.lora_width, **_TILE.options()
    )
