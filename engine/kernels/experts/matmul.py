"""Grouped matmuls: each slot's row times its expert's matrix, and the gradients of the experts' adapters.

An input has a row for each slot, or with `by_token` one for each token, which the kernel then gathers as it reads.
The kernels find the experts' bounds on the GPU, so the host never waits and a CUDA graph can replay them.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.experts.batches import Batch, batches_bytes
from engine.kernels.experts.routing import Routing
from engine.kernels.splits import cdiv, next_power_of_2, rank_block

# Programs that run together share this many tiles of rows, and so find them and the matrix in the cache.
_ROW_TILES_TOGETHER = tl.constexpr(8)


class Rows(NamedTuple):
    values: Tensor
    by_token: bool = False


class Matrices(NamedTuple):
    values: Tensor  # `[experts, outputs, inputs]`, contiguous or the transpose of a contiguous tensor
    experts: range  # which they belong to; the slots of the others are left alone


class LoraTerm(NamedTuple):
    """A second product, which is added to the first."""

    narrow: Tensor  # `[slots, rank]`
    matrices: Tensor  # `[all experts, outputs, rank]`, with any strides


class _Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    programs_per_multiprocessor: int


@triton.jit
def _add_product(
    total,
    row_ptrs,
    matrix_ptr,
    outputs,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    inputs = tl.arange(0, BLOCK_K)
    x_ptrs = row_ptrs[:, None] + inputs[None, :]
    matrix_ptrs = matrix_ptr + inputs[:, None] * INPUT_STRIDE + outputs[None, :] * OUTPUT_STRIDE
    is_output = (outputs < OUTPUTS)[None, :]
    for start in range(0, INPUTS, BLOCK_K):
        if INPUTS % BLOCK_K == 0:
            x = tl.load(x_ptrs)
            matrix = tl.load(matrix_ptrs, is_output, 0.0)
        else:
            is_input = inputs < INPUTS - start
            x = tl.load(x_ptrs, is_input[None, :], 0.0)
            matrix = tl.load(matrix_ptrs, is_input[:, None] & is_output, 0.0)
        total = tl.dot(x, matrix, total, input_precision="ieee")
        x_ptrs += BLOCK_K
        matrix_ptrs += BLOCK_K * INPUT_STRIDE
    return total


@triton.jit(do_not_specialize=["first_expert", "stop_expert"])
def _grouped_matmul(
    x_ptr,
    tokens_ptr,
    bounds_ptr,
    matrices_ptr,
    bias_ptr,
    narrow_ptr,
    lora_ptr,
    out_ptr,
    first_expert,
    stop_expert,
    scale,
    X_STRIDE: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    LORA_EXPERT_STRIDE: tl.constexpr,
    LORA_OUTPUT_STRIDE: tl.constexpr,
    LORA_RANK_STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_E: tl.constexpr,
):
    """The host does not know how many tiles there are. So each program takes every so-manyth, until none is left."""
    experts = tl.arange(0, BLOCK_E)
    is_wanted = (experts >= first_expert) & (experts < stop_expert)
    counts = tl.load(bounds_ptr + experts + 1, is_wanted, 0) - tl.load(bounds_ptr + experts, is_wanted, 0)
    row_tiles = (counts + BLOCK_M - 1) // BLOCK_M
    row_tile_ends = tl.cumsum(row_tiles, 0)
    all_row_tiles = tl.sum(row_tiles)
    output_tiles = (OUTPUTS + BLOCK_N - 1) // BLOCK_N
    tiles_together = _ROW_TILES_TOGETHER * output_tiles

    for tile in range(tl.program_id(0), all_row_tiles * output_tiles, tl.num_programs(0)):
        first_together = tile // tiles_together * _ROW_TILES_TOGETHER
        height = tl.minimum(all_row_tiles - first_together, _ROW_TILES_TOGETHER)
        row_tile = first_together + tile % tiles_together % height
        outputs = tile % tiles_together // height * BLOCK_N + tl.arange(0, BLOCK_N)
        is_earlier = row_tile_ends <= row_tile
        expert = tl.sum(is_earlier.to(tl.int32))
        start = tl.load(bounds_ptr + expert) + (row_tile - tl.sum(tl.where(is_earlier, row_tiles, 0))) * BLOCK_M
        stop = tl.load(bounds_ptr + expert + 1)

        # Rows beyond the expert's read its last one again, which needs no mask.
        slots = start + tl.arange(0, BLOCK_M)
        read = tl.minimum(slots, stop - 1)
        rows = read if tokens_ptr is None else tl.load(tokens_ptr + read)
        total = _add_product(
            tl.zeros((BLOCK_M, BLOCK_N), tl.float32),
            x_ptr + rows.to(tl.int64) * X_STRIDE,
            matrices_ptr + (expert - first_expert).to(tl.int64) * EXPERT_STRIDE,
            outputs,
            OUTPUTS,
            INPUTS,
            OUTPUT_STRIDE,
            INPUT_STRIDE,
            BLOCK_K,
        )
        if narrow_ptr is not None:
            total = _add_product(
                total,
                narrow_ptr + read.to(tl.int64) * RANK,
                lora_ptr + expert.to(tl.int64) * LORA_EXPERT_STRIDE,
                outputs,
                OUTPUTS,
                RANK,
                LORA_OUTPUT_STRIDE,
                LORA_RANK_STRIDE,
                BLOCK_R,
            )
        if bias_ptr is not None:
            total += tl.load(bias_ptr + expert * OUTPUTS + outputs, outputs < OUTPUTS, 0.0)[None, :]
        out_ptrs = out_ptr + slots.to(tl.int64)[:, None] * OUTPUTS + outputs[None, :]
        tl.store(out_ptrs, total * scale, (slots < stop)[:, None] & (outputs < OUTPUTS)[None, :])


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


def matmul_kept_bytes(in_triton: frozenset[str], tokens: int, active: int, experts: int) -> int:
    """What stays with a Routing."""
    return 0 if "grouped_matmul" in in_triton else batches_bytes(tokens, active, experts)


def matmul_scratch_bytes(in_triton: frozenset[str], tokens: int, widths: int, dtype: torch.dtype) -> int:
    """The fallback's batch, which has at most a row for each token. `widths` is that of inputs and outputs together."""
    return 0 if "grouped_matmul" in in_triton else tokens * widths * dtype.itemsize


