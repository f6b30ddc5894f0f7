"""The MLP's gated activation, `activation(gate) * up`: SwiGLU, or with `gelu` GeGLU.

`gate` and `up` must have the same row stride. The Triton backward overwrites its inputs and allocates nothing.
GELU is the tanh approximation. Like SiLU, that is x times the sigmoid of a function of x, so one formula serves both.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.splits import cdiv

_BLOCK = 1024
_GELU_SCALE = tl.constexpr(1.5957691216057308)  # sqrt(8 / pi)
_MINUS_LOG2_E = tl.constexpr(-1.4426950408889634)
_GELU_CUBIC = tl.constexpr(0.044715)


@triton.jit
def _locate(WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """This program's token, its columns, and which of those exist."""
    blocks = (WIDTH + BLOCK - 1) // BLOCK
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    return (tl.program_id(0) // blocks).to(tl.int64), columns, columns < WIDTH


@triton.jit
def activate(gate, GELU: tl.constexpr):
    """The activation and its derivative."""
    inner = gate * _GELU_SCALE * (gate * gate * _GELU_CUBIC + 1.0) if GELU else gate
    # This takes a third of the instructions of tl.sigmoid, which guards against denormals.
    root = tl.rsqrt(tl.exp2(inner * _MINUS_LOG2_E) + 1.0)
    sigmoid = root * root
    activated = gate * sigmoid
    through_sigmoid = activated * (1.0 - sigmoid)
    if GELU:
        through_sigmoid *= (gate * gate * _GELU_CUBIC * 3.0 + 1.0) * _GELU_SCALE
    return activated, sigmoid + through_sigmoid


@triton.jit
def _glu(
    gate_ptr,
    up_ptr,
    out_ptr,
    gate_up_stride,
    out_stride,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    GELU: tl.constexpr,
):
    token, columns, mask = _locate(WIDTH, BLOCK)
    gate_ptrs = gate_ptr + token * gate_up_stride + columns
    up_ptrs = up_ptr + token * gate_up_stride + columns
    gate = tl.load(gate_ptrs, mask, 0.0).to(tl.float32)
    up = tl.load(up_ptrs, mask, 0.0).to(tl.float32)
    activated, _ = activate(gate, GELU)
    tl.store(out_ptr + token * out_stride + columns, activated * up, mask)


@triton.jit
def _glu_backward(
    gate_ptr,
    up_ptr,
    grad_ptr,
    gate_up_stride,
    grad_stride,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    GELU: tl.constexpr,
    REMAKE: tl.constexpr,
):
    token, columns, mask = _locate(WIDTH, BLOCK)
    gate_ptrs = gate_ptr + token * gate_up_stride + columns
    up_ptrs = up_ptr + token * gate_up_stride + columns
    grad_ptrs = grad_ptr + token * grad_stride + columns
    gate = tl.load(gate_ptrs, mask, 0.0).to(tl.float32)
    up = tl.load(up_ptrs, mask, 0.0).to(tl.float32)
    grad = tl.load(grad_ptrs, mask, 0.0).to(tl.float32)
    activated, derivative = activate(gate, GELU)
    tl.store(gate_ptrs, grad * up * derivative, mask)
    tl.store(up_ptrs, grad * activated, mask)
    if REMAKE:
        tl.store(grad_ptrs, activated * up, mask)


def _torch_activate(gate: Tensor, gelu: bool) -> Tensor:
    return torch.nn.functional.gelu(gate, approximate="tanh") if gelu else torch.nn.functional.silu(gate)


class TorchGlu:
    def forward(self, gate: Tensor, up: Tensor, out: Tensor, gelu: bool = False) -> None:
        torch.mul(_torch_activate(gate, gelu), up, out=out)

    def backward(self, gate: Tensor, up: Tensor, grad: Tensor, gelu: bool = False, remake: bool = False) -> None:
        """Overwrite `gate` and `up` with their gradients. With `remake`, `grad` is overwritten with the output."""
        activated = _torch_activate(gate, gelu)
        out = activated * up if remake else grad
        if gelu:
            gate.copy_(torch.ops.aten.gelu_backward(grad * up, gate, approximate="tanh"))
        else:
            gate.copy_(torch.ops.aten.silu_backward(grad * up, gate))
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
