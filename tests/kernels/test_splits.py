import heapq

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from engine.kernels.splits import Sum, Tile, finish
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
def test_discarding_the_parts_spares_the_sum_and_their_neighbours(dtype, shape):
    """A discarded line falls back to what memory held before, so each round writes other values."""
    if DEVICE.type == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs sm_80")
    edge, out = 69, torch.empty(shape[1:], device=DEVICE)
    buffer = torch.empty(torch.Size(shape).numel() + 2 * edge, dtype=dtype, device=DEVICE)
    parts = buffer[edge:-edge].view(shape)
    for _ in range(5):
        values = torch.randint(1, 1000, buffer.shape, device=DEVICE).to(dtype)
        buffer.copy_(values)
        finish(write=Sum(parts, out), discard=True)
        assert torch.equal(out, values[edge:-edge].view(shape).float().sum(0))
        assert torch.equal(buffer[:edge], values[:edge])
        assert torch.equal(buffer[-edge:], values[-edge:])


def time_in_tiles(tiles, programs, span, splits):
    """Programs start in the grid's order, each on the first free one of 132 places. Starting costs two tiles."""
    free_at = [0] * 132
    for split in range(splits):
        for _ in range(programs):
            heapq.heapreplace(free_at, free_at[0] + 2 + min(span, tiles - split * span))
    return max(free_at)


@given(st.integers(1, 600), st.integers(1, 300))
def test_an_uneven_split_covers_every_tile_and_ends_no_later(tiles, programs):
    tile = Tile(64, 128, 8, 3)
    span, splits = uneven = tile.split_unevenly(tiles, programs)
    assert span * (splits - 1) < tiles <= span * splits
    assert time_in_tiles(tiles, programs, *uneven) <= time_in_tiles(tiles, programs, *tile.split(tiles, programs))


def test_llamas_mlp_leaves_no_part_of_an_h100_idle():
    tiles, programs = 8192 // 64, 14336 // 128
    span, splits = Tile(64, 128, 8, 3).split_unevenly(tiles, programs)
    assert time_in_tiles(tiles, programs, span, splits) < 1.05 * tiles * programs / 132 + 2
