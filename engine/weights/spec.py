"""The names and shapes of a model's frozen weights."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class LinearSpec:
    """One or more linear modules that share an input, such as q, k and v. They run as one matmul."""

    inputs: int
    outputs: dict[str, int]  # by module name within the layer, in the order of their rows
    bias: bool = False
    transposed: bool = False  # stored as `[inputs, outputs]`, as transformers' Conv1D is
    experts: int = 0  # if any, the name is that of a parameter which stacks their matrices
    adaptable: bool = True
    # It is the `weight` of a module that is no nn.Linear, such as a router. PEFT adapts that as a parameter.
    is_bare: bool = False
    beside_layers: bool = False  # the model has it beside the list of layers, and its name is relative to their owner

    @property
    def rows(self) -> int:
        return sum(self.outputs.values())

    @property
    def largest_matrix(self) -> int:
        return self.inputs * max(self.outputs.values())

    def row_ranges(self) -> dict[str, slice]:
        ranges = {}
        start = 0
        for name, size in self.outputs.items():
            ranges[name] = slice(start, start + size)
            start += size
        return ranges

    def parameter(self, module: str) -> str:
        return module if self.experts else f"{module}.weight"

    def stored_shape(self, module: str) -> tuple[int, ...]:
        rows = self.outputs[module]
        if self.experts:
            return (self.experts, rows // self.experts, self.inputs)
        return (self.inputs, rows) if self.transposed else (rows, self.inputs)

    def as_matrix(self, stored: Tensor) -> Tensor:
        return stored.T if self.transposed else stored.flatten(0, -2)

    def as_stored(self, matrix: Tensor) -> Tensor:
        if self.experts:
            return matrix.unflatten(0, (self.experts, -1))
        return matrix.T if self.transposed else matrix


@dataclass(frozen=True)
class StackSpec:
    """One parameter that stacks a matrix for each expert. A grouped matmul reads it."""

    name: str  # within the layer
    experts: int
    inputs: int
    outputs: int  # of each expert
    transposed: bool = False  # stored as `[experts, inputs, outputs]`

    @property
    def stored_shape(self) -> tuple[int, int, int]:
        if self.transposed:
            return (self.experts, self.inputs, self.outputs)
        return (self.experts, self.outputs, self.inputs)

    @property
    def values(self) -> int:
        return self.experts * self.outputs * self.inputs

    def as_matrices(self, stored: Tensor) -> Tensor:
        """A view as `[experts, outputs, inputs]`."""
        return stored.mT if self.transposed else stored


@dataclass(frozen=True)
class NormSpec:
    """An RMSNorm."""

    module: str
    width: int
    eps: float
    adds_one: bool = False  # it multiplies by 1 + weight
    beside_layers: bool = False  # as in LinearSpec

    def dtype(self, compute: torch.dtype) -> torch.dtype:
        """1 + weight is held in fp32, as 16 bits would round the weight away."""
        return torch.float32 if self.adds_one else compute

    def multiplier(self, stored: Tensor) -> Tensor:
        return stored.float() + 1 if self.adds_one else stored.float()


@dataclass(frozen=True)
class TensorSpec:
    """A small tensor that is neither a matrix nor a norm's weight, such as a convolution's. It is held in fp32."""

    name: str  # within the layer
    shape: tuple[int, ...]  # as it is stored
    transposed: bool = False  # it is held with its axes in reverse order

    @property
    def held_shape(self) -> tuple[int, ...]:
        return self.shape[::-1] if self.transposed else self.shape

    def as_held(self, stored: Tensor) -> Tensor:
        return stored.permute(*reversed(range(stored.ndim))) if self.transposed else stored


@dataclass(frozen=True)
class TableSpec:
    """A second embedding beside the list of layers, with `width` columns for each layer. A layer stores its own."""

    module: str
    rows: int  # in the checkpoint
    width: int


class TargetShape(NamedTuple):
    """The shape of a module or a stack of experts that can take an adapter."""

    outputs: int
    inputs: int
    experts: int = 1  # each has an A and a B of its own


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    linears: tuple[dict[str, LinearSpec], ...]  # of each layer
    stacks: tuple[dict[str, StackSpec], ...]  # of each layer, on the fused path
    norms: tuple[tuple[NormSpec, ...], ...]  # of each layer, unless they stay inside transformers' modules
    tensors: tuple[tuple[TensorSpec, ...], ...]  # the same
    table: TableSpec | None = None
    hidden: int
    vocab: int
    tied: bool
    untied_by_adapter: bool = False  # the base stores one matrix for both, and init_adapter has a copy for each
    # Module names.
    embedding: str
    stack: str  # the list of layers
    head: str
    embedding_scale: float = 1.0
    padding_id: int | None = None  # looking it up leaves no gradient
    positions: int | None = None  # the longest row, if the model has learned position embeddings
    active_experts: int = 1  # for each token
    head_bias: bool = False
    # If not, a short name like `q_proj` may also match a module that is not listed here, such as a vision tower's.
    lists_every_module: bool = False

    @property
    def layers(self) -> int:
        return len(self.linears)

    @property
    def embeddings(self) -> tuple[str, str]:
        """The two `[vocabulary, hidden]` modules: the input embedding and the LM head."""
        return self.embedding, self.head

    def embeddings_of(self, is_first: bool, is_last: bool) -> list[str]:
        """Which of the embedding and the LM head a pipeline stage has."""
        return [module for module, has in zip(self.embeddings, (is_first, is_last), strict=True) if has]

    def owner_of(self, module: str) -> str:
        """A tied LM head uses the embedding's weight."""
        return self.embedding if self.tied else module

    @property
    def embedding_owners(self) -> tuple[str, ...]:
        """The embedding, and the LM head unless it is tied."""
        return (self.embedding,) if self.tied else self.embeddings

    def layer_name(self, layer: int) -> str:
        return f"{self.stack}.{layer}"

    def prefix(self, layer: int, module: LinearSpec | NormSpec) -> str:
        """The prefix that turns the name of one of this layer's modules into its full name."""
        return self._beside_layers if module.beside_layers else f"{self.layer_name(layer)}."

    @property
    def table_grows(self) -> bool:
        """Whether tokens were added that the per-layer embedding has no rows for."""
        return self.table is not None and self.vocab > self.table.rows

    @property
    def table_weight(self) -> str:
        """The full name of the per-layer embedding's weight."""
        assert self.table
        return f"{self._beside_layers}{self.table.module}.weight"

    @property
    def _beside_layers(self) -> str:
        return f"{self.stack.rpartition('.')[0]}."

    def active_weights(self, layer: int) -> float:
        """How many of a layer's weights work on one token."""
        total = 0.0
        for linear in self.linears[layer].values():
            share = self.active_experts / linear.experts if linear.experts else 1
            total += linear.inputs * linear.rows * share
        for stack in self.stacks[layer].values():
            total += stack.inputs * stack.outputs * self.active_experts
        return total

    @cached_property
    def mean_active_weights(self) -> float:
        return sum(map(self.active_weights, range(self.layers))) / self.layers

    def projections(self, layer: int) -> dict[str, tuple[int, int]]:
        """A layer's modules that can take an adapter, with their outputs and inputs."""
        return {
            self.prefix(layer, linear) + name: (outputs, linear.inputs)
            for linear in self.linears[layer].values()
            for name, outputs in linear.outputs.items()
            if linear.adaptable and not linear.is_bare
        }

    @cached_property
    def modules_beside_layers(self) -> list[str]:
        """The linear modules that a layer stores, though the model has them elsewhere."""
        linears = [linear for of_layer in self.linears for linear in of_layer.values() if linear.beside_layers]
        return [self._beside_layers + name for linear in linears for name in linear.outputs]

    def modules(self) -> dict[str, tuple[int, int]]:
        """As `projections` for the whole model, in the order of the adapters' buffer."""
        inner = {name: size for layer in range(self.layers) for name, size in self.projections(layer).items()}
        for name in self.modules_beside_layers:
            inner[name] = inner.pop(name)  # transformers has them after the layers
        return {self.embedding: (self.hidden, self.vocab), **inner, self.head: (self.vocab, self.hidden)}

    def targets_in(self, layer: int) -> dict[str, TargetShape]:
        """All in a layer that can take an adapter: `projections`, the bare linear modules and the stacks."""
        shapes = {
            self.prefix(layer, linear) + name: TargetShape(outputs, linear.inputs)
            for linear in self.linears[layer].values()
            for name, outputs in linear.outputs.items()
            if linear.adaptable
        }
        for stack in self.stacks[layer].values():
            shapes[f"{self.layer_name(layer)}.{stack.name}"] = TargetShape(stack.outputs, stack.inputs, stack.experts)
        return shapes

    @cached_property
    def targets(self) -> dict[str, TargetShape]:
        """All that can take an adapter, in the order of the adapters' buffer: `modules`, and then the others."""
        shapes = {module: TargetShape(*size) for module, size in self.modules().items()}
        for layer in range(self.layers):
            shapes |= self.targets_in(layer)
        return shapes

    @cached_property
    def all_stacks(self) -> dict[str, StackSpec]:
        """The stacks of experts in all layers, by their full names."""
        return {
            f"{self.layer_name(layer)}.{stack.name}": stack
            for layer in range(self.layers)
            for stack in self.stacks[layer].values()
        }

    @cached_property
    def parameter_targets(self) -> dict[str, str]:
        """The targets that PEFT adapts as parameters and not as modules, each with that parameter's full name."""
        modules = self.modules()
        others = [target for target in self.targets if target not in modules]
        return {target: target if target in self.all_stacks else f"{target}.weight" for target in others}

    @property
    def has_experts(self) -> bool:
        """Whether the model has stacked experts, on the fused or the generic path."""
        return any(self.stacks) or any(linear.experts for of_layer in self.linears for linear in of_layer.values())

    @cached_property
    def dropout_streams(self) -> dict[str, int]:
        """Each module's own stream of dropout masks, whichever rank runs it. Checkpoints depend on these numbers."""
        # The embedding comes first and has no dropout, so the head takes its number.
        return {module: number for number, module in enumerate(self.modules())} | {self.head: 0}
