"""Frozen matrices in NF4 or int8, which are laid out as bitsandbytes does and decoded for use; and in FP8."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from engine.errors import InputError
from engine.kernels import Kernels, fp8
from engine.kernels.quant import NF4_BLOCK, ROW_MULTIPLE, SCALE_BLOCK, Int8, Nf4
from engine.weights.base import BaseWeights
from engine.weights.bnb import import_bitsandbytes
from engine.weights.spec import LinearSpec, ModelSpec
from engine.weights.unit import BufferLayout, DenseLayer, Field

_VALUES_AT_A_TIME = 1 << 24  # that are converted to fp32


class Scratch:
    """The buffers that every layer is decoded into in turn."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self.buffers: dict[tuple[str, tuple[int, ...]], Tensor] = {}

    def get(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if (name, shape) not in self.buffers:
            self.buffers[name, shape] = torch.zeros(shape, dtype=self.dtype, device=self.device)
        return self.buffers[name, shape]


class Decoding(NamedTuple):
    quantize: str
    already_quantized: bool
    kernels: Kernels
    scratch: Scratch


class DecodedLayer(DenseLayer):
    """Each module's matrix is stored on its own, and decoded or copied into the scratch at each fetch.

    A checkpoint that is already quantized is taken as it is, including the matrices that it left dense.
    """

    def __init__(
        self, spec: ModelSpec, layer: int, margins: Mapping[str, int], checkpoint: BaseWeights, decoding: Decoding
    ) -> None:
        self.decoding, self.encodings = decoding, dict[str, str]()
        super().__init__(spec, layer, margins, decoding.scratch.dtype, checkpoint)
        self.decoded_layout = BufferLayout({name: (shape, self.dtype) for name, shape in self.shapes.items()})

    def _matrix_fields(self, name: str, joined: LinearSpec) -> dict[str, Field]:
        fields: dict[str, Field] = {}
        for module, rows in joined.outputs.items():
            key, encoding, nested = self._key(joined, module), encoding_for(self.decoding.quantize, joined), True
            if self.decoding.already_quantized:
                encoding, nested = self.checkpoint.encoding(key), self.checkpoint.is_double_quantized(key)
                if encoding != encoding_for(encoding, joined):
                    raise InputError(f"{key}: NF4 needs a width that 8 divides. Use the unquantized model.")
            self.encodings[module] = encoding
            parts = matrix_fields(encoding, rows, joined.inputs, self.dtype, nested)
            fields |= {f"{module}.{part}": field for part, field in parts.items()}
        return fields

    def _read_matrix(self, stored: dict[str, Tensor], name: str, module: str, device: torch.device) -> None:
        joined, encoding = self.products[name], self.encodings[module]
        key = self._key(joined, module)
        if encoding == "none":
            stored[f"{module}.dense"].copy_(joined.as_matrix(self.checkpoint.read(key).to(device)))
            return
        weight: Nf4 | Int8 | fp8.Fp8
        if self.decoding.already_quantized:
            weight = self.checkpoint.read_quantized(key)
        else:
            weight = ENCODERS[encoding](joined.as_matrix(self.checkpoint.read(key).to(device, self.dtype)))
        for part, tensor in weight._asdict().items():
            if tensor is not None:
                stored[f"{module}.{part}"].copy_(tensor.flatten())

    def _matrices(self, stored: dict[str, Tensor], hold: bool) -> dict[str, Tensor]:
        if self.decoding.scratch.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return self._decode(stored, self._room(is_own=False))  # a graph needs addresses that last
        matrices = self.held or self._decode(stored, self._room(is_own=hold))
        self.held = matrices if hold else {}
        return matrices

    def _room(self, is_own: bool) -> dict[str, Tensor]:
        scratch, layout = self.decoding.scratch, self.decoded_layout
        if is_own:
            # One block: apart, the matrices would leave gaps in the allocator that activations do not fit.
            return layout.views(torch.empty(layout.bytes, dtype=torch.uint8, device=scratch.device))
        return {name: scratch.get(name, shape) for name, shape in self.shapes.items()}

    def _decode(self, stored: dict[str, Tensor], matrices: dict[str, Tensor]) -> dict[str, Tensor]:
        for name, joined in self.products.items():
            for module, rows in joined.row_ranges().items():
                out = matrices[name][rows, : joined.inputs]
                if self.encodings[module] == "none":
                    out.copy_(stored[f"{module}.dense"])
                else:
                    kind = Nf4 if self.encodings[module] == "nf4" else Int8
                    parts = {part: stored[key] for part in kind._fields if (key := f"{module}.{part}") in stored}
                    self.decoding.kernels.quant.decode(kind(**parts), out)
        return matrices


class Fp8Layer(DenseLayer):
    """The products read these as they are stored."""

    def _matrix_fields(self, name: str, joined: LinearSpec) -> dict[str, Field]:
        if encoding_for("fp8", joined) == "none":
            return super()._matrix_fields(name, joined)
        return {name: (self.shapes[name], fp8.FP8), f"{name}:peaks": ((joined.rows,), torch.float32)}

    def _read_matrix(self, stored: dict[str, Tensor], name: str, module: str, device: torch.device) -> None:
        if stored[name].dtype != fp8.FP8:
            return super()._read_matrix(stored, name, module, device)
        joined, rows = self.products[name], self.products[name].row_ranges()[module]
        matrix = self.checkpoint.read(self._key(joined, module)).to(device, self.dtype)
        stored[name][rows], stored[f"{name}:peaks"][rows] = to_fp8(matrix)


def encoding_for(quantize: str, joined: LinearSpec) -> str:
    """A matrix that the format's kernels cannot take stays dense."""
    unfit = {
        "nf4": joined.inputs % ROW_MULTIPLE or joined.inputs * max(joined.outputs.values()) >= 1 << 31,
        "fp8": joined.inputs % fp8.MULTIPLE or joined.rows % fp8.MULTIPLE,
    }
    return "none" if unfit.get(quantize) else quantize


def to_nf4(matrix: Tensor) -> Nf4:
    """With double quantization, as QLoRA does it."""
    quantize_4bit = import_bitsandbytes().functional.quantize_4bit
    packed, state = quantize_4bit(matrix.contiguous(), blocksize=NF4_BLOCK, compress_statistics=True, quant_type="nf4")
    return Nf4(packed.flatten(), state.code, state.absmax, state.state2.code, state.state2.absmax, state.offset.view(1))


def to_int8(matrix: Tensor) -> Int8:
    """bitsandbytes' own function takes only fp16, which not every weight survives."""
    weight = Int8(matrix.new_empty(matrix.shape, dtype=torch.int8), matrix.new_empty(len(matrix), dtype=torch.float32))
    step = max(_VALUES_AT_A_TIME // matrix.shape[1], 1)
    for rows, values, peaks in zip(*(each.split(step) for each in (matrix, *weight)), strict=True):
        peaks.copy_(rows.abs().amax(1))
        values.copy_((rows * (127 / peaks.clamp(min=1e-30))[:, None]).round_())
    return weight


def to_fp8(matrix: Tensor) -> fp8.Fp8:
    runs = [fp8.TorchFp8().round_rows(rows) for rows in matrix.split(max(_VALUES_AT_A_TIME // matrix.shape[1], 1))]
    return fp8.Fp8(*map(torch.cat, zip(*runs, strict=True)))


ENCODERS: dict[str, Callable[[Tensor], Nf4 | Int8 | fp8.Fp8]] = {"nf4": to_nf4, "int8": to_int8, "fp8": to_fp8}


def matrix_fields(encoding: str, rows: int, inputs: int, dtype: torch.dtype, nested: bool) -> dict[str, Field]:
    if encoding == "none":
        return {"dense": ((rows, inputs), dtype)}
    if encoding in ("int8", "fp8"):
        return {"values": ((rows * inputs,), torch.int8), "peaks": ((rows,), torch.float32)}
    blocks = -(-rows * inputs // NF4_BLOCK)
    fields: dict[str, Field] = {
        "packed": ((rows * inputs // 2,), torch.uint8),
        "code": ((16,), torch.float32),
        "scales": ((blocks,), torch.uint8 if nested else torch.float32),
    }
    if nested:
        sizes = {"scale_code": 256, "scale_scales": -(-blocks // SCALE_BLOCK), "offset": 1}
        fields |= {part: ((count,), torch.float32) for part, count in sizes.items()}
    return fields
