"""Rounding merged weights to 16 bits without losing the update."""

import torch
from torch import Tensor


def round_stochastically(exact: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Round each value up or down at random, with the chances that make its expected result exact.

    Most of an adapter's update is below half a unit in bf16's last place. Rounding to the nearest value would erase it.
    """
    nearest = exact.to(dtype)
    if dtype == torch.float32:
        return nearest
    error = exact.abs() - nearest.float().abs()
    # Floats of one sign are ordered as their bits are, so adding ±1 to the bits gives the value on the other side.
    other = (nearest.view(torch.int16) + error.sign().to(torch.int16)).view(dtype)
    gap = (other.float() - nearest.float()).abs()
    return torch.where(torch.rand(exact.shape, generator=generator) * gap < error.abs(), other, nearest)
