"""Staging: copying a linear layer's fp32 adapters, in the activations' type, to where its matmuls read them.

The As are stacked and the Bs form a block diagonal, so that one matmul serves all adapters of a fused projection such
as q, k and v. Whatever the adapters do not fill is zeroed.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.launch import cdiv

_BLOCK = 1024
_MOST_ADAPTERS = 4  # of one launch


@triton.jit
def _of_adapter(column, RANK: tl.constexpr, value_0, value_1, value_2, value_3):
    """For each column of `b_out`, the value that belongs to its adapter."""
    of_later_two = tl.where(column < 3 * RANK, value_2, value_3)
    return tl.where(column < RANK, value_0, tl.where(column < 2 * RANK, value_1, of_later_two))


@triton.jit
def _stage(
    a_ptr,
    b_ptr,
    a_out_ptr,
    b_out_ptr,
    a_out_stride,
    b_out_stride,
    K: tl.constexpr,
    N: tl.constexpr,
    RANK: tl.constexpr,
    USED_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    START_0: tl.constexpr,
    STOP_0: tl.constexpr,
    SHIFT_0: tl.constexpr,
    START_1: tl.constexpr,
    STOP_1: tl.constexpr,
    SHIFT_1: tl.constexpr,
    START_2: tl.constexpr,
    STOP_2: tl.constexpr,
    SHIFT_2: tl.constexpr,
    START_3: tl.constexpr,
    STOP_3: tl.constexpr,
    SHIFT_3: tl.constexpr,
):
    """The first programs write `a_out`, which is `[WIDTH, K]`. The others write `b_out`, which is `[N, WIDTH]`.

    The adapters fill USED_WIDTH of that WIDTH. Adapter i has the rows of `b_out` from START_i to STOP_i. In
    `b`, which has no gaps between the adapters, those rows come SHIFT_i earlier.
    """
    a_blocks: tl.constexpr = (WIDTH * K + BLOCK - 1) // BLOCK
    if tl.program_id(0) < a_blocks:
        index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        a = tl.load(a_ptr + index, index < USED_WIDTH * K, 0.0)
        tl.store(a_out_ptr + (index // K).to(tl.int64) * a_out_stride + index % K, a, index < WIDTH * K)
    else:
        index = (tl.program_id(0) - a_blocks) * BLOCK + tl.arange(0, BLOCK)
        row = index // WIDTH
        column = index % WIDTH
        start = _of_adapter(column, RANK, START_0, START_1, START_2, START_3)
        stop = _of_adapter(column, RANK, STOP_0, STOP_1, STOP_2, STOP_3)
        shift = _of_adapter(column, RANK, SHIFT_0, SHIFT_1, SHIFT_2, SHIFT_3)
        on_diagonal = (row >= start) & (row < stop) & (column < USED_WIDTH)
        b = tl.load(b_ptr + (row - shift) * RANK + column % RANK, on_diagonal, 0.0)
        tl.store(b_out_ptr + row.to(tl.int64) * b_out_stride + column, b, row < N)


class TorchStaging:
    def stage(self, a: Tensor, b: Tensor, spans: Sequence[slice], a_out: Tensor, b_out: Tensor, with_b: bool) -> None:
        """In `a` and `b`, the adapters lie one above the other. `spans` are their rows of `b_out`."""
        a_out[: len(a)] = a
        a_out[len(a) :] = 0
        if with_b:
            b_out.zero_()
            heights = [rows.stop - rows.start for rows in spans]
            column_blocks = b_out.split(b.shape[1], dim=1)
            for its_b, its_columns, rows in zip(b.split(heights), column_blocks, spans, strict=False):
                its_columns[rows] = its_b


class TritonStaging:
    def stage(self, a: Tensor, b: Tensor, spans: Sequence[slice], a_out: Tensor, b_out: Tensor, with_b: bool) -> None:
        if len(spans) > _MOST_ADAPTERS:
            first = spans[:_MOST_ADAPTERS]
            ranks = _MOST_ADAPTERS * b.shape[1]
            height = sum(rows.stop - rows.start for rows in first)
            self.stage(a[:ranks], b[:height], first, a_out[:ranks], b_out[:, :ranks], with_b)
            self.stage(a[ranks:], b[height:], spans[_MOST_ADAPTERS:], a_out[ranks:], b_out[:, ranks:], with_b)
            return
        width, k = a_out.shape
        bounds = []
        height = 0
        for rows in spans:
            bounds += [rows.start, rows.stop, rows.start - height]
            height += rows.stop - rows.start
        # Missing adapters repeat the last one, so that the compiler drops the choice between them.
        bounds += bounds[-3:] * (_MOST_ADAPTERS - len(spans))
        programs = cdiv(width * k, _BLOCK)
        if with_b:
            programs += cdiv(b_out.numel(), _BLOCK)
        _stage[(programs,)](
            a,
            b,
            a_out,
            b_out,
            a_out.stride(0),
            b_out.stride(0),
            k,
            len(b_out),
            b.shape[1],
            len(a),
            width,
            _BLOCK,
            *bounds,
        )
