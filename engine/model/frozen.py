"""Frozen weights, and the providers that hand them to the block.

A unit (a layer, or a table) keeps all its frozen tensors in one flat parameter. It is typed fp32 whatever the bytes
mean, because sharding engines move floats unchanged but mishandle integers and mixed types. Providers look the
parameter up at each call, since those engines swap and free its storage.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from engine.errors import InputError
from engine.kernels import Kernels
from engine.kernels.quant import NF4_BLOCK, ROW_MULTIPLE, SCALE_BLOCK, Nf4
from engine.model.checkpoint import Checkpoint
from engine.model.spec import NORMS, Joined, ModelSpec, layer_name

_ALIGNMENT = 256  # bytes

Field = tuple[tuple[int, ...], torch.dtype]


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class Layout:
    """Where each named tensor lies in a flat buffer."""

    def __init__(self, fields: Mapping[str, Field]) -> None:
        self.fields = fields
        self.sizes = [round_up(math.prod(shape) * dtype.itemsize, _ALIGNMENT) for shape, dtype in fields.values()]
        self.bytes = sum(self.sizes)

    def views(self, buffer: Tensor) -> dict[str, Tensor]:
        raw, views, start = buffer.data.view(torch.uint8), {}, 0
        for (name, (shape, dtype)), size in zip(self.fields.items(), self.sizes, strict=True):
            views[name] = raw[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
            start += size
        return views


class Unit(nn.Module):
    """A module whose frozen bytes are only sure to be there during its own forward and backward."""

    layout: Layout
    frozen: nn.Parameter

    def allocate(self, device: torch.device, shards: int = 1) -> None:
        size = round_up(self.layout.bytes, shards * _ALIGNMENT) // 4
        self.frozen = nn.Parameter(torch.empty(size, dtype=torch.float32, device=device), requires_grad=False)

    @abstractmethod
    def read(self, buffer: Tensor) -> None:
        """Fill a buffer of this unit's layout from the checkpoint."""


class Weight(NamedTuple):
    matrix: Tensor  # `[outputs, inputs]` at its top left; any rows and columns beyond are ours to write on
    bias: Tensor | None = None


class LayerWeights(NamedTuple):
    norms: list[Tensor]
    products: dict[str, Weight]


class Scratch:
    """The buffers that every layer's NF4 is decoded into in turn."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, tuple[int, ...]], Tensor] = {}

    def get(self, name: str, shape: tuple[int, ...], like: Tensor) -> Tensor:
        if (name, shape) not in self._buffers:
            self._buffers[name, shape] = like.new_empty(shape)
        return self._buffers[name, shape]


class DenseLayer:
    """Each product's matrix is stored joined and with its margin, ready for use."""

    def __init__(
        self, spec: ModelSpec, layer: int, margins: Mapping[str, int], dtype: torch.dtype, checkpoint: Checkpoint
    ) -> None:
        self.prefix, self.products, self.dtype, self.checkpoint = layer_name(layer), spec.products, dtype, checkpoint
        self.shapes = {name: (j.rows + margins[name], j.inputs + margins[name]) for name, j in self.products.items()}
        fields: dict[str, Field] = dict.fromkeys(NORMS, ((spec.hidden,), dtype))
        expected: dict[str, tuple[int, ...]] = {self._key(norm): (spec.hidden,) for norm in NORMS}
        for name, joined in self.products.items():
            fields |= self._matrix_fields(name, joined)
            expected |= {self._key(module): (rows, joined.inputs) for module, rows in joined.outputs.items()}
            if joined.bias:
                fields[f"{name}.bias"] = ((joined.rows,), dtype)
                expected |= {self._key(module, "bias"): (rows,) for module, rows in joined.outputs.items()}
        checkpoint.check(expected)
        self.layout = Layout(fields)

    def read(self, buffer: Tensor) -> None:
        stored = self.layout.views(buffer)
        for norm in NORMS:
            stored[norm].copy_(self.checkpoint.read(self._key(norm)))
        for name, joined in self.products.items():
            for module, rows in joined.row_ranges().items():
                self._read_matrix(stored, name, module, rows)
                if joined.bias:
                    stored[f"{name}.bias"][rows] = self.checkpoint.read(self._key(module, "bias"))

    def fetch(self, buffer: Tensor) -> LayerWeights:
        stored = self.layout.views(buffer)
        products = {name: Weight(self._matrix(stored, name), stored.get(f"{name}.bias")) for name in self.products}
        return LayerWeights([stored[norm] for norm in NORMS], products)

    def _key(self, module: str, kind: str = "weight") -> str:
        return f"{self.prefix}.{module}.{kind}"

    def _matrix_fields(self, name: str, joined: Joined) -> dict[str, Field]:
        return {name: (self.shapes[name], self.dtype)}

    def _read_matrix(self, stored: dict[str, Tensor], name: str, module: str, rows: slice) -> None:
        matrix = self.checkpoint.read(self._key(module))
        stored[name][rows, : matrix.shape[1]] = matrix.to(stored[name].device)

    def _matrix(self, stored: dict[str, Tensor], name: str) -> Tensor:
        return stored[name]


