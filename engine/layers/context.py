"""What all the layers of one rank are built with."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from engine.adapters.buffer import AdapterKind
from engine.adapters.lora import Lora
from engine.hardware.profile import GpuProfile
from engine.kernels import Kernels, select_kernels, wanted_in_triton
from engine.weights.store import Storage


@dataclass(frozen=True)
class LayerContext:
    """It refers to no device and no file, so the planner can build layers for GPUs that are elsewhere."""

    gpu: GpuProfile
    kernel_setting: str  # the key `kernels`
    storage: Storage
    stream_dtype: torch.dtype  # of the residual stream
    lora: Lora
    adapted: frozenset[str]  # the modules that have an adapter
    kinds: tuple[AdapterKind, ...] = ()  # in a sweep, of all the adapters that take turns on the layers

    @cached_property
    def of_each_kind(self) -> list["LayerContext"]:
        """In the order that `Adapters.kind` counts in."""
        return [replace(self, lora=lora, adapted=modules, kinds=()) for lora, modules in self.kinds] or [self]

    @property
    def dtype(self) -> torch.dtype:
        """Of the matmuls."""
        return self.storage.dtype

    @cached_property
    def in_triton(self) -> frozenset[str]:
        """The kernels that run in Triton. The others fall back to PyTorch."""
        return wanted_in_triton(self.kernel_setting, self.gpu, self.dtype)

    @cached_property
    def kernels(self) -> Kernels:
        return select_kernels(self.kernel_setting, self.gpu, self.dtype)
