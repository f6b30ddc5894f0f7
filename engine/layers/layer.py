"""The decoder block, with a hand-written forward and backward over packed `[tokens, hidden]` activations.

Adapter gradients are added straight into the flat gradient buffer, so autograd sees one node a layer.
"""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from engine.families.family import BlockSpec
from engine.hardware.profile import AttentionBackend
from engine.kernels import Kernels
from engine.kernels.attention import attend
from engine.kernels.capped_attention import attend_capped
from engine.kernels.rope import HeadNorms
from engine.layers.batch import DeviceBatch
from engine.layers.linear import Operands, Projection
from engine.layers.mlp import Gating
from engine.model.offload import HostPool
from engine.weights.spec import ModelSpec
from engine.weights.unit import DenseLayer, FrozenUnit

# What a layer holds between its forward and its backward: everything, its input, or its input on the host.
Policy = Literal["keep", "recompute", "offload"]
# The MLP's activations are the widest. A layer that does not keep them makes them this many tokens at a time.
MLP_CHUNK_TOKENS = 4096


def has_room_to_hold(spec: ModelSpec, tokens: int) -> bool:
    """Whether the activations that a layer keeps are larger than its decoded weights.

    Then those can take their place from its backward to its next forward, which saves every second decoding.
    """
    return tokens * (4 * spec.hidden + 2 * spec.intermediate) >= spec.layer_size


class _Weights(NamedTuple):
    norms: dict[str, Tensor]
    qkv: Operands
    o: Operands
    gate_up: Operands
    down: Operands


class _Normed(NamedTuple):
    """A norm's output on its way into a projection."""

    values: Tensor
    rstd: Tensor
    s: Tensor


class _Sandwiched(NamedTuple):
    """A projection's output on its way into a norm."""

    values: Tensor
    rstd: Tensor


class _Attention(NamedTuple):
    normed: _Normed
    unnormed: Tensor | None  # q and k before the norms of their heads
    heads: list[Tensor]  # q, k and v: the leaves of attention's own small graph
    attended: Tensor
    s_o: Tensor
    output: _Sandwiched | None


class _Mlp(NamedTuple):
    residual: Tensor
    normed: _Normed
    gate_up: Tensor
    output: _Sandwiched | None = None