class TorchGroupedMatmul:
    """Batched cuBLAS."""

    def multiply(
        self,
        x: Rows,
        matrices: Matrices,
        routing: Routing,
        out: Tensor,
        lora: LoraTerm | None = None,
        bias: Tensor | None = None,
        scale: float = 1.0,
    ) -> None:
        """Write `scale * (x matrix' + lora + bias)` for each slot. `out`, and `lora.narrow`, must be contiguous.

        `bias` is `[all experts, outputs]` in fp32. The scale is applied before the result is rounded.
        """
        first = matrices.experts.start
        for batch in routing.batches.within(matrices.experts):
            experts = slice(batch.experts.start, batch.experts.stop)
            its_matrices = matrices.values[experts.start - first : experts.stop - first]
            result = out.new_empty(*batch.padded_slots.shape, out.shape[1])
            if bias is not None:
                result.copy_(bias[experts, None])
            result.baddbmm_(_padded(x, batch), its_matrices.mT, beta=0 if bias is None else scale, alpha=scale)
            if lora:
                result.baddbmm_(_padded(Rows(lora.narrow), batch), lora.matrices[experts].mT, alpha=scale)
            torch.index_select(result.flatten(0, 1), 0, batch.places, out=out[batch.slots])
            del result

    def add_outer_products(self, wide: Rows, narrow: Tensor, routing: Routing, out: Tensor) -> None:
        """Add `wide' narrow`, summed over each expert's slots, to `out`: `[experts, width, rank]`, with any strides."""
        for batch in routing.batches:
            # Its padding is zero, and so adds nothing.
            padded_narrow = narrow.new_zeros(batch.padded_slots.numel(), narrow.shape[1])
            padded_narrow[batch.places] = narrow[batch.slots]
            padded_narrow = padded_narrow.view(len(batch.experts), -1, narrow.shape[1])
            out[batch.experts.start : batch.experts.stop].add_(_padded(wide, batch).mT @ padded_narrow)


def _padded(rows: Rows, batch: Batch) -> Tensor:
    indices = batch.padded_tokens if rows.by_token else batch.padded_slots
    return rows.values.index_select(0, indices.flatten()).unflatten(0, indices.shape)


class TritonGroupedMatmul:
    def __init__(self, shared_memory: int) -> None:
        self._shared_memory = shared_memory

    def multiply(
        self,
        x: Rows,
        matrices: Matrices,
        routing: Routing,
        out: Tensor,
        lora: LoraTerm | None = None,
        bias: Tensor | None = None,
        scale: float = 1.0,
    ) -> None:
        _, outputs, inputs = matrices.values.shape
        tile = _tile_for(outputs, out.dtype, self._shared_memory)
        rank = lora.narrow.shape[1] if lora else 0
        _grouped_matmul[(tile.programs_per_multiprocessor * _multiprocessors(out.device),)](
            x.values,
            routing.tokens if x.by_token else None,
            routing.bounds,
            matrices.values,
            bias,
            *(lora or (None, None)),
            out,
            matrices.experts.start,
            matrices.experts.stop,
            scale,
            x.values.stride(0),
            outputs * inputs,
            *matrices.values.stride()[1:],
            *(lora.matrices.stride() if lora else (0, 0, 0)),
            outputs,
            inputs,
            rank,
            tile.rows,
            tile.outputs,
            tile.inputs,
            min(rank_block(rank), tile.inputs),
            next_power_of_2(len(routing.bounds) - 1),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    def add_outer_products(self, wide: Rows, narrow: Tensor, routing: Routing, out: Tensor) -> None:
        experts, width, rank = out.shape
        tile = _OUTER_TILE
        rows = tile.rows // 2 if narrow.dtype == torch.float32 else tile.rows
        _add_outer_products[(experts, cdiv(width, tile.outputs), cdiv(rank, rank_block(rank)))](
            wide.values,
            routing.tokens if wide.by_token else None,
            routing.bounds,
            narrow,
            out,
            wide.values.stride(0),
            *out.stride(),
            width,
            rank,
            rows,
            tile.outputs,
            rank_block(rank),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )


_OUTER_TILE = _Tile(64, 128, 0, 4, 3, 0)


@functools.cache
def _tile_for(outputs: int, dtype: torch.dtype, shared_memory: int) -> _Tile:
    if dtype == torch.float32:
        return _Tile(64, rank_block(outputs), 32, 4, 2, 2)
    if outputs <= 64:
        return _Tile(64, rank_block(outputs), 128, 4, 3, 4)
    if shared_memory >= 227 << 10:
        return _Tile(128, 256, 64, 8, 4, 1)
    if shared_memory >= 163 << 10:
        return _Tile(128, 128, 64, 4, 3, 2)
    return _Tile(128, 128, 32, 4, 3, 2)


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    """In the interpreter, programs run one after another."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
