"""Sums that are split over programs, and added up in a second kernel: atomics are neither repeatable nor on Pascal."""

import functools
import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 256
_CACHED = 16 << 20  # bytes of partial sums; of more, an H100 has written too many to memory by the time they are added
_START_TILES = 2  # what it costs a program to start and to write its sums
_LINE = tl.constexpr(128)
_DISCARD = tl.constexpr("""{
    .reg .pred is_spent;
    setp.ne.s32 is_spent, $2, 0;
    @is_spent discard.global.L2 [$1], 128;
    mov.b32 $0, 0;
}""")


class Tile(NamedTuple):
    tokens: int
    columns: int
    warps: int
    stages: int
    programs: int = 132  # that the GPU runs at once; more splits would only write more partial sums

    def options(self) -> dict[str, int]:
        return {"BLOCK_T": self.tokens, "BLOCK_C": self.columns, "num_warps": self.warps, "num_stages": self.stages}

    def split(self, tiles: int, programs: int) -> tuple[int, int]:
        """Tiles for each split of a sum, and the number of splits, if each split has this many programs."""
        span = cdiv(tiles, _even_splits(programs, self.programs))
        return span, cdiv(tiles, span)

    def split_unevenly(self, tiles: int, programs: int) -> tuple[int, int]:
        """If `split` leaves part of the GPU idle, that part gets a short last split, whose programs take turns."""
        span, splits = self.split(tiles, programs)
        if (idle := self.programs - splits * programs) > 0:
            turns = splits * cdiv(programs, idle)
            short = max((tiles - turns * _START_TILES) // (turns + 1), 0)
            span = cdiv(tiles - short, splits)
        return span, cdiv(tiles, span)


class Sum(NamedTuple):
    parts: Tensor  # [splits, rows, width]
    out: Tensor
    scale: float = 1.0


def cdiv(count: int, size: int) -> int:
    """Triton's own helpers take microseconds, and a layer needs a hundred calls."""
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()


@functools.cache
def _even_splits(programs: int, at_once: int) -> int:
    """The fewest that keep the GPU busy, also in its last round of programs."""
    fewest = max(at_once // programs, 1)
    rounds = {splits: splits * programs / at_once for splits in range(fewest, fewest + 4)}
    return next((splits for splits, count in rounds.items() if count >= 0.7 * math.ceil(count)), fewest)


def rank_block(rank: int) -> int:
    return min(max(next_power_of_2(rank), 16), 64)


@triton.jit
def _discard(first_ptr, count, stride, splits, BLOCK: tl.constexpr):
    """Keep the cache from writing spent sums to memory. Lines that reach beyond `count` values are others' too."""
    tl.debug_barrier()
    within = tl.arange(0, BLOCK * first_ptr.dtype.element_ty.primitive_bitwidth // 8 // _LINE)[None, :]
    for start in range(0, splits, 32):
        split = start + tl.arange(0, 32)[:, None]
        firsts = first_ptr + split * stride
        lines = (tl.cdiv(firsts.to(tl.int64), _LINE) + within) * _LINE
        is_spent = (split < splits) & (lines + _LINE <= (firsts + count).to(tl.int64))
        tl.inline_asm_elementwise(_DISCARD, "=r,l,r", [lines, is_spent.to(tl.int32)], tl.int32, False, pack=1)


@triton.jit
def _sum_block(
    block, parts_ptr, out_ptr, out_stride, rows, splits, scale, spent,
    WIDTH: tl.constexpr, LATER: tl.constexpr, LATER_SPLITS: tl.constexpr, ADD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    size = rows * WIDTH
    index = block * BLOCK + tl.arange(0, BLOCK)
    counts = tl.where(index % WIDTH < LATER, splits, LATER_SPLITS)
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, tl.maximum(splits, LATER_SPLITS), 8):
        for offset in tl.static_range(8):
            at = parts_ptr + size.to(tl.int64) * (start + offset) + index
            total += tl.load(at, (index < size) & (start + offset < counts), 0.0).to(tl.float32)
    total *= scale
    out_at = out_ptr + (index // WIDTH).to(tl.int64) * out_stride + index % WIDTH
    if ADD:
        total += tl.load(out_at, index < size, 0.0)
    tl.store(out_at, total, index < size)
    if spent is not None:
        _discard(parts_ptr + block * BLOCK, tl.minimum(size - block * BLOCK, BLOCK), size, spent, BLOCK)


@triton.jit(do_not_specialize=["blocks", "rows", "splits", "spent", "add_rows", "add_splits", "add_spent"])
def _sum_splits(
    blocks, parts_ptr, out_ptr, out_stride, rows, splits, scale, spent,
    add_parts_ptr, add_ptr, add_stride, add_rows, add_splits, add_scale, add_spent,
    WIDTH: tl.constexpr, ADD_WIDTH: tl.constexpr, LATER: tl.constexpr, LATER_SPLITS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    block = tl.program_id(0)
    if block < blocks:
        _sum_block(
            block, parts_ptr, out_ptr, out_stride, rows, splits, scale, spent, WIDTH, LATER, LATER_SPLITS, False, BLOCK
        )
    else:
        _sum_block(
            block - blocks, add_parts_ptr, add_ptr, add_stride, add_rows, add_splits, add_scale, add_spent,
            ADD_WIDTH, ADD_WIDTH, 0, True, BLOCK,
        )  # fmt: skip


def finish(
    write: Sum | None = None,
    add: Sum | None = None,
    is_needed: bool = True,
    later: tuple[int, int] | None = None,
    discard: bool = False,
) -> None:
    """In one launch, one sum replaces what its `out` holds, and the other is added to it.

    `later` is a column from which `write` has another number of splits, and that number.
    A sum that is not needed is still compiled, so that no later count of tokens has to wait for that.
    `discard` leaves the parts undefined, and needs sm_80.
    """
    first, second = write or add, add or write
    assert first is not None
    assert second is not None
    blocks = [cdiv(each.out.numel(), _BLOCK) if each else 0 for each in (write, add)]
    widths = first.out.shape[1], second.out.shape[1]
    discard = discard and isinstance(_discard, triton.JITFunction)  # the interpreter runs no assembly
    _sum_splits[(sum(blocks) * is_needed,)](
        blocks[0], *_arguments(first, discard), *_arguments(second, discard), *widths, *later or (widths[0], 0), _BLOCK
    )


def _arguments(each: Sum, discard: bool) -> tuple[Tensor, Tensor, int, int, int, float, int | None]:
    splits = each.parts.shape[0]
    spent = splits * (each.parts.nbytes <= _CACHED) if discard else None
    return each.parts, each.out, each.out.stride(0), each.out.shape[0], splits, each.scale, spent
