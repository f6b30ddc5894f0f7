"""The experts' gated activation, times the router's weight for that choice of expert.

With the weight applied here, and not after the down projection, its gradient needs only these narrow tensors. So the
experts' outputs, which are the largest tensor of the layer, are not kept.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.glu import activate
from engine.kernels.launch import next_power_of_2

_LARGEST_BLOCK = 1024


class Activation(NamedTuple):
    """`activation(gate) * up`, where a row has gate and then up.

    With a limit it is `(up + 1) gate sigmoid(slope gate)`, where gate is at most that and up within plus or minus that.
    Gate and up are then interleaved.
    """

    gelu: bool = False  # with the tanh approximation; otherwise SiLU
    limit: float | None = None
    slope: float = 1.0


@triton.jit
def _load_gate_up(row_ptr, start, WIDTH: tl.constexpr, BLOCK: tl.constexpr, INTERLEAVED: tl.constexpr):
    if INTERLEAVED:
        columns = 2 * start + tl.arange(0, 2 * BLOCK)
        gate, up = tl.split(tl.reshape(tl.load(row_ptr + columns, columns < 2 * WIDTH, 0.0), (BLOCK, 2)))
    else:
        columns = start + tl.arange(0, BLOCK)
        gate = tl.load(row_ptr + columns, columns < WIDTH, 0.0)
        up = tl.load(row_ptr + WIDTH + columns, columns < WIDTH, 0.0)
    return gate.to(tl.float32), up.to(tl.float32)


@triton.jit
def _factors(gate, up, GELU: tl.constexpr, LIMIT: tl.constexpr, SLOPE: tl.constexpr):
    """The two factors of the product, and their derivatives."""
    if LIMIT is None:
        of_gate, gate_derivative = activate(gate, GELU)
        of_up = up
        up_derivative = 1.0
    else:
        # Unlike tl.minimum, these comparisons leave a NaN as it is.
        of_gate, gate_derivative = activate(tl.where(gate > LIMIT, LIMIT, gate) * SLOPE, False)
        of_gate *= 1.0 / SLOPE
        gate_derivative = tl.where(gate > LIMIT, 0.0, gate_derivative)
        of_up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1.0
        up_derivative = tl.where(tl.abs(up) > LIMIT, 0.0, 1.0)
    return of_gate, of_up, gate_derivative, up_derivative


@triton.jit
def _weighted_glu(
    gate_up_ptr,
    slots_ptr,
    weights_ptr,
    out_ptr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    GELU: tl.constexpr,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
):
    slot = tl.load(slots_ptr + tl.program_id(0)).to(tl.int64)
    weight = tl.load(weights_ptr + tl.program_id(0))
    for start in range(0, WIDTH, BLOCK):
        gate, up = _load_gate_up(gate_up_ptr + slot * (2 * WIDTH), start, WIDTH, BLOCK, LIMIT is not None)
        of_gate, of_up, _, _ = _factors(gate, up, GELU, LIMIT, SLOPE)
        columns = start + tl.arange(0, BLOCK)
        tl.store(out_ptr + slot * WIDTH + columns, of_gate * of_up * weight, columns < WIDTH)


@triton.jit
def _weighted_glu_backward(
    gate_up_ptr,
    slots_ptr,
    weights_ptr,
    grad_ptr,
    d_weights_ptr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    GELU: tl.constexpr,
    LIMIT: tl.constexpr,
    SLOPE: tl.constexpr,
    REMAKE: tl.constexpr,
):
    slot = tl.load(slots_ptr + tl.program_id(0)).to(tl.int64)
    weight = tl.load(weights_ptr + tl.program_id(0))
    row_ptr = gate_up_ptr + slot * (2 * WIDTH)
    d_weight = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        mask = columns < WIDTH
        gate, up = _load_gate_up(row_ptr, start, WIDTH, BLOCK, LIMIT is not None)
        grad = tl.load(grad_ptr + slot * WIDTH + columns, mask, 0.0).to(tl.float32)
        of_gate, of_up, gate_derivative, up_derivative = _factors(gate, up, GELU, LIMIT, SLOPE)
        d_weight += grad * of_gate * of_up
        d_gate = grad * weight * of_up * gate_derivative
        d_up = grad * weight * of_gate * up_derivative
        if LIMIT is None:
            tl.store(row_ptr + columns, d_gate, mask)
            tl.store(row_ptr + WIDTH + columns, d_up, mask)
        else:
            both = 2 * start + tl.arange(0, 2 * BLOCK)
            tl.store(row_ptr + both, tl.interleave(d_gate, d_up), both < 2 * WIDTH)
        if REMAKE:
            tl.store(grad_ptr + slot * WIDTH + columns, of_gate * of_up * weight, mask)
    tl.store(d_weights_ptr + tl.program_id(0), tl.sum(d_weight))


def activation_scratch_bytes(in_triton: frozenset[str], slots: int, width: int) -> int:
    """The fallback's backward holds about eight fp32 tensors."""
    return 0 if "expert_activation" in in_triton else 32 * slots * width


