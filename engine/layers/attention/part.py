"""Attention's forward and backward, from the q, k and v projections to the output projection."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from engine.kernels.attention.gate import gate_scratch_bytes
from engine.kernels.attention.heads import Heads
from engine.layers.attention.by_heads import attend, operator_cost
from engine.layers.attention.cached import KvCache
from engine.layers.attention.heads import HeadTransform, Projected
from engine.layers.attention.operators import Operator
from engine.layers.batch import DeviceBatch
from engine.layers.cache.passes import Decode
from engine.layers.cache.storage import CacheCost, CacheShape
from engine.layers.context import LayerContext
from engine.layers.cost import PASSES_OVER_ACTIVATIONS, BatchShape, PartCost, Work
from engine.layers.linear import Linear
from engine.layers.part import Part, StagedWeights

if TYPE_CHECKING:
    from engine.layers.attention.spec import AttentionSpec


class _Saved(NamedTuple):
    x: Tensor
    xa_qkv: Tensor
    projected: Projected
    heads: Heads  # the leaves of a small autograd graph that ends in `attended`
    attended: Tensor
    xa_o: Tensor


class Attention(Part):
    def __init__(
        self, spec: "AttentionSpec", qkv: Linear, o: Linear, operator: Operator, context: LayerContext
    ) -> None:
        self.spec = spec
        self.context = context
        self.first_linear = self.qkv = qkv
        self.last_linear = self.o = o
        self.layout = spec.layout
        self.transform = HeadTransform(spec, context)
        self.operator = operator
        self.kv_cache = KvCache(spec, context)

    def forward(
        self,
        x: Tensor,
        weights: StagedWeights,
        batch: DeviceBatch,
        keep: bool,
        out: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> tuple[Tensor, _Saved | None]:
        qkv, xa_qkv = self.qkv.forward(x, weights.linears["qkv"], batch.dropout_keys)
        heads, projected = self.transform.forward(qkv, weights, batch)
        heads = self._share_kv(heads, batch)
        if batch.sampling:
            self.kv_cache.store(heads, batch.sampling)
        if isinstance(batch.sampling, Decode):
            o_input = self._attend_to_cache(heads.q, qkv, weights, batch.sampling)
            return self.o.forward(o_input, weights.linears["o"], None, out, residual)[0], None
        leaves = Heads(*(each.detach().requires_grad_(keep) for each in heads))
        with torch.set_grad_enabled(keep):
            attended = attend(self.operator, leaves, weights, batch)
            if not self.spec.is_gated:
                attended = attended.flatten(1)  # a matmul needs this, while the gate takes any strides
        o_input = self._gated(attended.detach(), qkv) if self.spec.is_gated else attended.detach()
        y, xa_o = self.o.forward(o_input, weights.linears["o"], batch.dropout_keys, out, residual)
        if not keep:
            return y, None
        if self.spec.is_gated:
            xa_o = xa_o.clone()  # a view would keep all of `o_input` alive
        return y, _Saved(x, xa_qkv, projected, leaves, attended, xa_o)

    def backward(
        self, dy: Tensor, saved: _Saved, weights: StagedWeights, batch: DeviceBatch, needs_dx: bool
    ) -> Tensor | None:
        d_qkv = self._backward_to_qkv(dy, saved, weights, batch)
        w = weights.linears["qkv"]
        d_xa = self.qkv.backward_adapters(d_qkv, saved.x, saved.xa_qkv, w, batch.dropout_keys)
        return self.qkv.input_gradient(d_qkv, d_xa, w, batch.dropout_keys) if needs_dx else None

    def cost(self, shape: BatchShape) -> PartCost:
        spec = self.spec
        tokens = shape.tokens
        column = tokens * self.context.dtype.itemsize
        attended = column * spec.q_width
        operator = operator_cost(self.operator, shape)
        kept = column * self.qkv.outputs + attended + self.o.xa_bytes(tokens)
        kept += self.transform.kept_bytes(tokens) + operator.kept
        # The decoder declares the k and v that later layers hold. A layer that recomputes makes them a second time.
        written = column * sum(spec.writes.values())
        kept -= written

        d_qkv = self.qkv.output_bytes(tokens)
        in_o = attended + self.o.scratch_bytes(tokens)
        in_operator = operator.backward
        if spec.is_gated:
            in_gate = self.o.input_bytes(tokens) + gate_scratch_bytes(self.context.in_triton, tokens, spec.q_width)
            in_o += d_qkv + in_gate
            in_operator += d_qkv
        # The gradients of attention's output and of q, k and v.
        gradients = 2 * attended + 2 * column * spec.kv_width
        given = column * sum(spec.reads.values())
        scratch = written + max(
            in_o,
            gradients + max(in_operator, d_qkv + self.transform.scratch_bytes(tokens)),
            given + d_qkv + column * spec.hidden + self.qkv.scratch_bytes(tokens),
        )

        matmuls = self.qkv.matmul_work(tokens) + self.o.matmul_work(tokens)
        passed = 3 * attended if spec.is_gated else 2 * attended
        rest = operator.work + Work(traffic=PASSES_OVER_ACTIVATIONS * passed)
        forward = matmuls + replace(rest * 0.25, traded=rest.traded / 2)
        return PartCost(kept, 0, scratch, matmuls * 2 + rest, forward, Work())

    def cache_cost(self, shape: CacheShape, prefill: BatchShape) -> CacheCost:
        return self.kv_cache.cost(shape)

    def _attend_to_cache(self, q: Tensor, qkv: Tensor, weights: StagedWeights, decode: Decode) -> Tensor:
        """Returns the output projection's input, with spare columns."""
        buffer = self.o.input_buffer(qkv)
        attended = buffer[:, : self.o.inputs]
        self.kv_cache.attend(q, weights, decode, attended)
        return self._gated(attended.unflatten(1, q.shape[1:]), qkv) if self.spec.is_gated else buffer

    def _share_kv(self, heads: Heads, batch: DeviceBatch) -> Heads:
        """Returns the heads to attend with: with an earlier layer's k and v, if this one has none."""
        spec = self.spec
        if spec.reads_kv:
            k, v = (batch.shared.read(name).unflatten(1, (-1, spec.head_dim)) for name in spec.reads)
            return Heads(heads.q, k, v)
        if spec.writes_kv:
            for name, value in zip(spec.writes, (heads.k, heads.v), strict=True):
                batch.shared.write(name, value.flatten(1))
        return heads

    def _share_kv_gradients(self, grads: Heads, batch: DeviceBatch) -> Heads:
        """Returns the gradients of the heads that this layer has made."""
        spec = self.spec
        if spec.reads_kv:
            for name, gradient in zip(spec.reads, (grads.k, grads.v), strict=True):
                batch.shared.give_gradient(name, gradient.flatten(1))
            return Heads(grads.q, grads.k[:, :0], grads.v[:, :0])
        if spec.writes_kv:
            for name, gradient in zip(spec.writes, (grads.k, grads.v), strict=True):
                gradient += batch.shared.gradient(name).view_as(gradient)
        return grads

    def _gated(self, attended: Tensor, qkv: Tensor) -> Tensor:
        gated = self.o.input_buffer(qkv)
        self.context.kernels.attention_gate.forward(attended, self.layout.gates(qkv), gated[:, : self.o.inputs])
        return gated

    def _backward_to_qkv(self, dy: Tensor, saved: _Saved, weights: StagedWeights, batch: DeviceBatch) -> Tensor:
        d_qkv = None
        if self.spec.is_gated:
            d_qkv = self.qkv.output_buffer(dy)
            d_attended = self._backward_through_gate(dy, saved, weights, batch, d_qkv)
        else:
            attended = saved.attended.detach()
            d_attended = self.o.backward(dy, attended, saved.xa_o, weights.linears["o"], batch.dropout_keys)
        grads = Heads(*torch.autograd.grad(saved.attended, saved.heads, d_attended.view_as(saved.attended)))
        grads = self._share_kv_gradients(grads, batch)
        if d_qkv is None:
            d_qkv = self.qkv.output_buffer(dy)  # only now, in the place of the operator's workspace
        self.transform.backward(grads, saved.projected, weights, batch, d_qkv)
        return d_qkv

    def _backward_through_gate(
        self, dy: Tensor, saved: _Saved, weights: StagedWeights, batch: DeviceBatch, d_qkv: Tensor
    ) -> Tensor:
        """Write the gates' gradient into `d_qkv`, and return that of `attended`."""
        w = weights.linears["o"]
        d_xa = self.o.backward_b(dy, saved.xa_o, w)
        grad = self.o.input_gradient(dy, d_xa, w, batch.dropout_keys)
        gates = self.layout.gates(saved.projected.values)
        gated = torch.empty_like(grad)
        self.context.kernels.attention_gate.backward(
            saved.attended.detach(), gates, gated, grad, self.layout.gates(d_qkv)
        )
        self.o.backward_a(gated, d_xa, w, batch.dropout_keys)
        return grad
