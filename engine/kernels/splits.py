"""Long sums that are split over several Triton programs, as in a split-K matmul.

A LoRA matmul has so small a result that one program for each tile of it would leave most of the GPU idle. So the summed
axis is cut into *splits*. Each split writes a *partial sum*, and a second kernel adds those up. Atomic additions would
save that launch, but their order is not repeatable, and Triton has none for Pascal GPUs.
"""

import functools
import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.launch import IS_INTERPRETED, cdiv, next_power_of_2

_BLOCK = 256
# Discarding more bytes of partial sums than this gains nothing: an H100 has written too many to memory by then.
_MOST_BYTES_TO_DISCARD = 16 << 20
# What it costs a program to start and to write its partial sums, in units of the time for one tile.
_OVERHEAD_IN_TILES = 2
_CACHE_LINE_BYTES = tl.constexpr(128)
_DISCARD_LINE = tl.constexpr("""{
    .reg .pred is_spent;
    setp.ne.s32 is_spent, $2, 0;
    @is_spent discard.global.L2 [$1], 128;
    mov.b32 $0, 0;
}""")


class Tile(NamedTuple):
    """A kernel's launch settings: the block of tokens and columns that a program loads at a time, and how it runs."""

    tokens: int
    columns: int
    warps: int
    stages: int
    # How many programs the GPU runs at once. More splits than fill these would only write more partial sums.
    concurrent_programs: int = 132

    def options(self) -> dict[str, int]:
        return {"BLOCK_T": self.tokens, "BLOCK_C": self.columns, "num_warps": self.warps, "num_stages": self.stages}

    def split(self, tiles: int, programs_per_split: int) -> tuple[int, int]:
        """Cut a sum over `tiles` tiles into splits that fill the GPU. Returns the tiles per split and the splits."""
        tiles_per_split = cdiv(tiles, _splits_to_fill_gpu(programs_per_split, self.concurrent_programs))
        return tiles_per_split, cdiv(tiles, tiles_per_split)

    def split_unevenly(self, tiles: int, programs_per_split: int) -> tuple[int, int]:
        """As `split`, but multiprocessors that it would leave idle get a short last split, run in several waves."""
        tiles_per_split, splits = self.split(tiles, programs_per_split)
        idle = self.concurrent_programs - splits * programs_per_split
        if idle > 0:
            # A tile of the short split takes one tile's time in each wave, and saves each other split 1 / splits of it.
            relative_cost = splits * cdiv(programs_per_split, idle)
            short_tiles = max((tiles - relative_cost * _OVERHEAD_IN_TILES) // (relative_cost + 1), 0)
            tiles_per_split = cdiv(tiles - short_tiles, splits)
        return tiles_per_split, cdiv(tiles, tiles_per_split)


class SplitSum(NamedTuple):
    """A sum that is still to be finished: `scale * partials.sum(0)` belongs in `out`."""

    partials: Tensor  # [splits, rows, width]
    out: Tensor
    scale: float = 1.0


@functools.cache
def _splits_to_fill_gpu(programs_per_split: int, concurrent_programs: int) -> int:
    """The fewest splits that keep the GPU at least 70% busy, counting its last, partly filled wave of programs."""
    fewest = max(concurrent_programs // programs_per_split, 1)
    for splits in range(fewest, fewest + 4):
        waves = splits * programs_per_split / concurrent_programs
        if waves >= 0.7 * math.ceil(waves):
            return splits
    return fewest


def rank_block(rank: int) -> int:
    """How many of a LoRA rank's columns one program takes. `tl.dot` needs at least 16."""
    return min(max(next_power_of_2(rank), 16), 64)


@triton.jit
def _discard_from_cache(first_ptr, count, stride, splits, BLOCK: tl.constexpr):
    """Drop partial sums that have been added from the L2 cache, which would otherwise write them to memory.

    A cache line that reaches beyond this program's `count` values is kept, since another program may still need it.
    """
    tl.debug_barrier()
    line_offsets = tl.arange(0, BLOCK * first_ptr.dtype.element_ty.primitive_bitwidth // 8 // _CACHE_LINE_BYTES)[
        None, :
    ]
    for start in range(0, splits, 32):
        split = start + tl.arange(0, 32)[:, None]
        split_ptrs = first_ptr + split * stride
        lines = (tl.cdiv(split_ptrs.to(tl.int64), _CACHE_LINE_BYTES) + line_offsets) * _CACHE_LINE_BYTES
        is_spent = (split < splits) & (lines + _CACHE_LINE_BYTES <= (split_ptrs + count).to(tl.int64))
        tl.inline_asm_elementwise(_DISCARD_LINE, "=r,l,r", [lines, is_spent.to(tl.int32)], tl.int32, False, pack=1)


@triton.jit
def _sum_block(
    block,
    partials_ptr,
    out_ptr,
    out_stride,
    rows,
    splits,
    scale,
    discarded_splits,
    WIDTH: tl.constexpr,
    TAIL_START: tl.constexpr,
    TAIL_SPLITS: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    size = rows * WIDTH
    index = block * BLOCK + tl.arange(0, BLOCK)
    splits_of_column = tl.where(index % WIDTH < TAIL_START, splits, TAIL_SPLITS)
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, tl.maximum(splits, TAIL_SPLITS), 8):
        for offset in tl.static_range(8):
            partial_ptrs = partials_ptr + size.to(tl.int64) * (start + offset) + index
            total += tl.load(partial_ptrs, (index < size) & (start + offset < splits_of_column), 0.0).to(tl.float32)
    total *= scale
    out_ptrs = out_ptr + (index // WIDTH).to(tl.int64) * out_stride + index % WIDTH
    if ACCUMULATE:
        total += tl.load(out_ptrs, index < size, 0.0)
    tl.store(out_ptrs, total, index < size)
    if discarded_splits is not None:
        _discard_from_cache(
            partials_ptr + block * BLOCK, tl.minimum(size - block * BLOCK, BLOCK), size, discarded_splits, BLOCK
        )


@triton.jit(
    do_not_specialize=[
        "write_blocks",
        "write_rows",
        "write_splits",
        "write_discarded_splits",
        "add_rows",
        "add_splits",
        "add_discarded_splits",
    ]
)
def _sum_splits(
    write_blocks,
    write_partials_ptr,
    write_out_ptr,
    write_out_stride,
    write_rows,
    write_splits,
    write_scale,
    write_discarded_splits,
    add_partials_ptr,
    add_out_ptr,
    add_out_stride,
    add_rows,
    add_splits,
    add_scale,
    add_discarded_splits,
    WRITE_WIDTH: tl.constexpr,
    ADD_WIDTH: tl.constexpr,
    TAIL_START: tl.constexpr,
    TAIL_SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The first `write_blocks` programs finish the sum that is written, and the others the one that is added."""
    block = tl.program_id(0)
    if block < write_blocks:
        _sum_block(
            block,
            write_partials_ptr,
            write_out_ptr,
            write_out_stride,
            write_rows,
            write_splits,
            write_scale,
            write_discarded_splits,
            WIDTH=WRITE_WIDTH,
            TAIL_START=TAIL_START,
            TAIL_SPLITS=TAIL_SPLITS,
            ACCUMULATE=False,
            BLOCK=BLOCK,
        )
    else:
        _sum_block(
            block - write_blocks,
            add_partials_ptr,
            add_out_ptr,
            add_out_stride,
            add_rows,
            add_splits,
            add_scale,
            add_discarded_splits,
            WIDTH=ADD_WIDTH,
            TAIL_START=ADD_WIDTH,
            TAIL_SPLITS=0,
            ACCUMULATE=True,
            BLOCK=BLOCK,
        )


def finish_sums(
    write: SplitSum | None = None,
    add: SplitSum | None = None,
    compile_only: bool = False,
    tail: tuple[int, int] | None = None,
    discard: bool = False,
) -> None:
    """Finish up to two sums in one launch: `write` replaces what its `out` holds, and `add` is added to its `out`.

    `compile_only` launches no program. It is for a sum that needs no finishing at this token count, so that a later
    micro-batch that does need it will not wait for the compiler.
    `tail` is (column, splits), if the columns of `write` from that one on have another number of splits.
    `discard` drops the partial sums from the cache, which leaves them undefined. It needs sm_80.
    """
    # The kernel always takes two sums. A missing one gets the other's arguments, and no programs.
    first = write or add
    second = add or write
    assert first is not None
    assert second is not None
    write_blocks = cdiv(write.out.numel(), _BLOCK) if write else 0
    add_blocks = cdiv(add.out.numel(), _BLOCK) if add else 0
    write_width = first.out.shape[1]
    tail_start, tail_splits = tail or (write_width, 0)
    # Triton's interpreter cannot run the assembly that discards.
    discard = discard and not IS_INTERPRETED
    programs = 0 if compile_only else write_blocks + add_blocks
    _sum_splits[(programs,)](
        write_blocks,
        *_kernel_arguments(first, discard),
        *_kernel_arguments(second, discard),
        write_width,
        second.out.shape[1],
        tail_start,
        tail_splits,
        _BLOCK,
    )


def _kernel_arguments(split_sum: SplitSum, discard: bool) -> tuple[Tensor, Tensor, int, int, int, float, int | None]:
    partials, out, scale = split_sum
    splits = partials.shape[0]
    discarded_splits = None
    if discard:
        discarded_splits = splits if partials.nbytes <= _MOST_BYTES_TO_DISCARD else 0
    return partials, out, out.stride(0), out.shape[0], splits, scale, discarded_splits
