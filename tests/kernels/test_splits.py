import pytest
import torch

from engine.kernels.splits import Sum, finish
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
