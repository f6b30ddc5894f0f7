"""The gradients of the experts' adapters: for each expert, a sum over its slots of a wide row times a narrow one."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.experts.routing import Routing, Rows
from engine.kernels.launch import cdiv
from engine.kernels.splits import rank_block

_BLOCK_COLUMNS = 128


@triton.jit
def _add_outer_products(
    wide_ptr,
    tokens_ptr,
    bounds_ptr,
    narrow_ptr,
    out_ptr,
    WIDE_STRIDE: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    RANK_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_R: tl.constexpr,
):
    expert = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    ranks = tl.program_id(2) * BLOCK_R + tl.arange(0, BLOCK_R)
    is_column = columns < WIDTH
    is_rank = ranks < RANK
    stop = tl.load(bounds_ptr + expert + 1)
    total = tl.zeros((BLOCK_C, BLOCK_R), tl.float32)
    for start in range(tl.load(bounds_ptr + expert), stop, BLOCK_M):
        slots = start + tl.arange(0, BLOCK_M)
        is_slot = slots < stop
        rows = slots if tokens_ptr is None else tl.load(tokens_ptr + slots, is_slot, 0)
        wide_ptrs = wide_ptr + rows.to(tl.int64)[:, None] * WIDE_STRIDE + columns[None, :]
        wide = tl.load(wide_ptrs, is_slot[:, None] & is_column[None, :], 0.0)
        narrow_ptrs = narrow_ptr + slots.to(tl.int64)[:, None] * RANK + ranks[None, :]
        narrow = tl.load(narrow_ptrs, is_slot[:, None] & is_rank[None, :], 0.0)
        total = tl.dot(tl.trans(wide), narrow, total, input_precision="ieee")
    out_ptrs = out_ptr + expert.to(tl.int64) * EXPERT_STRIDE + columns[:, None] * COLUMN_STRIDE
    out_ptrs += ranks[None, :] * RANK_STRIDE
    mask = is_column[:, None] & is_rank[None, :]
    tl.store(out_ptrs, tl.load(out_ptrs, mask) + total, mask)


class TorchOuterProducts:
    """Batched cuBLAS."""

    def add(self, wide: Rows, narrow: Tensor, routing: Routing, out: Tensor) -> None:
        """Add each expert's `wide' narrow` to `out`, which is `[experts, width, rank]` in fp32, with any strides."""
        for batch in routing.batches:
            # Its padding is zero, and so adds nothing.
            padded_narrow = narrow.new_zeros(batch.padded_slots.numel(), narrow.shape[1])
            padded_narrow[batch.places] = narrow[batch.slots]
            padded_narrow = padded_narrow.view(len(batch.experts), -1, narrow.shape[1])
            out[batch.experts.start : batch.experts.stop].add_(wide.padded(batch).mT @ padded_narrow)


class TritonOuterProducts:
    def add(self, wide: Rows, narrow: Tensor, routing: Routing, out: Tensor) -> None:
        experts, width, rank = out.shape
        _add_outer_products[(experts, cdiv(width, _BLOCK_COLUMNS), cdiv(rank, rank_block(rank)))](
            wide.values,
            routing.tokens if wide.by_token else None,
            routing.bounds,
            narrow,
            out,
            wide.values.stride(0),
            *out.stride(),
            width,
            rank,
            32 if narrow.dtype == torch.float32 else 64,
            _BLOCK_COLUMNS,
            rank_block(rank),
            num_stages=3,
        )
