"""Adds up the slots of each token. A token gathers its own, so the order of the sum is always the same."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.launch import cdiv

_BLOCK = 1024


@triton.jit
def _combine(
    values_ptr,
    slots_ptr,
    first_ptr,
    second_ptr,
    out_ptr,
    first_stride,
    second_stride,
    out_stride,
    scale,
    WIDTH: tl.constexpr,
    ACTIVE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    blocks = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(ACTIVE):
        slot = tl.load(slots_ptr + token * ACTIVE + choice).to(tl.int64)
        total += tl.load(values_ptr + slot * WIDTH + columns, mask, 0.0).to(tl.float32)
    total *= scale
    if first_ptr is not None:
        total += tl.load(first_ptr + token * first_stride + columns, mask, 0.0).to(tl.float32)
    if second_ptr is not None:
        total += tl.load(second_ptr + token * second_stride + columns, mask, 0.0).to(tl.float32)
    tl.store(out_ptr + token * out_stride + columns, total, mask)


def combine_scratch_bytes(in_triton: frozenset[str], tokens: int, width: int, dtype: torch.dtype) -> int:
    return 0 if "combine" in in_triton else tokens * width * (4 + dtype.itemsize)


class TorchCombine:
    def add_up(
        self, values: Tensor, slots: Tensor, out: Tensor, addends: Sequence[Tensor] = (), scale: float = 1.0
    ) -> None:
        """Write `scale` times the sum of each token's rows of `values`, plus up to two addends. One may be `out`."""
        total = torch.zeros_like(out, dtype=torch.float32)
        for of_choice in slots.unbind(1):
            total.add_(values.index_select(0, of_choice), alpha=scale)
        for addend in addends:
            total += addend
        out.copy_(total)


class TritonCombine:
    def add_up(
        self, values: Tensor, slots: Tensor, out: Tensor, addends: Sequence[Tensor] = (), scale: float = 1.0
    ) -> None:
        tokens, width = out.shape
        missing = 2 - len(addends)
        _combine[(tokens * cdiv(width, _BLOCK),)](
            values,
            slots,
            *addends,
            *[None] * missing,
            out,
            *(addend.stride(0) for addend in addends),
            *[0] * missing,
            out.stride(0),
            scale,
            width,
            slots.shape[1],
            _BLOCK,
        )
