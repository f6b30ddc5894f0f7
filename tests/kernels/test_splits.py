import heapq

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from engine.kernels.splits import SplitSum, Tile, finish_sums
from tests.support.reference import DEVICE


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "shape",
    [
        (3, 37, 9),
        pytest.param((35, 2111, 27), marks=pytest.mark.gpu),
        pytest.param((2, 8191, 48), marks=pytest.mark.gpu),
    ],
)
def test_discarding_partial_sums_changes_neither_the_result_nor_the_memory_beside_them(dtype, shape):
    """A discarded line falls back to what memory held before, so each round writes other values."""
    if DEVICE.type == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs sm_80")
    edge = 69
    out = torch.empty(shape[1:], device=DEVICE)
    buffer = torch.empty(torch.Size(shape).numel() + 2 * edge, dtype=dtype, device=DEVICE)
    partials = buffer[edge:-edge].view(shape)
    for _ in range(5):
        values = torch.randint(1, 1000, buffer.shape, device=DEVICE).to(dtype)
        buffer.copy_(values)
        finish_sums(write=SplitSum(partials, out), discard=True)
        assert torch.equal(out, values[edge:-edge].view(shape).float().sum(0))
        assert torch.equal(buffer[:edge], values[:edge])
        assert torch.equal(buffer[-edge:], values[-edge:])


def time_in_tiles(tiles, programs, tiles_per_split, splits):
    """Programs start in order, each on the first free one of 132 multiprocessors. Starting costs two tiles."""
    free_at = [0] * 132
    for split in range(splits):
        for _ in range(programs):
            heapq.heapreplace(free_at, free_at[0] + 2 + min(tiles_per_split, tiles - split * tiles_per_split))
    return max(free_at)


@given(st.integers(1, 600), st.integers(1, 300))
def test_an_uneven_split_covers_every_tile_and_ends_no_later(tiles, programs):
    tile = Tile(64, 128, 8, 3)
    tiles_per_split, splits = tile.split_unevenly(tiles, programs)
    assert tiles_per_split * (splits - 1) < tiles <= tiles_per_split * splits
    assert time_in_tiles(tiles, programs, tiles_per_split, splits) <= time_in_tiles(
        tiles, programs, *tile.split(tiles, programs)
    )


def test_llamas_mlp_leaves_no_part_of_an_h100_idle():
    tiles = 8192 // 64
    programs = 14336 // 128
    tiles_per_split, splits = Tile(64, 128, 8, 3).split_unevenly(tiles, programs)
    assert time_in_tiles(tiles, programs, tiles_per_split, splits) < 1.05 * tiles * programs / 132 + 2
