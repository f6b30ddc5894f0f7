"""s and dA under dropout, where up to three adapters read one input, each through a mask of its own.

Both sum the masked input against a thin matrix: s over the columns, and dA over the tokens. A mask treats the two axes
alike, so one kernel serves both. Three masks take as long to compute as the input takes to read, so the loop holds
little else: the keys come scrambled from a table, the strides are constants, and whole tiles are read without bounds.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.dropout import Dropout, column_key, drop, token_key
from engine.kernels.splits import Tile, cdiv, rank_block

_KEY_BLOCK = 256  # a multiple of every tile's sides, so that no read of the table needs bounds


@triton.jit(do_not_specialize=["tokens", "stream"])
def _write_keys(table_ptr, keys_ptr, table_stride, tokens, stream, COLUMNS: tl.constexpr, BLOCK: tl.constexpr):
    """A row for each adapter: the columns' keys, and then the tokens'."""
    index, its_stream = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), stream + tl.program_id(1)
    unsalted = tl.load(keys_ptr + index - COLUMNS, (index >= COLUMNS) & (index < COLUMNS + tokens), 0)
    keys = tl.where(index < COLUMNS, column_key(index, its_stream), token_key(unsalted, its_stream))
    tl.store(table_ptr + tl.program_id(1) * table_stride + index, keys)


@triton.jit
def _add_product(total, x, thin_at, in_thin, summed_keys_at, kept_keys, THRESHOLD: tl.constexpr):
    """Only loads and constants may feed the mask, or Triton moves each masked tile through shared memory."""
    thin = tl.load(thin_at) if in_thin is None else tl.load(thin_at, in_thin, 0.0)
    masked = drop(x, tl.load(summed_keys_at)[:, None] * kept_keys[None, :], THRESHOLD)
    return tl.dot(thin, masked, total, input_precision="ieee")


@triton.jit(do_not_specialize=["tokens"])
def _masked_products(
    x_ptr, thin_ptr, parts_ptr, kept_keys_ptr, summed_keys_ptr, table_stride, tokens,
    X_STRIDE: tl.constexpr, THIN_STRIDE: tl.constexpr, K: tl.constexpr, RANK: tl.constexpr, ADAPTERS: tl.constexpr,
    THRESHOLD: tl.constexpr, OVER_TOKENS: tl.constexpr,
    KEPT: tl.constexpr, SUMMED: tl.constexpr, BLOCK_R: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """A tile of x is `[summed, kept]`. Each `_by` is a stride."""
    if OVER_TOKENS:
        summed_count, kept_count, x_by_summed, x_by_kept = tokens, K, X_STRIDE, 1
        thin_by_summed, thin_by_rank, out_by_kept, out_by_rank = THIN_STRIDE, 1, 1, K
    else:
        summed_count, kept_count, x_by_summed, x_by_kept = K, tokens, 1, X_STRIDE
        thin_by_summed, thin_by_rank, out_by_kept, out_by_rank = 1, THIN_STRIDE, ADAPTERS * RANK, 1
    split, splits, first = tl.program_id(0), tl.num_programs(0), tl.program_id(1).to(tl.int64) * KEPT
    kept, summed = tl.arange(0, KEPT), tl.arange(0, SUMMED)
    ranks = tl.program_id(2) * BLOCK_R + tl.arange(0, BLOCK_R)
    is_kept, is_rank = (first + kept < kept_count)[None, :], (ranks < RANK)[:, None]
    x_offsets = summed[:, None] * x_by_summed + kept[None, :] * x_by_kept
    thin_offsets, next_thin = ranks[:, None] * thin_by_rank + summed[None, :] * thin_by_summed, RANK * thin_by_rank
    keys_0 = tl.load(kept_keys_ptr + first + kept)
    keys_1 = tl.load(kept_keys_ptr + (1 % ADAPTERS) * table_stride + first + kept)
    keys_2 = tl.load(kept_keys_ptr + (2 % ADAPTERS) * table_stride + first + kept)
    total_0 = tl.zeros((BLOCK_R, KEPT), tl.float32)
    total_1, total_2 = total_0, total_0
    whole = tl.where(first + KEPT <= kept_count, summed_count // SUMMED, 0)
    for bounded in tl.static_range(2):
        begin, end = (whole, (summed_count + SUMMED - 1) // SUMMED) if bounded else (0, whole)
        if not bounded or begin + split < end:  # even an empty loop takes a microsecond
            for tile in tl.range(begin + split, end, splits, num_stages=STAGES):
                start = tl.cast(tile, tl.int64) * SUMMED
                x_at = x_ptr + (first * x_by_kept + start * x_by_summed) + x_offsets
                if bounded:
                    x = tl.load(x_at, (start + summed < summed_count)[:, None] & is_kept, 0.0)
                    in_thin = is_rank & (start + summed < summed_count)[None, :]
                else:
                    x = tl.load(x_at)
                    in_thin = is_rank if RANK % BLOCK_R else None
                thin_at, keys_at = thin_ptr + start * thin_by_summed + thin_offsets, summed_keys_ptr + start + summed
                total_0 = _add_product(total_0, x, thin_at, in_thin, keys_at, keys_0, THRESHOLD)
                if ADAPTERS > 1:
                    thin_at, keys_at = thin_at + next_thin, keys_at + table_stride
                    total_1 = _add_product(total_1, x, thin_at, in_thin, keys_at, keys_1, THRESHOLD)
                if ADAPTERS > 2:
                    thin_at, keys_at = thin_at + next_thin, keys_at + table_stride
                    total_2 = _add_product(total_2, x, thin_at, in_thin, keys_at, keys_2, THRESHOLD)
    out_at = parts_ptr + (split.to(tl.int64) * kept_count * (ADAPTERS * RANK) + first * out_by_kept)
    out_at += ranks[:, None] * out_by_rank + kept[None, :] * out_by_kept
    tl.store(out_at, total_0, is_rank & is_kept)
    if ADAPTERS > 1:
        tl.store(out_at + RANK * out_by_rank, total_1, is_rank & is_kept)
    if ADAPTERS > 2:
        tl.store(out_at + 2 * RANK * out_by_rank, total_2, is_rank & is_kept)


def masked_products(x: Tensor, thin: Tensor, rank: int, dropout: Dropout, tile: Tile, over_tokens: bool) -> Tensor:
    """Partial sums, without the dropout's gain: of dA over the tokens, where `thin` is ds, or of s, where it is A."""
    (tokens, k), stack, block = x.shape, thin.shape[1 if over_tokens else 0], rank_block(rank)
    adapters, columns = stack // rank, cdiv(k, _KEY_BLOCK) * _KEY_BLOCK
    assert adapters <= 3
    table = x.new_empty(adapters, columns + cdiv(tokens, _KEY_BLOCK) * _KEY_BLOCK, dtype=torch.int32)
    _write_keys[(table.shape[1] // _KEY_BLOCK, adapters)](
        table, dropout.token_keys, table.shape[1], tokens, dropout.first_stream, columns, _KEY_BLOCK
    )
    axes = (k, tile.columns, table), (tokens, tile.tokens, table[:, columns:])
    (kept, kept_side, kept_keys), (summed, summed_side, summed_keys) = axes if over_tokens else axes[::-1]
    if block == 64:
        summed_side //= 2  # for shared memory
    blocks, rank_blocks = cdiv(kept, kept_side), cdiv(rank, block)
    _, splits = tile.split(cdiv(summed, summed_side), blocks * rank_blocks)
    parts = x.new_empty((splits, stack, k) if over_tokens else (splits, tokens, stack), dtype=torch.float32)
    _masked_products[(splits, blocks, rank_blocks)](
        x, thin, parts, kept_keys, summed_keys, table.shape[1], tokens, x.stride(0), thin.stride(0),
        k, rank, adapters, dropout.threshold, over_tokens, kept_side, summed_side, block, tile.stages,
        num_warps=tile.warps,
    )  # fmt: skip
    return parts
