"""Gated DeltaNet, a linear attention: a projection, a convolution, the delta rule, a gated norm and a projection.

Backward runs the convolution and the scan through the states again, as their results are twice as large as all that is
kept, and cheap beside the matmuls.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.deltanet.convolution import Convolution, convolution_scratch_bytes
from engine.kernels.deltanet.delta_rule import DeltaHeads, DeltaInputs, TorchDeltaRule, TritonDeltaRule
from engine.kernels.deltanet.gated_norm import gated_norm_scratch_bytes
from engine.kernels.deltanet.recurrent import recurrent_scratch_bytes, state_bytes
from engine.layers.batch import DeviceBatch
from engine.layers.cache.passes import Decode, Prefill
from engine.layers.cache.storage import Cache, CacheCost, CacheShape
from engine.layers.context import LayerContext
from engine.layers.cost import BatchShape, PartCost, Work
from engine.layers.linear import Linear
from engine.layers.part import Part, PartSpec, StagedWeights
from engine.weights.spec import LinearSpec, NormSpec, TensorSpec
from engine.weights.stack import StackStore

_CONVOLUTION = "linear_attn.conv1d.weight"
_A_LOG = "linear_attn.A_log"
_DT_BIAS = "linear_attn.dt_bias"
_NORM = "linear_attn.norm"
# How often forward and backward read or write q, k and v, counted from the kernels.
_PASSES = 24


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec(PartSpec):
    hidden: int
    heads: DeltaHeads
    taps: int  # of the convolution
    norm_eps: float

    @property
    def linears(self) -> dict[str, LinearSpec]:
        projections = {
            "linear_attn.in_proj_qkv": self.heads.qkv_width,
            "linear_attn.in_proj_z": self.heads.value_width,
            "linear_attn.in_proj_b": self.heads.values,
            "linear_attn.in_proj_a": self.heads.values,
        }
        return {
            "out": LinearSpec(self.heads.value_width, {"linear_attn.out_proj": self.hidden}),
            "in": LinearSpec(self.hidden, projections),
        }

    @property
    def norms(self) -> tuple[NormSpec, ...]:
        return (NormSpec(_NORM, self.heads.value_dim, self.norm_eps),)

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        return (
            TensorSpec(_CONVOLUTION, (self.heads.qkv_width, 1, self.taps), transposed=True),
            TensorSpec(_A_LOG, (self.heads.values,)),
            TensorSpec(_DT_BIAS, (self.heads.values,)),
        )

    @property
    def heads_to_split(self) -> int:
        return self.heads.keys

    @property
    def mixes_its_input(self) -> bool:
        return True

    @property
    def kernel_names(self) -> frozenset[str]:
        names = frozenset({"convolution", "gated_norm"})
        return names | {"delta_rule"} if self.heads.fits_triton else names

    @property
    def sampling_kernel_names(self) -> frozenset[str]:
        return frozenset({"recurrent_delta_rule"})

    def build(
        self, linears: Mapping[str, Linear], stacks: Mapping[str, StackStore], context: LayerContext
    ) -> "DeltaNet":
        return DeltaNet(self, linears["in"], linears["out"], context)


class _Saved(NamedTuple):
    x: Tensor
    xa_in: Tensor
    projected: Tensor  # qkv before the convolution, the norm's gate z, and the delta rule's gates
    attended: Tensor  # the delta rule's output
    delta_rule: list[Tensor]
    xa_out: Tensor


class _Rows(NamedTuple):
    """What the convolution and the delta rule read of whole rows. If ranks share the rows, only this rank's heads."""

    heads: DeltaHeads
    qkv: Tensor  # before the convolution
    gates: Tensor
    convolution: Convolution
    a_log: Tensor
    dt_bias: Tensor
    positions: Tensor


