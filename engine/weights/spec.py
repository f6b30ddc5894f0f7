"""What the loader, the modes and the planner know of any model, whether it runs on the fused block or not."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True)
class LinearSpec:
    """Frozen matrices of one input, which run as one product."""

    inputs: int
    outputs: dict[str, int]  # by module name within the layer, in the order of their rows
    bias: bool = False
    transposed: bool = False  # stored as `[inputs, outputs]`, as in GPT-2
    experts: int = 0  # if any, the name is that of a parameter which stacks their matrices
    adaptable: bool = True

    @property
    def rows(self) -> int:
        return sum(self.outputs.values())

    def row_ranges(self) -> dict[str, slice]:
        ranges, start = {}, 0
        for name, size in self.outputs.items():
            ranges[name], start = slice(start, start + size), start + size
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
        return matrix.T if self.transposed else matrix.unflatten(0, (self.experts, -1)) if self.experts else matrix


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    linears: tuple[dict[str, LinearSpec], ...]  # of each layer
    hidden: int
    intermediate: int
    heads: int
    head_dim: int
    vocab: int
    tied: bool
    untied_by_adapter: bool = False  # the base stores one matrix for both, and init_adapter has a copy for each
    embedding: str = "model.embed_tokens"
    stack: str = "model.layers"
    head: str = "lm_head"
    embedding_scale: float = 1.0
    padding_id: int | None = None  # looking it up leaves no gradient
    window: int | None = None  # the most that a token sees in any layer
    positions: int | None = None  # the longest row, if positions are looked up in a table
    active_experts: int = 1  # for each token
    head_bias: bool = False
    pads_rows: bool = False  # a micro-batch's rows are padded to its longest, and not packed

    @property
    def layers(self) -> int:
        return len(self.linears)

    @property
    def embeddings(self) -> tuple[str, str]:
        """The two `[vocabulary, hidden]` modules: the input embedding and the LM head."""
        return self.embedding, self.head

    def layer_name(self, layer: int) -> str:
        return f"{self.stack}.{layer}"

    def stream_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Of the hidden state between layers."""
        return dtype

    @cached_property
    def layer_size(self) -> float:
        """The weights that a token meets in an average layer."""
        every = [joined for products in self.linears for joined in products.values()]
        return (
            sum(j.inputs * j.rows * (self.active_experts / j.experts if j.experts else 1) for j in every) / self.layers
        )

    @cached_property
    def largest_matrix(self) -> int:
        return max(j.inputs * max(j.outputs.values()) for products in self.linears for j in products.values())

    @property
    def attention_parity(self) -> float:
        """The row length at which attention needs as many operations as a layer's products."""
        return 4 * self.layer_size / (7 * self.heads * self.head_dim)

    def projections(self, layer: int) -> dict[str, tuple[int, int]]:
        """A layer's modules that can take an adapter, with their outputs and inputs."""
        return {
            f"{self.layer_name(layer)}.{name}": (outputs, joined.inputs)
            for joined in self.linears[layer].values()
            for name, outputs in joined.outputs.items()
            if joined.adaptable
        }

    def modules(self) -> dict[str, tuple[int, int]]:
        """The same for the whole model, in the order of the adapters' buffer."""
        inner = {name: size for layer in range(self.layers) for name, size in self.projections(layer).items()}
        return {self.embedding: (self.hidden, self.vocab), **inner, self.head: (self.vocab, self.hidden)}
