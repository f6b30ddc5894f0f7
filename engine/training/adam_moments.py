"""Adam's moments as plain fp32 tensors, whether torch or bitsandbytes keeps them.

bitsandbytes numbers the moments. For moment N, `stateN` has a byte for each value, which is an index into the 256
values of `qmapN`; `absmaxN` has a scale for each block. A small buffer's `stateN` stays in fp32.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from engine.adapters.buffer import FLAT_BLOCK

MOMENTS = ("exp_avg", "exp_avg_sq")


def allocate_moments(optimizer: Any, parameter: Tensor) -> None:
    """Optimizers make their state in the first step. Made now, it is there during the memory check."""
    if isinstance(optimizer, torch.optim.AdamW):
        zeros = {moment: torch.zeros_like(parameter) for moment in MOMENTS}
        optimizer.state[parameter] = {**zeros, "step": parameter.new_zeros(())}
    elif not isinstance(optimizer, torch.optim.SGD):
        optimizer.init_state(optimizer.param_groups[0], parameter, 0, 0)


def read_moments(optimizer: torch.optim.Optimizer, parameter: Tensor) -> dict[str, Tensor]:
    """fp32 moments are the live tensors. 8-bit ones are decoded on the host, as the GPU may be full."""
    state = optimizer.state.get(parameter, {})
    if not _is_from_bitsandbytes(state):
        return {moment: state[moment] for moment in MOMENTS if moment in state}
    moments = {}
    for number, moment in enumerate(MOMENTS, start=1):
        values = state[f"state{number}"]
        if values.dtype == torch.uint8:
            values = _decode(values.cpu(), state[f"qmap{number}"].cpu(), state[f"absmax{number}"].cpu())
        moments[moment] = values
    return moments


def write_moments(optimizer: Any, parameter: Tensor, moments: Mapping[str, Tensor], updates: int) -> None:
    """`moments` are the tensors that `read_moments` gave, with new values. Those that it decoded are encoded again."""
    state = optimizer.state.get(parameter)
    if not state:  # SGD
        return
    if not _is_from_bitsandbytes(state):
        state["step"].fill_(updates)
        return
    state["step"] = updates
    for number, moment in enumerate(MOMENTS, start=1):
        if state[f"state{number}"].dtype == torch.uint8:
            indices, scales = _encode(moments[moment], state[f"qmap{number}"].cpu())
            state[f"state{number}"].copy_(indices)
            state[f"absmax{number}"].copy_(scales)


def _is_from_bitsandbytes(state: Mapping[str, Any]) -> bool:
    return "state1" in state


def _decode(indices: Tensor, codebook: Tensor, scales: Tensor) -> Tensor:
    blocks = codebook.index_select(0, indices.int()).view(-1, FLAT_BLOCK)
    return blocks.mul_(scales[:, None]).flatten()


def _encode(values: Tensor, codebook: Tensor) -> tuple[Tensor, Tensor]:
    """Each value's index into the codebook, and each block's scale."""
    blocks = values.view(-1, FLAT_BLOCK)
    scales = blocks.amax(1)
    if codebook[0] < 0:
        # The signed codebook stops short of -1. Allowing for that gives decoded values their own bytes back.
        scales = torch.maximum(scales, blocks.amin(1) / codebook[0])
    midpoints = (codebook[1:] + codebook[:-1]) / 2
    nearest = torch.bucketize(blocks / scales.clamp(min=1e-38)[:, None], midpoints, out_int32=True)
    return nearest.flatten().to(torch.uint8), scales
