"""From the output of the q, k and v projections to the heads that attention reads: norms, RoPE and q's scaling."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from engine.kernels.attention.heads import HeadNorms, Heads
from engine.kernels.norm import norm_scratch_bytes, rstd_bytes
from engine.kernels.rope import rope_scratch_bytes
from engine.layers.batch import DeviceBatch
from engine.layers.context import LayerContext
from engine.layers.part import StagedWeights

if TYPE_CHECKING:
    from engine.layers.attention.spec import AttentionSpec


class Projected(NamedTuple):
    """What backward needs."""

    values: Tensor  # the projections' output. Unless a norm needs it as it was, q and k are rotated in place
    rstds: tuple[Tensor, ...] = ()  # of norms across heads. The RoPE kernel computes those of single heads again


class HeadTransform:
    """In a layer that reads another's k and v, it makes only q. Its k and v then have no heads."""

    def __init__(self, spec: "AttentionSpec", context: LayerContext) -> None:
        self.spec = spec
        self.context = context
        self.layout = spec.layout
        self._qk_columns = (slice(0, spec.q_width), slice(spec.q_width, spec.q_width + spec.kv_width))

    def forward(self, projected: Tensor, weights: StagedWeights, batch: DeviceBatch) -> tuple[Heads, Projected]:
        spec = self.spec
        heads = self.layout.split(projected)
        unrotated = projected
        rstds: tuple[Tensor, ...] = ()
        if spec.has_head_norms:
            # Each is a tensor of its own, so that later layers can hold k and v without the rest.
            v = heads.v.new_empty(heads.v.shape) if spec.normalizes_v else heads.v
            heads = Heads(heads.q.new_empty(heads.q.shape), heads.k.new_empty(heads.k.shape), v)
        elif spec.norms_span_heads:
            unrotated, rstds = self._normalize_across_heads(projected, weights)
            heads = self.layout.split(unrotated)._replace(v=heads.v)
        if spec.rope:
            norms = self._head_norms(weights)
            self.context.kernels.rope.forward(unrotated, self.layout, *batch.angles[spec.rope], norms, heads)
        self._scale_queries(heads.q, batch)
        return heads, Projected(projected, rstds)

    def backward(self, grads: Heads, saved: Projected, weights: StagedWeights, batch: DeviceBatch, out: Tensor) -> None:
        """Write the gradient of the projections' output, but for that of any gates."""
        spec = self.spec
        kernels = self.context.kernels
        self._scale_queries(grads.q, batch)
        if spec.rope is None:
            for target, gradient in zip(self.layout.split(out), grads, strict=True):
                target.copy_(gradient)
            return
        norms = self._head_norms(weights)
        kernels.rope.backward(grads, self.layout, *batch.angles[spec.rope], norms, saved.values, out)
        if spec.norms_span_heads:
            for norm, columns, rstd in zip(spec.norms, self._qk_columns, saved.rstds, strict=True):
                gradient = out[:, columns]
                kernels.norm.backward(gradient, saved.values[:, columns], weights.norms[norm.module], rstd, gradient)

    def kept_bytes(self, tokens: int) -> int:
        """Of the heads that are not views of the projections' output."""
        spec = self.spec
        if spec.qk_norms is None:
            return 0
        kv_heads = 2 * self.layout.kv_heads if spec.normalizes_v else self.layout.kv_heads
        heads = tokens * (spec.heads + kv_heads) * spec.head_dim * self.context.dtype.itemsize
        return heads + 2 * rstd_bytes(tokens) if spec.norms_span_heads else heads

    def scratch_bytes(self, tokens: int) -> int:
        in_triton = self.context.in_triton
        norms = norm_scratch_bytes(in_triton, tokens, self.spec.q_width) if self.spec.norms_span_heads else 0
        return max(norms, rope_scratch_bytes(in_triton, tokens, self.spec.q_width))

    def _normalize_across_heads(self, projected: Tensor, weights: StagedWeights) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Returns q and k side by side, and the rstd of each."""
        norm_kernel = self.context.kernels.norm
        out = projected.new_empty(len(projected), self.spec.q_width + self.spec.kv_width)
        rstds = tuple(
            norm_kernel.forward(projected[:, columns], weights.norms[norm.module], norm.eps, out[:, columns])
            for norm, columns in zip(self.spec.norms, self._qk_columns, strict=True)
        )
        return out, rstds

    def _head_norms(self, weights: StagedWeights) -> HeadNorms | None:
        spec = self.spec
        if not spec.has_head_norms:
            return None
        # Without k heads of its own, q's norm stands in for k's.
        q_norm = spec.norms[0]
        k_norm = spec.norms[-1]
        return HeadNorms(weights.norms[q_norm.module], weights.norms[k_norm.module], q_norm.eps, spec.normalizes_v)

    def _scale_queries(self, q: Tensor, batch: DeviceBatch) -> None:
        """In place. q's gradient takes the same factors."""
        scaling = self.spec.query_scaling
        if scaling and batch.segments.longest > scaling.period:
            factors = 1 + scaling.beta * torch.log1p((batch.positions // scaling.period).float())
            q.mul_(factors[:, None, None])
