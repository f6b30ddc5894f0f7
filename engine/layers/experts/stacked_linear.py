"""A frozen matrix for each expert, each with an adapter of its own: what Linear is to a dense layer.

    y = x W' + xa B'     where xa = scale * x A', and W, A and B are those of the slot's expert
    dx = dy W + d_xa A   where d_xa = scale * dy B

LoRA's term is one more step of the grouped matmul's sum. As in PEFT, these adapters have no dropout.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from engine.adapters.buffer import Adapters
from engine.adapters.lora import a_name, b_name
from engine.kernels.experts.matmul import LoraTerm, Matrices, matmul_scratch_bytes
from engine.kernels.experts.routing import Routing, Rows
from engine.layers.context import LayerContext
from engine.layers.cost import Work
from engine.weights.stack import StackStore

# A grouped matmul pads each expert's rows to whole tiles. These two are fitted to an H200.
_PADDING_ROWS = 64
_SHARE_OF_DENSE_SPEED = 0.85


class StackOperands(NamedTuple):
    """One pass's weights."""

    stored: dict[str, Tensor]
    a: Tensor | None  # `[experts, rank, inputs]`, in the compute type
    b: Tensor | None  # `[experts, outputs, rank]`
    adapters: Adapters  # which these are copies of, and which get the gradients


class StackedLinear:
    def __init__(self, store: StackStore, context: LayerContext) -> None:
        self.store = store
        self.context = context
        self.experts = store.spec.experts
        self.inputs = store.spec.inputs
        self.outputs = store.spec.outputs
        self.rank = context.lora.rank_of(store.name) if store.name in context.adapted else 0
        self._scale = context.lora.scale_of(store.name)
        self._a_name = a_name(store.name)
        self._b_name = b_name(store.name)

    def stage(self, stored: dict[str, Tensor], adapters: Adapters) -> StackOperands:
        if not self.rank:
            return StackOperands(stored, None, None, adapters)
        a = self._by_expert_a(adapters.parameters[self._a_name].data).to(self.context.dtype)
        exact_b = self._by_expert_b(adapters.parameters[self._b_name].data)
        b = a.new_empty(exact_b.shape).copy_(exact_b)
        return StackOperands(stored, a, b, adapters)

    def project(self, x: Rows, w: StackOperands, routing: Routing) -> Tensor | None:
        """Returns xa, if it has an adapter."""
        return None if w.a is None else self._narrow_matmul(x, w.a, routing)

    def forward(
        self,
        x: Rows,
        xa: Tensor | None,
        w: StackOperands,
        routing: Routing,
        room: int,
        bias: Tensor | None = None,
        scale: float = 1.0,
    ) -> Tensor:
        """Returns y times `scale`, with a row for each slot. Quantized experts are decoded into `room` bytes."""
        y = x.values.new_empty(len(routing.tokens), self.outputs)
        lora = None if xa is None or w.b is None else LoraTerm(xa, w.b)
        kernels = self.context.kernels
        for experts, matrices in self.store.chunks(w.stored, kernels, room):
            kernels.grouped_matmul.multiply(x, Matrices(matrices, experts), routing, y, lora, bias, scale)
        return y

    def backward_xa(self, dy: Rows, w: StackOperands, routing: Routing) -> Tensor | None:
        """Returns d_xa, if it has an adapter."""
        return None if w.b is None else self._narrow_matmul(dy, w.b.mT, routing)

    def input_gradient(self, dy: Rows, d_xa: Tensor | None, w: StackOperands, routing: Routing, room: int) -> Tensor:
        """With a row for each slot."""
        dx = dy.values.new_empty(len(routing.tokens), self.inputs)
        lora = None if d_xa is None or w.a is None else LoraTerm(d_xa, w.a.mT)
        kernels = self.context.kernels
        for experts, matrices in self.store.chunks(w.stored, kernels, room):
            kernels.grouped_matmul.multiply(dy, Matrices(matrices.mT, experts), routing, dx, lora)
        return dx

    def add_gradients(self, x: Rows, xa: Tensor, dy: Rows, d_xa: Tensor, w: StackOperands, routing: Routing) -> None:
        """To those of A and B."""
        kernel = self.context.kernels.outer_products
        kernel.add(x, d_xa, routing, self._by_expert_a(w.adapters.gradients[self._a_name]).mT)
        # Adding straight to B's gradient, where an expert's values lie far apart, takes twice as long.
        d_b = xa.new_zeros(self.experts, self.outputs, self.rank, dtype=torch.float32)
        kernel.add(dy, xa, routing, d_b)
        self._by_expert_b(w.adapters.gradients[self._b_name]).add_(d_b)

    def narrow_bytes(self, slots: int) -> int:
        """Of xa, or of d_xa."""
        return slots * self.rank * self.context.dtype.itemsize

    def staged_bytes(self) -> int:
        return self.experts * self.rank * (self.inputs + self.outputs) * self.context.dtype.itemsize

    def scratch_bytes(self, tokens: int, room: int) -> int:
        """What `forward` or `input_gradient` needs beside its operands and its result."""
        context = self.context
        decoded = self.store.scratch_bytes(room, context.in_triton)
        widths = self.inputs + self.outputs + self.rank
        return decoded + matmul_scratch_bytes(context.in_triton, tokens, widths, context.dtype)

    def gradients_scratch_bytes(self, tokens: int) -> int:
        """What `add_gradients` needs."""
        if not self.rank:
            return 0
        context = self.context
        widest = max(self.inputs, self.outputs)
        in_fallback = (tokens + self.experts * self.rank) * (widest + self.rank) * context.dtype.itemsize
        return 4 * self.experts * self.outputs * self.rank + (
            0 if "outer_products" in context.in_triton else in_fallback
        )

    def matmul_work(self, slots: int) -> Work:
        """Of y or of dx, with LoRA's matmuls on the way."""
        rows = slots + _PADDING_ROWS * min(self.experts, slots)
        flops = 2 * rows * self.inputs * self.outputs / _SHARE_OF_DENSE_SPEED
        in_lora = 2 * slots * (self.inputs + self.outputs) * self.context.dtype.itemsize + 5 * self.staged_bytes()
        return Work(flops, self.store.traffic + (in_lora if self.rank else 0))

    def _narrow_matmul(self, x: Rows, matrices: Tensor, routing: Routing) -> Tensor:
        out = x.values.new_empty(len(routing.tokens), self.rank)
        every_expert = Matrices(matrices, range(self.experts))
        self.context.kernels.grouped_matmul.multiply(x, every_expert, routing, out, scale=self._scale)
        return out

    def _by_expert_a(self, a: Tensor) -> Tensor:
        """PEFT's A has each expert's rows together."""
        return a.view(self.experts, self.rank, self.inputs)

    def _by_expert_b(self, b: Tensor) -> Tensor:
        """In PEFT's B, the experts' columns are interleaved."""
        return b.view(self.outputs, self.rank, self.experts).permute(2, 0, 1)
