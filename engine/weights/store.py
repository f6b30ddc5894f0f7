"""How a layer's frozen tensors lie in its flat buffer, and how they become matrices that a matmul can read.

A store is made from shapes alone and holds no weights, so the planner makes the same ones to learn their sizes.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels import Kernels
from engine.weights.base import BaseWeights
from engine.weights.format_choice import FormatOf
from engine.weights.formats import DENSE, StorageFormat
from engine.weights.spec import LinearSpec, ModelSpec, StackSpec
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
    already_quantized: bool = False  # so the formats are the checkpoint's own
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
            is_matrix = base.encoding(name) != DENSE.name and not linear.experts
            expected[name] = (rows, linear.inputs) if is_matrix else linear.stored_shape(module)
            if linear.bias:
                expected[f"{prefix}{module}.bias"] = (rows,)
    for stack in spec.stacks[layer].values():
        expected[f"{spec.layer_name(layer)}.{stack.name}"] = stack.stored_shape
    if spec.table:
        expected[spec.table_weight] = (spec.table.rows, spec.layers * spec.table.width)
    base.check(expected)


class LayerStore:
    """Modules that share an input run as one matrix, in which they lie one above the other.

    If a matmul can read their format, that matrix is in the buffer itself. Otherwise each module is stored on its own,
    and is decoded or copied into the scratch at each fetch.
    """

    def __init__(
        self, spec: ModelSpec, layer: int, spare_columns: Mapping[str, int], storage: Storage, copies_all: bool = False
    ) -> None:
        """Each matrix gets as many spare rows as spare columns. With `copies_all`, all go through the scratch."""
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
            module: storage.format_of(self._parameter(linear, module), linear)
            for linear in self.linears.values()
            for module in linear.outputs
        }
        self._decoded = {
            name: linear
            for name, linear in self.linears.items()
            if copies_all or any(self.formats[module].needs_decoding for module in linear.outputs)
        }
        self._in_place = [name for name in self.linears if name not in self._decoded]
        # The buffers that it takes from the shared scratch.
        self.scratch_fields: dict[str, Field] = {name: (self.shapes[name], storage.dtype) for name in self._decoded}
        self._decoded_layout = BufferLayout(self.scratch_fields)
        self._module_fields = {
            module: self.formats[module].fields(rows, linear.inputs, storage.dtype)
            for linear in self._decoded.values()
            for module, rows in linear.outputs.items()
        }
        self.stacks = {name: self._make_stack(stack) for name, stack in spec.stacks[layer].items()}
        self._table_fields: dict[str, Field] = {}
        if spec.table:
            self._table_fields[spec.table.module] = ((spec.vocab, spec.table.width), storage.dtype)
        self._tensor_names = [*(tensor.name for tensor in self.tensors), *self._table_fields]
        stack_fields = _prefixed({name: stack.fields for name, stack in self.stacks.items()})
        self.layout = BufferLayout(
            self._in_place_fields() | _prefixed(self._module_fields) | stack_fields | self._table_fields
        )
        self.held: dict[str, Tensor] = {}  # decoded matrices that wait for the next fetch
        self.fetches = 0  # lets another thread see that training makes progress

    @property
    def decoded_bytes(self) -> int:
        return self._decoded_layout.bytes

    @property
    def traffic(self) -> int:
        """The bytes that a fetch and the matmuls after it move through the GPU's memory, without the stacks."""
        return 2 * self.decoded_bytes + BufferLayout(self._in_place_fields()).bytes

    @property
    def loading_bytes(self) -> int:
        """The temporaries of `read`: a matrix, and what quantizing it takes. Or those of a stack, or of the table."""
        largest = max((linear.largest_matrix for linear in self.linears.values()), default=0)
        if table := self._spec.table:
            largest = max(largest, min(VALUES_AT_A_TIME, self._spec.vocab * self._spec.layers * table.width))
        for_stacks = max((stack.loading_bytes for stack in self.stacks.values()), default=0)
        return max(2 * largest * self.storage.dtype.itemsize, for_stacks)

    def decoding_bytes(self, in_triton: frozenset[str]) -> int:
        """The temporaries of `fetch`."""
        sizes = [
            self.formats[module].decoding_bytes(linear.largest_matrix, in_triton)
            for linear in self._decoded.values()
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
                if name in self._decoded:
                    self._read_on_its_own(base, linear, module, self._module_tensors(stored, module))
                else:
                    self._read_in_place(base, name, module, stored)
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
        matrices = {name: stored[f"{name}.values"] for name in self._in_place}
        if self._decoded:
            matrices |= self._decoded_matrices(stored, buffer.device, kernels, hold)
        weights = {
            name: Weight(matrices[name], stored.get(f"{name}.bias"), self._peaks(stored, name)) for name in self.linears
        }
        return LayerWeights(norms, tensors, weights, self._stack_tensors(stored))

    def scratch(self, device: torch.device) -> dict[str, Tensor]:
        return {name: self.storage.scratch.get(name, field, device) for name, field in self.scratch_fields.items()}

    def drop_held(self) -> None:
        self.held = {}

    def _parameter(self, linear: LinearSpec, module: str) -> str:
        return self._spec.prefix(self._layer, linear) + linear.parameter(module)

    def _make_stack(self, stack: StackSpec) -> StackStore:
        storage = self.storage
        name = f"{self._spec.layer_name(self._layer)}.{stack.name}"
        return StackStore(name, stack, storage.dtype, storage.format_of(name, stack), storage.already_quantized)

    def _in_place_fields(self) -> dict[str, Field]:
        """The fields that are used straight from the buffer, except for the stacks and the table."""
        dtype = self.storage.dtype
        fields: dict[str, Field] = {norm.module: ((norm.width,), norm.dtype(dtype)) for norm in self.norms}
        fields |= {tensor.name: (tensor.held_shape, torch.float32) for tensor in self.tensors}
        for name, linear in self.linears.items():
            if linear.bias:
                fields[f"{name}.bias"] = ((linear.rows,), dtype)
        for name in self._in_place:
            storage_format = self.formats[next(iter(self.linears[name].outputs))]
            fields |= _prefixed({name: storage_format.fields(*self.shapes[name], dtype)})
        return fields

    def _module_tensors(self, stored: Mapping[str, Tensor], module: str) -> dict[str, Tensor]:
        return {part: stored[f"{module}.{part}"] for part in self._module_fields[module]}

    def _stack_tensors(self, stored: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
        return {name: {part: stored[f"{name}.{part}"] for part in stack.fields} for name, stack in self.stacks.items()}

    def _peaks(self, stored: Mapping[str, Tensor], name: str) -> Tensor | None:
        return None if name in self._decoded else stored.get(f"{name}.peaks")

    def _encode(self, base: BaseWeights, linear: LinearSpec, module: str, device: torch.device) -> Mapping[str, Tensor]:
        # What is quantized is first rounded to the compute type. A dense matrix is converted as it is written.
        dtype = None if self.formats[module] is DENSE else self.storage.dtype
        matrix = base.read(self._parameter(linear, module)).to(device, dtype)
        return self.formats[module].encode(linear.as_matrix(matrix))

    def _read_in_place(self, base: BaseWeights, name: str, module: str, stored: Mapping[str, Tensor]) -> None:
        linear = self.linears[name]
        rows = linear.row_ranges()[module]
        values = stored[f"{name}.values"]
        encoded = self._encode(base, linear, module, values.device)
        values[rows, : linear.inputs] = encoded["values"]
        if "peaks" in encoded:
            stored[f"{name}.peaks"][rows] = encoded["peaks"]

    def _read_on_its_own(self, base: BaseWeights, linear: LinearSpec, module: str, stored: dict[str, Tensor]) -> None:
        storage_format = self.formats[module]
        if self.storage.already_quantized and storage_format is not DENSE:
            storage_format.copy_parts(base.quantized_parts(self._parameter(linear, module)), stored)
            return
        device = next(iter(stored.values())).device
        for part, tensor in self._encode(base, linear, module, device).items():
            stored[part].copy_(tensor.reshape(stored[part].shape))

    def _decoded_matrices(
        self, stored: dict[str, Tensor], device: torch.device, kernels: Kernels, hold: bool
    ) -> dict[str, Tensor]:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            # A CUDA graph needs addresses that last.
            return self._decode(stored, self.scratch(device), kernels)
        matrices = self.held or self._decode(stored, self._new(device) if hold else self.scratch(device), kernels)
        self.held = matrices if hold else {}
        return matrices

    def _new(self, device: torch.device) -> dict[str, Tensor]:
        # One block: apart, the matrices would leave gaps in the allocator that activations do not fit.
        return self._decoded_layout.views(torch.empty(self._decoded_layout.bytes, dtype=torch.uint8, device=device))

    def _decode(self, stored: dict[str, Tensor], matrices: dict[str, Tensor], kernels: Kernels) -> dict[str, Tensor]:
        for name, linear in self._decoded.items():
            for module, rows in linear.row_ranges().items():
                out = matrices[name][rows, : linear.inputs]
                self.formats[module].decode(self._module_tensors(stored, module), out, kernels.quant)
        return matrices


def _prefixed(groups: Mapping[str, Mapping[str, Field]]) -> dict[str, Field]:
    return {f"{name}.{part}": field for name, fields in groups.items() for part, field in fields.items()}
