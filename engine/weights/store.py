"""How a layer's frozen tensors lie in its flat buffer, and how they become matrices that a matmul can read.

A store is made from shapes alone and holds no weights, so the planner makes the same ones to learn their sizes.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels import Kernels
from engine.weights.base import BaseWeights
from engine.weights.formats import DENSE, FormatOf, StorageFormat, tensors_of
from engine.weights.spec import LinearSpec, ModelSpec
from engine.weights.stack import StackStore
from engine.weights.table import VALUES_AT_A_TIME, TablePart
from engine.weights.unit import BufferLayout, Field


class Weight(NamedTuple):
    matrix: Tensor  # `[outputs, inputs]` at its top left; any rows and columns beyond are spare, for LoRA
    bias: Tensor | None = None
    peaks: Tensor | None = None  # of its rows, if it is in FP8


class LayerWeights(NamedTuple):
    norms: dict[str, Tensor]  # by module
    tensors: dict[str, Tensor]
    linears: dict[str, Weight]
    stacks: dict[str, dict[str, Tensor]]  # the tensors of each, as they are stored


class Scratch:
    """The buffers that every layer is decoded into in turn. Each is allocated when it is first used."""

    def __init__(self) -> None:
        self.buffers: dict[tuple[str, Field], Tensor] = {}

    def get(self, name: str, field: Field, device: torch.device) -> Tensor:
        if (name, field) not in self.buffers:
            shape, dtype = field
            self.buffers[name, field] = torch.zeros(shape, dtype=dtype, device=device)
        return self.buffers[name, field]


@dataclass(frozen=True)
class Storage:
    """What the stores of one model's layers share."""

    format: StorageFormat
    format_of: FormatOf  # single matrices may differ from `format`
    dtype: torch.dtype
    scratch: Scratch = field(default_factory=Scratch)


def check_layer(base: BaseWeights, spec: ModelSpec, layer: int) -> None:
    """Refuse weight files that lack one of the layer's tensors, or have it in another shape."""
    expected = {f"{spec.layer_name(layer)}.{tensor.name}": tensor.shape for tensor in spec.tensors[layer]}
    for norm in spec.norms[layer]:
        expected[f"{spec.prefix(layer, norm)}{norm.module}.weight"] = (norm.width,)
    for linear in spec.linears[layer].values():
        prefix = spec.prefix(layer, linear)
        for module, rows in linear.outputs.items():
            name = prefix + linear.parameter(module)
            is_quantized = base.encoding(name) != DENSE.name
            expected[name] = (rows, linear.inputs) if is_quantized else linear.stored_shape(module)
            if linear.bias:
                expected[f"{prefix}{module}.bias"] = (rows,)
    for stack in spec.stacks[layer].values():
        expected[f"{spec.layer_name(layer)}.{stack.name}"] = stack.stored_shape
    if spec.table:
        expected[spec.table_weight] = (spec.table.rows, spec.layers * spec.table.width)
    base.check(expected)


