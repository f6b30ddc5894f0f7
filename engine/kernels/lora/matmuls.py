"""LoRA's low-rank matmuls, except the two that are folded into the frozen weight's matmul (those for y and dx).

    forward   xa   = scale * dropout(x) @ A.T       y   = x @ W.T + xa @ B.T
    backward  d_xa = scale * dy @ B                 dB += dy.T @ xa             (both from one read of dy)
              dA  += d_xa.T @ dropout(x)            dx  = dy @ W + dropout(d_xa @ A)

So `xa` is the input projected down to the rank, and `d_xa` is the gradient of `dropout(x) @ A.T`.

Adapters that share an input, such as those of q, k and v, are stacked: A is `[adapters * rank, K]`, and `xa` and `d_xa`
have `adapters * rank` columns. Each adapter has its own dropout mask. Adapters that one launch cannot take are left
to a further one.

In the kernels, a tile has BLOCK_T tokens, BLOCK_C columns of x or dy, and BLOCK_R of a rank's columns. The grid's
second axis splits the summed axis (see splits.py).
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.dropout import Dropout, keep_mask, mask_arguments
from engine.kernels.launch import cdiv
from engine.kernels.lora.dropout_matmuls import MOST_ADAPTERS, dropout_matmuls
from engine.kernels.splits import SplitSum, Tile, finish_sums, rank_block


@triton.jit
def _rank_columns(block, RANK: tl.constexpr, BLOCK_R: tl.constexpr):
    """The columns of `xa` in one block of ranks, and which of them exist. A block never spans two adapters."""
    blocks_per_adapter = (RANK + BLOCK_R - 1) // BLOCK_R
    in_adapter = block % blocks_per_adapter * BLOCK_R + tl.arange(0, BLOCK_R)
    return block // blocks_per_adapter * RANK + in_adapter, in_adapter < RANK


@triton.jit
def store_xa(total, xa_ptr, partials_ptr, xa_stride, tokens, rows, ranks, mask, scale, XA_WIDTH: tl.constexpr):
    """Store a tile of `xa`, or a partial sum of it if the sum over columns was split, as it is for few tokens."""
    if tl.num_programs(1) == 1:
        tl.store(xa_ptr + rows[:, None] * xa_stride + ranks[None, :], total * scale, mask)
    else:
        tl.store(partials_ptr + (tl.program_id(1) * tokens + rows[:, None]) * XA_WIDTH + ranks[None, :], total, mask)


@triton.jit(do_not_specialize=["tokens", "tiles_per_split"])
def _project(
    x_ptr,
    a_ptr,
    xa_ptr,
    partials_ptr,
    x_stride,
    a_stride,
    xa_stride,
    tokens,
    tiles_per_split,
    scale,
    K: tl.constexpr,
    RANK: tl.constexpr,
    RANK_BLOCKS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_R: tl.constexpr,
):
    """xa = scale * x @ A.T"""
    ranks, is_rank = _rank_columns(tl.program_id(0) % RANK_BLOCKS, RANK, BLOCK_R)
    rows = (tl.program_id(0) // RANK_BLOCKS).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)
    is_row = rows < tokens
    total = tl.zeros((BLOCK_T, BLOCK_R), tl.float32)
    for tile in range(tiles_per_split):
        columns = (tl.program_id(1) * tiles_per_split + tile) * BLOCK_C + tl.arange(0, BLOCK_C)
        is_column = columns < K
        x = tl.load(x_ptr + rows[:, None] * x_stride + columns[None, :], is_row[:, None] & is_column[None, :], 0.0)
        a = tl.load(a_ptr + ranks[None, :] * a_stride + columns[:, None], is_rank[None, :] & is_column[:, None], 0.0)
        total = tl.dot(x, a, total, input_precision="ieee")
    xa_mask = is_row[:, None] & is_rank[None, :]
    store_xa(total, xa_ptr, partials_ptr, xa_stride, tokens, rows, ranks, xa_mask, scale, RANK)


@triton.jit(do_not_specialize=["tokens", "tiles_per_split"])
def _output_grads(
    dy_ptr,
    xa_ptr,
    b_ptr,
    d_xa_partials_ptr,
    db_partials_ptr,
    dy_stride,
    xa_stride,
    tokens,
    tiles_per_split,
    FIRST_START: tl.constexpr,
    FIRST_N: tl.constexpr,
    LATER_START: tl.constexpr,
    LATER_N: tl.constexpr,
    ADAPTERS: tl.constexpr,
    RANK: tl.constexpr,
    RANK_BLOCKS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_R: tl.constexpr,
):
    """Partial sums of d_xa = dy @ B (one for each block of columns) and of dB = dy.T @ xa (one for each split).

    The first adapter has FIRST_N columns of dy from FIRST_START on. The later ones have LATER_N each, side by side from
    LATER_START on.
    """
    ranks, is_rank = _rank_columns(tl.program_id(0) % RANK_BLOCKS, RANK, BLOCK_R)
    # The first adapter's blocks of columns come first in the grid, so `later` is negative for those.
    later = tl.program_id(0) // RANK_BLOCKS - tl.cdiv(FIRST_N, BLOCK_C)
    blocks_per_later_adapter = tl.cdiv(LATER_N, BLOCK_C)
    adapter = tl.where(later < 0, 0, 1 + later // blocks_per_later_adapter)
    block = tl.where(later < 0, tl.program_id(0) // RANK_BLOCKS, later % blocks_per_later_adapter)
    columns = block * BLOCK_C + tl.arange(0, BLOCK_C)
    is_column = columns < tl.where(later < 0, FIRST_N, LATER_N)
    dy_ptr += tl.where(later < 0, FIRST_START, LATER_START + (adapter - 1) * LATER_N)
    first_b_row = tl.where(later < 0, 0, FIRST_N + (adapter - 1) * LATER_N)
    b_offsets = (first_b_row + columns[:, None]) * RANK + ranks[None, :]
    b_mask = is_column[:, None] & is_rank[None, :]
    b = tl.load(b_ptr + b_offsets, b_mask, 0.0).to(dy_ptr.dtype.element_ty)
    xa_ptr += adapter * RANK
    d_xa_ptr = d_xa_partials_ptr + block.to(tl.int64) * tokens * (ADAPTERS * RANK) + adapter * RANK
    db = tl.zeros((BLOCK_C, BLOCK_R), tl.float32)
    for step in range(tiles_per_split):
        # Start at the last tokens, which the kernel that wrote dy has left in the cache.
        tile = (tiles_per_split - 1 - step) * tl.num_programs(1) + tl.program_id(1)
        rows = tile.to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)
        dy_mask = (rows < tokens)[:, None] & is_column[None, :]
        xa_mask = (rows < tokens)[:, None] & is_rank[None, :]
        dy = tl.load(dy_ptr + rows[:, None] * dy_stride + columns[None, :], dy_mask, 0.0)
        xa = tl.load(xa_ptr + rows[:, None] * xa_stride + ranks[None, :], xa_mask, 0.0)
        db = tl.dot(tl.trans(dy), xa, db, input_precision="ieee")
        d_xa_ptrs = d_xa_ptr + rows[:, None] * (ADAPTERS * RANK) + ranks[None, :]
        tl.store(d_xa_ptrs, tl.dot(dy, b, input_precision="ieee"), xa_mask)
    db_ptr = db_partials_ptr + tl.program_id(1) * ((FIRST_N + (ADAPTERS - 1) * LATER_N) * RANK)
    tl.store(db_ptr + b_offsets, db, b_mask)


@triton.jit(do_not_specialize=["tokens", "tiles_per_split"])
def _a_grad(
    x_ptr,
    d_xa_ptr,
    da_partials_ptr,
    x_stride,
    d_xa_stride,
    split_stride,
    tokens,
    tiles_per_split,
    K: tl.constexpr,
    RANK: tl.constexpr,
    RANK_BLOCKS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_R: tl.constexpr,
):
    """Partial sums of dA = d_xa.T @ x."""
    ranks, is_rank = _rank_columns(tl.program_id(0) % RANK_BLOCKS, RANK, BLOCK_R)
    columns = tl.program_id(0) // RANK_BLOCKS * BLOCK_C + tl.arange(0, BLOCK_C)
    total = tl.zeros((BLOCK_C, BLOCK_R), tl.float32)
    for tile in range(tiles_per_split):
        rows = (tl.program_id(1).to(tl.int64) * tiles_per_split + tile) * BLOCK_T + tl.arange(0, BLOCK_T)
        is_row = rows < tokens
        x = tl.load(x_ptr + rows[:, None] * x_stride + columns[None, :], is_row[:, None] & (columns < K)[None, :], 0.0)
        d_xa = tl.load(d_xa_ptr + rows[:, None] * d_xa_stride + ranks[None, :], is_row[:, None] & is_rank[None, :], 0.0)
        total = tl.dot(tl.trans(x), d_xa, total, input_precision="ieee")
    da_ptrs = da_partials_ptr + tl.program_id(1) * split_stride + ranks[None, :] * K + columns[:, None]
    tl.store(da_ptrs, total, (columns < K)[:, None] & is_rank[None, :])


@triton.jit(do_not_specialize=["tokens", "tiles_per_split", "stream", "threshold"])
def _add_dropped(
    dx_ptr,
    d_xa_ptr,
    a_ptr,
    dx_stride,
    d_xa_stride,
    a_stride,
    tokens,
    tiles_per_split,
    gain,
    keys_ptr,
    stream,
    threshold,
    K: tl.constexpr,
    RANK: tl.constexpr,
    RANK_BLOCKS: tl.constexpr,
    ADAPTERS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_R: tl.constexpr,
    STAGES: tl.constexpr,
):
    """dx += dropout(d_xa @ A), for each adapter.

    A program keeps its columns for many tiles of tokens, because hashing the columns' keys costs more than the masks.
    """
    columns = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)
    is_column = columns < K
    for tile in tl.range(tiles_per_split, num_stages=STAGES):
        rows = (tl.program_id(1).to(tl.int64) * tiles_per_split + tile) * BLOCK_T + tl.arange(0, BLOCK_T)
        is_row = rows < tokens
        dx_ptrs = dx_ptr + rows[:, None] * dx_stride + columns[None, :]
        dx_mask = is_row[:, None] & is_column[None, :]
        keys = tl.load(keys_ptr + rows, is_row, 0)
        dx = tl.load(dx_ptrs, dx_mask, 0.0).to(tl.float32)
        for adapter in tl.static_range(ADAPTERS):
            update = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
            for block in range(RANK_BLOCKS // ADAPTERS):
                ranks, is_rank = _rank_columns(adapter * (RANK_BLOCKS // ADAPTERS) + block, RANK, BLOCK_R)
                d_xa_ptrs = d_xa_ptr + rows[:, None] * d_xa_stride + ranks[None, :]
                a_ptrs = a_ptr + ranks[:, None] * a_stride + columns[None, :]
                d_xa = tl.load(d_xa_ptrs, is_row[:, None] & is_rank[None, :], 0.0)
                a = tl.load(a_ptrs, is_rank[:, None] & is_column[None, :], 0.0)
                update = tl.dot(d_xa, a, update, input_precision="ieee")
            dx = tl.where(keep_mask(keys, columns, stream + adapter, threshold), dx + update * gain, dx)
        tl.store(dx_ptrs, dx, dx_mask)


class TorchLora:
    def project(self, x: Tensor, a: Tensor, xa: Tensor, rank: int, scale: float, dropout: Dropout | None) -> None:
        """xa = scale * dropout(x) @ a.T"""
        if dropout is None:
            torch.mul(x @ a.T, scale, out=xa)
            return
        for adapter, (its_a, its_xa) in enumerate(zip(a.split(rank), xa.split(rank, dim=1), strict=True)):
            torch.mul((x * dropout.mask(adapter, x.shape[1])) @ its_a.T, scale * dropout.gain, out=its_xa)

    def output_grads(
        self, dy: Tensor, spans: Sequence[slice], xa: Tensor, b: Tensor, d_xa: Tensor, db: Tensor, scale: float
    ) -> None:
        """d_xa = scale * dy @ b, and db += dy.T @ xa, for each adapter. `spans` are the adapters' columns of dy.

        `b` and `db` are fp32, with the adapters one above the other.
        """
        heights = [span.stop - span.start for span in spans]
        rank = b.shape[1]
        adapters = zip(
            spans, xa.split(rank, dim=1), b.split(heights), d_xa.split(rank, dim=1), db.split(heights), strict=True
        )
        for span, its_xa, its_b, its_d_xa, its_db in adapters:
            torch.mul(dy[:, span] @ its_b.to(dy.dtype), scale, out=its_d_xa)
            its_db += dy[:, span].T @ its_xa

    def a_grad(self, x: Tensor, d_xa: Tensor, da: Tensor, rank: int, dropout: Dropout | None) -> None:
        """da += d_xa.T @ dropout(x)"""
        if dropout is None:
            da += d_xa.T @ x
            return
        for adapter, (its_da, its_d_xa) in enumerate(zip(da.split(rank), d_xa.split(rank, dim=1), strict=True)):
            its_da.add_(its_d_xa.T @ (x * dropout.mask(adapter, x.shape[1])), alpha=dropout.gain)

    def add_dropped(self, dx: Tensor, d_xa: Tensor, a: Tensor, rank: int, dropout: Dropout) -> None:
        """dx += dropout(d_xa @ a)"""
        for adapter, (its_a, its_d_xa) in enumerate(zip(a.split(rank), d_xa.split(rank, dim=1), strict=True)):
            dx.add_((its_d_xa @ its_a).mul_(dropout.mask(adapter, dx.shape[1])), alpha=dropout.gain)


class LoraTiles(NamedTuple):
    """The launch settings of each kernel."""

    project: Tile
    output_grads: Tile
    a_grad: Tile
    project_with_dropout: Tile
    a_grad_with_dropout: Tile
    add_dropped: Tile


# Tiles are fixed, not autotuned, so that no run waits for tuning. The large ones were picked on an H100.
_LARGE = LoraTiles(
    project=Tile(tokens=64, columns=128, warps=4, stages=5),
    output_grads=Tile(tokens=64, columns=256, warps=8, stages=3),
    a_grad=Tile(tokens=64, columns=128, warps=4, stages=4),
    project_with_dropout=Tile(tokens=64, columns=128, warps=4, stages=3, concurrent_programs=264),
    a_grad_with_dropout=Tile(tokens=128, columns=64, warps=4, stages=3, concurrent_programs=264),
    add_dropped=Tile(tokens=32, columns=128, warps=4, stages=3, concurrent_programs=396),
)
_MEDIUM = LoraTiles(
    project=Tile(tokens=64, columns=64, warps=4, stages=4),
    output_grads=Tile(tokens=32, columns=128, warps=4, stages=3),
    a_grad=Tile(tokens=64, columns=64, warps=4, stages=4),
    project_with_dropout=Tile(tokens=64, columns=64, warps=4, stages=4, concurrent_programs=264),
    a_grad_with_dropout=Tile(tokens=64, columns=64, warps=4, stages=4, concurrent_programs=264),
    add_dropped=Tile(tokens=32, columns=128, warps=4, stages=3, concurrent_programs=396),
)
_SMALL = LoraTiles(
    project=Tile(tokens=32, columns=64, warps=4, stages=2),
    output_grads=Tile(tokens=32, columns=64, warps=4, stages=2),
    a_grad=Tile(tokens=32, columns=64, warps=4, stages=2),
    project_with_dropout=Tile(tokens=32, columns=64, warps=4, stages=2),
    a_grad_with_dropout=Tile(tokens=32, columns=64, warps=4, stages=2),
    add_dropped=Tile(tokens=32, columns=64, warps=4, stages=1, concurrent_programs=528),
)


class TritonLora:
    def __init__(self, shared_memory: int) -> None:
        if shared_memory >= 200 << 10:
            self.tiles_for_16_bits = _LARGE
        elif shared_memory >= 96 << 10:
            self.tiles_for_16_bits = _MEDIUM
        else:
            self.tiles_for_16_bits = _SMALL
        self._finish_sums = partial(finish_sums, discard=self.tiles_for_16_bits is _LARGE)

    def project(self, x: Tensor, a: Tensor, xa: Tensor, rank: int, scale: float, dropout: Dropout | None) -> None:
        tokens, k = x.shape
        tiles = self._tiles(x)
        if dropout and len(a) > MOST_ADAPTERS * rank:
            for ranks, its_dropout in _dropout_groups(len(a), rank, dropout):
                self.project(x, a[ranks], xa[:, ranks], rank, scale, its_dropout)
            return
        if dropout:
            partials = dropout_matmuls(x, a, rank, dropout, tiles.project_with_dropout, over_tokens=False)
            self._finish_sums(write=SplitSum(partials, xa, scale * dropout.gain))
            return
        tile = tiles.project
        constants = _kernel_constants(tile, len(a), len(a))
        programs = constants["RANK_BLOCKS"] * cdiv(tokens, tile.tokens)
        tiles_per_split, splits = tile.split(cdiv(k, tile.columns), programs)
        partials = x.new_empty(splits, *xa.shape, dtype=torch.float32)
        _project[(programs, splits)](
            x, a, xa, partials, x.stride(0), a.stride(0), xa.stride(0), tokens, tiles_per_split, scale, K=k, **constants
        )
        self._finish_sums(write=SplitSum(partials, xa, scale), compile_only=splits == 1)

    def output_grads(
        self, dy: Tensor, spans: Sequence[slice], xa: Tensor, b: Tensor, d_xa: Tensor, db: Tensor, scale: float
    ) -> None:
        tokens = len(dy)
        rank = b.shape[1]
        count = _spans_in_one_launch(spans)
        if count < len(spans):
            width = count * rank
            height = sum(span.stop - span.start for span in spans[:count])
            self.output_grads(dy, spans[:count], xa[:, :width], b[:height], d_xa[:, :width], db[:height], scale)
            self.output_grads(dy, spans[count:], xa[:, width:], b[height:], d_xa[:, width:], db[height:], scale)
            return
        tile = self._tiles(dy).output_grads
        first = spans[0]
        later = spans[1] if len(spans) > 1 else first
        constants = _kernel_constants(tile, rank, rank)
        column_blocks = [cdiv(span.stop - span.start, tile.columns) for span in spans]
        programs = sum(column_blocks) * constants["RANK_BLOCKS"]
        tiles_per_split, splits = tile.split(cdiv(tokens, tile.tokens), programs)
        d_xa_partials = dy.new_empty(max(column_blocks), *d_xa.shape)
        db_partials = db.new_empty(splits, *db.shape)
        _output_grads[(programs, splits)](
            dy,
            xa,
            b,
            d_xa_partials,
            db_partials,
            dy.stride(0),
            xa.stride(0),
            tokens,
            tiles_per_split,
            first.start,
            first.stop - first.start,
            later.start,
            later.stop - later.start,
            len(spans),
            **constants,
        )
        # An adapter's d_xa has a partial sum for each of its blocks of columns, so the later adapters' count may
        # differ.
        self._finish_sums(
            write=SplitSum(d_xa_partials[: column_blocks[0]], d_xa, scale),
            add=SplitSum(db_partials, db),
            tail=(rank, column_blocks[-1]),
        )

    def a_grad(self, x: Tensor, d_xa: Tensor, da: Tensor, rank: int, dropout: Dropout | None) -> None:
        tokens, k = x.shape
        tiles = self._tiles(x)
        if dropout and len(da) > MOST_ADAPTERS * rank:
            for ranks, its_dropout in _dropout_groups(len(da), rank, dropout):
                self.a_grad(x, d_xa[:, ranks], da[ranks], rank, its_dropout)
            return
        if dropout:
            partials = dropout_matmuls(x, d_xa, rank, dropout, tiles.a_grad_with_dropout, over_tokens=True)
            self._finish_sums(add=SplitSum(partials, da, dropout.gain))
            return
        tile = tiles.a_grad
        constants = _kernel_constants(tile, len(da), len(da))
        programs = constants["RANK_BLOCKS"] * cdiv(k, tile.columns)
        tiles_per_split, splits = tile.split(cdiv(tokens, tile.tokens), programs)
        partials = da.new_empty(splits, *da.shape)
        _a_grad[(programs, splits)](
            x, d_xa, partials, x.stride(0), d_xa.stride(0), da.numel(), tokens, tiles_per_split, K=k, **constants
        )
        self._finish_sums(add=SplitSum(partials, da))

    def add_dropped(self, dx: Tensor, d_xa: Tensor, a: Tensor, rank: int, dropout: Dropout) -> None:
        tokens, k = dx.shape
        tile = self._tiles(dx).add_dropped
        programs = cdiv(k, tile.columns)
        constants = _kernel_constants(tile, len(a), rank)
        tiles_per_split, splits = tile.split(cdiv(tokens, tile.tokens), programs)
        # Each stage holds a copy of the tiles, and those of a larger rank would not fit shared memory several times.
        stages = tile.stages if constants["BLOCK_R"] == 16 else 1
        _add_dropped[(programs, splits)](
            dx,
            d_xa,
            a,
            dx.stride(0),
            d_xa.stride(0),
            a.stride(0),
            tokens,
            tiles_per_split,
            dropout.gain,
            *mask_arguments(dropout),
            K=k,
            ADAPTERS=len(a) // rank,
            STAGES=stages,
            **constants,
        )

    def _tiles(self, activations: Tensor) -> LoraTiles:
        return _SMALL if activations.dtype == torch.float32 else self.tiles_for_16_bits


def _dropout_groups(xa_width: int, rank: int, dropout: Dropout) -> Iterator[tuple[slice, Dropout]]:
    """The columns of `xa` and the masks of each group of adapters that `dropout_matmuls` takes at once."""
    for first in range(0, xa_width // rank, MOST_ADAPTERS):
        ranks = slice(first * rank, (first + MOST_ADAPTERS) * rank)
        yield ranks, dropout._replace(first_stream=dropout.first_stream + first)


def _spans_in_one_launch(spans: Sequence[slice]) -> int:
    """`_output_grads` takes any first span, and after it spans that are adjacent and of one width, as k and v are."""
    for index in range(2, len(spans)):
        before = spans[index - 1]
        if spans[index] != slice(before.stop, 2 * before.stop - before.start):
            return index
    return len(spans)


def _kernel_constants(tile: Tile, xa_width: int, rank: int) -> dict[str, int]:
    """Without dropout, callers treat all stacked adapters as one of rank `xa_width`, so that the input is read once."""
    block = rank_block(rank)
    return {"RANK": rank, "RANK_BLOCKS": xa_width // rank * cdiv(rank, block), "BLOCK_R": block, **tile.options()}