class Block(FrozenUnit):
    def __init__(
        self, spec: BlockSpec, layer: int, provider: DenseLayer, projections: dict[str, Projection], kernels: Kernels,
        attention: AttentionBackend, pool: HostPool, needs_input_grad: bool,
    ) -> None:  # fmt: skip
        super().__init__()
        self.spec, self.provider, self.layout, self.pool = spec, provider, provider.layout, pool
        self.window, self.rope_kind, self.sandwich = spec.windows[layer], spec.rope_kinds[layer], spec.family.sandwich
        self.kernels, self.attention, self.needs_input_grad = kernels, attention, needs_input_grad
        self.qkv, self.o, self.gate_up, self.down = projections.values()
        self.gating = Gating(self.gate_up, self.down, spec.gelu)
        self.policy: Policy = "keep"

    def read(self, buffer: Tensor) -> None:
        self.provider.read(buffer)

    def forward(self, x: Tensor, tokens: DeviceBatch) -> Tensor:
        if not torch.is_grad_enabled():
            return self.run_forward(x, tokens, keep=False)[0]
        return _BlockPass.apply(x, self, tokens)

    def run_forward(self, x: Tensor, tokens: DeviceBatch, keep: bool) -> tuple[Tensor, Tensor, list[Any]]:
        """Returns the output, the down projection's s, and what is kept: attention's activations and the MLP's."""
        w = self._fetch(for_forward=True)
        attention, delta = self._attend(x, w, tokens, differentiable=keep)
        kept: list[Any] = [attention] if keep else []
        del attention
        # With s_down kept, backward needs neither the down projection's input nor, without a sandwich, its output.
        out, s_down = x.new_empty(x.shape), x.new_empty(len(x), self.down.width, dtype=self.down.dtype)
        for rows, keys in _chunks(tokens, len(x) if keep else MLP_CHUNK_TOKENS):
            mlp = self._up_to_gate(x[rows], delta[rows], w, keys, out[rows] if self._adds_in_place(w) else None)
            # Assigned at once, because s is a view that holds on to the projection's input.
            mlp, s_down[rows] = self._down(mlp, w, keys, out[rows])
            kept += [mlp] * keep
            del mlp
        return out, s_down, kept

    def run_backward(
        self, grad: Tensor, x: Tensor, s_down: Tensor, kept: list[Any], tokens: DeviceBatch
    ) -> Tensor | None:
        """Empties `kept`, so that each half's activations are freed once it is done."""
        w, hidden = self._fetch(not kept, hold=bool(kept) and has_room_to_hold(self.spec, len(x))), self.spec.hidden
        grad = grad.contiguous() if self.sandwich else self._with_spare_columns(grad)
        d_residual = self._stream_gradient(x, self.o)
        if kept:
            self._backward_mlp(grad, s_down, kept.pop(), w, tokens.dropout_keys, d_residual)
            attention = kept.pop()
        else:
            attention, delta = self._attend(x, w, tokens, differentiable=True)
            for rows, keys in _chunks(tokens, MLP_CHUNK_TOKENS):
                mlp = self._up_to_gate(x[rows], delta[rows], w, keys)
                if self.sandwich:
                    mlp = self._down(mlp, w, keys, out=d_residual[rows])[0]  # which is free until the next line
                self._backward_mlp(grad[rows], s_down[rows], mlp, w, keys, d_residual[rows])
                del mlp
            del delta
        d_qkv, normed = self._backward_attention(d_residual, attention, w, tokens), attention.normed
        del attention
        ds = self.qkv.backward_output(d_qkv, normed.s, w.qkv)
        self.qkv.backward_input(normed.values, ds, tokens.dropout_keys)
        if not self.needs_input_grad:
            return None
        d_normed = self.qkv.input_grad(d_qkv, ds, w.qkv, tokens.dropout_keys)
        dx = self._stream_gradient(x, self.down)[:, :hidden]
        self.kernels.norm.backward(d_normed, x, w.norms["attention"], normed.rstd, dx, skip=d_residual[:, :hidden])
        return dx

    def _fetch(self, for_forward: bool, hold: bool = False) -> _Weights:
        norms, products = self.provider.fetch(self.weights(), hold)
        pairs = zip((self.qkv, self.o, self.gate_up, self.down), products.values(), strict=True)
        return _Weights(norms, *(projection.stage(weight, for_forward) for projection, weight in pairs))

    def _attend(self, x: Tensor, w: _Weights, tokens: DeviceBatch, differentiable: bool) -> tuple[_Attention, Tensor]:
        """Also returns what attention adds to x."""
        spec, keys, normed = self.spec, tokens.dropout_keys, self.qkv.input_buffer(x)
        rstd = self.kernels.norm.forward(x, w.norms["attention"], spec.norm_eps, normed[:, : spec.hidden])
        qkv, s = self.qkv.forward(normed, w.qkv, keys)
        q, k, v = qkv.unflatten(1, (-1, spec.head_dim)).split([spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
        rotated, head_norms = qkv[:, : (spec.heads + spec.kv_heads) * spec.head_dim], None
        if spec.family.head_norms:
            head_norms = HeadNorms(w.norms["q"], w.norms["k"], spec.norm_eps, rotated)
            rotated = rotated.new_empty(rotated.shape)
        self.kernels.rope.rotate(q, k, *tokens.angles[self.rope_kind], rotated, norms=head_norms)
        q, k = rotated.unflatten(1, (-1, spec.head_dim)).split([spec.heads, spec.kv_heads], dim=1)
        q, k, v = heads = [head.detach().requires_grad_(differentiable) for head in (q, k, v)]
        with torch.set_grad_enabled(differentiable):
            attended = (
                attend(q, k, v, tokens.rows, self.window, self.attention, spec.score_scale)
                if spec.score_cap is None
                else attend_capped(
                    q, k, v, tokens.rows, self.window, spec.score_scale, spec.score_cap, self.kernels.softcap
                )
            ).flatten(1)
        (delta, s_o), output = self.o.forward(attended.detach(), w.o, keys), None
        if self.sandwich:
            output, delta = self._normalize(delta, w.norms["after_attention"], out := x.new_empty(x.shape)), out
        unnormed = head_norms.inputs if head_norms else None
        return _Attention(_Normed(normed, rstd, s), unnormed, heads, attended, s_o, output), delta

    def _up_to_gate(
        self, x: Tensor, delta: Tensor, w: _Weights, keys: Tensor | None, copy: Tensor | None = None
    ) -> _Mlp:
        """`delta` becomes the residual, x + delta, and so does `copy`."""
        spec, normed, gate_up = self.spec, self.gate_up.input_buffer(x), self.gate_up.output_buffer(x)
        rstd = self.kernels.norm.forward(x, w.norms["mlp"], spec.norm_eps, normed[:, : spec.hidden], delta, copy)
        _, s = self.gate_up.forward(normed, w.gate_up, keys, out=gate_up[:, : self.gate_up.outputs])
        return _Mlp(delta, _Normed(normed, rstd, s), gate_up)

    def _down(self, mlp: _Mlp, w: _Weights, keys: Tensor | None, out: Tensor) -> tuple[_Mlp, Tensor]:
        """Writes the layer's output. Also returns the down projection's s."""
        hidden = self.down.input_buffer(out)
        s = self.gating.forward(mlp.gate_up, hidden, w.down, keys)
        if self.sandwich:
            values, s = self.down.forward(hidden, w.down, keys, s=s)
            mlp = mlp._replace(output=self._normalize(values, w.norms["after_mlp"], out))
            out += mlp.residual
        else:
            _, s = self.down.forward(hidden, w.down, keys, out, out if self._adds_in_place(w) else mlp.residual, s)
        return mlp, s

    def _adds_in_place(self, w: _Weights) -> bool:
        """cuBLAS adds only to its output. The norm writes the residual there, for half the cost of a copy."""
        return not self.sandwich and not w.down.fp8

    def _normalize(self, values: Tensor, weight: Tensor, out: Tensor) -> _Sandwiched:
        return _Sandwiched(values, self.kernels.norm.forward(values, weight, self.spec.norm_eps, out))

    def _backward_mlp(
        self, grad: Tensor, s_down: Tensor, kept: _Mlp, w: _Weights, keys: Tensor | None, d_residual: Tensor
    ) -> None:
        dy = self._backward_sandwich(grad, kept.output, w.norms["after_mlp"], self.down) if kept.output else grad
        normed, width = kept.normed, self.spec.hidden
        ds = self.gating.backward(dy, s_down, kept.gate_up, normed.s, (w.gate_up, w.down), keys)
        del dy
        self.gate_up.backward_input(normed.values, ds, keys)
        d_normed = self.gate_up.input_grad(kept.gate_up, ds, w.gate_up, keys)
        self.kernels.norm.backward(
            d_normed, kept.residual, w.norms["mlp"], normed.rstd, d_residual[:, :width], skip=grad[:, :width]
        )

    def _backward_attention(self, grad: Tensor, kept: _Attention, w: _Weights, tokens: DeviceBatch) -> Tensor:
        if kept.output:
            grad = self._backward_sandwich(grad, kept.output, w.norms["after_attention"], self.o)
        d_attended = self.o.backward(grad, kept.attended.detach(), kept.s_o, w.o, tokens.dropout_keys)
        dq, dk, dv = torch.autograd.grad(kept.attended, kept.heads, d_attended)
        d_qkv, norms = self.qkv.output_buffer(grad), None
        if kept.unnormed is not None:
            norms = HeadNorms(w.norms["q"], w.norms["k"], self.spec.norm_eps, kept.unnormed)
        self.kernels.rope.rotate(dq, dk, *tokens.angles[self.rope_kind], d_qkv, norms, dv)
        return d_qkv

    def _backward_sandwich(self, grad: Tensor, kept: _Sandwiched, weight: Tensor, projection: Projection) -> Tensor:
        dy = projection.output_buffer(grad)
        self.kernels.norm.backward(grad, kept.values, weight, kept.rstd, dy[:, : self.spec.hidden])
        return dy

    def _stream_gradient(self, x: Tensor, into: Projection) -> Tensor:
        """Without a sandwich it is also that projection's output gradient, and so gets spare columns."""
        return x.new_empty(x.shape) if self.sandwich else into.output_buffer(x)

    def _with_spare_columns(self, grad: Tensor) -> Tensor:
        """The next block's backward left spare columns beside its result; a gradient from elsewhere is copied."""
        shape = (len(grad), self.down.outputs + self.down.margin)
        found = (grad.stride(), grad.storage_offset(), grad.untyped_storage().nbytes())
        if found == ((shape[1], 1), 0, shape[0] * shape[1] * grad.itemsize):
            return grad.as_strided(shape, grad.stride())
        wide = self.down.output_buffer(grad)
        wide[:, : self.down.outputs] = grad
        return wide


def _chunks(tokens: DeviceBatch, size: int) -> list[tuple[slice, Tensor | None]]:
    """Runs of tokens, each with its dropout keys."""
    runs, keys = [slice(start, start + size) for start in range(0, len(tokens.ids), size)], tokens.dropout_keys
    return [(rows, None if keys is None else keys[rows]) for rows in runs]


class _BlockPass(torch.autograd.Function):
    """Holds activations only. The frozen weights are fetched again in backward, and may be absent in between."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, block: Block, tokens: DeviceBatch) -> Tensor:
        # The copy to the host runs beside this layer's forward.
        parked = block.pool.park(x) if block.policy == "offload" else None
        out, s_down, ctx.kept = block.run_forward(x, tokens, keep=block.policy == "keep")
        if parked:
            block.pool.wait()
            tokens.parked.append(parked)
        ctx.block, ctx.tokens = block, tokens
        ctx.save_for_backward(None if parked else x, s_down)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        (x, s_down), parked = ctx.saved_tensors, ctx.tokens.parked
        if x is None:
            x = parked.pop().take()
            if parked:
                parked[-1].call_back()  # beside this layer's backward
        return ctx.block.run_backward(grad, x, s_down, ctx.kept, ctx.tokens), None, None
