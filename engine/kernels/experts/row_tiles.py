"""Cuts each expert's slots into the tiles of rows that the grouped matmul's programs take."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.launch import next_power_of_2

TILE_ROWS = 128


class RowTiles(NamedTuple):
    table: Tensor  # for each tile its expert, its first slot, and the end of that expert's slots
    bounds: Tensor  # `[experts + 1]`: each expert's first tile, and then the number of tiles


@triton.jit
def _list_row_tiles(
    slot_bounds_ptr, table_ptr, tile_bounds_ptr, EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr, ROWS: tl.constexpr
):
    expert = tl.program_id(0)
    experts = tl.arange(0, BLOCK_E)
    is_earlier = experts < expert
    counts = tl.load(slot_bounds_ptr + experts + 1, is_earlier, 0) - tl.load(slot_bounds_ptr + experts, is_earlier, 0)
    tile = tl.sum((counts + ROWS - 1) // ROWS)
    tl.store(tile_bounds_ptr + expert, tile)
    stop = tl.load(slot_bounds_ptr + expert + 1)
    for start in range(tl.load(slot_bounds_ptr + expert), stop, ROWS):
        tl.store(table_ptr + 3 * tile, expert)
        tl.store(table_ptr + 3 * tile + 1, start)
        tl.store(table_ptr + 3 * tile + 2, stop)
        tile += 1
    if expert == EXPERTS - 1:
        tl.store(tile_bounds_ptr + EXPERTS, tile)


def list_row_tiles(slot_bounds: Tensor, slots: int) -> RowTiles:
    experts = len(slot_bounds) - 1
    tiles = RowTiles(slot_bounds.new_empty(slots // TILE_ROWS + experts, 3), slot_bounds.new_empty(experts + 1))
    _list_row_tiles[(experts,)](slot_bounds, *tiles, experts, next_power_of_2(experts), TILE_ROWS, num_warps=1)
    return tiles


def row_tiles_bytes(slots: int, experts: int) -> int:
    return 12 * (slots // TILE_ROWS + experts) + 4 * (experts + 1)
