"""The formats in which a frozen matrix is stored. NF4 and int8 are laid out as bitsandbytes does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from engine.errors import InputError
from engine.kernels import fp8
from engine.kernels.quant import (
    FALLBACK_VALUES,
    NF4_BLOCK,
    ROW_MULTIPLE,
    SCALE_BLOCK,
    Int8,
    Nf4,
    TorchQuant,
    TritonQuant,
)
from engine.weights.base import BaseWeights
from engine.weights.bnb import import_bitsandbytes
from engine.weights.spec import LinearSpec
from engine.weights.unit import Field

_VALUES_AT_A_TIME = 1 << 24  # that are converted to fp32

Quant = TorchQuant | TritonQuant


class StorageFormat(ABC):
    name: str  # as the key `quantize` has it
    label: str  # in messages
    needs_decoding = False  # before a matmul can read it
    has_own_matmul = False  # so LoRA cannot fold into it, and it cannot add to its output in place
    matmul_speedup = 1.0  # over 16 bits
    kernel_names: frozenset[str] = frozenset()

    def takes(self, linear: LinearSpec) -> bool:
        """A matrix that the format's kernels cannot take stays dense."""
        return True

    @abstractmethod
    def fields(self, rows: int, columns: int, dtype: torch.dtype) -> dict[str, Field]:
        """The tensors that hold one matrix. Their bytes are what it costs."""

    @abstractmethod
    def encode(self, matrix: Tensor) -> Mapping[str, Tensor]:
        """Returns a tensor for each field."""

    @abstractmethod
    def decode(self, stored: Mapping[str, Tensor], out: Tensor, kernel: Quant) -> None: ...

    def decoding_bytes(self, linear: LinearSpec, in_triton: frozenset[str]) -> int:
        """The temporaries of `decode`."""
        return 0

    def matmul_bytes(self, linear: LinearSpec, tokens: int, in_triton: frozenset[str]) -> int:
        """The temporaries of a matmul with this weight."""
        return 0


class Dense(StorageFormat):
    name = "none"
    label = "unquantized"

    def fields(self, rows: int, columns: int, dtype: torch.dtype) -> dict[str, Field]:
        return {"values": ((rows, columns), dtype)}

    def encode(self, matrix: Tensor) -> Mapping[str, Tensor]:
        return {"values": matrix}

    def decode(self, stored: Mapping[str, Tensor], out: Tensor, kernel: Quant) -> None:
        out.copy_(stored["values"])


class _Decoded(StorageFormat):
    needs_decoding = True
    kernel_names = frozenset({"quant"})

    def decoding_bytes(self, linear: LinearSpec, in_triton: frozenset[str]) -> int:
        # The PyTorch fallback holds indices and fp32 values, of two chunks at the moment when the next one is made.
        return 0 if "quant" in in_triton else 14 * min(linear.largest_matrix, FALLBACK_VALUES)


