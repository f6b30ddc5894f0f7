"""Frozen weights, and the providers that hand them to the block.

A unit (a layer, or a table) keeps all its frozen tensors in one flat parameter. It is typed fp32 whatever the bytes
mean, because sharding engines move floats unchanged but mishandle integers and mixed types. Providers look the
parameter up at each call, since those engines swap and free its storage.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from engine.families.family import BlockSpec
from engine.weights.base import BaseWeights
from engine.weights.spec import LinearSpec, ModelSpec

_ALIGNMENT = 256  # bytes

Field = tuple[tuple[int, ...], torch.dtype]


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class BufferLayout:
    """Where each named tensor lies in a flat buffer."""

    def __init__(self, fields: Mapping[str, Field]) -> None:
        self.places, self.bytes = {}, 0
        for name, (shape, dtype) in fields.items():
            strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
            self.places[name] = dtype, shape, strides, self.bytes // dtype.itemsize
            self.bytes += round_up(math.prod(shape) * dtype.itemsize, _ALIGNMENT)
        self.dtypes = {dtype for _, dtype in fields.values()}

    def views(self, buffer: Tensor) -> dict[str, Tensor]:
        """One call into torch for each, since a quantized layer has dozens."""
        typed = {dtype: (view := buffer.data.view(dtype), view.storage_offset()) for dtype in self.dtypes}
        return {
            name: typed[dtype][0].as_strided(shape, strides, typed[dtype][1] + start)
            for name, (dtype, shape, strides, start) in self.places.items()
        }


class FrozenUnit(nn.Module):
    """A module whose frozen bytes are only sure to be there during its own forward and backward."""

    layout: BufferLayout
    frozen: nn.Parameter
    stand_in_device: torch.device | None = None  # if set, zeros there take the weights' place

    def __call__(self, *arguments: Any) -> Any:
        """Calling `forward` itself skips the hooks in which a sharding engine gathers the weights."""
        return self.forward(*arguments) if self.stand_in_device else super().__call__(*arguments)

    def weights(self) -> Tensor:
        if self.stand_in_device:
            return torch.zeros(self.layout.bytes // 4, dtype=torch.float32, device=self.stand_in_device)
        return self.frozen

    def allocate(self, device: torch.device, shards: int = 1) -> None:
        size = round_up(self.layout.bytes, shards * _ALIGNMENT) // 4
        self.frozen = nn.Parameter(torch.empty(size, dtype=torch.float32, device=device), requires_grad=False)

    @abstractmethod
    def read(self, buffer: Tensor) -> None:
        """Fill a buffer of this unit's layout from the checkpoint."""


class Weight(NamedTuple):
    matrix: Tensor  # `[outputs, inputs]` at its top left; any rows and columns beyond are ours to write on
    bias: Tensor | None = None
    peaks: Tensor | None = None  # of its rows, if it is in FP8


class LayerWeights(NamedTuple):
    norms: dict[str, Tensor]
    products: dict[str, Weight]


def vector_fields(spec: ModelSpec, layer: int, dtype: torch.dtype) -> dict[str, Field]:
    """A fused layer's norms and biases. A generic layer's stay in its modules."""
    if not isinstance(spec, BlockSpec):
        return {}
    norms: dict[str, Field] = {part: ((width,), spec.norm_dtype(dtype)) for part, (_, width) in spec.norms.items()}
    return norms | {f"{name}.bias": ((j.rows,), dtype) for name, j in spec.linears[layer].items() if j.bias}


def check_layer(checkpoint: BaseWeights, spec: ModelSpec, layer: int) -> None:
    prefix, norms = f"{spec.layer_name(layer)}.", spec.norms.values() if isinstance(spec, BlockSpec) else ()
    expected: dict[str, tuple[int, ...]] = {f"{module}.weight": (width,) for module, width in norms}
    for joined in spec.linears[layer].values():
        for module, rows in joined.outputs.items():
            quantized = checkpoint.encoding(prefix + joined.parameter(module)) != "none"
            expected[joined.parameter(module)] = (rows, joined.inputs) if quantized else joined.stored_shape(module)
            expected |= {f"{module}.bias": (rows,)} if joined.bias else {}
    checkpoint.check({prefix + name: shape for name, shape in expected.items()})


def read_norm(spec: BlockSpec, checkpoint: BaseWeights, module: str) -> Tensor:
    return checkpoint.read(f"{module}.weight").float() + spec.family.gemma


class DenseLayer:
    """Each product's matrix is stored joined and with its margin, ready for use."""

    def __init__(
        self, spec: ModelSpec, layer: int, margins: Mapping[str, int], dtype: torch.dtype, checkpoint: BaseWeights
    ) -> None:
        self.spec, self.dtype, self.checkpoint = spec, dtype, checkpoint
        self.prefix, self.products = f"{spec.layer_name(layer)}.", spec.linears[layer]
        self.norms = spec.norms if isinstance(spec, BlockSpec) else {}
        self.shapes = {name: (j.rows + margins[name], j.inputs + margins[name]) for name, j in self.products.items()}
        check_layer(checkpoint, spec, layer)
        fields = vector_fields(spec, layer, dtype)
        for name, joined in self.products.items():
            fields |= self._matrix_fields(name, joined)
        self.layout = BufferLayout(fields)
        self.held: dict[str, Tensor] = {}
        self.fetches = 0  # which shows another thread that the passes go on

    def read(self, buffer: Tensor) -> None:
        stored = self.layout.views(buffer)
        for part, (module, _) in self.norms.items():
            assert isinstance(self.spec, BlockSpec)
            stored[part].copy_(read_norm(self.spec, self.checkpoint, self.prefix + module))
        for name, joined in self.products.items():
            for module, rows in joined.row_ranges().items():
                self._read_matrix(stored, name, module, buffer.device)
                if joined.bias:
                    stored[f"{name}.bias"][rows] = self.checkpoint.read(f"{self.prefix}{module}.bias")

    def fetch(self, buffer: Tensor, hold: bool = False) -> LayerWeights:
        """With `hold`, there is room to keep what had to be decoded until the next fetch."""
        self.fetches += 1
        stored = self.layout.views(buffer)
        matrices = self._matrices(stored, hold)
        products = {
            name: Weight(matrices[name], stored.get(f"{name}.bias"), stored.get(f"{name}:peaks"))
            for name in self.products
        }
        return LayerWeights({part: stored[part] for part in self.norms}, products)

    def _key(self, joined: LinearSpec, module: str) -> str:
        return self.prefix + joined.parameter(module)

    def _matrix_fields(self, name: str, joined: LinearSpec) -> dict[str, Field]:
        return {name: (self.shapes[name], self.dtype)}

    def _read_matrix(self, stored: dict[str, Tensor], name: str, module: str, device: torch.device) -> None:
        joined = self.products[name]
        matrix = self.checkpoint.read(self._key(joined, module)).to(device)
        stored[name][joined.row_ranges()[module], : joined.inputs] = matrix

    def _matrices(self, stored: dict[str, Tensor], hold: bool) -> dict[str, Tensor]:
        return stored
