"""Rounding merged weights to 16 bits without losing the update."""

import torch
from torch import Tensor


def round_stochastically(exact: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """To one of the two nearest values, so that the mean is exact.

    Most of an adapter's update is below half a unit in bf16's last place. Rounding to the nearest value would erase it.
    """
    nearest = exact.to(dtype)
    if dtype == torch.float32:
        return nearest
    error = exact.abs() - nearest.float().abs()
    # Within one sign, floats are ordered as their bits are.
    other = (nearest.view(torch.int16) + error.sign().to(torch.int16)).view(dtype)
    gap = (other.float() - nearest.float()).abs()
    return torch.where(torch.rand(exact.shape, generator=generator) * gap < error.abs(), other, nearest)
