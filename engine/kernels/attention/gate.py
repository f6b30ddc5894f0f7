"""The gate on attention's output: `attended * sigmoid(gates)`.

`attended` and `gates` are `[tokens, heads, head_dim]`, with any strides between tokens and between heads. The gated
output and its gradient are `[tokens, heads * head_dim]`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.launch import cdiv

_BLOCK = 1024


@triton.jit
def _gate(
    attended_ptr,
    gates_ptr,
    gated_ptr,
    d_attended_ptr,
    d_gates_ptr,
    attended_stride,
    attended_head_stride,
    gates_stride,
    gates_head_stride,
    gated_stride,
    d_gates_stride,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    BACKWARD: tl.constexpr,
):
    blocks = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    heads = (columns // DIM).to(tl.int64)
    attended_ptrs = attended_ptr + token * attended_stride + heads * attended_head_stride + columns % DIM
    gate_columns = heads * gates_head_stride + columns % DIM
    gated_ptrs = gated_ptr + token * gated_stride + columns
    sigmoid = tl.sigmoid(tl.load(gates_ptr + token * gates_stride + gate_columns, mask, 0.0).to(tl.float32))
    gated = tl.load(attended_ptrs, mask, 0.0).to(tl.float32) * sigmoid
    if BACKWARD:
        grad_ptrs = d_attended_ptr + token * WIDTH + columns
        grad = tl.load(grad_ptrs, mask, 0.0).to(tl.float32)
        tl.store(grad_ptrs, grad * sigmoid, mask)
        tl.store(d_gates_ptr + token * d_gates_stride + gate_columns, grad * gated * (1.0 - sigmoid), mask)
    tl.store(gated_ptrs, gated, mask)


def gate_scratch_bytes(in_triton: frozenset[str], tokens: int, width: int) -> int:
    """The PyTorch fallback's backward holds three fp32 copies."""
    return 0 if "attention_gate" in in_triton else 12 * tokens * width


class TorchAttentionGate:
    def forward(self, attended: Tensor, gates: Tensor, gated: Tensor) -> None:
        """Write `gated`."""
        gated.copy_(gates.to(torch.float32, copy=True).sigmoid_().mul_(attended).flatten(1))

    def backward(self, attended: Tensor, gates: Tensor, gated: Tensor, grad: Tensor, d_gates: Tensor) -> None:
        """Turn the contiguous `grad` from the gradient of `gated` into that of `attended`, and write `d_gates`.

        `gated` is written again, so that forward need not keep it. `d_gates` has its heads as far apart as `gates`.
        """
        sigmoid = gates.to(torch.float32, copy=True).sigmoid_()
        product = attended * sigmoid
        gated.copy_(product.flatten(1))
        by_head = grad.view(attended.shape)
        d_gates.copy_(product.mul_(by_head).mul_(1 - sigmoid))
        by_head.mul_(sigmoid)


class TritonAttentionGate:
    def forward(self, attended: Tensor, gates: Tensor, gated: Tensor) -> None:
        _launch(attended, gates, gated, None, None)

    def backward(self, attended: Tensor, gates: Tensor, gated: Tensor, grad: Tensor, d_gates: Tensor) -> None:
        _launch(attended, gates, gated, grad, d_gates)


def _launch(attended: Tensor, gates: Tensor, gated: Tensor, grad: Tensor | None, d_gates: Tensor | None) -> None:
    tokens, width = gated.shape
    _gate[(tokens * cdiv(width, _BLOCK),)](
        attended,
        gates,
        gated,
        grad,
        d_gates,
        *attended.stride()[:2],
        *gates.stride()[:2],
        gated.stride(0),
        0 if d_gates is None else d_gates.stride(0),
        width,
        attended.shape[2],
        _BLOCK,
        BACKWARD=grad is not None,
    )
