"""The grouped matmul: each slot's row times its expert's matrix.

The kernel gathers a token's row as it reads it. It finds the experts' tiles of rows on the GPU, so the host never waits
and a CUDA graph can replay it.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.experts.batches import batches_bytes
from engine.kernels.experts.routing import Routing, Rows
from engine.kernels.experts.row_tiles import TILE_ROWS, row_tiles_bytes
from engine.kernels.launch import HAS_TENSOR_DESCRIPTORS, cdiv, tensor_descriptor
from engine.kernels.splits import rank_block

# Programs that run together share this many tiles of rows, and so find them and the matrix in the cache.
_ROW_TILES_TOGETHER = tl.constexpr(16)


class Matrices(NamedTuple):
    values: Tensor  # `[experts, outputs, inputs]`, contiguous or the transpose of a contiguous tensor
    experts: range  # which they belong to; the slots of the others are left alone


class LoraTerm(NamedTuple):
    """`narrow @ matrices.mT`, which is added to the result. `narrow` is xa or d_xa."""

    narrow: Tensor  # `[slots, rank]`
    matrices: Tensor  # `[all experts, outputs, rank]`, contiguous or transposed as in Matrices


class _Tile(NamedTuple):
    outputs: int
    inputs: int
    warps: int
    stages: int
    uses_tma: bool = False  # Hopper's tensor memory accelerator loads the matrix


@triton.jit
def _add_product(
    total,
    row_ptrs,
    matrices_ptr,
    descriptor,
    index,
    first_output,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Add the rows times the `index`th of the matrices. `TRANSPOSED` ones lie as `[inputs, outputs]`."""
    inputs = tl.arange(0, BLOCK_K)
    outputs = first_output + tl.arange(0, BLOCK_N)
    is_output = (outputs < OUTPUTS)[None, :]
    x_ptrs = row_ptrs[:, None] + inputs[None, :]
    matrix_ptrs = matrices_ptr + index.to(tl.int64) * OUTPUTS * INPUTS
    if TRANSPOSED:
        matrix_ptrs += inputs[:, None] * OUTPUTS + outputs[None, :]
    else:
        matrix_ptrs += inputs[:, None] + outputs[None, :] * INPUTS
    for start in range(0, INPUTS, BLOCK_K):
        is_input = inputs < INPUTS - start
        x = tl.load(x_ptrs) if INPUTS % BLOCK_K == 0 else tl.load(x_ptrs, is_input[None, :], 0.0)
        if descriptor is not None and TRANSPOSED:
            matrix = descriptor.load([index * INPUTS + start, first_output])
        elif descriptor is not None:
            matrix = tl.trans(descriptor.load([index * OUTPUTS + first_output, start]))
        elif INPUTS % BLOCK_K == 0:
            matrix = tl.load(matrix_ptrs, is_output, 0.0)
        else:
            matrix = tl.load(matrix_ptrs, is_input[:, None] & is_output, 0.0)
        total = tl.dot(x, matrix, total, input_precision="ieee")
        x_ptrs += BLOCK_K
        matrix_ptrs += BLOCK_K * OUTPUTS if TRANSPOSED else BLOCK_K
    return total


