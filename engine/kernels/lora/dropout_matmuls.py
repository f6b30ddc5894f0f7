"""The LoRA matmuls that read the input through dropout. Up to three adapters share it, each with a mask of its own.

    xa = dropout(x) @ A.T       sums over the columns of x, and keeps its tokens
    dA = d_xa.T @ dropout(x)    sums over the tokens of x, and keeps its columns

A mask treats the two axes alike, so one kernel serves both. It speaks of the *summed* and the *kept* axis of x, and
calls the other operand (A or d_xa) the *factor*. The PyTorch reference is `TorchLora` in matmuls.py.

Three masks take as long to compute as the input takes to read, so the loop holds little else: the dropout keys are
hashed beforehand, the strides are constants, and usual widths need no bounds checks.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.dropout import Dropout, column_key, drop, token_key
from engine.kernels.launch import cdiv
from engine.kernels.splits import Tile, rank_block

MOST_ADAPTERS = 3
# The keys are padded to a multiple of every tile's sides, so that no read of them needs a bounds check.
_KEY_PADDING = 128
# Without this, the assembler saves registers for a third program on each multiprocessor, and schedules the masks worse.
_REGISTERS = 255


@triton.jit(do_not_specialize=["tokens", "stream"])
def _prepare_dropout(
    keys_ptr,
    token_keys_ptr,
    d_xa_ptr,
    transposed_ptr,
    keys_stride,
    d_xa_stride,
    tokens,
    stream,
    COLUMNS: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_R: tl.constexpr,
):
    """Write a row of dropout keys for each adapter: first the columns' keys, then the tokens'.

    If d_xa is given, also transpose it tile by tile, to `[tiles, adapters * RANK, BLOCK]`.
    """
    adapter = tl.program_id(1)
    in_tile = tl.arange(0, BLOCK)
    index = tl.program_id(0) * BLOCK + in_tile
    # Negative in the programs that hash the columns.
    token_tile = tl.program_id(0).to(tl.int64) - COLUMNS // BLOCK
    rows = token_tile * BLOCK + in_tile
    if token_tile < 0:
        keys = column_key(index, stream + adapter)
    else:
        keys = token_key(tl.load(token_keys_ptr + rows, rows < tokens, 0), stream + adapter)
        if d_xa_ptr is not None:
            for start in tl.static_range(0, RANK, BLOCK_R):
                ranks = start + tl.arange(0, BLOCK_R)[:, None]
                d_xa_ptrs = d_xa_ptr + rows[None, :] * d_xa_stride + adapter * RANK + ranks
                transposed_rows = (token_tile * tl.num_programs(1) + adapter) * RANK + ranks
                transposed_ptrs = transposed_ptr + transposed_rows * BLOCK + in_tile[None, :]
                d_xa = tl.load(d_xa_ptrs, (ranks < RANK) & (rows < tokens)[None, :], 0.0)
                tl.store(transposed_ptrs, d_xa, ranks < RANK)
    tl.store(keys_ptr + adapter * keys_stride + index, keys)


@triton.jit
def _load(ptrs, mask, CHECK_BOUNDS: tl.constexpr):
    return tl.load(ptrs, mask, 0.0) if CHECK_BOUNDS else tl.load(ptrs)


@triton.jit
def _accumulate(total, x, factor, summed_key_ptrs, kept_keys, THRESHOLD: tl.constexpr):
    """total + factor @ dropout(x)

    Only loads and constants may feed the mask. Otherwise Triton moves each masked tile through shared memory.
    """
    dropped = drop(x, tl.load(summed_key_ptrs)[:, None] * kept_keys[None, :], THRESHOLD)
    return tl.dot(factor, dropped, total, input_precision="ieee")


@triton.jit(do_not_specialize=["tokens"])
def _dropout_matmuls(
    x_ptr,
    factor_ptr,
    partials_ptr,
    kept_keys_ptr,
    summed_keys_ptr,
    keys_stride,
    tokens,
    X_STRIDE: tl.constexpr,
    FACTOR_STRIDE: tl.constexpr,
    K: tl.constexpr,
    RANK: tl.constexpr,
    ADAPTERS: tl.constexpr,
    THRESHOLD: tl.constexpr,
    OVER_TOKENS: tl.constexpr,
    BLOCK_KEPT: tl.constexpr,
    BLOCK_SUMMED: tl.constexpr,
    BLOCK_R: tl.constexpr,
    STAGES: tl.constexpr,
):
    """A tile of x is `[summed, kept]`, one of the factor is `[ranks, summed]`, and the result's is `[ranks, kept]`."""
    split = tl.program_id(0)
    splits = tl.num_programs(0)
    block = tl.program_id(1)
    kept = block * BLOCK_KEPT + tl.arange(0, BLOCK_KEPT)
    in_tile = tl.arange(0, BLOCK_SUMMED)
    ranks = tl.program_id(2) * BLOCK_R + tl.arange(0, BLOCK_R)
    if OVER_TOKENS:
        tiles = tl.cdiv(tokens, BLOCK_SUMMED)
        kept_count = K
        factor_step = ADAPTERS * RANK
        out_ptrs = partials_ptr + ranks[:, None] * K + kept[None, :]
        out_adapter_stride = RANK * K
    else:
        tiles = (K + BLOCK_SUMMED - 1) // BLOCK_SUMMED
        kept_count = tokens
        factor_step = 1
        out_ptrs = partials_ptr + ranks[:, None] + kept[None, :] * (ADAPTERS * RANK)
        out_adapter_stride = RANK
    is_kept = (kept < kept_count)[None, :]
    is_rank = (ranks < RANK)[:, None]
    CHECK_X: tl.constexpr = K % (BLOCK_KEPT if OVER_TOKENS else BLOCK_SUMMED) > 0
    CHECK_FACTOR: tl.constexpr = CHECK_X or RANK % BLOCK_R > 0
    # Triton has no lists of tensors, so each of the three adapters has variables of its own.
    keys_0 = tl.load(kept_keys_ptr + kept)
    keys_1 = tl.load(kept_keys_ptr + (1 % ADAPTERS) * keys_stride + kept)
    keys_2 = tl.load(kept_keys_ptr + (2 % ADAPTERS) * keys_stride + kept)
    total_0 = tl.zeros((BLOCK_R, BLOCK_KEPT), tl.float32)
    total_1 = total_0
    total_2 = total_0
    for step in tl.range(split, tiles, splits, num_stages=STAGES):
        # Each block of tokens starts at another column, which is 1% faster on an H100.
        tile = step if OVER_TOKENS else (step + splits * block) % tiles
        start = tl.cast(tile * BLOCK_SUMMED, tl.int64)
        summed = tile * BLOCK_SUMMED + in_tile
        # Rows beyond the last token repeat it, which is harmless: their d_xa is zero, and their xa is not stored.
        if OVER_TOKENS:
            x_ptrs = x_ptr + kept[None, :] + tl.minimum(summed, tokens - 1).to(tl.int64)[:, None] * X_STRIDE
            x_mask = is_kept
            factor_mask = is_rank
        else:
            x_ptrs = x_ptr + in_tile[:, None] + tl.minimum(kept, tokens - 1).to(tl.int64)[None, :] * X_STRIDE + start
            x_mask = (summed < K)[:, None]
            factor_mask = is_rank & (summed < K)[None, :]
        x = _load(x_ptrs, x_mask, CHECK_X)
        factor_ptrs = factor_ptr + ranks[:, None] * FACTOR_STRIDE + in_tile[None, :] + start * factor_step
        key_ptrs = summed_keys_ptr + start + in_tile
        factor = _load(factor_ptrs, factor_mask, CHECK_FACTOR)
        total_0 = _accumulate(total_0, x, factor, key_ptrs, keys_0, THRESHOLD)
        if ADAPTERS > 1:
            factor = _load(factor_ptrs + RANK * FACTOR_STRIDE, factor_mask, CHECK_FACTOR)
            total_1 = _accumulate(total_1, x, factor, key_ptrs + keys_stride, keys_1, THRESHOLD)
        if ADAPTERS > 2:
            factor = _load(factor_ptrs + 2 * RANK * FACTOR_STRIDE, factor_mask, CHECK_FACTOR)
            total_2 = _accumulate(total_2, x, factor, key_ptrs + 2 * keys_stride, keys_2, THRESHOLD)
    out_ptrs += split.to(tl.int64) * kept_count * (ADAPTERS * RANK)
    tl.store(out_ptrs, total_0, is_rank & is_kept)
    if ADAPTERS > 1:
        tl.store(out_ptrs + out_adapter_stride, total_1, is_rank & is_kept)
    if ADAPTERS > 2:
        tl.store(out_ptrs + 2 * out_adapter_stride, total_2, is_rank & is_kept)


