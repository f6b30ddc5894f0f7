"""Adam's moments as plain fp32 tensors, whether torch or bitsandbytes keeps them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from engine.model.adapters import FLAT_BLOCK

MOMENTS = ("exp_avg", "exp_avg_sq")


def read_moments(optimizer: torch.optim.Optimizer, parameter: Tensor) -> dict[str, Tensor]:
    state = optimizer.state.get(parameter, {})
    if "state1" not in state:
        return {moment: state[moment] for moment in MOMENTS if moment in state}
    moments = {}
    for number, moment in enumerate(MOMENTS, start=1):
        values = state[f"state{number}"]
        if values.dtype == torch.uint8:  # bitsandbytes leaves a small buffer in fp32
            blocks = state[f"qmap{number}"][values.int()].view(-1, FLAT_BLOCK)
            values = blocks.mul_(state[f"absmax{number}"][:, None]).flatten()
        moments[moment] = values
    return moments


def start_moments(optimizer: Any, parameter: Tensor) -> None:
    """Optimizers make their state in the first step. Made now, it is there when a rehearsal tries the memory."""
    if isinstance(optimizer, torch.optim.AdamW):
        write_moments(optimizer, parameter, {moment: torch.zeros_like(parameter) for moment in MOMENTS}, 0)
    elif not isinstance(optimizer, torch.optim.SGD):
        optimizer.init_state(optimizer.param_groups[0], parameter, 0, 0)


def write_moments(optimizer: Any, parameter: Tensor, moments: Mapping[str, Tensor], updates: int) -> None:
    if isinstance(optimizer, torch.optim.AdamW):
        optimizer.state[parameter] = {**moments, "step": parameter.new_tensor(updates)}
        return
    from bitsandbytes.functional import quantize_blockwise

    state = optimizer.state[parameter]
    state["step"] = updates
    for number, moment in enumerate(MOMENTS, start=1):
        values = moments[moment]
        if state[f"state{number}"].dtype == torch.uint8:
            values, found = quantize_blockwise(values, code=state[f"qmap{number}"], blocksize=FLAT_BLOCK)
            state[f"absmax{number}"].copy_(found.absmax)
        state[f"state{number}"].copy_(values)
