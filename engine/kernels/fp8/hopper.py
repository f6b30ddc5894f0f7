"""The FP8 matmul for Hopper GPUs. Its epilogue (terms.py) is fused, and TMA moves its tiles.

It is as fast as cuBLAS's matmul, after which the epilogue takes another pass over the result.
"""

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.fp8.rounding import FP8_MAX, Fp8
from engine.kernels.fp8.terms import PEAK_BLOCK, Terms, add_terms
from engine.kernels.launch import cdiv, tensor_descriptor
from engine.kernels.splits import Tile

_TILE = Tile(tokens=128, columns=PEAK_BLOCK, warps=8, stages=3)
_BLOCK_K = 128
# Programs that run at the same time take this many blocks of tokens, so that they share their operands in the cache.
_GROUP = 16
# With fewer tiles too much of the GPU is idle, and cuBLAS takes smaller ones.
_FEWEST_TILES = 96


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    x_tiles,
    matrix_tiles,
    out_tiles,
    row_peaks_ptr,
    column_peaks_ptr,
    block_peaks_ptr,
    left_ptr,
    right_ptr,
    start_ptr,
    left_stride,
    right_rank_stride,
    right_column_stride,
    start_stride,
    tokens,
    WIDTH: tl.constexpr,
    K: tl.constexpr,  # were it not a constant, ptxas would make the tensor cores' instructions wait for each other
    LORA_WIDTH: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP: tl.constexpr,
):
    column_blocks: tl.constexpr = (WIDTH + BLOCK_C - 1) // BLOCK_C
    first_in_group = tl.program_id(0) // (GROUP * column_blocks) * GROUP
    group_size = tl.minimum(tl.cdiv(tokens, BLOCK_T) - first_in_group, GROUP)
    place = tl.program_id(0) % (GROUP * column_blocks)
    first_row = (first_in_group + place % group_size) * BLOCK_T
    column_block = place // group_size
    first_column = column_block * BLOCK_C
    total = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
    for k in range(0, K, BLOCK_K):
        total = tl.dot(x_tiles.load([first_row, k]), matrix_tiles.load([first_column, k]).T, total)
    rows = first_row.to(tl.int64) + tl.arange(0, BLOCK_T)
    total = add_terms(
        total,
        1 / (FP8_MAX * FP8_MAX),
        rows[:, None],
        first_column + tl.arange(0, BLOCK_C)[None, :],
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
    out_tiles.store([first_row, first_column], total.to(out_tiles.dtype))
    if block_peaks_ptr is not None:
        peaks = tl.max(tl.abs(total), 1).to(out_tiles.dtype)
        tl.store(block_peaks_ptr + rows * column_blocks + column_block, peaks, rows < tokens)


def is_faster(out: Tensor) -> bool:
    return out.itemsize == 2 and _tiles(out) >= _FEWEST_TILES


def multiply(
    x: Fp8, matrix: Tensor, peaks: Tensor | None, terms: Terms, out: Tensor, block_peaks: Tensor | None
) -> None:
    _matmul[(_tiles(out),)](
        tensor_descriptor(x.values, _TILE.tokens, _BLOCK_K),
        tensor_descriptor(matrix, _TILE.columns, _BLOCK_K),
        tensor_descriptor(out, _TILE.tokens, _TILE.columns),
        x.peaks,
        peaks,
        block_peaks,
        *terms.arguments(),
        len(out),
        *matrix.shape,
        terms.lora_width,
        BLOCK_K=_BLOCK_K,
        GROUP=_GROUP,
        **_TILE.options(),
    )


def _tiles(out: Tensor) -> int:
    return cdiv(len(out), _TILE.tokens) * cdiv(out.shape[1], _TILE.columns)
