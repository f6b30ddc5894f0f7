"""The experts that a router chooses among: `y = sum of weight * down(activation(gate(x)) * up(x))` over the chosen.

Backward needs x, and gate and up. It computes the down projection's input again on the way.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.experts.activation import Activation, activation_scratch_bytes
from engine.kernels.experts.combine import combine_scratch_bytes
from engine.kernels.experts.routing import Rows
from engine.layers.batch import DeviceBatch
from engine.layers.context import LayerContext
from engine.layers.cost import BatchShape, PartCost, Work
from engine.layers.experts.router import Choices
from engine.layers.experts.stacked_linear import StackedLinear
from engine.layers.part import StagedWeights
from engine.weights.spec import StackSpec, TensorSpec
from engine.weights.stack import StackStore

KERNEL_NAMES = frozenset({"routing", "grouped_matmul", "outer_products", "expert_activation", "combine"})
# Outputs that may be beyond fp16's range are this much smaller until they are added up in fp32.
_OUTPUT_SCALE_IN_FP16 = 1 / 64
# With less room to decode experts in, a small micro-batch would spend its time on launches.
LEAST_DECODING_BYTES = 128 << 20


@dataclass(frozen=True, kw_only=True)
class RoutedExpertsSpec:
    module: str
    hidden: int
    intermediate: int
    experts: int
    active: int  # for each token
    activation: Activation
    transposed: bool = False  # as in StackSpec
    bias: bool = False
    overflows_fp16: bool = False  # their outputs may, so under fp16 the residual stream is fp32

    @property
    def stacks(self) -> dict[str, StackSpec]:
        wide = 2 * self.intermediate
        return {
            "experts_gate_up": StackSpec(
                f"{self.module}.gate_up_proj", self.experts, self.hidden, wide, self.transposed
            ),
            "experts_down": StackSpec(
                f"{self.module}.down_proj", self.experts, self.intermediate, self.hidden, self.transposed
            ),
        }

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        """The biases of the two stacks."""
        stacks = self.stacks.values() if self.bias else ()
        return tuple(TensorSpec(f"{stack.name}_bias", (self.experts, stack.outputs)) for stack in stacks)


class GateUp(NamedTuple):
    """With a row for each slot."""

    values: Tensor
    xa: Tensor | None


class RoutedExperts:
    """x and dy have a row for each token, and no spare columns."""

    def __init__(self, spec: RoutedExpertsSpec, stacks: Mapping[str, StackStore], context: LayerContext) -> None:
        self.spec = spec
        self.context = context
        self.gate_up = StackedLinear(stacks["experts_gate_up"], context)
        self.down = StackedLinear(stacks["experts_down"], context)
        self._bias_names = [tensor.name for tensor in spec.tensors]
        is_scaled = spec.overflows_fp16 and context.dtype == torch.float16
        self._output_scale = _OUTPUT_SCALE_IN_FP16 if is_scaled else 1.0
        self.output_dtype = torch.float32 if is_scaled else context.dtype

    def gate_and_up(self, x: Tensor, choices: Choices, weights: StagedWeights, batch: DeviceBatch) -> GateUp:
        """The first half of forward, and all that has to be recomputed."""
        w = self.gate_up.stage(weights.stacks["experts_gate_up"], batch.adapters)
        rows = Rows(x, by_token=True)
        xa = self.gate_up.project(rows, w, choices.routing)
        bias = weights.tensors[self._bias_names[0]] if self.spec.bias else None
        room = self._decoding_room(len(x), beside=0)
        return GateUp(self.gate_up.forward(rows, xa, w, choices.routing, room, bias), xa)

    def finish(
        self,
        gate_up: GateUp,
        choices: Choices,
        weights: StagedWeights,
        batch: DeviceBatch,
        out: Tensor,
        addends: Sequence[Tensor] = (),
    ) -> None:
        """Write y plus the addends: up to two, or one if the experts have biases."""
        kernels = self.context.kernels
        routing = choices.routing
        w = self.down.stage(weights.stacks["experts_down"], batch.adapters)
        activated = Rows(
            kernels.expert_activation.forward(gate_up.values, routing.slots, choices.weights, self.spec.activation)
        )
        xa = self.down.project(activated, w, routing)
        room = self._decoding_room(len(out), beside=self.spec.intermediate + self.spec.hidden)
        outputs = self.down.forward(activated, xa, w, routing, room, scale=self._output_scale)
        del activated
        if self.spec.bias:
            # The router's weights are in the matmul's input, so the biases need a weighted sum of their own.
            all_weights = outputs.new_zeros(len(out), self.spec.experts)
            all_weights.scatter_(1, routing.experts, choices.weights.to(outputs.dtype))
            addends = [*addends, all_weights @ self._down_bias(weights)]
        kernels.combine.add_up(outputs, routing.slots, out, addends, 1 / self._output_scale)

    def backward_to_gate_up(
        self, dy: Tensor, gate_up: GateUp, choices: Choices, weights: StagedWeights, batch: DeviceBatch
    ) -> Tensor:
        """The first half of backward. `gate_up.values` becomes its own gradient. Returns that of the weights."""
        routing = choices.routing
        w = self.down.stage(weights.stacks["experts_down"], batch.adapters)
        rows = Rows(dy, by_token=True)
        d_xa = self.down.backward_xa(rows, w, routing)
        room = self._decoding_room(len(dy), beside=self.spec.intermediate)
        d_activated = self.down.input_gradient(rows, d_xa, w, routing, room)
        d_weights = self.context.kernels.expert_activation.backward(
            gate_up.values, routing.slots, choices.weights, self.spec.activation, d_activated, remake=d_xa is not None
        )
        # The kernel has left the down projection's input in its gradient's place.
        activated = Rows(d_activated)
        xa = self.down.project(activated, w, routing)
        if xa is not None and d_xa is not None:
            self.down.add_gradients(activated, xa, rows, d_xa, w, routing)
        if self.spec.bias:
            d_weights += (dy @ self._down_bias(weights).T).gather(1, routing.experts)
        return d_weights

    def backward_to_x(
        self,
        x: Tensor | None,
        d_gate_up: GateUp,
        choices: Choices,
        weights: StagedWeights,
        batch: DeviceBatch,
        out: Tensor,
        addends: Sequence[Tensor] = (),
    ) -> None:
        """The second half. Write dx plus up to two addends, of which one may be `out`. Only an adapter needs x."""
        routing = choices.routing
        w = self.gate_up.stage(weights.stacks["experts_gate_up"], batch.adapters)
        rows = Rows(d_gate_up.values)
        d_xa = self.gate_up.backward_xa(rows, w, routing)
        if d_gate_up.xa is not None and d_xa is not None:
            assert x is not None
            self.gate_up.add_gradients(Rows(x, by_token=True), d_gate_up.xa, rows, d_xa, w, routing)
        room = self._decoding_room(len(out), beside=self.spec.hidden)
        by_slot = self.gate_up.input_gradient(rows, d_xa, w, routing, room)
        self.context.kernels.combine.add_up(by_slot, routing.slots, out, addends)

    def cost(self, shape: BatchShape) -> PartCost:
        """Without x, dy, `out` and the addends. The scratch is enough for forward too."""
        spec = self.spec
        context = self.context
        tokens = shape.tokens
        slots = tokens * spec.active
        itemsize = context.dtype.itemsize
        activated = slots * spec.intermediate * itemsize
        outputs = slots * spec.hidden * itemsize

        def for_adapter(linear: StackedLinear) -> int:
            return linear.staged_bytes() + 2 * linear.narrow_bytes(slots)

        def in_matmul(linear: StackedLinear, beside: int) -> int:
            return slots * beside * itemsize + linear.scratch_bytes(tokens, self._decoding_room(tokens, beside))

        in_sum = outputs + combine_scratch_bytes(context.in_triton, tokens, spec.hidden, context.dtype)
        bias = tokens * (spec.hidden + spec.experts) * itemsize if spec.bias else 0
        around_down = max(
            activated + activation_scratch_bytes(context.in_triton, slots, spec.intermediate),
            activated + self.down.gradients_scratch_bytes(tokens),
            in_matmul(self.down, spec.intermediate + spec.hidden),
            in_matmul(self.down, spec.intermediate),
            in_sum + bias,
        )
        around_gate_up = max(
            self.gate_up.gradients_scratch_bytes(tokens),
            in_matmul(self.gate_up, 0),
            in_matmul(self.gate_up, spec.hidden),
            in_sum,
        )
        scratch = max(for_adapter(self.down) + around_down, for_adapter(self.gate_up) + around_gate_up)
        gate_up = self.gate_up.matmul_work(slots)
        down = self.down.matmul_work(slots)
        forward_passes = Work(traffic=3 * activated + outputs)
        backward_passes = Work(traffic=5 * activated + outputs)
        return PartCost(
            kept=2 * activated + self.gate_up.narrow_bytes(slots),
            always_kept=0,
            scratch=scratch,
            work=(gate_up + down) * 2 + forward_passes + backward_passes,
            recompute_work=gate_up,
            output_work=down + forward_passes,
        )

    def _decoding_room(self, tokens: int, beside: int) -> int:
        """The bytes to decode experts into, while temporaries take `beside` values of each slot.

        The down projection's forward has the largest ones. The other matmuls may take as much memory as it does.
        """
        spec = self.spec
        values = tokens * spec.active * (spec.intermediate + 2 * spec.hidden - beside)
        return max(values * self.context.dtype.itemsize, LEAST_DECODING_BYTES)

    def _down_bias(self, weights: StagedWeights) -> Tensor:
        return weights.tensors[self._bias_names[1]].to(self.context.dtype)
