"""LoRA's skinny products: everything but the two that fold into the base product.

    forward   s  = scale * drop(x) @ A'        y  = x @ W' + s @ B'
    backward  ds = scale * dy @ B              dB += dy' @ s          (one read of dy)
              dA += ds' @ drop(x)              dx = dy @ W + drop(ds @ A)

Adapters that share an input are stacked: A is `[adapters * rank, k]`, and s and ds have as many columns. Each has
its own dropout mask.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.dropout import Dropout, keep_mask, mask_arguments
from engine.kernels.lora.dropout_matmuls import masked_products
from engine.kernels.splits import Sum, Tile, cdiv, finish, rank_block


@triton.jit
def _rank_columns(part, RANK: tl.constexpr, BLOCK_R: tl.constexpr):
    """The columns of the stack that a program serves, all of one adapter, and which of those exist."""
    parts = (RANK + BLOCK_R - 1) // BLOCK_R
    within = part % parts * BLOCK_R + tl.arange(0, BLOCK_R)
    return part // parts * RANK + within, within < RANK


@triton.jit
def store_thin(total, s_ptr, parts_ptr, s_stride, tokens, rows, ranks, inside, scale, STACK: tl.constexpr):
    """The grid's second axis splits the columns. Few tokens need that, to keep the GPU busy."""
    if tl.num_programs(1) == 1:
        tl.store(s_ptr + rows[:, None] * s_stride + ranks[None, :], total * scale, inside)
    else:
        tl.store(parts_ptr + (tl.program_id(1) * tokens + rows[:, None]) * STACK + ranks[None, :], total, inside)