class DeltaNet(Part):
    def __init__(self, spec: DeltaNetSpec, project_in: Linear, project_out: Linear, context: LayerContext) -> None:
        self.spec = spec
        self.context = context
        self.first_linear = self.project_in = project_in
        self.last_linear = self.project_out = project_out
        self._is_in_triton = spec.heads.fits_triton and "delta_rule" in context.in_triton
        # Between the projections fp16 has too little range: the delta rule's output may be tiny, and the norm then
        # multiplies its gradient by up to a thousand.
        self._inner_dtype = torch.bfloat16 if context.dtype == torch.bfloat16 else torch.float32
        qkv, z, b, a = project_in.spec.row_ranges().values()
        self._qkv_columns = qkv
        self._z_columns = z
        self._gate_columns = slice(b.start, a.stop)

    def forward(
        self,
        x: Tensor,
        weights: StagedWeights,
        batch: DeviceBatch,
        keep: bool,
        out: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> tuple[Tensor, _Saved | None]:
        # With spare columns, because backward turns it into its own gradient.
        projected = self.project_in.output_buffer(x)
        outputs = projected[:, : self.project_in.outputs]
        _, xa_in = self.project_in.forward(x, weights.linears["in"], batch.dropout_keys, outputs)
        attended, delta_rule = self._attend(self._rows(projected, weights, batch), batch)
        gated = self.project_out.input_buffer(x)
        self.context.kernels.gated_norm.forward(
            attended,
            projected[:, self._z_columns],
            weights.norms[_NORM],
            self.spec.norm_eps,
            gated[:, : self.project_out.inputs],
        )
        y, xa_out = self.project_out.forward(gated, weights.linears["out"], batch.dropout_keys, out, residual)
        # A copy of xa, as a view would keep all of `gated` alive.
        return y, _Saved(x, xa_in, projected, attended, delta_rule, xa_out.clone()) if keep else None

    def backward(
        self, dy: Tensor, saved: _Saved, weights: StagedWeights, batch: DeviceBatch, needs_dx: bool
    ) -> Tensor | None:
        projected = saved.projected
        self._backward_to_attended(dy, saved, weights, batch)
        self._backward_to_projected(saved, weights, batch)

        w = weights.linears["in"]
        d_xa = self.project_in.backward_adapters(projected, saved.x, saved.xa_in, w, batch.dropout_keys)
        return self.project_in.input_gradient(projected, d_xa, w, batch.dropout_keys) if needs_dx else None

    def cost(self, shape: BatchShape) -> PartCost:
        context = self.context
        heads = self.spec.heads
        tokens = shape.tokens
        column = tokens * context.dtype.itemsize
        inner_column = tokens * self._inner_dtype.itemsize
        version = TritonDeltaRule if self._is_in_triton else TorchDeltaRule
        ranks = shape.context
        # The convolution and the delta rule run on this rank's heads of whole rows.
        own_heads = _share_of(heads, ranks)
        whole = shape.without_sharing().tokens
        delta_rule = version.cost(own_heads, whole, self._inner_dtype, context.gpu.has_tensor_cores)
        convolved = whole * own_heads.qkv_width * self._inner_dtype.itemsize
        # Unless that is how the tokens lie anyway, the projection's columns and the output's gradient are copied.
        copied = whole * (own_heads.qkv_width + 2 * own_heads.values) * context.dtype.itemsize
        copied += whole * own_heads.value_width * self._inner_dtype.itemsize
        copies = copied if ranks > 1 or shape.repeated else 0
        by_heads = copied * tokens * ranks // whole if ranks > 1 else 0

        kept = self.project_in.output_bytes(tokens) + inner_column * heads.value_width + delta_rule.kept
        norm = gated_norm_scratch_bytes(context.in_triton, tokens, heads.value_width)
        convolution = convolution_scratch_bytes(context.in_triton, whole, own_heads.qkv_width, self._inner_dtype)
        scratch = max(
            column * heads.value_width + max(norm, self.project_out.scratch_bytes(tokens)),
            copies + delta_rule.gradient + max(convolved + delta_rule.scratch, convolution),
            column * self.spec.hidden + self.project_in.scratch_bytes(tokens),
        )

        matmuls = self.project_in.matmul_work(tokens) + self.project_out.matmul_work(tokens)
        rest = Work(delta_rule.flops, _PASSES * convolved)
        kept += self.project_out.xa_bytes(tokens)
        trade = Work(traffic=4 * copies, traded=by_heads * (ranks - 1) / ranks)
        return PartCost(kept, 0, scratch, matmuls * 2 + rest + trade * 3, matmuls + rest * 0.25 + trade, Work())

    def cache_cost(self, shape: CacheShape, prefill: BatchShape) -> CacheCost:
        heads = self.spec.heads
        in_triton = self.context.in_triton
        recent = (self.spec.taps - 1) * heads.qkv_width * self.context.dtype.itemsize
        # A prefill has the prompts' states, and a copy for each of their rows.
        in_rule = 2 * shape.rows * state_bytes(heads)
        in_rule += recurrent_scratch_bytes(in_triton, heads, shape.rows, prefill.longest_row)
        in_convolution = 16 * shape.rows * self.spec.taps * heads.qkv_width
        return CacheCost(shape.all_rows * (recent + state_bytes(heads)), scratch=max(in_rule, in_convolution))

    def _attend(self, rows: _Rows, batch: DeviceBatch) -> tuple[Tensor, list[Tensor]]:
        """The convolution and the delta rule. Returns their output, and what the rule's backward needs."""
        if isinstance(batch.sampling, Prefill):
            return self._prefill(rows, batch, batch.sampling), []
        if isinstance(batch.sampling, Decode):
            return self._decode(rows, batch, batch.sampling), []
        attended, saved = self._delta_rule.forward(self._convolve(rows, batch))
        if batch.prefixes:
            attended = batch.prefixes.select(attended, self.context.kernels.repeats)
        return batch.split.to_tokens(attended) if batch.split else attended, saved

    def _prefill(self, rows: _Rows, batch: DeviceBatch, prefill: Prefill) -> Tensor:
        recent, states = self._cached(prefill.cache)
        tokens, positions = prefill.last_tokens(self.spec.taps - 1)
        recent[prefill.rows] = rows.qkv[tokens].masked_fill_(positions[..., None] < 0, 0)
        attended, prompt_states = self.context.kernels.recurrent_delta_rule.start(self._convolve(rows, batch))
        states[prefill.rows] = prompt_states[prefill.prompts]
        return attended

    def _decode(self, rows: _Rows, batch: DeviceBatch, decode: Decode) -> Tensor:
        """The usual convolution runs on each row's last few tokens, as if those were all of it."""
        recent, states = self._cached(decode.cache)
        taps = self.spec.taps
        last_few = torch.cat([recent[decode.rows], rows.qkv[:, None]], dim=1)
        recent[decode.rows] = last_few[:, 1:]
        positions = torch.arange(taps, device=recent.device).repeat(len(last_few))
        inputs = self._convolve(rows._replace(qkv=last_few.flatten(0, 1), positions=positions), batch)
        inputs = inputs._replace(qkv=inputs.qkv[taps - 1 :: taps].contiguous())
        return self.context.kernels.recurrent_delta_rule.step(inputs, states, decode.rows)

    def _cached(self, cache: Cache) -> tuple[Tensor, Tensor]:
        """For each row, the convolution's inputs at the last tokens, and the delta rule's state."""
        heads = self.spec.heads
        rows = cache.shape.all_rows
        recent = ((rows, self.spec.taps - 1, heads.qkv_width), self.context.dtype)
        states = ((rows, heads.values, heads.key_dim, heads.value_dim), torch.float32)
        return cache.tensor((self, "recent"), recent), cache.tensor((self, "states"), states)

    @property
    def _delta_rule(self) -> TritonDeltaRule | TorchDeltaRule:
        return self.context.kernels.delta_rule if self._is_in_triton else TorchDeltaRule()

    def _rows(self, projected: Tensor, weights: StagedWeights, batch: DeviceBatch) -> _Rows:
        heads = self.spec.heads
        qkv = projected[:, self._qkv_columns]
        gates = projected[:, self._gate_columns]
        taps, a_log, dt_bias = (weights.tensors[name] for name in (_CONVOLUTION, _A_LOG, _DT_BIAS))
        positions = batch.positions
        if split := batch.split:
            qkv = torch.cat([split.to_heads(each) for each in _q_k_and_v(qkv, heads)], dim=1)
            gates = torch.cat([split.to_heads(each) for each in gates.chunk(2, dim=1)], dim=1)
            taps = torch.cat([split.own_heads(each, dim=-1) for each in _q_k_and_v(taps, heads)], dim=-1)
            a_log = split.own_heads(a_log).clone()
            dt_bias = split.own_heads(dt_bias).clone()
            positions = split.positions
            heads = _share_of(heads, split.ranks.size)
        if prefixes := batch.prefixes:
            qkv = prefixes.expand(qkv, self.context.kernels.repeats)
            gates = prefixes.expand(gates, self.context.kernels.repeats)
            positions = prefixes.positions
        return _Rows(heads, qkv, gates, Convolution(taps, heads.keys, heads.key_dim), a_log, dt_bias, positions)

    def _convolve(self, rows: _Rows, batch: DeviceBatch) -> DeltaInputs:
        qkv = rows.qkv.new_empty(rows.qkv.shape, dtype=self._inner_dtype)
        self.context.kernels.convolution.forward(rows.qkv, rows.convolution, rows.positions, qkv)
        return DeltaInputs(rows.heads, qkv, rows.gates, rows.a_log, rows.dt_bias, rows.positions, batch.segments.bounds)

    def _backward_to_projected(self, saved: _Saved, weights: StagedWeights, batch: DeviceBatch) -> None:
        """The projection's q, k, v and gates become their own gradients."""
        split = batch.split
        prefixes = batch.prefixes
        rows = self._rows(saved.projected, weights, batch)
        d_attended = split.to_heads(saved.attended) if split else saved.attended
        if prefixes:
            d_attended = prefixes.select_backward(d_attended)
        d_qkv = self._delta_rule.backward(self._convolve(rows, batch), d_attended, saved.delta_rule)
        self.context.kernels.convolution.backward(rows.qkv, rows.convolution, rows.positions, d_qkv)
        del d_qkv
        if not split and not prefixes:
            return
        qkv = _q_k_and_v(saved.projected[:, self._qkv_columns], self.spec.heads)
        gates = saved.projected[:, self._gate_columns].chunk(2, dim=1)
        gradients = (*_q_k_and_v(rows.qkv, rows.heads), *rows.gates.chunk(2, dim=1))
        for out, gradient in zip((*qkv, *gates), gradients, strict=True):
            summed = prefixes.expand_backward(gradient, self.context.kernels.repeats) if prefixes else gradient
            out.copy_(split.to_tokens(summed) if split else summed)

    def _backward_to_attended(self, dy: Tensor, saved: _Saved, weights: StagedWeights, batch: DeviceBatch) -> None:
        """`saved.attended` and z become their own gradients."""
        w = weights.linears["out"]
        d_xa = self.project_out.backward_b(dy, saved.xa_out, w)
        d_gated = self.project_out.input_gradient(dy, d_xa, w, batch.dropout_keys)
        z = saved.projected[:, self._z_columns]
        # The projection's A needs that projection's input, which the kernel leaves in its gradient's place.
        self.context.kernels.gated_norm.backward(saved.attended, z, weights.norms[_NORM], self.spec.norm_eps, d_gated)
        self.project_out.backward_a(d_gated, d_xa, w, batch.dropout_keys)


def _share_of(heads: DeltaHeads, ranks: int) -> DeltaHeads:
    return heads._replace(keys=heads.keys // ranks, values=heads.values // ranks)


def _q_k_and_v(columns: Tensor, heads: DeltaHeads) -> tuple[Tensor, ...]:
    return columns.split([heads.key_width, heads.key_width, heads.value_width], dim=-1)
