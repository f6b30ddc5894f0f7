"""The decoder block, with a hand-written forward and backward over packed `[tokens, hidden]` activations.

Adapter gradients are added straight into the flat gradient buffer, so autograd sees one node a layer.
"""

from contextlib import nullcontext
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from engine.hardware.profile import AttentionBackend
from engine.kernels import Kernels
from engine.kernels.attention import attend
from engine.model.frozen import DenseLayer, Unit
from engine.model.projection import Operands, Projection
from engine.model.spec import ModelSpec
from engine.model.tokens import Tokens

# What a layer holds between its forward and its backward: everything, its input, or its input on the host.
Policy = Literal["keep", "recompute", "offload"]


class _Weights(NamedTuple):
    attention_norm: Tensor
    mlp_norm: Tensor
    qkv: Operands
    o: Operands
    gate_up: Operands
    down: Operands


class _Normed(NamedTuple):
    """A norm's output on its way into a projection."""

    values: Tensor
    rstd: Tensor
    s: Tensor


class _Activations(NamedTuple):
    attention_input: _Normed
    heads: list[Tensor]  # q, k and v: the leaves of attention's own small graph
    attended: Tensor
    s_o: Tensor
    residual: Tensor
    mlp_input: _Normed
    gate_up: Tensor


class Block(Unit):
    def __init__(
        self, spec: ModelSpec, provider: DenseLayer, projections: dict[str, Projection], kernels: Kernels,
        attention: AttentionBackend, needs_input_grad: bool,
    ) -> None:  # fmt: skip
        super().__init__()
        self.spec, self.provider, self.layout = spec, provider, provider.layout
        self.kernels, self.attention, self.needs_input_grad = kernels, attention, needs_input_grad
        self.qkv, self.o, self.gate_up, self.down = projections.values()
        self.policy: Policy = "keep"

    def read(self, buffer: Tensor) -> None:
        self.provider.read(buffer)

    def forward(self, x: Tensor, tokens: Tokens) -> Tensor:
        if not torch.is_grad_enabled():
            return self.run_forward(x, tokens, keep=False)[0]
        with torch.autograd.graph.save_on_cpu() if self.policy == "offload" else nullcontext():
            return _BlockPass.apply(x, self, tokens)

    def run_forward(self, x: Tensor, tokens: Tokens, keep: bool) -> tuple[Tensor, Tensor, _Activations | None]:
        w = self._fetch(for_forward=True)
        kept = self._up_to_gate(x, w, tokens, differentiable=keep)
        hidden = self.down.input_buffer(x)
        self.kernels.glu.forward(kept.gate_up[:, : self.gate_up.outputs], hidden[:, : self.down.inputs])
        out, s_down = self.down.forward(hidden, w.down, tokens.dropout_keys, residual=kept.residual)
        # With s_down kept, backward needs neither `hidden` nor, when it recomputes, the down projection.
        return out, s_down.clone(), kept if keep else None

    def run_backward(
        self, grad: Tensor, x: Tensor, s_down: Tensor, kept: _Activations | None, tokens: Tokens
    ) -> Tensor | None:
        w, keys, hidden = self._fetch(for_forward=kept is None), tokens.dropout_keys, self.spec.hidden
        if kept is None:
            kept = self._up_to_gate(x, w, tokens, differentiable=True)
        grad = self._backward_mlp(self._with_spare_columns(grad), s_down, kept, w, keys)
        d_qkv = self._backward_attention(grad, kept, w, tokens)
        normed = kept.attention_input
        ds = self.qkv.backward_output(d_qkv, normed.s, w.qkv)
        self.qkv.backward_input(normed.values, ds, keys)
        if not self.needs_input_grad:
            return None
        d_normed, dx = self.qkv.input_grad(d_qkv, ds, w.qkv, keys), self.down.output_buffer(x)[:, :hidden]
        self.kernels.norm.backward(d_normed, x, w.attention_norm, normed.rstd, dx, skip=grad[:, :hidden])
        return dx

    def _fetch(self, for_forward: bool) -> _Weights:
        (attention_norm, mlp_norm), products = self.provider.fetch(self.frozen)
        pairs = zip((self.qkv, self.o, self.gate_up, self.down), products.values(), strict=True)
        return _Weights(
            attention_norm, mlp_norm, *(projection.stage(weight, for_forward) for projection, weight in pairs)
        )

    def _up_to_gate(self, x: Tensor, w: _Weights, tokens: Tokens, differentiable: bool) -> _Activations:
        spec, norm, keys = self.spec, self.kernels.norm, tokens.dropout_keys
        normed = self.qkv.input_buffer(x)
        rstd = norm.forward(x, w.attention_norm, spec.norm_eps, normed[:, : spec.hidden])
        qkv, s = self.qkv.forward(normed, w.qkv, keys)
        attention_input = _Normed(normed, rstd, s)

        q, k, v = qkv.unflatten(1, (-1, spec.head_dim)).split([spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
        self.kernels.rope.rotate(q, k, tokens.cos, tokens.sin, qkv[:, : self._rotated_columns])
        heads = [head.detach().requires_grad_(differentiable) for head in (q, k, v)]
        with torch.set_grad_enabled(differentiable):
            attended = attend(heads[0], heads[1], heads[2], tokens.rows, spec.window, self.attention).flatten(1)
        residual, s_o = self.o.forward(attended.detach(), w.o, keys)

        normed, gate_up = self.gate_up.input_buffer(x), self.gate_up.output_buffer(x)
        rstd = norm.forward(x, w.mlp_norm, spec.norm_eps, normed[:, : spec.hidden], delta=residual)
        _, s = self.gate_up.forward(normed, w.gate_up, keys, out=gate_up[:, : self.gate_up.outputs])
        return _Activations(attention_input, heads, attended, s_o, residual, _Normed(normed, rstd, s), gate_up)

    def _backward_mlp(
        self, grad: Tensor, s_down: Tensor, kept: _Activations, w: _Weights, keys: Tensor | None
    ) -> Tensor:
        ds = self.down.backward_output(grad, s_down, w.down)
        hidden = self.down.input_grad(grad, ds, w.down, keys)
        # From here on `hidden` holds the down projection's input, and `gate_up` its own gradient.
        self.kernels.glu.backward(kept.gate_up[:, : self.gate_up.outputs], hidden)
        self.down.backward_input(hidden, ds, keys)
        del hidden
        normed, width, d_residual = kept.mlp_input, self.spec.hidden, self.o.output_buffer(grad)
        d_normed = self.gate_up.backward(kept.gate_up, normed.values, normed.s, w.gate_up, keys)
        self.kernels.norm.backward(
            d_normed, kept.residual, w.mlp_norm, normed.rstd, d_residual[:, :width], skip=grad[:, :width]
        )
        return d_residual

    def _backward_attention(self, grad: Tensor, kept: _Activations, w: _Weights, tokens: Tokens) -> Tensor:
        d_attended = self.o.backward(grad, kept.attended.detach(), kept.s_o, w.o, tokens.dropout_keys)
        dq, dk, dv = torch.autograd.grad(kept.attended, kept.heads, d_attended)
        d_qkv, rotated = self.qkv.output_buffer(grad), self._rotated_columns
        self.kernels.rope.rotate(dq, dk, tokens.cos, tokens.sin, d_qkv[:, :rotated], backward=True)
        d_qkv[:, rotated : self.qkv.outputs].view_as(dv).copy_(dv)
        return d_qkv

    def _with_spare_columns(self, grad: Tensor) -> Tensor:
        """The next block's backward left spare columns beside its result; a gradient from elsewhere is copied."""
        shape = (len(grad), self.down.outputs + self.down.margin)
        found = (grad.stride(), grad.storage_offset(), grad.untyped_storage().nbytes())
        if found == ((shape[1], 1), 0, shape[0] * shape[1] * grad.itemsize):
            return grad.as_strided(shape, grad.stride())
        wide = self.down.output_buffer(grad)
        wide[:, : self.down.outputs] = grad
        return wide

    @property
    def _rotated_columns(self) -> int:
        return (self.spec.heads + self.spec.kv_heads) * self.spec.head_dim


class _BlockPass(torch.autograd.Function):
    """Holds activations only. The frozen weights are fetched again in backward, and may be absent in between."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, block: Block, tokens: Tokens) -> Tensor:
        out, s_down, ctx.kept = block.run_forward(x, tokens, keep=block.policy == "keep")
        ctx.block, ctx.tokens = block, tokens
        ctx.save_for_backward(x, s_down)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        (x, s_down), kept, ctx.kept = ctx.saved_tensors, ctx.kept, None
        return ctx.block.run_backward(grad, x, s_down, kept, ctx.tokens), None, None
