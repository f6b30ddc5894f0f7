"""SwiGLU and GeGLU over `gate` and `up`, which have one row stride.

Backward overwrites its inputs and allocates nothing.
`gelu` is the tanh approximation. Like SiLU, it is x times the sigmoid of a function of x.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.splits import cdiv

_BLOCK = 1024
_GELU_SLOPE = tl.constexpr(1.5957691216057308)  # sqrt(8 / pi)
_MINUS_LOG2_E = tl.constexpr(-1.4426950408889634)
_GELU_CUBIC = tl.constexpr(0.044715)


@triton.jit
def _locate(WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    blocks = (WIDTH + BLOCK - 1) // BLOCK
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    return (tl.program_id(0) // blocks).to(tl.int64), columns, columns < WIDTH


@triton.jit
def activate(gate, GELU: tl.constexpr):
    """The activation and its slope."""
    inner = gate * _GELU_SLOPE * (gate * gate * _GELU_CUBIC + 1.0) if GELU else gate
    # The sigmoid in a third of tl.sigmoid's instructions, which guard against denormals.
    root = tl.rsqrt(tl.exp2(inner * _MINUS_LOG2_E) + 1.0)
    opening = root * root
    activated = gate * opening
    bend = activated * (1.0 - opening)
    if GELU:
        bend *= (gate * gate * _GELU_CUBIC * 3.0 + 1.0) * _GELU_SLOPE
    return activated, opening + bend


@triton.jit
def _glu(
    gate_ptr, up_ptr, out_ptr, gate_up_stride, out_stride,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr,
):  # fmt: skip
    token, columns, inside = _locate(WIDTH, BLOCK)
    gate_at, up_at = gate_ptr + token * gate_up_stride + columns, up_ptr + token * gate_up_stride + columns
    gate = tl.load(gate_at, inside, 0.0).to(tl.float32)
    up = tl.load(up_at, inside, 0.0).to(tl.float32)
    activated, _ = activate(gate, GELU)
    tl.store(out_ptr + token * out_stride + columns, activated * up, inside)


@triton.jit
def _glu_backward(
    gate_ptr, up_ptr, grad_ptr, gate_up_stride, grad_stride,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr, REMAKE: tl.constexpr,
):  # fmt: skip
    token, columns, inside = _locate(WIDTH, BLOCK)
    gate_at, up_at = gate_ptr + token * gate_up_stride + columns, up_ptr + token * gate_up_stride + columns
    grad_at = grad_ptr + token * grad_stride + columns
    gate = tl.load(gate_at, inside, 0.0).to(tl.float32)
    up = tl.load(up_at, inside, 0.0).to(tl.float32)
    grad = tl.load(grad_at, inside, 0.0).to(tl.float32)
    activated, slope = activate(gate, GELU)
    tl.store(gate_at, grad * up * slope, inside)
    tl.store(up_at, grad * activated, inside)
    if REMAKE:
        tl.store(grad_at, activated * up, inside)


def _plain_activate(gate: Tensor, gelu: bool) -> Tensor:
    return torch.nn.functional.gelu(gate, approximate="tanh") if gelu else torch.nn.functional.silu(gate)


class TorchGlu:
    def forward(self, gate: Tensor, up: Tensor, out: Tensor, gelu: bool = False) -> None:
        torch.mul(_plain_activate(gate, gelu), up, out=out)

    def backward(self, gate: Tensor, up: Tensor, grad: Tensor, gelu: bool = False, remake: bool = False) -> None:
        """Turn `gate` and `up` into their gradients. With `remake`, `grad` becomes the forward's output again."""
        aten = torch.ops.aten
        activated = _plain_activate(gate, gelu)
        out = activated * up if remake else grad
        gate.copy_(
            aten.gelu_backward(grad * up, gate, approximate="tanh") if gelu else aten.silu_backward(grad * up, gate)
        )
        torch.mul(grad, activated, out=up)
        grad.copy_(out)


class TritonGlu:
    def forward(self, gate: Tensor, up: Tensor, out: Tensor, gelu: bool = False) -> None:
        tokens, width = out.shape
        grid = (tokens * cdiv(width, _BLOCK),)
        _glu[grid](gate, up, out, gate.stride(0), out.stride(0), width, _BLOCK, gelu)

    def backward(self, gate: Tensor, up: Tensor, grad: Tensor, gelu: bool = False, remake: bool = False) -> None:
        tokens, width = grad.shape
        grid = (tokens * cdiv(width, _BLOCK),)
        _glu_backward[grid](gate, up, grad, gate.stride(0), grad.stride(0), width, _BLOCK, gelu, remake)