class LayerStore(ABC):
    def __init__(self, spec: ModelSpec, layer: int, spare_columns: Mapping[str, int], storage: Storage) -> None:
        """Each matrix gets as many spare rows as spare columns."""
        self.storage = storage
        self._spec = spec
        self._layer = layer
        self.linears = spec.linears[layer]
        self.norms = spec.norms[layer]
        self.tensors = spec.tensors[layer]
        self.shapes = {
            name: (linear.rows + spare_columns[name], linear.inputs + spare_columns[name])
            for name, linear in self.linears.items()
        }
        self.formats = {
            module: storage.format_of(spec.prefix(layer, linear) + linear.parameter(module), linear)
            for linear in self.linears.values()
            for module in linear.outputs
        }
        self.stacks = {
            name: StackStore(f"{spec.layer_name(layer)}.{stack.name}", stack, storage.dtype)
            for name, stack in spec.stacks[layer].items()
        }
        self._stack_fields = {
            f"{name}.{part}": field for name, stack in self.stacks.items() for part, field in stack.fields.items()
        }
        self._table_fields: dict[str, Field] = {}
        if spec.table:
            self._table_fields[spec.table.module] = ((spec.vocab, spec.table.width), storage.dtype)
        self._tensor_names = [*(tensor.name for tensor in self.tensors), *self._table_fields]
        self.layout = BufferLayout(
            self._vector_fields() | self._matrix_fields() | self._stack_fields | self._table_fields
        )
        self.held: dict[str, Tensor] = {}  # decoded matrices that wait for the next fetch
        self.fetches = 0  # shows another thread that the passes go on

    @property
    def scratch_fields(self) -> dict[str, Field]:
        """The buffers that it takes from the shared scratch."""
        return {}

    @property
    def decoded_bytes(self) -> int:
        return BufferLayout(self.scratch_fields).bytes

    @property
    def traffic(self) -> int:
        """The bytes that a fetch and the matmuls after it move through the GPU's memory, without the stacks."""
        return 2 * self.decoded_bytes or self.layout.bytes - BufferLayout(self._stack_fields | self._table_fields).bytes

    @property
    def loading_bytes(self) -> int:
        """The temporaries of `read`: a matrix, and what quantizing it takes. Or those of reading the table."""
        largest = max((linear.largest_matrix for linear in self.linears.values()), default=0)
        if table := self._spec.table:
            largest = max(largest, min(VALUES_AT_A_TIME, self._spec.vocab * self._spec.layers * table.width))
        return 2 * largest * self.storage.dtype.itemsize

    def decoding_bytes(self, in_triton: frozenset[str]) -> int:
        """The temporaries of `fetch`."""
        sizes = [
            self.formats[module].decoding_bytes(linear, in_triton)
            for linear in self.linears.values()
            for module in linear.outputs
        ]
        return max(sizes, default=0)

    def read(self, base: BaseWeights, buffer: Tensor) -> None:
        """Fill a buffer of this layout from the weight files, except for its columns of a table."""
        spec = self._spec
        layer = self._layer
        stored = self.layout.views(buffer)
        for norm in self.norms:
            stored[norm.module].copy_(norm.multiplier(base.read(f"{spec.prefix(layer, norm)}{norm.module}.weight")))
        for tensor in self.tensors:
            stored[tensor.name].copy_(tensor.as_held(base.read(f"{spec.layer_name(layer)}.{tensor.name}")))
        for name, linear in self.linears.items():
            for module, rows in linear.row_ranges().items():
                self._write_matrix(stored, name, module, self._read_matrix(base, linear, module, buffer.device))
                if linear.bias:
                    stored[f"{name}.bias"][rows] = base.read(f"{spec.prefix(layer, linear)}{module}.bias")
        for name, tensors in self._stack_tensors(stored).items():
            self.stacks[name].read(base, tensors)

    def table_part(self, shard: Tensor, index: int) -> TablePart:
        """Where its columns of the table go in the `index`th of the equal shards of its buffer."""
        (name,) = self._table_fields
        memory = shard.data.view(self.storage.dtype)
        return TablePart(self._layer, memory, self.layout.start_of(name) - index * len(memory))

    def fetch(self, buffer: Tensor, kernels: Kernels, hold: bool = False) -> LayerWeights:
        """With `hold`, there is room to keep what had to be decoded until the next fetch."""
        self.fetches += 1
        stored = self.layout.views(buffer)
        norms = {norm.module: stored[norm.module] for norm in self.norms}
        tensors = {name: stored[name] for name in self._tensor_names}
        weights = self._weights(stored, buffer.device, kernels, hold)
        return LayerWeights(norms, tensors, weights, self._stack_tensors(stored))

    def drop_held(self) -> None:
        self.held = {}

    def _stack_tensors(self, stored: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
        return {name: {part: stored[f"{name}.{part}"] for part in stack.fields} for name, stack in self.stacks.items()}

    def _vector_fields(self) -> dict[str, Field]:
        dtype = self.storage.dtype
        fields: dict[str, Field] = {norm.module: ((norm.width,), norm.dtype(dtype)) for norm in self.norms}
        fields |= {tensor.name: (tensor.held_shape, torch.float32) for tensor in self.tensors}
        for name, linear in self.linears.items():
            if linear.bias:
                fields[f"{name}.bias"] = ((linear.rows,), dtype)
        return fields

    def _read_matrix(
        self, base: BaseWeights, linear: LinearSpec, module: str, device: torch.device
    ) -> Mapping[str, Tensor]:
        name = self._spec.prefix(self._layer, linear) + linear.parameter(module)
        if base.encoding(name) != DENSE.name:
            return tensors_of(base.read_quantized(name))
        # What is quantized is first rounded to the compute type. A dense matrix is converted as it is written.
        dtype = None if self.formats[module] is DENSE else self.storage.dtype
        return self.formats[module].encode(linear.as_matrix(base.read(name).to(device, dtype)))

    @abstractmethod
    def _matrix_fields(self) -> dict[str, Field]: ...

    @abstractmethod
    def _write_matrix(
        self, stored: dict[str, Tensor], name: str, module: str, encoded: Mapping[str, Tensor]
    ) -> None: ...

    @abstractmethod
    def _weights(
        self, stored: dict[str, Tensor], device: torch.device, kernels: Kernels, hold: bool
    ) -> dict[str, Weight]: ...


class InPlaceStore(LayerStore):
    """Matmuls read the buffer itself. So modules that share an input lie one above the other, in one format."""

    def _matrix_fields(self) -> dict[str, Field]:
        fields = {}
        for name, linear in self.linears.items():
            storage_format = self.formats[next(iter(linear.outputs))]
            for part, part_field in storage_format.fields(*self.shapes[name], self.storage.dtype).items():
                fields[f"{name}.{part}"] = part_field
        return fields

    def _write_matrix(self, stored: dict[str, Tensor], name: str, module: str, encoded: Mapping[str, Tensor]) -> None:
        linear = self.linears[name]
        rows = linear.row_ranges()[module]
        stored[f"{name}.values"][rows, : linear.inputs] = encoded["values"]
        if "peaks" in encoded:
            stored[f"{name}.peaks"][rows] = encoded["peaks"]

    def _weights(
        self, stored: dict[str, Tensor], device: torch.device, kernels: Kernels, hold: bool
    ) -> dict[str, Weight]:
        return {
            name: Weight(stored[f"{name}.values"], stored.get(f"{name}.bias"), stored.get(f"{name}.peaks"))
            for name in self.linears
        }


class DecodingStore(LayerStore):
    """Each module's matrix is stored on its own, and is decoded or copied into the scratch at each fetch."""

    def __init__(self, spec: ModelSpec, layer: int, spare_columns: Mapping[str, int], storage: Storage) -> None:
        super().__init__(spec, layer, spare_columns, storage)
        self._decoded_layout = BufferLayout(self.scratch_fields)
        self._parts = {module: list(fields) for module, fields in self._fields_by_module().items()}

    @property
    def scratch_fields(self) -> dict[str, Field]:
        return {name: (shape, self.storage.dtype) for name, shape in self.shapes.items()}

    def scratch(self, device: torch.device) -> dict[str, Tensor]:
        return {name: self.storage.scratch.get(name, field, device) for name, field in self.scratch_fields.items()}

    def _fields_by_module(self) -> dict[str, dict[str, Field]]:
        return {
            module: self.formats[module].fields(rows, linear.inputs, self.storage.dtype)
            for linear in self.linears.values()
            for module, rows in linear.outputs.items()
        }

    def _matrix_fields(self) -> dict[str, Field]:
        by_module = self._fields_by_module()
        return {f"{module}.{part}": field for module in by_module for part, field in by_module[module].items()}

    def _write_matrix(self, stored: dict[str, Tensor], name: str, module: str, encoded: Mapping[str, Tensor]) -> None:
        for part, tensor in encoded.items():
            target = stored[f"{module}.{part}"]
            target.copy_(tensor.reshape(target.shape))

    def _weights(
        self, stored: dict[str, Tensor], device: torch.device, kernels: Kernels, hold: bool
    ) -> dict[str, Weight]:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            # A CUDA graph needs addresses that last.
            matrices = self._decode(stored, self.scratch(device), kernels)
        else:
            matrices = self.held or self._decode(stored, self._new(device) if hold else self.scratch(device), kernels)
            self.held = matrices if hold else {}
        return {name: Weight(matrices[name], stored.get(f"{name}.bias")) for name in self.linears}

    def _new(self, device: torch.device) -> dict[str, Tensor]:
        # One block: apart, the matrices would leave gaps in the allocator that activations do not fit.
        return self._decoded_layout.views(torch.empty(self._decoded_layout.bytes, dtype=torch.uint8, device=device))

    def _decode(self, stored: dict[str, Tensor], matrices: dict[str, Tensor], kernels: Kernels) -> dict[str, Tensor]:
        for name, linear in self.linears.items():
            for module, rows in linear.row_ranges().items():
                parts = {part: stored[f"{module}.{part}"] for part in self._parts[module]}
                self.formats[module].decode(parts, matrices[name][rows, : linear.inputs], kernels.quant)
        return matrices
