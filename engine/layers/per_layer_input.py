"""Per-layer inputs: each layer gets a narrow input of its own for every token, and the stream gates it.

    input = norm(projection(embedding)) + table_scale * table[token]     of both, the layer's own columns
    y = out(activation(gate(stream)) * input)

The first layer runs the projection for all of them, since the embedding is its input, and shares the columns.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.glu import scales_below_limit, scales_bytes
from engine.kernels.norm import norm_scratch_bytes, rstd_bytes
from engine.layers.batch import DeviceBatch
from engine.layers.context import LayerContext
from engine.layers.cost import PASSES_OVER_ACTIVATIONS, BatchShape, PartCost, Work
from engine.layers.linear import Linear
from engine.layers.part import Part, PartSpec, StagedWeights
from engine.weights.spec import LinearSpec, NormSpec, TableSpec
from engine.weights.stack import StackStore


def _shared_name(layer: int) -> str:
    return f"per_layer_input.{layer}"


@dataclass(frozen=True, kw_only=True)
class PerLayerInputSpec(PartSpec):
    """Its branch has no norm before it, and must have one after it."""

    layer: int = field(repr=False)  # the layers cost the same, and the planner tells them apart by their repr
    hidden: int
    table: TableSpec
    table_scale: float
    norm: NormSpec
    gelu: bool  # with the tanh approximation; otherwise SiLU

    @property
    def linears(self) -> dict[str, LinearSpec]:
        return {
            "input_gate": LinearSpec(self.hidden, {"per_layer_input_gate": self.table.width}),
            "input_out": LinearSpec(self.table.width, {"per_layer_projection": self.hidden}),
        }

    @property
    def norms(self) -> tuple[NormSpec, ...]:
        return (self.norm,)

    @property
    def reads(self) -> dict[str, int]:
        return {_shared_name(self.layer): self.table.width}

    @property
    def kernel_names(self) -> frozenset[str]:
        return frozenset({"glu"})

    def build(
        self, linears: Mapping[str, Linear], stacks: Mapping[str, StackStore], context: LayerContext
    ) -> "PerLayerInput":
        return PerLayerInput(self, linears["input_gate"], linears["input_out"], context)


class _Saved(NamedTuple):
    x: Tensor
    x_scales: Tensor | None
    xa_gate: Tensor
    gate_and_input: Tensor  # side by side, in the stream's type
    rstd: Tensor
    activated: Tensor
    activated_scales: Tensor | None
    xa_out: Tensor


class PerLayerInput(Part):
    """A stream in fp32 may be beyond fp16's range. Then both matmuls get tokens that are scaled down to fit."""

    is_tokenwise = True
    takes_stream = True

    def __init__(self, spec: PerLayerInputSpec, gate: Linear, out: Linear, context: LayerContext) -> None:
        self.spec = spec
        self.context = context
        self.first_linear = self.gate = gate
        self.last_linear = self.out = out
        self._name = _shared_name(spec.layer)
        self._is_scaled = context.stream_dtype != context.dtype

    def forward(
        self,
        x: Tensor,
        weights: StagedWeights,
        batch: DeviceBatch,
        keep: bool,
        out: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> tuple[Tensor, _Saved]:
        spec = self.spec
        kernels = self.context.kernels
        gate_and_input = x.new_empty(len(x), 2 * spec.table.width)
        gate, own_input = gate_and_input.chunk(2, dim=1)
        x, x_scales, xa_gate = self._write_gate(x, gate, weights, batch)
        rstd = kernels.norm.forward(
            batch.shared.read(self._name), weights.norms[spec.norm.module], spec.norm.eps, own_input
        )
        own_input.add_(weights.tensors[spec.table.module].index_select(0, batch.ids), alpha=spec.table_scale)

        activated = self.out.input_buffer(x)
        scales = kernels.glu.scales(gate, own_input, spec.gelu) if self._is_scaled else None
        kernels.glu.forward(gate, own_input, activated[:, : spec.table.width], spec.gelu, scales)
        y, xa_out = self.out.forward(activated, weights.linears["input_out"], batch.dropout_keys, out, residual)
        return y, _Saved(x, x_scales, xa_gate, gate_and_input, rstd, activated, scales, xa_out)

    def output_scales(self, saved: _Saved) -> Tensor | None:
        return saved.activated_scales

    def backward(self, dy: Tensor, saved: _Saved, weights: StagedWeights, batch: DeviceBatch, needs_dx: bool) -> Tensor:
        spec = self.spec
        kernels = self.context.kernels
        keys = batch.dropout_keys
        d_activated = self.out.backward(dy, saved.activated, saved.xa_out, weights.linears["input_out"], keys)
        # These two become their own gradients.
        gate, own_input = saved.gate_and_input.chunk(2, dim=1)
        kernels.glu.backward(gate, own_input, d_activated, spec.gelu, scales=saved.activated_scales)

        d_projected = d_activated
        projected = batch.shared.read(self._name)
        kernels.norm.backward(own_input, projected, weights.norms[spec.norm.module], saved.rstd, d_projected)
        batch.shared.give_gradient(self._name, d_projected)

        # With spare columns, as a separate matmul for LoRA would take two more passes over dx.
        d_gate = self.gate.output_buffer(dy)
        scales = saved.x_scales
        d_gate[:, : spec.table.width] = gate if scales is None else gate / scales
        dx = self.gate.backward(d_gate, saved.x, saved.xa_gate, weights.linears["input_gate"], keys)
        return dx if scales is None else dx * scales

    def cost(self, shape: BatchShape) -> PartCost:
        context = self.context
        tokens = shape.tokens
        width = self.spec.table.width
        narrow = tokens * width * context.stream_dtype.itemsize
        hidden = tokens * self.spec.hidden * context.dtype.itemsize
        kept = 2 * narrow + rstd_bytes(tokens) + self.out.input_bytes(tokens)
        dx = hidden
        if self._is_scaled:
            kept += 2 * scales_bytes(tokens)
            dx += tokens * self.spec.hidden * context.stream_dtype.itemsize
        glu_fallback = 0 if "glu" in context.in_triton else 4 * narrow
        scratch = narrow + max(
            self.out.scratch_bytes(tokens),
            glu_fallback,
            norm_scratch_bytes(context.in_triton, tokens, width),
            self.gate.output_bytes(tokens) + dx + self.gate.scratch_bytes(tokens),
        )
        gate = self.gate.matmul_work(tokens)
        out = self.out.matmul_work(tokens)
        passes = Work(traffic=PASSES_OVER_ACTIVATIONS * 3 * narrow)
        return PartCost(kept, 0, scratch, (gate + out) * 2 + passes, gate + passes * 0.25, out)

    def _write_gate(
        self, stream: Tensor, gate: Tensor, weights: StagedWeights, batch: DeviceBatch
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Returns the matmul's input, each token's scale in it, and xa."""
        w = weights.linears["input_gate"]
        if not self._is_scaled:
            return stream, None, self.gate.forward(stream, w, batch.dropout_keys, out=gate)[1]
        scales = scales_below_limit(torch.linalg.vector_norm(stream, torch.inf, dim=1, keepdim=True))
        x = (stream * scales).to(self.context.dtype)
        scaled_gate, xa = self.gate.forward(x, w, batch.dropout_keys)
        torch.div(scaled_gate, scales, out=gate)
        return x, scales, xa


@dataclass(frozen=True, kw_only=True)
class InputProjectionSpec:
    """One linear module for all the layers. The model has it beside them, and the first layer stores and runs it."""

    hidden: int
    width: int  # for each layer
    layers: int

    @property
    def linears(self) -> dict[str, LinearSpec]:
        outputs = {"per_layer_model_projection": self.layers * self.width}
        return {"input_projection": LinearSpec(self.hidden, outputs, beside_layers=True)}

    @property
    def writes(self) -> dict[str, int]:
        return {_shared_name(layer): self.width for layer in range(self.layers)}


class SavedProjection(NamedTuple):
    xa: Tensor
    first: Tensor  # the first layer's own columns


class InputProjection:
    def __init__(self, spec: InputProjectionSpec, linears: Mapping[str, Linear]) -> None:
        self.linear = linears["input_projection"]
        self._names = list(spec.writes)
        self._width = spec.width

    def forward(self, embedded: Tensor, weights: StagedWeights, batch: DeviceBatch) -> SavedProjection:
        x = embedded.to(self.linear.dtype)
        y, xa = self.linear.forward(x, weights.linears["input_projection"], batch.dropout_keys)
        by_layer = y.split(self._width, dim=1)
        for name, columns in zip(self._names, by_layer, strict=True):
            batch.shared.write(name, columns)
        return SavedProjection(xa, by_layer[0])

    def restore(self, saved: SavedProjection, batch: DeviceBatch) -> None:
        """For the backward of the first layer, which gets only other layers' tensors from autograd."""
        batch.shared.write(self._names[0], saved.first)

    def backward(
        self, embedded: Tensor, saved: SavedProjection, weights: StagedWeights, batch: DeviceBatch, dx: Tensor | None
    ) -> None:
        """After the first layer's branches. Add to the adapter's gradients, and to `dx` if it is needed."""
        first, *later = self._names
        dy = torch.cat([batch.shared.take_given(first), *map(batch.shared.gradient, later)], dim=1)
        w = weights.linears["input_projection"]
        d_xa = self.linear.backward_adapters(dy, embedded.to(dy.dtype), saved.xa, w, batch.dropout_keys)
        if dx is not None:
            dx += self.linear.input_gradient(dy, d_xa, w, batch.dropout_keys)

    def cost(self, shape: BatchShape) -> PartCost:
        """Its output is shared, and so the layer's to declare."""
        linear = self.linear
        tokens = shape.tokens
        scratch = linear.output_bytes(tokens) + linear.input_bytes(tokens) + linear.scratch_bytes(tokens)
        return PartCost(0, linear.xa_bytes(tokens), scratch, linear.matmul_work(tokens), Work(), Work())
