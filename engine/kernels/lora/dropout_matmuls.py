"""s and dA under dropout, where up to three adapters read one input, each through a mask of its own.

Both sum the masked input against a thin matrix: s over the columns, and dA over the tokens. A mask treats the two axes
alike, so one kernel serves both. Three masks take as long to compute as the input takes to read, so the loop holds
little else: the keys come scrambled from a table, the strides are constants, and usual widths need no bounds.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.dropout import Dropout, column_key, drop, token_key
from engine.kernels.splits import Tile, cdiv, rank_block

_PADDING = 128  # a multiple of every tile's sides, so that no read of the keys needs bounds
_REGISTERS = 255  # or the assembler saves some for a third program on a multiprocessor, and orders the masks worse


@triton.jit(do_not_specialize=["tokens", "stream"])
def _prepare(
    table_ptr, keys_ptr, ds_ptr, turned_ptr, table_stride, ds_stride, tokens, stream,
    COLUMNS: tl.constexpr, RANK: tl.constexpr, BLOCK: tl.constexpr, BLOCK_R: tl.constexpr,
):  # fmt: skip
    """The table has a row for each adapter: the columns' keys, then the tokens'. ds becomes `[tiles, stack, BLOCK]`."""
    adapter, within = tl.program_id(1), tl.arange(0, BLOCK)
    index, tile = tl.program_id(0) * BLOCK + within, tl.program_id(0).to(tl.int64) - COLUMNS // BLOCK
    rows = tile * BLOCK + within
    if tile < 0:
        keys = column_key(index, stream + adapter)
    else:
        keys = token_key(tl.load(keys_ptr + rows, rows < tokens, 0), stream + adapter)
        if ds_ptr is not None:
            for start in tl.static_range(0, RANK, BLOCK_R):
                ranks = start + tl.arange(0, BLOCK_R)[:, None]
                ds_at = ds_ptr + rows[None, :] * ds_stride + adapter * RANK + ranks
                turned_rows = (tile * tl.num_programs(1) + adapter) * RANK + ranks
                turned_at = turned_ptr + turned_rows * BLOCK + within[None, :]
                tl.store(turned_at, tl.load(ds_at, (ranks < RANK) & (rows < tokens)[None, :], 0.0), ranks < RANK)
    tl.store(table_ptr + adapter * table_stride + index, keys)


@triton.jit
def _load(at, inside, RAGGED: tl.constexpr):
    return tl.load(at, inside, 0.0) if RAGGED else tl.load(at)


@triton.jit
def _add_product(total, x, thin, summed_keys_at, kept_keys, THRESHOLD: tl.constexpr):
    """Only loads and constants may feed a mask, or Triton moves each masked tile through shared memory."""
    masked = drop(x, tl.load(summed_keys_at)[:, None] * kept_keys[None, :], THRESHOLD)
    return tl.dot(thin, masked, total, input_precision="ieee")


@triton.jit(do_not_specialize=["tokens"])
def _masked_products(
    x_ptr, thin_ptr, parts_ptr, kept_keys_ptr, summed_keys_ptr, table_stride, tokens,
    X_STRIDE: tl.constexpr, THIN_STRIDE: tl.constexpr, K: tl.constexpr, RANK: tl.constexpr, ADAPTERS: tl.constexpr,
    THRESHOLD: tl.constexpr, OVER_TOKENS: tl.constexpr,
    KEPT: tl.constexpr, SUMMED: tl.constexpr, BLOCK_R: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """A tile of x is `[summed, kept]`, where the result keeps the second axis. A thin one is `[ranks, summed]`."""
    split, splits, block = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    kept, within = block * KEPT + tl.arange(0, KEPT), tl.arange(0, SUMMED)
    ranks = tl.program_id(2) * BLOCK_R + tl.arange(0, BLOCK_R)
    if OVER_TOKENS:
        tiles, kept_count, thin_step = tl.cdiv(tokens, SUMMED), K, ADAPTERS * RANK
        out_at, next_out = parts_ptr + ranks[:, None] * K + kept[None, :], RANK * K
    else:
        tiles, kept_count, thin_step = (K + SUMMED - 1) // SUMMED, tokens, 1
        out_at, next_out = parts_ptr + ranks[:, None] + kept[None, :] * (ADAPTERS * RANK), RANK
    is_kept, is_rank = (kept < kept_count)[None, :], (ranks < RANK)[:, None]
    RAGGED_X: tl.constexpr = K % (KEPT if OVER_TOKENS else SUMMED) > 0
    RAGGED_THIN: tl.constexpr = RAGGED_X or RANK % BLOCK_R > 0
    keys_0 = tl.load(kept_keys_ptr + kept)
    keys_1 = tl.load(kept_keys_ptr + (1 % ADAPTERS) * table_stride + kept)
    keys_2 = tl.load(kept_keys_ptr + (2 % ADAPTERS) * table_stride + kept)
    total_0 = tl.zeros((BLOCK_R, KEPT), tl.float32)
    total_1, total_2 = total_0, total_0
    for turn in tl.range(split, tiles, splits, num_stages=STAGES):
        # Each block of tokens starts at another column, which is 1% faster on an H100.
        tile = turn if OVER_TOKENS else (turn + splits * block) % tiles
        start, summed = tl.cast(tile * SUMMED, tl.int64), tile * SUMMED + within
        # Rows beyond the last repeat it. Their ds is zero, and their s is not stored.
        if OVER_TOKENS:
            x_at = x_ptr + kept[None, :] + tl.minimum(summed, tokens - 1).to(tl.int64)[:, None] * X_STRIDE
            in_x, in_thin = is_kept, is_rank
        else:
            x_at = x_ptr + within[:, None] + tl.minimum(kept, tokens - 1).to(tl.int64)[None, :] * X_STRIDE + start
            in_x, in_thin = (summed < K)[:, None], is_rank & (summed < K)[None, :]
        x = _load(x_at, in_x, RAGGED_X)
        thin_at = thin_ptr + ranks[:, None] * THIN_STRIDE + within[None, :] + start * thin_step
        keys_at = summed_keys_ptr + start + within
        total_0 = _add_product(total_0, x, _load(thin_at, in_thin, RAGGED_THIN), keys_at, keys_0, THRESHOLD)
        if ADAPTERS > 1:
            thin = _load(thin_at + RANK * THIN_STRIDE, in_thin, RAGGED_THIN)
            total_1 = _add_product(total_1, x, thin, keys_at + table_stride, keys_1, THRESHOLD)
        if ADAPTERS > 2:
            thin = _load(thin_at + 2 * RANK * THIN_STRIDE, in_thin, RAGGED_THIN)
            total_2 = _add_product(total_2, x, thin, keys_at + 2 * table_stride, keys_2, THRESHOLD)
    out_at += split.to(tl.int64) * kept_count * (ADAPTERS * RANK)
    tl.store(out_at, total_0, is_rank & is_kept)
    if ADAPTERS > 1:
        tl.store(out_at + next_out, total_1, is_rank & is_kept)
    if ADAPTERS > 2:
        tl.store(out_at + 2 * next_out, total_2, is_rank & is_kept)


def masked_products(x: Tensor, thin: Tensor, rank: int, dropout: Dropout, tile: Tile, over_tokens: bool) -> Tensor:
    """Partial sums, without the dropout's gain: of dA over the tokens, where `thin` is ds, or of s, where it is A."""
    (tokens, k), stack, block = x.shape, thin.shape[1 if over_tokens else 0], rank_block(rank)
    adapters, columns, rows = stack // rank, cdiv(k, _PADDING) * _PADDING, cdiv(tokens, _PADDING) * _PADDING
    assert adapters <= 3
    table = x.new_empty(adapters, columns + rows, dtype=torch.int32)
    axes = (k, tile.columns, table), (tokens, tile.tokens, table[:, columns:])
    (kept, kept_side, kept_keys), (summed, summed_side, summed_keys) = axes if over_tokens else axes[::-1]
    if block == 64:
        summed_side //= 2  # for shared memory
    turned = thin.new_empty(rows // summed_side * stack, summed_side) if over_tokens else thin
    _prepare[((columns + rows) // summed_side, adapters)](
        table, dropout.token_keys, thin if over_tokens else None, turned, columns + rows, thin.stride(0), tokens,
        dropout.first_stream, columns, rank, summed_side, block,
    )  # fmt: skip
    blocks, rank_blocks = cdiv(kept, kept_side), cdiv(rank, block)
    _, splits = tile.split(cdiv(summed, summed_side), blocks * rank_blocks)
    parts = x.new_empty((splits, stack, k) if over_tokens else (splits, tokens, stack), dtype=torch.float32)
    _masked_products[(splits, blocks, rank_blocks)](
        x, turned, parts, kept_keys, summed_keys, columns + rows, tokens, x.stride(0), turned.stride(0),
        k, rank, adapters, dropout.threshold, over_tokens, kept_side, summed_side, block, tile.stages,
        num_warps=tile.warps, maxnreg=_REGISTERS,
    )  # fmt: skip
    return parts
