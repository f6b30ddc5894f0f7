"""Adam's moments as plain fp32 tensors, whether torch or bitsandbytes keeps them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from engine.adapters.buffer import FLAT_BLOCK

MOMENTS = ("exp_avg", "exp_avg_sq")


def read_moments(optimizer: torch.optim.Optimizer, parameter: Tensor) -> dict[str, Tensor]:
    """8-bit ones are decoded on the host, as the GPU may be full."""
    state = optimizer.state.get(parameter, {})
    if "state1" not in state:
        return {moment: state[moment] for moment in MOMENTS if moment in state}
    moments = {}
    for number, moment in enumerate(MOMENTS, start=1):
        values = state[f"state{number}"]
        if values.dtype == torch.uint8:  # bitsandbytes leaves a small buffer in fp32
            blocks = state[f"qmap{number}"].cpu().index_select(0, values.cpu().int()).view(-1, FLAT_BLOCK)
            values = blocks.mul_(state[f"absmax{number}"].cpu()[:, None]).flatten()
        moments[moment] = values
    return moments


def start_moments(optimizer: Any, parameter: Tensor) -> None:
    """Optimizers make their state in the first step. Made now, it is there during the memory check."""
    if isinstance(optimizer, torch.optim.AdamW):
        zeros = {moment: torch.zeros_like(parameter) for moment in MOMENTS}
        optimizer.state[parameter] = {**zeros, "step": parameter.new_zeros(())}
    elif not isinstance(optimizer, torch.optim.SGD):
        optimizer.init_state(optimizer.param_groups[0], parameter, 0, 0)


def write_moments(optimizer: Any, parameter: Tensor, moments: Mapping[str, Tensor], updates: int) -> None:
    """`moments` are what `read_moments` gave, with new values. Those that it decoded are encoded again."""
    state = optimizer.state.get(parameter, {})
    if "state1" not in state:
        if state:
            state["step"].fill_(updates)
        return
    state["step"] = updates
    for number, moment in enumerate(MOMENTS, start=1):
        if state[f"state{number}"].dtype == torch.uint8:
            code, blocks = state[f"qmap{number}"].cpu(), moments[moment].view(-1, FLAT_BLOCK)
            # The signed code stops short of -1. Allowing for that gives decoded values their own bytes back.
            scales = torch.maximum(blocks.amax(1), blocks.amin(1) / code[0]) if code[0] < 0 else blocks.amax(1)
            nearest = torch.bucketize(
                blocks / scales.clamp(min=1e-38)[:, None], (code[1:] + code[:-1]) / 2, out_int32=True
            )
            state[f"state{number}"].copy_(nearest.flatten().to(torch.uint8))
            state[f"absmax{number}"].copy_(scales)