@triton.jit(do_not_specialize=["first_expert", "stop_expert"])
def _grouped_matmul(
    x_ptr,
    tokens_ptr,
    table_ptr,
    tile_bounds_ptr,
    matrices_ptr,
    descriptor,
    bias_ptr,
    narrow_ptr,
    lora_ptr,
    out_ptr,
    first_expert,
    stop_expert,
    scale,
    X_STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    RANK: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    LORA_TRANSPOSED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_R: tl.constexpr,
):
    """The host has only estimated the number of tiles, so a program may take several, or none."""
    first_row_tile = tl.load(tile_bounds_ptr + first_expert)
    row_tiles = tl.load(tile_bounds_ptr + stop_expert) - first_row_tile
    output_tiles = (OUTPUTS + BLOCK_N - 1) // BLOCK_N
    tiles_together = _ROW_TILES_TOGETHER * output_tiles
    for tile in range(tl.program_id(0), row_tiles * output_tiles, tl.num_programs(0)):
        first_together = tile // tiles_together * _ROW_TILES_TOGETHER
        height = tl.minimum(row_tiles - first_together, _ROW_TILES_TOGETHER)
        entry_ptr = table_ptr + 3 * (first_row_tile + first_together + tile % tiles_together % height)
        first_output = tile % tiles_together // height * BLOCK_N
        expert = tl.load(entry_ptr)
        start = tl.load(entry_ptr + 1)
        stop = tl.load(entry_ptr + 2)

        # There is code for a whole tile, and for half of one, which may be enough for an expert's last rows.
        halvings_needed = tl.where(stop - start > BLOCK_M // 2, 0, 1)
        for halvings in tl.static_range(2):
            if halvings == halvings_needed:
                slots = start + tl.arange(0, BLOCK_M >> halvings)
                # Rows beyond the expert's read its last one again, which needs no mask.
                read = tl.minimum(slots, stop - 1)
                rows = read if tokens_ptr is None else tl.load(tokens_ptr + read)
                total = _add_product(
                    tl.zeros((BLOCK_M >> halvings, BLOCK_N), tl.float32),
                    x_ptr + rows.to(tl.int64) * X_STRIDE,
                    matrices_ptr,
                    descriptor,
                    expert - first_expert,
                    first_output,
                    OUTPUTS,
                    INPUTS,
                    TRANSPOSED,
                    BLOCK_N,
                    BLOCK_K,
                )
                if narrow_ptr is not None:
                    total = _add_product(
                        total,
                        narrow_ptr + read.to(tl.int64) * RANK,
                        lora_ptr,
                        None,
                        expert,
                        first_output,
                        OUTPUTS,
                        RANK,
                        LORA_TRANSPOSED,
                        BLOCK_N,
                        BLOCK_R,
                    )
                outputs = first_output + tl.arange(0, BLOCK_N)
                if bias_ptr is not None:
                    total += tl.load(bias_ptr + expert * OUTPUTS + outputs, outputs < OUTPUTS, 0.0)[None, :]
                out_ptrs = out_ptr + slots.to(tl.int64)[:, None] * OUTPUTS + outputs[None, :]
                tl.store(out_ptrs, total * scale, (slots < stop)[:, None] & (outputs < OUTPUTS)[None, :])


def matmul_kept_bytes(in_triton: frozenset[str], tokens: int, active: int, experts: int) -> int:
    """What stays with a Routing."""
    in_fallback = 0 if {"grouped_matmul", "outer_products"} <= in_triton else batches_bytes(tokens, active, experts)
    return in_fallback + (row_tiles_bytes(tokens * active, experts) if "grouped_matmul" in in_triton else 0)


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
            result.baddbmm_(x.padded(batch), its_matrices.mT, beta=0 if bias is None else scale, alpha=scale)
            if lora:
                result.baddbmm_(Rows(lora.narrow).padded(batch), lora.matrices[experts].mT, alpha=scale)
            torch.index_select(result.flatten(0, 1), 0, batch.places, out=out[batch.slots])
            del result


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
        experts, outputs, inputs = matrices.values.shape
        tile = _tile_for(outputs, inputs, out.dtype, self._shared_memory)
        rank = lora.narrow.shape[1] if lora else 0
        # On average, an expert's last tile is half full.
        row_tiles = cdiv(len(out) * experts, TILE_ROWS * (len(routing.bounds) - 1)) + experts * 5 // 8
        _grouped_matmul[(row_tiles * cdiv(outputs, tile.outputs),)](
            x.values,
            routing.tokens if x.by_token else None,
            *routing.row_tiles,
            matrices.values,
            _descriptor(matrices.values, tile) if tile.uses_tma else None,
            bias,
            *(lora or (None, None)),
            out,
            matrices.experts.start,
            matrices.experts.stop,
            scale,
            x.values.stride(0),
            outputs,
            inputs,
            rank,
            not matrices.values.is_contiguous(),
            lora is not None and not lora.matrices.is_contiguous(),
            TILE_ROWS,
            tile.outputs,
            tile.inputs,
            min(rank_block(rank), tile.inputs),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )


@functools.cache
def _tile_for(outputs: int, inputs: int, dtype: torch.dtype, shared_memory: int) -> _Tile:
    """Only those for 227 KiB of shared memory are measured, on an H200."""
    if dtype == torch.float32:
        return _Tile(rank_block(outputs), 32, warps=8, stages=2)
    if outputs <= 64:
        return _Tile(rank_block(outputs), 64, warps=4, stages=4)
    if shared_memory >= 227 << 10:
        # TMA needs aligned rows, and a tile must not reach into the next expert's inputs.
        uses_tma = HAS_TENSOR_DESCRIPTORS and outputs % 8 == 0 and inputs % 64 == 0
        return _Tile(256, 64, warps=8, stages=4, uses_tma=uses_tma)
    if shared_memory >= 163 << 10:
        return _Tile(128, 64, warps=4, stages=3)
    return _Tile(128, 32, warps=4, stages=4)


def _descriptor(matrices: Tensor, tile: _Tile) -> Any:
    """Of all the matrices, one above the other."""
    if matrices.is_contiguous():
        return tensor_descriptor(matrices.flatten(0, 1), tile.outputs, tile.inputs)
    return tensor_descriptor(matrices.mT.flatten(0, 1), tile.inputs, tile.outputs)
