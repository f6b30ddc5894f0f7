"""How the stacked matrices of a layer's experts lie in its flat buffer, and how a grouped matmul gets to read them."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from engine.kernels import Kernels
from engine.kernels.launch import cdiv
from engine.weights.base import BaseWeights
from engine.weights.formats import DENSE, Mxfp4Format, Quant, StorageFormat
from engine.weights.spec import StackSpec
from engine.weights.unit import BufferLayout, Field

_VALUES_AT_A_TIME = 1 << 22  # the chunk size for quantizing


class StackStore:
    """The storage of one stacked parameter. Like a layer's store, it is made from shapes alone."""

    def __init__(
        self,
        name: str,
        spec: StackSpec,
        dtype: torch.dtype,
        storage_format: StorageFormat = DENSE,
        already_quantized: bool = False,
    ) -> None:
        self.name = name  # in full
        self.spec = spec
        self.dtype = dtype
        self.format = storage_format
        self.is_copied = already_quantized and storage_format is not DENSE  # from the files, as it is there
        # MXFP4's blocks run along the inputs, however the 16-bit parameter lies.
        self._transposed = spec.transposed and not isinstance(storage_format, Mxfp4Format)
        # Of each expert, as it is held.
        self._rows = spec.inputs if self._transposed else spec.outputs
        self._columns = spec.outputs if self._transposed else spec.inputs
        self.fields: dict[str, Field] = {"values": (spec.stored_shape, dtype)}
        if storage_format is not DENSE:
            self.fields = storage_format.fields(spec.experts * self._rows, self._columns, dtype)

    def read(self, base: BaseWeights, stored: Mapping[str, Tensor]) -> None:
        """Fill the tensors of `fields` from the weight files."""
        if self.is_copied:
            self.format.copy_parts(base.quantized_parts(self.name), stored)
            return
        parts = (rows for part in base.parts(self.name) for rows in part.split(self._rows_at_a_time))
        if self.format is not DENSE:
            # What is quantized is first rounded to the compute type. A dense part is converted as it is written.
            device = next(iter(stored.values())).device
            parts = (rows.to(device, self.dtype) for rows in parts)
        self.format.encode_parts(parts, stored)

    def chunks(self, stored: Mapping[str, Tensor], kernels: Kernels, most_bytes: int) -> Iterator[tuple[range, Tensor]]:
        """Some experts at a time, with their matrices as `[experts, outputs, inputs]` in the compute type.

        Either of the last two axes is contiguous. A chunk that has to be decoded takes `most_bytes` at most, or else is
        one expert, and the next chunk overwrites it.
        """
        experts = self.spec.experts
        if self.format is DENSE:
            yield range(experts), self.spec.as_matrices(stored["values"])
            return
        step = self._experts_at_a_time(most_bytes)
        buffer = next(iter(stored.values())).new_empty(step * self._rows, self._columns, dtype=self.dtype)
        for first in range(0, experts, step):
            if experts - first < step:
                buffer = buffer[: (experts - first) * self._rows]
            self.format.decode(stored, buffer, kernels.quant, first * self._rows)
            matrices = buffer.view(-1, self._rows, self._columns)
            yield range(first, min(first + step, experts)), matrices.mT if self._transposed else matrices

    def matrix_of(self, stored: Mapping[str, Tensor], kernel: Quant, expert: int) -> Tensor:
        """One expert's matrix, as `[outputs, inputs]` in the compute type."""
        if self.format is DENSE:
            return self.spec.as_matrices(stored["values"])[expert]
        matrix = next(iter(stored.values())).new_empty(self._rows, self._columns, dtype=self.dtype)
        self.format.decode(stored, matrix, kernel, expert * self._rows)
        return matrix.T if self._transposed else matrix

    def scratch_bytes(self, most_bytes: int, in_triton: frozenset[str]) -> int:
        """What `chunks` allocates."""
        if self.format is DENSE:
            return 0
        values = self._experts_at_a_time(most_bytes) * self._rows * self._columns
        return values * self.dtype.itemsize + self.format.decoding_bytes(values, in_triton)

    @property
    def loading_bytes(self) -> int:
        """What `read` allocates beside the fields, on their device."""
        if self.format is DENSE or self.is_copied:
            return 0
        values = self.spec.values
        return self.format.encoding_bytes(min(self._rows_at_a_time * self._columns, values), values)

    @property
    def traffic(self) -> int:
        """The bytes that `chunks` and a matmul after it move through the GPU's memory."""
        decoded = self.spec.values * self.dtype.itemsize
        return decoded if self.format is DENSE else BufferLayout(self.fields).bytes + 2 * decoded

    @property
    def _rows_at_a_time(self) -> int:
        return max(_VALUES_AT_A_TIME // self._columns, 1)

    def _experts_at_a_time(self, most_bytes: int) -> int:
        """The chunks are as few as possible, and then as even."""
        most = max(most_bytes // (self._rows * self._columns * self.dtype.itemsize), 1)
        return cdiv(self.spec.experts, cdiv(self.spec.experts, most))
