"""Causal self-attention with grouped heads."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.attention.capped import attend_capped, capped_backward_bytes
from engine.kernels.attention.packed import attend, attention_flops, backward_bytes, kept_bytes, takes_flash
from engine.kernels.norm import norm_scratch_bytes, rstd_bytes
from engine.kernels.rope import HeadNorms
from engine.layers.batch import DeviceBatch
from engine.layers.context import LayerContext
from engine.layers.cost import PASSES_OVER_ACTIVATIONS, BatchShape, PartCost, Work
from engine.layers.linear import Linear
from engine.layers.part import Part, PartSpec, StagedWeights
from engine.weights.spec import LinearSpec, NormSpec


class QkNorms(NamedTuple):
    """Norms on q and k before RoPE. They are as wide as one head, or as all of q's or k's heads together."""

    q: NormSpec
    k: NormSpec


class QueryScaling(NamedTuple):
    """Far into a row, q is multiplied by `1 + beta * ln(1 + position // period)`."""

    beta: float
    period: int


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(PartSpec):
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    score_scale: float
    rope: str | None  # which of the model's types of RoPE it takes, if any
    window: int | None = None
    score_cap: float | None = None
    qk_norms: QkNorms | None = None
    query_scaling: QueryScaling | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    has_one_qkv_module: bool = False

    def __post_init__(self) -> None:
        assert self.rope or not self.qk_norms, "the norms of q and k run as part of RoPE"

    @property
    def q_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def linears(self) -> dict[str, LinearSpec]:
        qkv = {"self_attn.q_proj": self.q_width, "self_attn.k_proj": self.kv_width, "self_attn.v_proj": self.kv_width}
        if self.has_one_qkv_module:
            qkv = {"self_attn.qkv_proj": sum(qkv.values())}
        return {
            "qkv": LinearSpec(self.hidden, qkv, self.qkv_bias),
            "o": LinearSpec(self.q_width, {"self_attn.o_proj": self.hidden}, self.output_bias),
        }

    @property
    def norms(self) -> tuple[NormSpec, ...]:
        return self.qk_norms or ()

    @property
    def ropes(self) -> dict[str, int]:
        return {self.rope: self.head_dim} if self.rope else {}

    @property
    def attention_width(self) -> int:
        return self.q_width

    @property
    def kernel_names(self) -> frozenset[str]:
        return frozenset({"rope", "softcap"} if self.score_cap else {"rope"})

    def fits_cuda_graph(self, context: LayerContext) -> bool:
        """Only flash attention reads the rows' bounds on the device."""
        return self.score_cap is None and takes_flash(context.gpu.attention, context.dtype, self.head_dim)

    def build(self, linears: Mapping[str, Linear], context: LayerContext) -> "Attention":
        return Attention(self, linears["qkv"], linears["o"], context)


class _NormInputs(NamedTuple):
    qk: Tensor  # q and k before their norms, side by side
    rstds: tuple[Tensor, ...] = ()  # of norms across heads. The RoPE kernel computes those of single heads again


class _Saved(NamedTuple):
    x: Tensor
    xa_qkv: Tensor
    norm_inputs: _NormInputs | None
    qkv: list[Tensor]  # the leaves of a small autograd graph that ends in `attended`
    attended: Tensor
    xa_o: Tensor


