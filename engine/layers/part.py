"""The interface of a layer's parts, such as attention and the MLP. No part knows which family it is in.

A part may pass tensors to parts of later layers. Its spec names them in `writes`, and theirs in `reads`. They go
through `batch.shared` (see shared.py):

                  forward                  backward
    the writer    write(name, value)       gradient(name)
    a reader      read(name)               give_gradient(name, gradient)

Their memory, and that of their gradients between two layers, is not part of a part's `cost`: the layer and the
planner add it.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.layers.batch import DeviceBatch
from engine.layers.cache.storage import CacheCost, CacheShape
from engine.layers.context import LayerContext
from engine.layers.cost import BatchShape, PartCost
from engine.layers.linear import Linear, Operands
from engine.weights.spec import LinearSpec, NormSpec, StackSpec, TensorSpec
from engine.weights.stack import StackStore


class StagedWeights(NamedTuple):
    """A layer's weights for one pass. A part keeps no reference to them: they may be gone until its backward."""

    norms: dict[str, Tensor]  # by module
    tensors: dict[str, Tensor]  # by the names of their TensorSpecs
    linears: dict[str, Operands]
    stacks: dict[str, dict[str, Tensor]]  # the tensors of each, as they are stored


class PlainOutput:
    """In the place of a last linear, for a part whose output is a sum of several matmuls."""

    spare_columns = 0

    def __init__(self, outputs: int, dtype: torch.dtype) -> None:
        self.outputs = outputs
        self.dtype = dtype

    def output_buffer(self, like: Tensor) -> Tensor:
        return like.new_empty(len(like), self.outputs, dtype=self.dtype)

    def output_bytes(self, tokens: int) -> int:
        return tokens * self.outputs * self.dtype.itemsize


class Part(ABC):
    """A forward and a hand-written backward. The layer owns the norms around it, and the residual."""

    first_linear: Linear  # the layer allocates x as its input buffer
    last_linear: Linear | PlainOutput  # and dy as its output buffer
    is_tokenwise = False  # it treats each token alone, so it may run on chunks of the micro-batch
    chunk_multiple = 1  # of the usual size of those chunks
    keeps_input = True  # x is among what it saves
    takes_stream = False  # with no norm before it, x is the residual stream itself, and dx may have its type too

    @abstractmethod
    def forward(
        self,
        x: Tensor,
        weights: StagedWeights,
        batch: DeviceBatch,
        keep: bool,
        out: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> tuple[Tensor, Any]:
        """Returns y + residual, in `out` if given, and what to save.

        With `keep` that is what `backward` needs. Without, it is only what `recompute` needs.
        """

    def output_scales(self, saved: Any) -> Tensor | None:
        """If it has multiplied each token's y by a factor to keep it within fp16, those. A norm must follow it."""
        return None

    def recompute(self, x: Tensor, weights: StagedWeights, batch: DeviceBatch, saved: Any) -> Any:
        """Returns what `backward` needs. y is not wanted, so a part may stop short of it."""
        return self.forward(x, weights, batch, keep=True)[1]

    @abstractmethod
    def backward(
        self, dy: Tensor, saved: Any, weights: StagedWeights, batch: DeviceBatch, needs_dx: bool
    ) -> Tensor | None:
        """Add to the adapters' gradients, and return dx. What was saved may be overwritten."""

    @abstractmethod
    def cost(self, shape: BatchShape) -> PartCost:
        """Without x and dy, which the layer allocates."""

    def cache_cost(self, shape: CacheShape, prefill: BatchShape) -> CacheCost:
        """Of what a part that mixes tokens keeps for the sampler."""
        return CacheCost()


class PartSpec(ABC):
    """A part's sizes and module names: what a family composes."""

    @property
    @abstractmethod
    def linears(self) -> dict[str, LinearSpec]:
        """By names that are unique in the layer, in the order of transformers' modules."""

    @property
    def stacks(self) -> dict[str, StackSpec]:
        """Its experts' parameters, by names that are unique in the layer."""
        return {}

    @property
    def active_experts(self) -> int:
        """How many of them work on each token."""
        return 1

    @property
    def norms(self) -> tuple[NormSpec, ...]:
        """Those inside the part."""
        return ()

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        """Its other frozen tensors."""
        return ()

    @property
    def reads(self) -> dict[str, int]:
        """The widths of the shared tensors that it takes from earlier layers, by name."""
        return {}

    @property
    def writes(self) -> dict[str, int]:
        """The same of those that it leaves for later layers. At least one of these must read each."""
        return {}

    @property
    def ropes(self) -> dict[str, int]:
        """The types of RoPE that it reads from the micro-batch, each with its head size."""
        return {}

    @property
    def attention_width(self) -> int:
        """Of the queries, in a part whose work grows with the length of the row."""
        return 0

    @property
    def heads_to_split(self) -> int:
        """In a part that mixes tokens: the number of ranks that share a row must divide this."""
        return 0

    @property
    def mixes_its_input(self) -> bool:
        """Whether its input for one token changes its output for others."""
        return False

    @property
    def overflows_fp16(self) -> bool:
        """Whether its output may. Under fp16 it then returns fp32, which the residual stream has to be too."""
        return False

    @property
    @abstractmethod
    def kernel_names(self) -> frozenset[str]:
        """The kernels that it calls, beside LoRA's."""

    @property
    def sampling_kernel_names(self) -> frozenset[str]:
        """Those that it calls only for the sampler."""
        return frozenset()

    def fits_cuda_graph(self, context: LayerContext) -> bool:
        """Whether its launches depend on nothing but the number of tokens."""
        return True

    def decodes_in_cuda_graph(self, context: LayerContext) -> bool:
        """The same for a pass that adds one token to each row of the sampler's cache."""
        return self.fits_cuda_graph(context)

    @abstractmethod
    def build(self, linears: Mapping[str, Linear], stacks: Mapping[str, StackStore], context: LayerContext) -> Part: ...