@triton.jit(do_not_specialize=["tokens", "span"])
def _project(
    x_ptr, a_ptr, s_ptr, parts_ptr, x_stride, a_stride, s_stride, tokens, span, scale,
    K: tl.constexpr, RANK: tl.constexpr, PARTS: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_R: tl.constexpr,
):  # fmt: skip
    ranks, is_rank = _rank_columns(tl.program_id(0) % PARTS, RANK, BLOCK_R)
    rows = (tl.program_id(0) // PARTS).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)
    is_row = rows < tokens
    total = tl.zeros((BLOCK_T, BLOCK_R), tl.float32)
    for tile in range(span):
        columns = (tl.program_id(1) * span + tile) * BLOCK_C + tl.arange(0, BLOCK_C)
        is_column = columns < K
        x = tl.load(x_ptr + rows[:, None] * x_stride + columns[None, :], is_row[:, None] & is_column[None, :], 0.0)
        a = tl.load(a_ptr + ranks[None, :] * a_stride + columns[:, None], is_rank[None, :] & is_column[:, None], 0.0)
        total = tl.dot(x, a, total, input_precision="ieee")
    store_thin(total, s_ptr, parts_ptr, s_stride, tokens, rows, ranks, is_row[:, None] & is_rank[None, :], scale, RANK)


@triton.jit(do_not_specialize=["tokens", "span"])
def _output_grads(
    dy_ptr, s_ptr, b_ptr, ds_parts_ptr, db_parts_ptr, dy_stride, s_stride, tokens, span,
    START: tl.constexpr, N: tl.constexpr, LATER_START: tl.constexpr, LATER_N: tl.constexpr, ADAPTERS: tl.constexpr,
    RANK: tl.constexpr, PARTS: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_R: tl.constexpr,
):  # fmt: skip
    ranks, is_rank = _rank_columns(tl.program_id(0) % PARTS, RANK, BLOCK_R)
    # The first adapter's blocks of columns, and then those of the later ones.
    later, later_blocks = tl.program_id(0) // PARTS - tl.cdiv(N, BLOCK_C), tl.cdiv(LATER_N, BLOCK_C)
    adapter = tl.where(later < 0, 0, 1 + later // later_blocks)
    block = tl.where(later < 0, tl.program_id(0) // PARTS, later % later_blocks)
    columns = block * BLOCK_C + tl.arange(0, BLOCK_C)
    is_column = columns < tl.where(later < 0, N, LATER_N)
    dy_ptr += tl.where(later < 0, START, LATER_START + (adapter - 1) * LATER_N)
    b_at = (tl.where(later < 0, 0, N + (adapter - 1) * LATER_N) + columns[:, None]) * RANK + ranks[None, :]
    in_b = is_column[:, None] & is_rank[None, :]
    b = tl.load(b_ptr + b_at, in_b, 0.0).to(dy_ptr.dtype.element_ty)
    s_ptr += adapter * RANK
    ds_ptr = ds_parts_ptr + block.to(tl.int64) * tokens * (ADAPTERS * RANK) + adapter * RANK
    db = tl.zeros((BLOCK_C, BLOCK_R), tl.float32)
    for tile in range(span):
        # From the last tokens, which the kernel that wrote dy has left in the cache.
        rows = ((span - 1 - tile) * tl.num_programs(1) + tl.program_id(1)).to(tl.int64) * BLOCK_T + tl.arange(
            0, BLOCK_T
        )
        in_dy, in_s = (rows < tokens)[:, None] & is_column[None, :], (rows < tokens)[:, None] & is_rank[None, :]
        dy = tl.load(dy_ptr + rows[:, None] * dy_stride + columns[None, :], in_dy, 0.0)
        s = tl.load(s_ptr + rows[:, None] * s_stride + ranks[None, :], in_s, 0.0)
        db = tl.dot(tl.trans(dy), s, db, input_precision="ieee")
        tl.store(
            ds_ptr + rows[:, None] * (ADAPTERS * RANK) + ranks[None, :], tl.dot(dy, b, input_precision="ieee"), in_s
        )
    tl.store(db_parts_ptr + tl.program_id(1) * ((N + (ADAPTERS - 1) * LATER_N) * RANK) + b_at, db, in_b)


@triton.jit(do_not_specialize=["tokens", "span"])
def _a_grad(
    x_ptr, ds_ptr, da_parts_ptr, x_stride, ds_stride, split_stride, tokens, span,
    K: tl.constexpr, RANK: tl.constexpr, PARTS: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_R: tl.constexpr,
):  # fmt: skip
    ranks, is_rank = _rank_columns(tl.program_id(0) % PARTS, RANK, BLOCK_R)
    columns = tl.program_id(0) // PARTS * BLOCK_C + tl.arange(0, BLOCK_C)
    total = tl.zeros((BLOCK_C, BLOCK_R), tl.float32)
    for tile in range(span):
        rows = (tl.program_id(1).to(tl.int64) * span + tile) * BLOCK_T + tl.arange(0, BLOCK_T)
        is_row = rows < tokens
        x = tl.load(x_ptr + rows[:, None] * x_stride + columns[None, :], is_row[:, None] & (columns < K)[None, :], 0.0)
        ds = tl.load(ds_ptr + rows[:, None] * ds_stride + ranks[None, :], is_row[:, None] & is_rank[None, :], 0.0)
        total = tl.dot(tl.trans(x), ds, total, input_precision="ieee")
    write_at = da_parts_ptr + tl.program_id(1) * split_stride + ranks[None, :] * K + columns[:, None]
    tl.store(write_at, total, (columns < K)[:, None] & is_rank[None, :])


@triton.jit(do_not_specialize=["tokens", "span", "stream", "threshold"])
def _add_dropped(
    dx_ptr, ds_ptr, a_ptr, dx_stride, ds_stride, a_stride, tokens, span, gain, keys_ptr, stream, threshold,
    K: tl.constexpr, RANK: tl.constexpr, PARTS: tl.constexpr, ADAPTERS: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_R: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """A program keeps its columns for many tiles, because scrambling their keys costs more than the masks."""
    columns = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)
    is_column = columns < K
    for tile in tl.range(span, num_stages=STAGES):
        rows = (tl.program_id(1).to(tl.int64) * span + tile) * BLOCK_T + tl.arange(0, BLOCK_T)
        is_row = rows < tokens
        dx_at, in_dx = dx_ptr + rows[:, None] * dx_stride + columns[None, :], is_row[:, None] & is_column[None, :]
        keys, total = tl.load(keys_ptr + rows, is_row, 0), tl.load(dx_at, in_dx, 0.0).to(tl.float32)
        for adapter in tl.static_range(ADAPTERS):
            product = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
            for part in range(PARTS // ADAPTERS):
                ranks, is_rank = _rank_columns(adapter * (PARTS // ADAPTERS) + part, RANK, BLOCK_R)
                ds_at = ds_ptr + rows[:, None] * ds_stride + ranks[None, :]
                a_at = a_ptr + ranks[:, None] * a_stride + columns[None, :]
                ds = tl.load(ds_at, is_row[:, None] & is_rank[None, :], 0.0)
                a = tl.load(a_at, is_rank[:, None] & is_column[None, :], 0.0)
                product = tl.dot(ds, a, product, input_precision="ieee")
            total = tl.where(keep_mask(keys, columns, stream + adapter, threshold), total + product * gain, total)
        tl.store(dx_at, total, in_dx)


class TorchLora:
    def project(self, x: Tensor, a: Tensor, s: Tensor, rank: int, scale: float, dropout: Dropout | None) -> None:
        """s = scale * drop(x) @ a'"""
        if dropout is None:
            torch.mul(x @ a.T, scale, out=s)
            return
        for adapter, (its_a, its_s) in enumerate(zip(a.split(rank), s.split(rank, dim=1), strict=True)):
            torch.mul((x * dropout.mask(adapter, x.shape[1])) @ its_a.T, scale * dropout.gain, out=its_s)

    def output_grads(
        self, dy: Tensor, spans: Sequence[slice], s: Tensor, b: Tensor, ds: Tensor, db: Tensor, scale: float
    ) -> None:
        """For each adapter's span of dy: ds = scale * dy @ b, and db += dy' @ s.

        The fp32 Bs lie one above the other. Those after the first are alike and adjacent in dy, as k and v are.
        """
        heights, rank = [span.stop - span.start for span in spans], b.shape[1]
        parts = s.split(rank, dim=1), b.split(heights), ds.split(rank, dim=1), db.split(heights)
        for span, its_s, its_b, its_ds, its_db in zip(spans, *parts, strict=True):
            torch.mul(dy[:, span] @ its_b.to(dy.dtype), scale, out=its_ds)
            its_db += dy[:, span].T @ its_s

    def a_grad(self, x: Tensor, ds: Tensor, da: Tensor, rank: int, dropout: Dropout | None) -> None:
        """da += ds' @ drop(x)"""
        if dropout is None:
            da += ds.T @ x
            return
        for adapter, (its_da, its_ds) in enumerate(zip(da.split(rank), ds.split(rank, dim=1), strict=True)):
            its_da.add_(its_ds.T @ (x * dropout.mask(adapter, x.shape[1])), alpha=dropout.gain)

    def add_dropped(self, dx: Tensor, ds: Tensor, a: Tensor, rank: int, dropout: Dropout) -> None:
        """dx += drop(ds @ a)"""
        for adapter, (its_a, its_ds) in enumerate(zip(a.split(rank), ds.split(rank, dim=1), strict=True)):
            dx.add_((its_ds @ its_a).mul_(dropout.mask(adapter, dx.shape[1])), alpha=dropout.gain)


class Tiles(NamedTuple):
    project: Tile
    output_grads: Tile
    a_grad: Tile
    project_dropped: Tile
    a_grad_dropped: Tile
    add_dropped: Tile


# Fixed, not autotuned, so that no run waits for tuning. The large ones were picked on an H100.
_LARGE = Tiles(
    Tile(64, 128, 4, 5), Tile(64, 256, 8, 3), Tile(64, 128, 4, 4),
    Tile(64, 128, 4, 3, 264), Tile(128, 64, 4, 3, 264), Tile(32, 128, 4, 3, 396),
)  # fmt: skip
_MEDIUM = Tiles(
    Tile(64, 64, 4, 4), Tile(32, 128, 4, 3), Tile(64, 64, 4, 4),
    Tile(64, 64, 4, 4, 264), Tile(64, 64, 4, 4, 264), Tile(32, 128, 4, 3, 396),
)  # fmt: skip
_SMALL = Tiles._make([Tile(32, 64, 4, 2)] * 5 + [Tile(32, 64, 4, 1, 528)])


class TritonLora:
    def __init__(self, shared_memory: int) -> None:
        self.half_tiles = _LARGE if shared_memory >= 200 << 10 else _MEDIUM if shared_memory >= 96 << 10 else _SMALL
        self._finish = partial(finish, discard=self.half_tiles is _LARGE)

    def project(self, x: Tensor, a: Tensor, s: Tensor, rank: int, scale: float, dropout: Dropout | None) -> None:
        (tokens, k), tiles = x.shape, self._tiles(x)
        if dropout:
            parts = masked_products(x, a, rank, dropout, tiles.project_dropped, over_tokens=False)
            self._finish(write=Sum(parts, s, scale * dropout.gain))
            return
        tile, shape = tiles.project, _launch_shape(tiles.project, len(a), len(a))
        programs = shape["PARTS"] * cdiv(tokens, tile.tokens)
        span, splits = tile.split(cdiv(k, tile.columns), programs)
        parts = x.new_empty(splits, *s.shape, dtype=torch.float32)
        _project[(programs, splits)](
            x, a, s, parts, x.stride(0), a.stride(0), s.stride(0), tokens, span, scale, K=k, **shape
        )
        self._finish(write=Sum(parts, s, scale), is_needed=splits > 1)

    def output_grads(
        self, dy: Tensor, spans: Sequence[slice], s: Tensor, b: Tensor, ds: Tensor, db: Tensor, scale: float
    ) -> None:
        tokens, rank, tile, later = len(dy), b.shape[1], self._tiles(dy).output_grads, spans[min(len(spans) - 1, 1)]
        shape, blocks = _launch_shape(tile, rank, rank), [cdiv(each.stop - each.start, tile.columns) for each in spans]
        span, splits = tile.split(cdiv(tokens, tile.tokens), sum(blocks) * shape["PARTS"])
        ds_parts, db_parts = dy.new_empty(max(blocks), *ds.shape), db.new_empty(splits, *db.shape)
        _output_grads[(sum(blocks) * shape["PARTS"], splits)](
            dy, s, b, ds_parts, db_parts, dy.stride(0), s.stride(0), tokens, span,
            spans[0].start, spans[0].stop - spans[0].start, later.start, later.stop - later.start, len(spans), **shape,
        )  # fmt: skip
        self._finish(write=Sum(ds_parts[: blocks[0]], ds, scale), add=Sum(db_parts, db), later=(rank, blocks[-1]))

    def a_grad(self, x: Tensor, ds: Tensor, da: Tensor, rank: int, dropout: Dropout | None) -> None:
        (tokens, k), tiles = x.shape, self._tiles(x)
        if dropout:
            parts = masked_products(x, ds, rank, dropout, tiles.a_grad_dropped, over_tokens=True)
            self._finish(add=Sum(parts, da, dropout.gain))
            return
        tile, shape = tiles.a_grad, _launch_shape(tiles.a_grad, len(da), len(da))
        programs = shape["PARTS"] * cdiv(k, tile.columns)
        span, splits = tile.split(cdiv(tokens, tile.tokens), programs)
        parts = da.new_empty(splits, *da.shape)
        _a_grad[(programs, splits)](x, ds, parts, x.stride(0), ds.stride(0), da.numel(), tokens, span, K=k, **shape)
        self._finish(add=Sum(parts, da))

    def add_dropped(self, dx: Tensor, ds: Tensor, a: Tensor, rank: int, dropout: Dropout) -> None:
        (tokens, k), tile = dx.shape, self._tiles(dx).add_dropped
        programs, shape = cdiv(k, tile.columns), _launch_shape(tile, len(a), rank)
        span, splits = tile.split(cdiv(tokens, tile.tokens), programs)
        stages = tile.stages if shape["BLOCK_R"] == 16 else 1  # wider As would not fit shared memory several times
        _add_dropped[(programs, splits)](
            dx, ds, a, dx.stride(0), ds.stride(0), a.stride(0), tokens, span, dropout.gain,
            *mask_arguments(dropout), K=k, ADAPTERS=len(a) // rank, STAGES=stages, **shape,
        )  # fmt: skip

    def _tiles(self, activations: Tensor) -> Tiles:
        return _SMALL if activations.dtype == torch.float32 else self.half_tiles


def _launch_shape(tile: Tile, stack: int, rank: int) -> dict[str, int]:
    """Without dropout, callers pass the whole stack as one rank, so that the input is read once."""
    block = rank_block(rank)
    return {"RANK": rank, "PARTS": stack // rank * cdiv(rank, block), "BLOCK_R": block, **tile.options()}