class Attention(Part):
    def __init__(self, spec: AttentionSpec, qkv: Linear, o: Linear, context: LayerContext) -> None:
        self.spec = spec
        self.context = context
        self.first_linear = self.qkv = qkv
        self.last_linear = self.o = o
        self._qk_width = spec.q_width + spec.kv_width
        self._qk_columns = (slice(0, spec.q_width), slice(spec.q_width, self._qk_width))
        self._norms_span_heads = spec.qk_norms is not None and spec.qk_norms.q.width > spec.head_dim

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
        qk, norm_inputs = self._normalize_and_rotate(qkv[:, : self._qk_width], weights, batch)
        q, k = self._split_heads(qk)
        v = qkv[:, self._qk_width :].unflatten(1, (-1, self.spec.head_dim))
        self._scale_queries(q, batch)
        leaves = [heads.detach().requires_grad_(keep) for heads in (q, k, v)]
        with torch.set_grad_enabled(keep):
            attended = self._attend(leaves, batch).flatten(1)
        y, xa_o = self.o.forward(attended.detach(), weights.linears["o"], batch.dropout_keys, out, residual)
        return y, _Saved(x, xa_qkv, norm_inputs, leaves, attended, xa_o) if keep else None

    def backward(
        self, dy: Tensor, saved: _Saved, weights: StagedWeights, batch: DeviceBatch, needs_dx: bool
    ) -> Tensor | None:
        d_qkv = self._backward_to_qkv(dy, saved, weights, batch)
        w = weights.linears["qkv"]
        d_xa = self.qkv.backward_b(d_qkv, saved.xa_qkv, w)
        self.qkv.backward_a(saved.x, d_xa, w, batch.dropout_keys)
        return self.qkv.input_gradient(d_qkv, d_xa, w, batch.dropout_keys) if needs_dx else None

    def cost(self, shape: BatchShape) -> PartCost:
        spec = self.spec
        context = self.context
        tokens = shape.tokens
        column = tokens * context.dtype.itemsize

        kept = column * (self.qkv.outputs + spec.q_width) + self.o.xa_bytes(tokens)
        if spec.qk_norms:
            kept += column * self._qk_width
        if self._norms_span_heads:
            kept += 2 * rstd_bytes(tokens)
        if spec.score_cap is None:
            kept += kept_bytes(
                context.gpu, context.dtype, spec.heads, spec.head_dim, tokens, shape.longest_row, spec.window
            )

        # The gradients of attention's output and of q, k and v. Beside them lies its workspace, and later d_qkv.
        gradients = column * (spec.q_width + self.qkv.outputs)
        rope_fallback = 0 if "rope" in context.in_triton else 20 * tokens * self._qk_width
        norms = norm_scratch_bytes(context.in_triton, tokens, spec.q_width) if self._norms_span_heads else 0
        d_qkv = self.qkv.output_bytes(tokens)
        scratch = max(
            column * spec.q_width + self.o.scratch_bytes(tokens),
            gradients + max(self._workspace_bytes(shape), d_qkv + max(rope_fallback, norms)),
            d_qkv + column * spec.hidden + self.qkv.scratch_bytes(tokens),
        )

        matmuls = self.qkv.matmul_work(tokens) + self.o.matmul_work(tokens)
        flops = attention_flops(context.gpu, spec.q_width, tokens, shape.attended, spec.window)
        rest = Work(flops, PASSES_OVER_ACTIVATIONS * column * 2 * spec.q_width)
        return PartCost(kept, 0, scratch, matmuls * 2 + rest, matmuls + rest * 0.25, Work())

    def _workspace_bytes(self, shape: BatchShape) -> int:
        spec = self.spec
        context = self.context
        if spec.score_cap is not None:
            in_triton = "softcap" in context.in_triton
            return capped_backward_bytes(
                context.dtype, spec.heads, spec.kv_width, shape.tokens, shape.longest_row, in_triton
            )
        return backward_bytes(
            context.gpu, context.dtype, spec.q_width, spec.kv_width, shape.tokens, shape.rows, shape.longest_row
        )

    def _split_heads(self, qk: Tensor) -> tuple[Tensor, Tensor]:
        q, k = qk.unflatten(1, (-1, self.spec.head_dim)).split([self.spec.heads, self.spec.kv_heads], dim=1)
        return q, k

    def _normalize_and_rotate(
        self, qk: Tensor, weights: StagedWeights, batch: DeviceBatch
    ) -> tuple[Tensor, _NormInputs | None]:
        """In place, unless a norm's backward needs its input."""
        spec = self.spec
        kernels = self.context.kernels
        if spec.rope is None:
            return qk, None
        angles = batch.angles[spec.rope]
        if spec.qk_norms is None:
            kernels.rope.rotate(*self._split_heads(qk), *angles, qk)
            return qk, None
        out = qk.new_empty(qk.shape)
        if not self._norms_span_heads:
            kernels.rope.rotate(*self._split_heads(qk), *angles, out, self._head_norms(qk, weights))
            return out, _NormInputs(qk)
        rstds = tuple(
            kernels.norm.forward(qk[:, columns], weights.norms[norm.module], norm.eps, out[:, columns])
            for norm, columns in zip(spec.qk_norms, self._qk_columns, strict=True)
        )
        kernels.rope.rotate(*self._split_heads(out), *angles, out)
        return out, _NormInputs(qk, rstds)

    def _head_norms(self, qk: Tensor, weights: StagedWeights) -> HeadNorms:
        q_norm, k_norm = self.spec.norms
        return HeadNorms(weights.norms[q_norm.module], weights.norms[k_norm.module], q_norm.eps, qk)

    def _scale_queries(self, q: Tensor, batch: DeviceBatch) -> None:
        """In place. q's gradient takes the same factors."""
        scaling = self.spec.query_scaling
        if scaling and batch.segments.longest > scaling.period:
            factors = 1 + scaling.beta * torch.log1p((batch.positions // scaling.period).float())
            q.mul_(factors[:, None, None])

    def _attend(self, qkv: list[Tensor], batch: DeviceBatch) -> Tensor:
        spec = self.spec
        q, k, v = qkv
        if spec.score_cap is None:
            return attend(q, k, v, batch.segments, spec.window, self.context.gpu.attention, spec.score_scale)
        softcap = self.context.kernels.softcap
        return attend_capped(q, k, v, batch.segments, spec.window, spec.score_scale, spec.score_cap, softcap)

    def _backward_to_qkv(self, dy: Tensor, saved: _Saved, weights: StagedWeights, batch: DeviceBatch) -> Tensor:
        spec = self.spec
        kernels = self.context.kernels
        d_attended = self.o.backward(dy, saved.attended.detach(), saved.xa_o, weights.linears["o"], batch.dropout_keys)
        dq, dk, dv = torch.autograd.grad(saved.attended, saved.qkv, d_attended)
        self._scale_queries(dq, batch)
        d_qkv = self.qkv.output_buffer(dy)
        if spec.rope is None:
            heads = d_qkv[:, : self.qkv.outputs].unflatten(1, (-1, spec.head_dim))
            targets = heads.split([spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
            for target, gradient in zip(targets, (dq, dk, dv), strict=True):
                target.copy_(gradient)
            return d_qkv
        inputs = saved.norm_inputs
        head_norms = self._head_norms(inputs.qk, weights) if inputs and not self._norms_span_heads else None
        kernels.rope.rotate(dq, dk, *batch.angles[spec.rope], d_qkv, head_norms, dv)
        if inputs and self._norms_span_heads:
            for norm, columns, rstd in zip(spec.norms, self._qk_columns, inputs.rstds, strict=True):
                gradient = d_qkv[:, columns]
                kernels.norm.backward(gradient, inputs.qk[:, columns], weights.norms[norm.module], rstd, gradient)
        return d_qkv
