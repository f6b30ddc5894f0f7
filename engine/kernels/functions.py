"""The kernels as autograd functions, for modules that are not ours.

Each saves its own parameter and reads it again in backward, as `nn.Linear` does. So each can be the forward of a module
that a sharding engine frees in between.
"""

from typing import Any

import torch
from torch import Tensor

from engine.kernels import Kernels
from engine.kernels.dropout import Dropout


def project(x: Tensor, a: Tensor, scale: float, dropout: Dropout | None, kernels: Kernels) -> Tensor:
    """scale * drop(x) @ a', as `[tokens, rank]` in the type of x."""
    return _Project.apply(_rows(x), a, scale, dropout, kernels)


def add_update(s: Tensor, b: Tensor, y: Tensor, kernels: Kernels) -> Tensor:
    """y + s @ b', written over y, which a linear layer does not need for its own backward."""
    return _AddUpdate.apply(s, b, y.contiguous(), kernels)


def rms_norm(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype, kernels: Kernels) -> Tensor:
    """`weight` is frozen."""
    return _Norm.apply(_rows(x), weight, eps, dtype, kernels).view(x.shape)


def glu(gate: Tensor, up: Tensor, gelu: bool, kernels: Kernels) -> Tensor:
    return _Glu.apply(_rows(gate), _rows(up), gelu, kernels).view(gate.shape)


def target_logprobs(logits: Tensor, targets: Tensor, kernels: Kernels) -> Tensor:
    """Flat and in fp32, without an fp32 copy of the logits."""
    return _Logprobs.apply(_rows(logits), targets.flatten(), kernels)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).contiguous()


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, scale: float, dropout: Dropout | None, kernels: Kernels) -> Tensor:
        s = x.new_empty(len(x), len(a))
        kernels.lora.project(x, a.to(x.dtype).contiguous(), s, len(a), scale, dropout)
        ctx.save_for_backward(x, a)
        ctx.rest = scale, dropout, kernels
        return s

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, a), (scale, dropout, kernels) = ctx.saved_tensors, ctx.rest
        ds, da, dx = (grad * scale).contiguous(), a.new_zeros(a.shape, dtype=torch.float32), None
        kernels.lora.a_grad(x, ds, da, len(a), dropout)
        if ctx.needs_input_grad[0] and dropout:
            kernels.lora.add_dropped(dx := torch.zeros_like(x), ds, a.to(x.dtype).contiguous(), len(a), dropout)
        elif ctx.needs_input_grad[0]:
            dx = ds @ a.to(x.dtype)
        return dx, da.to(a.dtype), None, None, None


class _AddUpdate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, s: Tensor, b: Tensor, y: Tensor, kernels: Kernels) -> Tensor:
        ctx.save_for_backward(s, b)
        ctx.kernels = kernels
        # Through `data`, since autograd would answer an in-place change of a view with two more copies.
        out = y.data
        out.view(len(s), -1).addmm_(s, b.to(y.dtype).T)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        s, b = ctx.saved_tensors
        grad, ds, db = grad.contiguous(), torch.empty_like(s), b.new_zeros(b.shape, dtype=torch.float32)
        ctx.kernels.lora.output_grads(grad.view(len(s), -1), [slice(0, len(b))], s, b.float().contiguous(), ds, db, 1.0)
        return ds, db.to(b.dtype), grad, None


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype, kernels: Kernels) -> Tensor:
        out, ctx.kernels = torch.empty_like(x, dtype=dtype), kernels
        ctx.save_for_backward(x, weight, kernels.norm.forward(x, weight, eps, out))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, rstd = ctx.saved_tensors
        ctx.kernels.norm.backward(grad.contiguous(), x, weight, rstd, dx := torch.empty_like(x))
        return dx, None, None, None, None


class _Glu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, gelu: bool, kernels: Kernels) -> Tensor:
        kernels.glu.forward(gate, up, out := torch.empty_like(gate), gelu)
        ctx.save_for_backward(gate, up)
        ctx.rest = gelu, kernels
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (gate, up), (gelu, kernels) = ctx.saved_tensors, ctx.rest
        kernels.glu.backward(gate, up, grad.contiguous(), gelu)
        # So that a second backward through this graph is an error, and not silently wrong.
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
        ctx.kernels.loss.logprobs(d_logits := logits.clone(), targets, grad.contiguous())
        return d_logits, None, None
