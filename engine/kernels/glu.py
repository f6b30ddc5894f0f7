"""The MLP's gated activation, `activation(gate) * up`: SwiGLU, or with `gelu` GeGLU.

`gate` and `up` must have the same row stride. The Triton backward overwrites its inputs and allocates nothing.
GELU is the tanh approximation. Like SiLU, that is x times the sigmoid of a function of x, so one formula serves both.

The product may be beyond fp16's range where gate and up are not. With `scales`, each token's is multiplied by a factor
that brings it within. A norm further on undoes that.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.launch import cdiv

_BLOCK = 1024
# The largest magnitude after scaling. It leaves a factor of 4,000 for the sums of the next matmul.
_LIMIT = 16.0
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
def _glu_scales(
    gate_ptr,
    up_ptr,
    scales_ptr,
    gate_up_stride,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    GELU: tl.constexpr,
    LIMIT: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    peaks = tl.full((BLOCK,), LIMIT, tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        gate = tl.load(gate_ptr + token * gate_up_stride + columns, columns < WIDTH, 0.0).to(tl.float32)
        up = tl.load(up_ptr + token * gate_up_stride + columns, columns < WIDTH, 0.0).to(tl.float32)
        activated, _ = activate(gate, GELU)
        peaks = tl.maximum(peaks, tl.abs(activated * up))
    tl.store(scales_ptr + token, LIMIT / tl.max(peaks))


@triton.jit
def _glu(
    gate_ptr,
    up_ptr,
    scales_ptr,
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
    if scales_ptr is not None:
        activated *= tl.load(scales_ptr + token)
    tl.store(out_ptr + token * out_stride + columns, activated * up, mask)


@triton.jit
def _glu_backward(
    gate_ptr,
    up_ptr,
    scales_ptr,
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
    if scales_ptr is not None:
        scale = tl.load(scales_ptr + token)
        activated *= scale
        derivative *= scale
    tl.store(gate_ptrs, grad * up * derivative, mask)
    tl.store(up_ptrs, grad * activated, mask)
    if REMAKE:
        tl.store(grad_ptrs, activated * up, mask)


def _torch_activate(gate: Tensor, gelu: bool) -> Tensor:
    return torch.nn.functional.gelu(gate, approximate="tanh") if gelu else torch.nn.functional.silu(gate)


def _scaled(values: Tensor, scales: Tensor | None) -> Tensor:
    """In fp32, if there are scales."""
    return values if scales is None else values * scales[:, None]


def scales_below_limit(peaks: Tensor) -> Tensor:
    """The factors for tokens with these largest magnitudes. They are 1 for those that need none."""
    return _LIMIT / peaks.clamp(min=_LIMIT)


def scales_bytes(tokens: int) -> int:
    return 4 * tokens


class TorchGlu:
    def scales(self, gate: Tensor, up: Tensor, gelu: bool = False) -> Tensor:
        """One for each token, in fp32."""
        return scales_below_limit(_torch_activate(gate.float(), gelu).mul_(up).abs_().amax(1))

    def forward(self, gate: Tensor, up: Tensor, out: Tensor, gelu: bool = False, scales: Tensor | None = None) -> None:
        torch.mul(_scaled(_torch_activate(gate, gelu), scales), up, out=out)

    def backward(
        self,
        gate: Tensor,
        up: Tensor,
        grad: Tensor,
        gelu: bool = False,
        remake: bool = False,
        scales: Tensor | None = None,
    ) -> None:
        """Overwrite `gate` and `up` with their gradients. With `remake`, `grad` is overwritten with the output."""
        activated = _scaled(_torch_activate(gate, gelu), scales)
        out = (activated * up).to(grad.dtype) if remake else grad
        d_activated = (_scaled(grad, scales) * up).to(gate.dtype)
        if gelu:
            gate.copy_(torch.ops.aten.gelu_backward(d_activated, gate, approximate="tanh"))
        else:
            gate.copy_(torch.ops.aten.silu_backward(d_activated, gate))
        torch.mul(grad, activated, out=up)
        grad.copy_(out)


class TritonGlu:
    def scales(self, gate: Tensor, up: Tensor, gelu: bool = False) -> Tensor:
        tokens, width = gate.shape
        scales = gate.new_empty(tokens, dtype=torch.float32)
        _glu_scales[(tokens,)](gate, up, scales, gate.stride(0), width, _BLOCK, gelu, _LIMIT)
        return scales

    def forward(self, gate: Tensor, up: Tensor, out: Tensor, gelu: bool = False, scales: Tensor | None = None) -> None:
        tokens, width = out.shape
        grid = (tokens * cdiv(width, _BLOCK),)
        _glu[grid](gate, up, scales, out, gate.stride(0), out.stride(0), width, _BLOCK, gelu)

    def backward(
        self,
        gate: Tensor,
        up: Tensor,
        grad: Tensor,
        gelu: bool = False,
        remake: bool = False,
        scales: Tensor | None = None,
    ) -> None:
        tokens, width = grad.shape
        grid = (tokens * cdiv(width, _BLOCK),)
        _glu_backward[grid](gate, up, scales, grad, gate.stride(0), grad.stride(0), width, _BLOCK, gelu, remake)
