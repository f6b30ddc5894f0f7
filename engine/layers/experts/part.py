"""A mixture of experts in the place of a layer's MLP."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from engine.layers.batch import DeviceBatch
from engine.layers.context import LayerContext
from engine.layers.cost import NO_COST, BatchShape, PartCost
from engine.layers.experts.routed import KERNEL_NAMES, GateUp, RoutedExperts, RoutedExpertsSpec
from engine.layers.experts.router import Choices, Router, RouterSpec
from engine.layers.experts.shared_expert import SavedSharedExpert, SharedExpert, SharedExpertSpec
from engine.layers.linear import Linear
from engine.layers.part import Part, PartSpec, PlainOutput, StagedWeights
from engine.weights.spec import LinearSpec, StackSpec, TensorSpec
from engine.weights.stack import StackStore


@dataclass(frozen=True)
class ExpertsSpec(PartSpec):
    router: RouterSpec
    routed: RoutedExpertsSpec
    shared: SharedExpertSpec | None = None

    def __post_init__(self) -> None:
        assert not (self.shared and self.routed.bias), "the sum over experts takes the residual and one more addend"

    @property
    def linears(self) -> dict[str, LinearSpec]:
        return self.router.linears | self.shared.linears if self.shared else self.router.linears

    @property
    def stacks(self) -> dict[str, StackSpec]:
        return self.routed.stacks

    @property
    def active_experts(self) -> int:
        return self.router.active

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        return (*self.router.tensors, *self.routed.tensors)

    @property
    def overflows_fp16(self) -> bool:
        return self.routed.overflows_fp16

    @property
    def kernel_names(self) -> frozenset[str]:
        return KERNEL_NAMES | self.shared.mlp.kernel_names if self.shared else KERNEL_NAMES

    def fits_cuda_graph(self, context: LayerContext) -> bool:
        """Batched cuBLAS needs the experts' counts on the host."""
        return {"grouped_matmul", "outer_products"} <= context.in_triton

    def build(
        self, linears: Mapping[str, Linear], stacks: Mapping[str, StackStore], context: LayerContext
    ) -> "Experts":
        return Experts(self, linears, stacks, context)


class _Saved(NamedTuple):
    x: Tensor | None
    choices: Choices
    gate_up: GateUp
    shared: SavedSharedExpert | None


class Experts(Part):
    is_tokenwise = True
    # Each chunk reads, or decodes, all the experts, and gives each only a small share of its tokens.
    chunk_multiple = 2

    def __init__(
        self, spec: ExpertsSpec, linears: Mapping[str, Linear], stacks: Mapping[str, StackStore], context: LayerContext
    ) -> None:
        self.context = context
        self.hidden = spec.router.hidden
        self.router = Router(spec.router, linears, context)
        self.routed = RoutedExperts(spec.routed, stacks, context)
        self.shared = SharedExpert(spec.shared, linears, context) if spec.shared else None
        self.first_linear = self.router.linear
        self.last_linear = PlainOutput(self.hidden, context.dtype)
        self.keeps_input = bool(self.shared or self.router.linear.total_rank or self.routed.gate_up.rank)

    def forward(
        self,
        x: Tensor,
        weights: StagedWeights,
        batch: DeviceBatch,
        keep: bool,
        out: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> tuple[Tensor, _Saved | None]:
        saved, shared_y = self._up_to_activation(x, weights, batch)
        if out is None:
            out = x.new_empty(len(x), self.hidden, dtype=self.routed.output_dtype)
        addends = [addend for addend in (residual, shared_y) if addend is not None]
        self.routed.finish(saved.gate_up, saved.choices, weights, batch, out, addends)
        return out, saved if keep else None

    def recompute(self, x: Tensor, weights: StagedWeights, batch: DeviceBatch, saved: None) -> _Saved:
        return self._up_to_activation(x, weights, batch)[0]

    def backward(self, dy: Tensor, saved: _Saved, weights: StagedWeights, batch: DeviceBatch, needs_dx: bool) -> Tensor:
        x = None if saved.x is None else saved.x[:, : self.hidden]
        d_weights = self.routed.backward_to_gate_up(dy, saved.gate_up, saved.choices, weights, batch)
        dx = self.router.backward(d_weights, saved.x, saved.choices, weights, batch)
        addends = [dx]
        if self.shared and saved.shared:
            assert x is not None
            addends.append(self.shared.backward(dy, x, saved.shared, weights, batch))
        self.routed.backward_to_x(x, saved.gate_up, saved.choices, weights, batch, dx, addends)
        return dx

    def cost(self, shape: BatchShape) -> PartCost:
        router = self.router.cost(shape)
        routed = self.routed.cost(shape)
        shared = self.shared.cost(shape) if self.shared else NO_COST
        hidden = self.last_linear.output_bytes(shape.tokens)
        # dx, and the shared expert's share of it. Forward has y and the shared expert's in their place.
        results = shape.tokens * self.hidden * self.routed.output_dtype.itemsize + (hidden if self.shared else 0)
        return PartCost(
            kept=router.kept + routed.kept + shared.kept,
            always_kept=0,
            scratch=max(router.scratch, hidden + shared.scratch, results + routed.scratch),
            work=router.work + routed.work + shared.work,
            recompute_work=router.recompute_work + routed.recompute_work + shared.recompute_work,
            output_work=routed.output_work,
        )

    def _up_to_activation(self, x: Tensor, weights: StagedWeights, batch: DeviceBatch) -> tuple[_Saved, Tensor | None]:
        """Also returns the shared expert's output."""
        choices = self.router.forward(x, weights, batch)
        plain_x = x[:, : self.hidden]
        gate_up = self.routed.gate_and_up(plain_x, choices, weights, batch)
        shared_y, shared = self.shared.forward(plain_x, weights, batch) if self.shared else (None, None)
        return _Saved(x if self.keeps_input else None, choices, gate_up, shared), shared_y
