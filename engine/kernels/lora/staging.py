"""Staging: copying a linear layer's fp32 adapters, in the activations' type, to where its matmuls read them.

The As are stacked and the Bs form a block diagonal, so that one matmul serves all adapters of a fused projection such
as q, k and v. Whatever the adapters do not fill is zeroed.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.splits import cdiv

_BLOCK = 1024
_MOST_ADAPTERS = 3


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
    START_1: tl.constexpr,
    STOP_1: tl.constexpr,
    START_2: tl.constexpr,
    STOP_2: tl.constexpr,
):
    """The first programs write `a_out`, which is `[WIDTH, K]`. The others write `b_out`, which is `[N, WIDTH]`.

    The adapters fill USED_WIDTH of that WIDTH. Adapter i has the rows of `b_out` from START_i to STOP_i.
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
        in_first = column < RANK
        in_first_two = column < 2 * RANK
        start = tl.where(in_first, START_0, tl.where(in_first_two, START_1, START_2))
        stop = tl.where(in_first, STOP_0, tl.where(in_first_two, STOP_1, STOP_2))
        earlier_rows = tl.where(in_first, 0, STOP_0 - START_0) + tl.where(in_first_two, 0, STOP_1 - START_1)
        on_diagonal = (row >= start) & (row < stop) & (column < USED_WIDTH)
        b = tl.load(b_ptr + (earlier_rows + row - start) * RANK + column % RANK, on_diagonal, 0.0)
        tl.store(b_out_ptr + row.to(tl.int64) * b_out_stride + column, b, row < N)


class TorchStaging:
    def stage(self, a: Tensor, b: Tensor, spans: Sequence[slice], a_out: Tensor, b_out: Tensor, with_b: bool) -> None:
        """In `a` and `b`, up to three adapters lie one above the other. `spans` are their rows of `b_out`."""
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
        width, k = a_out.shape
        bounds = [bound for rows in spans for bound in (rows.start, rows.stop)]
        bounds += [0, 0] * (_MOST_ADAPTERS - len(spans))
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
