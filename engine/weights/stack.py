"""How the stacked matrices of a layer's experts lie in its flat buffer, and how a grouped matmul gets to read them."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from engine.kernels import Kernels
from engine.weights.base import BaseWeights
from engine.weights.spec import StackSpec
from engine.weights.unit import Field


class StackStore:
    """Of one parameter. Like a layer's store, it is made from shapes alone."""

    def __init__(self, name: str, spec: StackSpec, dtype: torch.dtype) -> None:
        self.name = name  # in full
        self.spec = spec
        self.fields: dict[str, Field] = {"values": (spec.stored_shape, dtype)}

    def read(self, base: BaseWeights, stored: Mapping[str, Tensor]) -> None:
        """Fill the tensors of `fields` from the weight files."""
        stored["values"].copy_(base.read(self.name))

    def chunks(self, stored: Mapping[str, Tensor], kernels: Kernels, most_bytes: int) -> Iterator[tuple[range, Tensor]]:
        """Some experts at a time, with their matrices as `[experts, outputs, inputs]` in the compute type.

        Either of the last two axes is contiguous. A chunk that has to be decoded takes `most_bytes` at most, or else is
        one expert, and the next chunk overwrites it.
        """
        yield range(self.spec.experts), self.spec.as_matrices(stored["values"])

    def scratch_bytes(self, most_bytes: int, in_triton: frozenset[str]) -> int:
        """What `chunks` allocates."""
        return 0

    @property
    def traffic(self) -> int:
        """The bytes that `chunks` and a matmul after it move through the GPU's memory."""
        spec = self.spec
        return spec.experts * spec.outputs * spec.inputs * self.fields["values"][1].itemsize
