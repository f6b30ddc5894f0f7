"""SwiGLU over a joined `[gate, up]` tensor. Backward overwrites its inputs and allocates nothing."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit
def _locate(WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    blocks = (WIDTH + BLOCK - 1) // BLOCK
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    return (tl.program_id(0) // blocks).to(tl.int64), columns, columns < WIDTH


@triton.jit
def _swiglu(gate_up_ptr, out_ptr, gate_up_stride, out_stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token, columns, inside = _locate(WIDTH, BLOCK)
    gate_at = gate_up_ptr + token * gate_up_stride + columns
    gate = tl.load(gate_at, inside, 0.0).to(tl.float32)
    up = tl.load(gate_at + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(out_ptr + token * out_stride + columns, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def _swiglu_backward(gate_up_ptr, grad_ptr, gate_up_stride, grad_stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token, columns, inside = _locate(WIDTH, BLOCK)
    gate_at = gate_up_ptr + token * gate_up_stride + columns
    grad_at = grad_ptr + token * grad_stride + columns
    gate = tl.load(gate_at, inside, 0.0).to(tl.float32)
    up = tl.load(gate_at + WIDTH, inside, 0.0).to(tl.float32)
    grad = tl.load(grad_at, inside, 0.0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    silu = gate * sigmoid
    tl.store(gate_at, grad * up * (sigmoid + silu * (1.0 - sigmoid)), inside)
    tl.store(gate_at + WIDTH, grad * silu, inside)
    tl.store(grad_at, silu * up, inside)


class TorchGlu:
    def forward(self, gate_up: Tensor, out: Tensor) -> None:
        gate, up = gate_up.chunk(2, dim=1)
        torch.mul(torch.nn.functional.silu(gate), up, out=out)

    def backward(self, gate_up: Tensor, grad: Tensor) -> None:
        """Turn `gate_up` into its gradient, and `grad` into the forward's output, which need then not be kept."""
        gate, up = gate_up.chunk(2, dim=1)
        silu = torch.nn.functional.silu(gate)
        out = silu * up
        gate.copy_(torch.ops.aten.silu_backward(grad * up, gate))
        torch.mul(grad, silu, out=up)
        grad.copy_(out)


class TritonGlu:
    def forward(self, gate_up: Tensor, out: Tensor) -> None:
        tokens, width = out.shape
        _swiglu[(tokens * triton.cdiv(width, _BLOCK),)](gate_up, out, gate_up.stride(0), out.stride(0), width, _BLOCK)

    def backward(self, gate_up: Tensor, grad: Tensor) -> None:
        tokens, width = grad.shape
        grid = (tokens * triton.cdiv(width, _BLOCK),)
        _swiglu_backward[grid](gate_up, grad, gate_up.stride(0), grad.stride(0), width, _BLOCK)
