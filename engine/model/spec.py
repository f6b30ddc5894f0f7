"""A model as the planner, the modes and the decoder see it. The fused and the generic path each implement this."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

import torch

from engine.errors import InputError
from engine.hardware.profile import GpuProfile
from engine.layers.context import LayerContext
from engine.layers.cost import BatchShape
from engine.layers.layer import DecoderLayer
from engine.weights.spec import ModelSpec

# Values of config keys that not every path has.
Feature = Literal["parallel: pipeline", "recompute: offload", "quantize: fp8", "context_parallel"]


@dataclass(frozen=True, kw_only=True)
class DecoderSpec(ModelSpec, ABC):
    attention_width: float  # of the queries, in the average layer
    why_generic: str | None = None
    pads_rows: bool = False  # a micro-batch's rows are padded to its longest, and not packed
    most_tokens_together: int | None = None  # in a micro-batch of several rows, if the model limits that
    longest_sharing_row: float = 0  # longer ones share no prefix with other rows
    unsharded_values: int = 0  # in frozen tensors outside the units, which every rank holds whole
    ids_read_as_padding: tuple[int, ...] = ()  # the model looks the padding token up in their place

    @property
    def attention_parity(self) -> float:
        """The row length at which attention needs as many FLOPs as a layer's matmuls."""
        return 4 * self.mean_active_weights / (7 * self.attention_width)

    def supports(self, feature: Feature) -> bool:
        return self.why_generic is None

    def require(self, feature: Feature, remedy: str) -> None:
        if not self.supports(feature):
            raise InputError(
                f"{feature} needs the fused layers, which this model does not run on: {self.why_generic}. {remedy}"
            )

    def stream_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Of the residual stream, when matmuls run in `dtype`."""
        return dtype

    def shared_before(self, layer: int) -> dict[str, int]:
        """The widths of the shared tensors that are written before this layer, and read by it or a later one."""
        return {}

    def boundary_width(self, layer: int) -> int:
        """How many values of each token a pipeline stage that starts at this layer gets from the stage before."""
        return self.hidden + sum(self.shared_before(layer).values())

    @property
    def context_sizes(self) -> list[int]:
        """The numbers of ranks that can share a row."""
        return [1]

    def fits_cuda_graph(self, context: LayerContext) -> bool:
        return False

    @property
    def sampling_kernel_names(self) -> frozenset[str]:
        """The kernels that only the sampler calls."""
        return frozenset({"sampling"})

    @property
    @abstractmethod
    def kernel_names(self) -> frozenset[str]:
        """The kernels that a step calls, whatever the storage format."""

    @abstractmethod
    def attention_name(self, gpu: GpuProfile) -> str: ...

    @abstractmethod
    def layer_key(self, layer: int) -> str:
        """Equal for layers that cost the same, if their adapters and formats are the same too."""

    @abstractmethod
    def build_layer(self, layer: int, context: LayerContext, needs_dx: bool = True) -> DecoderLayer:
        """It has no weights yet, and takes no memory."""

    @abstractmethod
    def angle_bytes(self, shape: BatchShape) -> int:
        """Of a micro-batch's RoPE angles."""
