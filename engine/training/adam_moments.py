"""Adam's moments as plain fp32 tensors, whether torch or bitsandbytes keeps them.

bitsandbytes numbers the moments. For moment N, `stateN` has a byte for each value, which is an index into the 256
values of `qmapN`; `absmaxN` has a scale for each block. A small buffer's `stateN` stays in fp32.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.adapters.buffer import FLAT_BLOCK

MOMENTS = ("exp_avg", "exp_avg_sq")


class Moment(NamedTuple):
    values: Tensor  # the optimizer's own tensor
    decode: Callable[[Tensor], Tensor] | None = None  # if that is in 8 bits: makes fp32 of a host copy of it


def allocate_moments(optimizer: Any, parameter: Tensor) -> None:
    if isinstance(optimizer, torch.optim.AdamW):
        zeros = {moment: torch.zeros_like(parameter) for moment in MOMENTS}
        optimizer.state[parameter] = {**zeros, "step": parameter.new_zeros(())}
    elif not isinstance(optimizer, torch.optim.SGD):
        optimizer.init_state(optimizer.param_groups[0], parameter, 0, 0)


def moment_names(optimizer: torch.optim.Optimizer, parameter: Tensor) -> list[str]:
    """Of those tensors in the parameter's state that grow with it."""
    state = optimizer.state.get(parameter, {})
    return [name for name in (*MOMENTS, "state1", "state2", "absmax1", "absmax2") if name in state]


def read_moments(optimizer: torch.optim.Optimizer, parameter: Tensor) -> dict[str, Moment]:
    """8-bit ones are left to be decoded on the host, as the GPU may be full."""
    state = optimizer.state.get(parameter, {})
    if not _is_from_bitsandbytes(state):
        return {moment: Moment(state[moment]) for moment in MOMENTS if moment in state}
    moments = {}
    for number, moment in enumerate(MOMENTS, start=1):
        values = state[f"state{number}"]
        decode = None
        if values.dtype == torch.uint8:
            scales = state[f"absmax{number}"].to("cpu", copy=True)
            decode = functools.partial(_decode, state[f"qmap{number}"].cpu(), scales)
        moments[moment] = Moment(values, decode)
    return moments


def write_moments(optimizer: Any, parameter: Tensor, moments: Mapping[str, Tensor], updates: int) -> None:
    """`moments` are in fp32: the optimizer's own tensors with new values, or host tensors for those in 8 bits."""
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


def _decode(codebook: Tensor, scales: Tensor, indices: Tensor) -> Tensor:
    blocks = _in_blocks(codebook.index_select(0, indices.int()))
    return blocks.mul_(scales[:, None]).flatten()[: len(indices)]


def _encode(values: Tensor, codebook: Tensor) -> tuple[Tensor, Tensor]:
    """Each value's index into the codebook, and each block's scale."""
    blocks = _in_blocks(values)
    scales = blocks.amax(1)
    if codebook[0] < 0:
        # The signed codebook stops short of -1. Allowing for that gives decoded values their own bytes back.
        scales = torch.maximum(scales, blocks.amin(1) / codebook[0])
    midpoints = (codebook[1:] + codebook[:-1]) / 2
    nearest = torch.bucketize(blocks / scales.clamp(min=1e-38)[:, None], midpoints, out_int32=True)
    return nearest.flatten()[: len(values)].to(torch.uint8), scales


def _in_blocks(values: Tensor) -> Tensor:
    """A piece that ends with a tensor may end inside a block."""
    if missing := -len(values) % FLAT_BLOCK:
        values = torch.nn.functional.pad(values, (0, missing))
    return values.view(-1, FLAT_BLOCK)
