"""DeltaNet's output: an RMSNorm of each head of x, times SiLU of a gate.

x is contiguous, and may be of a wider type than the rest. The norm's weight is as wide as one head.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.glu import activate
from engine.kernels.launch import cdiv, next_power_of_2

_VALUES_PER_PROGRAM = 1024


@triton.jit
def _gated_norm(
    x_ptr,
    gate_ptr,
    weight_ptr,
    out_ptr,
    gate_stride,
    out_stride,
    eps,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    BACKWARD: tl.constexpr,
):
    """A program takes GROUP heads of one token. In backward, `out_ptr` starts with the output's gradient."""
    groups = (HEADS + GROUP - 1) // GROUP
    token = (tl.program_id(0) // groups).to(tl.int64)
    heads = tl.program_id(0) % groups * GROUP + tl.arange(0, GROUP)[:, None]
    in_head = tl.arange(0, BLOCK)[None, :]
    mask = (heads < HEADS) & (in_head < DIM)
    x_ptrs = x_ptr + token * (HEADS * DIM) + heads * DIM + in_head
    gate_ptrs = gate_ptr + token * gate_stride + heads * DIM + in_head
    out_ptrs = out_ptr + token * out_stride + heads * DIM + in_head

    x = tl.load(x_ptrs, mask, 0.0).to(tl.float32)
    activated, derivative = activate(tl.load(gate_ptrs, mask, 0.0).to(tl.float32), False)
    weight = tl.load(weight_ptr + in_head, in_head < DIM, 0.0).to(tl.float32)
    rstd = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
    normalized = x * rstd
    if BACKWARD:
        grad = tl.load(out_ptrs, mask, 0.0).to(tl.float32) * weight
        d_normalized = grad * activated
        along = tl.sum(d_normalized * normalized, 1, keep_dims=True) / DIM
        tl.store(x_ptrs, rstd * (d_normalized - normalized * along), mask)
        tl.store(gate_ptrs, grad * normalized * derivative, mask)
    tl.store(out_ptrs, normalized * weight * activated, mask)


def gated_norm_scratch_bytes(in_triton: frozenset[str], tokens: int, width: int) -> int:
    """The PyTorch fallback's backward holds six fp32 copies."""
    return 0 if "gated_norm" in in_triton else 24 * tokens * width


class TorchGatedNorm:
    def forward(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        normalized, _ = self._normalize(x, len(weight), eps)
        torch.mul(normalized.mul_(weight).flatten(1), torch.nn.functional.silu(gate.float()), out=out)

    def backward(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float, grad: Tensor) -> None:
        """Overwrite x and `gate` with their gradients, and `grad` with the output."""
        normalized, rstd = self._normalize(x, len(weight), eps)
        activated = torch.nn.functional.silu(gate.float()).view_as(normalized)
        weighted = grad.float().view_as(normalized) * weight
        gate.copy_(torch.ops.aten.silu_backward((weighted * normalized).flatten(1), gate.float()))
        grad.copy_((normalized * activated).mul_(weight).flatten(1))
        weighted *= activated
        weighted -= normalized * (weighted * normalized).mean(2, keepdim=True)
        x.copy_(weighted.mul_(rstd).flatten(1))

    def _normalize(self, x: Tensor, head_dim: int, eps: float) -> tuple[Tensor, Tensor]:
        heads = x.unflatten(1, (-1, head_dim)).float()
        rstd = torch.rsqrt(heads.square().mean(2, keepdim=True) + eps)
        return heads * rstd, rstd


class TritonGatedNorm:
    def forward(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        self._launch(x, gate, weight, eps, out, backward=False)

    def backward(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float, grad: Tensor) -> None:
        self._launch(x, gate, weight, eps, grad, backward=True)

    def _launch(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float, out: Tensor, backward: bool) -> None:
        head_dim = len(weight)
        heads = x.shape[1] // head_dim
        block = next_power_of_2(head_dim)
        group = cdiv(_VALUES_PER_PROGRAM, block)
        _gated_norm[(len(x) * cdiv(heads, group),)](
            x, gate, weight, out, gate.stride(0), out.stride(0), eps, heads, head_dim, group, block, backward
        )
