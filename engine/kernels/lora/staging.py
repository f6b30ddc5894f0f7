"""Copying a product's fp32 adapters to where it reads them, in its type: the As stacked, the Bs as a block diagonal."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.splits import cdiv

_BLOCK = 1024


@triton.jit
def _stage(
    a_ptr, b_ptr, a_out_ptr, b_out_ptr, a_stride, b_stride,
    K: tl.constexpr, N: tl.constexpr, RANK: tl.constexpr, STACK: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    START_0: tl.constexpr, STOP_0: tl.constexpr, START_1: tl.constexpr, STOP_1: tl.constexpr,
    START_2: tl.constexpr, STOP_2: tl.constexpr,
):  # fmt: skip
    a_blocks: tl.constexpr = (WIDTH * K + BLOCK - 1) // BLOCK
    if tl.program_id(0) < a_blocks:
        index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        a = tl.load(a_ptr + index, index < STACK * K, 0.0)
        tl.store(a_out_ptr + (index // K).to(tl.int64) * a_stride + index % K, a, index < WIDTH * K)
    else:
        index = (tl.program_id(0) - a_blocks) * BLOCK + tl.arange(0, BLOCK)
        row, column = index // WIDTH, index % WIDTH
        is_first, is_second = column < RANK, column < 2 * RANK
        start = tl.where(is_first, START_0, tl.where(is_second, START_1, START_2))
        stop = tl.where(is_first, STOP_0, tl.where(is_second, STOP_1, STOP_2))
        above = tl.where(is_first, 0, STOP_0 - START_0) + tl.where(is_second, 0, STOP_1 - START_1)
        is_own = (row >= start) & (row < stop) & (column < STACK)
        b = tl.load(b_ptr + (above + row - start) * RANK + column % RANK, is_own, 0.0)
        tl.store(b_out_ptr + row.to(tl.int64) * b_stride + column, b, row < N)


class TorchStaging:
    def stage(self, a: Tensor, b: Tensor, spans: Sequence[slice], a_out: Tensor, b_out: Tensor, with_b: bool) -> None:
        """In `a` and `b`, up to three adapters lie one above the other. `spans` are their rows of `b_out`."""
        a_out[: len(a)], a_out[len(a) :] = a, 0
        if with_b:
            b_out.zero_()
            columns = b_out.split(b.shape[1], dim=1)
            for its_b, its_columns, rows in zip(
                b.split([s.stop - s.start for s in spans]), columns, spans, strict=False
            ):
                its_columns[rows] = its_b


class TritonStaging:
    def stage(self, a: Tensor, b: Tensor, spans: Sequence[slice], a_out: Tensor, b_out: Tensor, with_b: bool) -> None:
        (width, k), bounds = a_out.shape, [bound for rows in spans for bound in (rows.start, rows.stop)]
        _stage[(cdiv(width * k, _BLOCK) + with_b * cdiv(b_out.numel(), _BLOCK),)](
            a, b, a_out, b_out, a_out.stride(0), b_out.stride(0),
            k, len(b_out), b.shape[1], len(a), width, _BLOCK, *bounds, *[0] * (6 - len(bounds)),
        )  # fmt: skip