class Nf4Format(_Decoded):
    name = "nf4"
    label = "NF4"

    def __init__(self, double_quantized: bool = True) -> None:
        """With double quantization, as in QLoRA, the blocks' scales are quantized too."""
        self.double_quantized = double_quantized

    def takes(self, linear: LinearSpec) -> bool:
        return linear.inputs % ROW_MULTIPLE == 0 and linear.largest_matrix < 1 << 31

    def fields(self, rows: int, columns: int, dtype: torch.dtype) -> dict[str, Field]:
        blocks = -(-rows * columns // NF4_BLOCK)
        values: dict[str, Field] = {"packed": ((rows * columns // 2,), torch.uint8), "code": ((16,), torch.float32)}
        if not self.double_quantized:
            return values | {"scales": ((blocks,), torch.float32)}
        return values | {
            "scales": ((blocks,), torch.uint8),
            "scale_code": ((256,), torch.float32),
            "scale_scales": ((-(-blocks // SCALE_BLOCK),), torch.float32),
            "offset": ((1,), torch.float32),
        }

    def encode(self, matrix: Tensor) -> Mapping[str, Tensor]:
        return tensors_of(to_nf4(matrix))

    def decode(self, stored: Mapping[str, Tensor], out: Tensor, kernel: Quant) -> None:
        kernel.decode(Nf4(**stored), out)


class Int8Format(_Decoded):
    name = "int8"
    label = "int8"

    def fields(self, rows: int, columns: int, dtype: torch.dtype) -> dict[str, Field]:
        return {"values": ((rows * columns,), torch.int8), "peaks": ((rows,), torch.float32)}

    def encode(self, matrix: Tensor) -> Mapping[str, Tensor]:
        return tensors_of(to_int8(matrix))

    def decode(self, stored: Mapping[str, Tensor], out: Tensor, kernel: Quant) -> None:
        kernel.decode(Int8(**stored), out)


class Fp8Format(StorageFormat):
    name = "fp8"
    label = "FP8"
    has_own_matmul = True
    matmul_speedup = 1.4  # measured on an H100, with the passes that round and rescale
    kernel_names = frozenset({"fp8"})

    def takes(self, linear: LinearSpec) -> bool:
        return linear.inputs % fp8.MULTIPLE == 0 and linear.rows % fp8.MULTIPLE == 0

    def fields(self, rows: int, columns: int, dtype: torch.dtype) -> dict[str, Field]:
        return {"values": ((rows, columns), fp8.FP8), "peaks": ((rows,), torch.float32)}

    def encode(self, matrix: Tensor) -> Mapping[str, Tensor]:
        return tensors_of(to_fp8(matrix))

    def decode(self, stored: Mapping[str, Tensor], out: Tensor, kernel: Quant) -> None:
        out.copy_(fp8.decode_fp8(fp8.Fp8(**stored)))

    def matmul_bytes(self, linear: LinearSpec, tokens: int, in_triton: frozenset[str]) -> int:
        """The other operand in FP8, which the fallback makes by way of fp32; and backward's transposed weight."""
        bytes_per_value = 1 if "fp8" in in_triton else 9
        return tokens * max(linear.rows, linear.inputs) * bytes_per_value + linear.rows * linear.inputs


DENSE = Dense()
FORMATS: dict[str, StorageFormat] = {each.name: each for each in (DENSE, Nf4Format(), Int8Format(), Fp8Format())}

# The format of one matrix, by its parameter's name.
FormatOf = Callable[[str, LinearSpec], StorageFormat]


def format_when_quantizing(quantize: str, name: str, linear: LinearSpec) -> StorageFormat:
    return FORMATS[quantize] if FORMATS[quantize].takes(linear) and not linear.is_bare else DENSE


def format_in_files(base: BaseWeights, name: str, linear: LinearSpec) -> StorageFormat:
    """A checkpoint that is already quantized is taken as it is, including the matrices that it left dense."""
    encoding = base.encoding(name)
    if not FORMATS[encoding].takes(linear):
        raise InputError(f"{name}: NF4 needs a width that {ROW_MULTIPLE} divides. Use the unquantized model.")
    return Nf4Format(base.is_double_quantized(name)) if encoding == "nf4" else FORMATS[encoding]


def format_in_config(quantize: str, config: Mapping[str, Any], name: str, linear: LinearSpec) -> StorageFormat:
    """What such a checkpoint's `quantization_config` implies, for a plan that is made without its weight files."""
    is_skipped = any(f".{module}." in f".{name}" for module in config.get("llm_int8_skip_modules") or ())
    if is_skipped or linear.experts or not FORMATS[quantize].takes(linear):
        return DENSE
    return Nf4Format(bool(config.get("bnb_4bit_use_double_quant"))) if quantize == "nf4" else FORMATS[quantize]


def tensors_of(weight: Nf4 | Int8 | fp8.Fp8) -> dict[str, Tensor]:
    return {field: tensor for field, tensor in weight._asdict().items() if tensor is not None}


def to_nf4(matrix: Tensor) -> Nf4:
    quantize_4bit = import_bitsandbytes().functional.quantize_4bit
    packed, state = quantize_4bit(matrix.contiguous(), blocksize=NF4_BLOCK, compress_statistics=True, quant_type="nf4")
    return Nf4(packed.flatten(), state.code, state.absmax, state.state2.code, state.state2.absmax, state.offset.view(1))


def to_int8(matrix: Tensor) -> Int8:
    """bitsandbytes' own function takes only fp16, which not every weight survives."""
    weight = Int8(matrix.new_empty(matrix.shape, dtype=torch.int8), matrix.new_empty(len(matrix), dtype=torch.float32))
    step = _rows_at_a_time(matrix)
    for rows, values, peaks in zip(
        matrix.split(step), weight.values.split(step), weight.peaks.split(step), strict=True
    ):
        peaks.copy_(rows.abs().amax(1))
        values.copy_((rows * (127 / peaks.clamp(min=1e-30))[:, None]).round_())
    return weight


def to_fp8(matrix: Tensor) -> fp8.Fp8:
    chunks = [fp8.TorchFp8().round_rows(rows) for rows in matrix.split(_rows_at_a_time(matrix))]
    return fp8.Fp8(torch.cat([chunk.values for chunk in chunks]), torch.cat([chunk.peaks for chunk in chunks]))


def _rows_at_a_time(matrix: Tensor) -> int:
    return max(_VALUES_AT_A_TIME // matrix.shape[1], 1)