class Nf4Layer(DenseLayer):
    """Each projection is stored on its own, as bitsandbytes does, and decoded into the scratch at each fetch.

    A checkpoint that is already quantized is taken as it is, including the projections that it left dense.
    """

    def __init__(
        self, spec: ModelSpec, layer: int, margins: Mapping[str, int], dtype: torch.dtype, checkpoint: Checkpoint,
        kernels: Kernels, scratch: Scratch, already_quantized: bool,
    ) -> None:  # fmt: skip
        self.kernels, self.scratch, self.already_quantized = kernels, scratch, already_quantized
        super().__init__(spec, layer, margins, dtype, checkpoint)

    def _matrix_fields(self, name: str, joined: Joined) -> dict[str, Field]:
        if joined.inputs % ROW_MULTIPLE:
            raise InputError(f"quantize: nf4 needs widths that 8 divides, not {joined.inputs}. Use quantize: none.")
        fields: dict[str, Field] = {}
        for module, rows in joined.outputs.items():
            if self.already_quantized and not self.checkpoint.is_nf4(self._key(module)):
                fields[module] = ((rows, joined.inputs), self.dtype)
                continue
            nested = not self.already_quantized or self.checkpoint.is_double_quantized(self._key(module))
            parts = nf4_fields(rows * joined.inputs, nested)
            fields |= {f"{module}.{part}": field for part, field in parts.items()}
        return fields

    def _read_matrix(self, stored: dict[str, Tensor], name: str, module: str, rows: slice) -> None:
        key = self._key(module)
        if module in stored:
            stored[module].copy_(self.checkpoint.read(key))
            return
        if self.already_quantized:
            weight = self.checkpoint.read_nf4(key)
        else:
            weight = quantize(self.checkpoint.read(key).to(stored[NORMS[0]].device, self.dtype))
        for part, tensor in weight._asdict().items():
            if tensor is not None:
                stored[f"{module}.{part}"].copy_(tensor.flatten())

    def _matrix(self, stored: dict[str, Tensor], name: str) -> Tensor:
        joined, matrix = self.products[name], self.scratch.get(name, self.shapes[name], like=stored[NORMS[0]])
        for module, rows in joined.row_ranges().items():
            out = matrix[rows, : joined.inputs]
            if module in stored:
                out.copy_(stored[module])
            else:
                parts = {part: stored[key] for part in Nf4._fields if (key := f"{module}.{part}") in stored}
                self.kernels.quant.decode(Nf4(**parts), out)
        return matrix


def quantize(matrix: Tensor) -> Nf4:
    """NF4 with double quantization, as QLoRA does it."""
    from bitsandbytes.functional import quantize_4bit  # slow to import, and most runs never need it

    packed, state = quantize_4bit(matrix, blocksize=NF4_BLOCK, compress_statistics=True, quant_type="nf4")
    return Nf4(packed.flatten(), state.code, state.absmax, state.state2.code, state.state2.absmax, state.offset.view(1))


def nf4_fields(size: int, nested: bool) -> dict[str, Field]:
    blocks = -(-size // NF4_BLOCK)
    fields: dict[str, Field] = {
        "packed": ((size // 2,), torch.uint8),
        "code": ((16,), torch.float32),
        "scales": ((blocks,), torch.uint8 if nested else torch.float32),
    }
    if nested:
        sizes = {"scale_code": 256, "scale_scales": -(-blocks // SCALE_BLOCK), "offset": 1}
        fields |= {part: ((count,), torch.float32) for part, count in sizes.items()}
    return fields