def dropout_matmuls(x: Tensor, factor: Tensor, rank: int, dropout: Dropout, tile: Tile, over_tokens: bool) -> Tensor:
    """With `over_tokens`, `factor` is d_xa and the result is partial sums of dA. Otherwise they are A and xa.

    The caller multiplies by `dropout.gain`.
    """
    tokens, k = x.shape
    xa_width = factor.shape[1 if over_tokens else 0]
    adapters = xa_width // rank
    assert adapters <= MOST_ADAPTERS
    padded_columns = cdiv(k, _KEY_PADDING) * _KEY_PADDING
    padded_tokens = cdiv(tokens, _KEY_PADDING) * _KEY_PADDING
    keys_per_adapter = padded_columns + padded_tokens
    keys = x.new_empty(adapters, keys_per_adapter, dtype=torch.int32)

    # Each axis of x: its length, a tile's side along it, and its dropout keys.
    column_axis = (k, tile.columns, keys)
    token_axis = (tokens, tile.tokens, keys[:, padded_columns:])
    kept, block_kept, kept_keys = column_axis if over_tokens else token_axis
    summed, block_summed, summed_keys = token_axis if over_tokens else column_axis
    block_r = rank_block(rank)
    if block_r == 64:
        block_summed //= 2  # or the tiles would not fit shared memory

    # The kernel wants the factor's summed axis contiguous. That of A is, but d_xa must be transposed first.
    d_xa = None
    if over_tokens:
        d_xa = factor
        kernel_factor = factor.new_empty(padded_tokens // block_summed * xa_width, block_summed)
        partial_shape = (xa_width, k)
    else:
        kernel_factor = factor
        partial_shape = (tokens, xa_width)
    _prepare_dropout[(keys_per_adapter // block_summed, adapters)](
        keys,
        dropout.token_keys,
        d_xa,
        kernel_factor,
        keys_per_adapter,
        factor.stride(0),
        tokens,
        dropout.first_stream,
        padded_columns,
        rank,
        block_summed,
        block_r,
    )

    kept_blocks = cdiv(kept, block_kept)
    rank_blocks = cdiv(rank, block_r)
    _, splits = tile.split(cdiv(summed, block_summed), kept_blocks * rank_blocks)
    partials = x.new_empty((splits, *partial_shape), dtype=torch.float32)
    _dropout_matmuls[(splits, kept_blocks, rank_blocks)](
        x,
        kernel_factor,
        partials,
        kept_keys,
        summed_keys,
        keys_per_adapter,
        tokens,
        x.stride(0),
        kernel_factor.stride(0),
        k,
        rank,
        adapters,
        dropout.threshold,
        over_tokens,
        block_kept,
        block_summed,
        block_r,
        tile.stages,
        num_warps=tile.warps,
        maxnreg=_REGISTERS,
    )
    return partials
