"""The kernels as autograd functions, for use inside transformers' and PEFT's own modules.

Each function saves its parameter and reads it again in backward, as `nn.Linear` does. So it can be the forward of a
module whose parameters a sharding engine frees between the two passes.
"""

from typing import Any

import torch
from torch import Tensor

from engine.kernels import Kernels
from engine.kernels.dropout import Dropout


def project(x: Tensor, a: Tensor, scale: float, dropout: Dropout | None, kernels: Kernels) -> Tensor:
    """LoRA's first matmul: xa = scale * dropout(x) @ a.T, as `[tokens, rank]` in the type of x."""
    return _Project.apply(_as_matrix(x), a, scale, dropout, kernels)


def add_update(xa: Tensor, b: Tensor, y: Tensor, kernels: Kernels) -> Tensor:
    """LoRA's second matmul: y + xa @ b.T. It overwrites y, which a linear layer does not need for its backward."""
    return _AddUpdate.apply(xa, b, y.contiguous(), kernels)


def rms_norm(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype, kernels: Kernels) -> Tensor:
    """`weight` is frozen, and gets no gradient."""
    return _Norm.apply(_as_matrix(x), weight, eps, dtype, kernels).view(x.shape)


def glu(gate: Tensor, up: Tensor, gelu: bool, kernels: Kernels) -> Tensor:
    return _Glu.apply(_as_matrix(gate), _as_matrix(up), gelu, kernels).view(gate.shape)


def target_logprobs(logits: Tensor, targets: Tensor, kernels: Kernels) -> Tensor:
    """Each target's log-probability, flat and in fp32. No fp32 copy of the logits is made."""
    return _Logprobs.apply(_as_matrix(logits), targets.flatten(), kernels)


def _as_matrix(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).contiguous()


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, scale: float, dropout: Dropout | None, kernels: Kernels) -> Tensor:
        xa = x.new_empty(len(x), len(a))
        kernels.lora.project(x, a.to(x.dtype).contiguous(), xa, len(a), scale, dropout)
        ctx.save_for_backward(x, a)
        ctx.scale = scale
        ctx.dropout = dropout
        ctx.kernels = kernels
        return xa

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, a = ctx.saved_tensors
        d_xa = (grad * ctx.scale).contiguous()
        da = a.new_zeros(a.shape, dtype=torch.float32)
        ctx.kernels.lora.a_grad(x, d_xa, da, len(a), ctx.dropout)
        dx = None
        if ctx.needs_input_grad[0] and ctx.dropout:
            dx = torch.zeros_like(x)
            ctx.kernels.lora.add_dropped(dx, d_xa, a.to(x.dtype).contiguous(), len(a), ctx.dropout)
        elif ctx.needs_input_grad[0]:
            dx = d_xa @ a.to(x.dtype)
        return dx, da.to(a.dtype), None, None, None


class _AddUpdate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, xa: Tensor, b: Tensor, y: Tensor, kernels: Kernels) -> Tensor:
        ctx.save_for_backward(xa, b)
        ctx.kernels = kernels
        # `data` hides the change from autograd, which makes two more copies when a view is changed in place.
        out = y.data
        out.view(len(xa), -1).addmm_(xa, b.to(y.dtype).T)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        xa, b = ctx.saved_tensors
        grad = grad.contiguous()
        dy = grad.view(len(xa), -1)
        d_xa = torch.empty_like(xa)
        db = b.new_zeros(b.shape, dtype=torch.float32)
        ctx.kernels.lora.output_grads(dy, [slice(0, len(b))], xa, b.float().contiguous(), d_xa, db, 1.0)
        return d_xa, db.to(b.dtype), grad, None


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype, kernels: Kernels) -> Tensor:
        out = torch.empty_like(x, dtype=dtype)
        rstd = kernels.norm.forward(x, weight, eps, out)
        ctx.save_for_backward(x, weight, rstd)
        ctx.kernels = kernels
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, rstd = ctx.saved_tensors
        dx = torch.empty_like(x)
        ctx.kernels.norm.backward(grad.contiguous(), x, weight, rstd, dx)
        return dx, None, None, None, None


class _Glu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, gelu: bool, kernels: Kernels) -> Tensor:
        out = torch.empty_like(gate)
        kernels.glu.forward(gate, up, out, gelu)
        ctx.save_for_backward(gate, up)
        ctx.gelu = gelu
        ctx.kernels = kernels
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        ctx.kernels.glu.backward(gate, up, grad.contiguous(), ctx.gelu)
        # The saved tensors now hold their gradients. This makes a second backward an error, and not silently wrong.
        torch.autograd.graph.increment_version(gate)
        return gate.detach(), up.detach(), None, None


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, kernels: Kernels) -> Tensor:
        ctx.save_for_backward(logits, targets)
        ctx.kernels = kernels
        return kernels.loss.logprobs(logits, targets)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, targets = ctx.saved_tensors
        d_logits = logits.clone()
        ctx.kernels.loss.logprobs(d_logits, targets, grad.contiguous())
        return d_logits, None, None