def _torch_activate(gate_up: Tensor, activation: Activation) -> Tensor:
    if activation.limit is None:
        gate, up = gate_up.chunk(2, dim=1)
        functional = torch.nn.functional
        return (functional.gelu(gate, approximate="tanh") if activation.gelu else functional.silu(gate)) * up
    gate = gate_up[:, 0::2].clamp(max=activation.limit)
    up = gate_up[:, 1::2].clamp(-activation.limit, activation.limit)
    return (up + 1) * gate * torch.sigmoid(activation.slope * gate)


def _by_slot(weights: Tensor, slots: Tensor) -> Tensor:
    by_slot = weights.new_empty(weights.numel(), 1)
    by_slot[slots.flatten()] = weights.view(-1, 1)
    return by_slot


class TorchExpertActivation:
    """`gate_up` has a row for each slot. `slots` and the fp32 `weights` are `[tokens, active]`. All are contiguous."""

    def forward(self, gate_up: Tensor, slots: Tensor, weights: Tensor, activation: Activation) -> Tensor:
        return (_torch_activate(gate_up.float(), activation) * _by_slot(weights, slots)).to(gate_up.dtype)

    def backward(
        self, gate_up: Tensor, slots: Tensor, weights: Tensor, activation: Activation, grad: Tensor, remake: bool
    ) -> Tensor:
        """Overwrite `gate_up` with its gradient, and return the weights'. With `remake`, `grad` becomes the output."""
        by_slot = _by_slot(weights, slots)
        with torch.enable_grad():
            exact = gate_up.detach().float().requires_grad_()
            activated = _torch_activate(exact, activation)
        (d_gate_up,) = torch.autograd.grad(activated, exact, grad * by_slot)
        activated = activated.detach()
        gate_up.copy_(d_gate_up)
        d_weights = (activated * grad).sum(1)[slots]
        if remake:
            grad.copy_(activated * by_slot)
        return d_weights


class TritonExpertActivation:
    def forward(self, gate_up: Tensor, slots: Tensor, weights: Tensor, activation: Activation) -> Tensor:
        width = gate_up.shape[1] // 2
        out = gate_up.new_empty(len(gate_up), width)
        block = min(next_power_of_2(width), _LARGEST_BLOCK)
        _weighted_glu[(len(out),)](gate_up, slots, weights, out, width, block, *activation)
        return out

    def backward(
        self, gate_up: Tensor, slots: Tensor, weights: Tensor, activation: Activation, grad: Tensor, remake: bool
    ) -> Tensor:
        width = grad.shape[1]
        d_weights = torch.empty_like(weights)
        block = min(next_power_of_2(width), _LARGEST_BLOCK)
        _weighted_glu_backward[(len(grad),)](
            gate_up, slots, weights, grad, d_weights, width, block, *activation, remake
        )
        return d_weights
