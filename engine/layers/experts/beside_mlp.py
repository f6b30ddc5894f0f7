"""Experts beside an MLP, each between norms of its own: `y = norm(mlp(norm(x))) + norm(experts(norm(x)))`.

x is the residual stream itself, and the router has a third norm of it. Backward computes the inputs of the router and
the experts again. Norms may multiply by large weights, so y, dy and dx have the stream's type.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from engine.kernels.norm import norm_scratch_bytes, rstd_bytes
from engine.layers.batch import DeviceBatch
from engine.layers.context import LayerContext
from engine.layers.cost import PASSES_OVER_ACTIVATIONS, BatchShape, PartCost, Work
from engine.layers.experts.part import Experts, ExpertsSpec
from engine.layers.experts.routed import GateUp, RoutedExperts
from engine.layers.experts.router import Choices, Router
from engine.layers.linear import Linear
from engine.layers.mlp import MlpSpec
from engine.layers.part import Part, PartSpec, PlainOutput, StagedWeights
from engine.weights.spec import LinearSpec, NormSpec, StackSpec, TensorSpec
from engine.weights.stack import StackStore


class NormsAround(NamedTuple):
    before: NormSpec
    after: NormSpec


class RouterNorm(NamedTuple):
    """It multiplies by `factor` times a weight that is stored as a bare tensor."""

    weight: TensorSpec
    factor: float
    eps: float


@dataclass(frozen=True, kw_only=True)
class ExpertsBesideMlpSpec(PartSpec):
    mlp: MlpSpec
    mlp_norms: NormsAround
    experts: ExpertsSpec
    experts_norms: NormsAround
    router_norm: RouterNorm

    def __post_init__(self) -> None:
        assert not self.experts.shared, "the MLP is in the place of a shared expert"

    @property
    def linears(self) -> dict[str, LinearSpec]:
        return self.mlp.linears | self.experts.linears

    @property
    def stacks(self) -> dict[str, StackSpec]:
        return self.experts.stacks

    @property
    def active_experts(self) -> int:
        return self.experts.active_experts

    @property
    def norms(self) -> tuple[NormSpec, ...]:
        return (*self.mlp_norms, *self.experts_norms)

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        return (self.router_norm.weight, *self.experts.tensors)

    @property
    def kernel_names(self) -> frozenset[str]:
        return self.mlp.kernel_names | self.experts.kernel_names

    def fits_cuda_graph(self, context: LayerContext) -> bool:
        return self.experts.fits_cuda_graph(context)

    def build(
        self, linears: Mapping[str, Linear], stacks: Mapping[str, StackStore], context: LayerContext
    ) -> "ExpertsBesideMlp":
        return ExpertsBesideMlp(self, linears, stacks, context)


class _Output(NamedTuple):
    """What a norm after the MLP or the experts needs for its backward."""

    values: Tensor
    rstd: Tensor


class _SavedMlp(NamedTuple):
    input_rstd: Tensor
    inside: Any
    output: _Output


class _SavedExperts(NamedTuple):
    choices: Choices
    gate_up: GateUp
    output: _Output


class _Saved(NamedTuple):
    x: Tensor
    mlp: _SavedMlp
    experts: _SavedExperts


class ExpertsBesideMlp(Part):
    is_tokenwise = True
    takes_stream = True
    chunk_multiple = Experts.chunk_multiple

    def __init__(
        self,
        spec: ExpertsBesideMlpSpec,
        linears: Mapping[str, Linear],
        stacks: Mapping[str, StackStore],
        context: LayerContext,
    ) -> None:
        self.spec = spec
        self.context = context
        self.hidden = spec.mlp.hidden
        self.mlp = spec.mlp.build(linears, stacks, context)
        self.router = Router(spec.experts.router, linears, context)
        self.routed = RoutedExperts(spec.experts.routed, stacks, context)
        self.first_linear = self.mlp.first_linear
        self.last_linear = PlainOutput(self.hidden, context.stream_dtype)

    def forward(
        self,
        x: Tensor,
        weights: StagedWeights,
        batch: DeviceBatch,
        keep: bool,
        out: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> tuple[Tensor, _Saved | None]:
        assert out is None, "a norm follows this part"
        from_experts, experts = self._forward_experts(x, weights, batch)
        y, mlp = self._forward_mlp(x, from_experts, weights, batch)
        return y, _Saved(x, mlp, experts) if keep else None

    def backward(self, dy: Tensor, saved: _Saved, weights: StagedWeights, batch: DeviceBatch, needs_dx: bool) -> Tensor:
        dx = self._backward_mlp(dy, saved.x, saved.mlp, weights, batch)
        self._backward_experts(dy, saved.x, saved.experts, weights, batch, dx)
        return dx

    def cost(self, shape: BatchShape) -> PartCost:
        context = self.context
        tokens = shape.tokens
        mlp = self.mlp.cost(shape)
        router = self.router.cost(shape)
        routed = self.routed.cost(shape)
        hidden = tokens * self.hidden * context.dtype.itemsize
        stream = self.last_linear.output_bytes(tokens)
        outputs = hidden + tokens * self.hidden * self.routed.output_dtype.itemsize
        # The branch counts the MLP's input as x, and y in the compute type.
        kept = stream + (stream - hidden) + outputs + 3 * rstd_bytes(tokens)
        kept += mlp.kept + mlp.always_kept + router.kept + self.router.linear.xa_bytes(tokens) + routed.kept

        in_norm = hidden + norm_scratch_bytes(context.in_triton, tokens, self.hidden)
        in_mlp = self.mlp.last_linear.output_bytes(tokens) + max(mlp.scratch, in_norm)
        in_router = self.router.linear.input_bytes(tokens) + max(router.scratch, in_norm)
        in_experts = hidden + max(in_router, hidden + routed.scratch)
        passes = Work(traffic=PASSES_OVER_ACTIVATIONS * 4 * hidden)
        return PartCost(
            kept=kept,
            always_kept=0,
            scratch=stream + max(in_mlp, in_experts),
            work=mlp.work + router.work + routed.work + passes,
            recompute_work=mlp.recompute_work + router.recompute_work + routed.recompute_work + passes * 0.4,
            output_work=mlp.output_work + routed.output_work,
        )

    def _forward_experts(self, x: Tensor, weights: StagedWeights, batch: DeviceBatch) -> tuple[Tensor, _SavedExperts]:
        choices = self.router.forward(self._router_input(x, weights)[0], weights, batch)
        choices = choices._replace(xa=choices.xa.clone())  # a view would keep the router's input alive
        gate_up = self.routed.gate_and_up(self._experts_input(x, weights)[0], choices, weights, batch)
        output = x.new_empty(x.shape, dtype=self.routed.output_dtype)
        self.routed.finish(gate_up, choices, weights, batch, output)
        normalized = x.new_empty(x.shape)
        rstd = self._normalize(output, self.spec.experts_norms.after, weights, normalized)
        return normalized, _SavedExperts(choices, gate_up, _Output(output, rstd))

    def _forward_mlp(
        self, x: Tensor, addend: Tensor, weights: StagedWeights, batch: DeviceBatch
    ) -> tuple[Tensor, _SavedMlp]:
        before, after = self.spec.mlp_norms
        mlp_input = self.mlp.first_linear.input_buffer(x)
        input_rstd = self._normalize(x, before, weights, mlp_input[:, : self.hidden])
        output, inside = self.mlp.forward(mlp_input, weights, batch, keep=True)
        y = x.new_empty(x.shape)
        rstd = self.context.kernels.norm.add_normalized(
            output, weights.norms[after.module], after.eps, addend, y, y_scales=self.mlp.output_scales(inside)
        )
        return y, _SavedMlp(input_rstd, inside, _Output(output, rstd))

    def _backward_mlp(
        self, dy: Tensor, x: Tensor, saved: _SavedMlp, weights: StagedWeights, batch: DeviceBatch
    ) -> Tensor:
        """Returns its share of dx."""
        norm = self.context.kernels.norm
        before, after = (weights.norms[each.module] for each in self.spec.mlp_norms)
        d_output = self.mlp.last_linear.output_buffer(dy)
        norm.backward(dy, saved.output.values, after, saved.output.rstd, d_output[:, : self.hidden])
        d_input = self.mlp.backward(d_output, saved.inside, weights, batch, needs_dx=True)
        assert d_input is not None
        dx = x.new_empty(x.shape)
        norm.backward(d_input, x, before, saved.input_rstd, dx)
        return dx

    def _backward_experts(
        self, dy: Tensor, x: Tensor, saved: _SavedExperts, weights: StagedWeights, batch: DeviceBatch, dx: Tensor
    ) -> None:
        """Add the router's and the experts' shares to `dx`."""
        norm = self.context.kernels.norm
        before, after = (weights.norms[each.module] for each in self.spec.experts_norms)
        d_output = x.new_empty(x.shape, dtype=self.context.dtype)
        norm.backward(dy, saved.output.values, after, saved.output.rstd, d_output)
        d_weights = self.routed.backward_to_gate_up(d_output, saved.gate_up, saved.choices, weights, batch)

        router_input, rstd = self._router_input(x, weights)
        d_input = self.router.backward(d_weights, router_input, saved.choices, weights, batch)
        norm.backward(d_input, x, self._router_norm_weight(weights), rstd, dx, skip=dx)
        del router_input, d_output

        experts_input, rstd = self._experts_input(x, weights)
        self.routed.backward_to_x(experts_input, saved.gate_up, saved.choices, weights, batch, d_input)
        norm.backward(d_input, x, before, rstd, dx, skip=dx)

    def _router_input(self, x: Tensor, weights: StagedWeights) -> tuple[Tensor, Tensor]:
        """With the norm's rstd."""
        buffer = self.router.linear.input_buffer(x)
        weight = self._router_norm_weight(weights)
        return buffer, self.context.kernels.norm.forward(x, weight, self.spec.router_norm.eps, buffer[:, : self.hidden])

    def _router_norm_weight(self, weights: StagedWeights) -> Tensor:
        return weights.tensors[self.spec.router_norm.weight.name] * self.spec.router_norm.factor

    def _experts_input(self, x: Tensor, weights: StagedWeights) -> tuple[Tensor, Tensor]:
        """With the norm's rstd."""
        buffer = x.new_empty(x.shape, dtype=self.context.dtype)
        return buffer, self._normalize(x, self.spec.experts_norms.before, weights, buffer)

    def _normalize(self, values: Tensor, norm: NormSpec, weights: StagedWeights, out: Tensor) -> Tensor:
        return self.context.kernels.norm.forward(values, weights.norms[norm.module], norm.eps, out)
