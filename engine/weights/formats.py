"""The formats in which a frozen matrix is stored. NF4 and int8 are laid out as bitsandbytes does.

A stack of experts is one matrix, in which they lie one above the other.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from engine.kernels.fp8.matmul import MULTIPLE as FP8_MULTIPLE
from engine.kernels.fp8.rounding import FP8, Fp8, decode_fp8, rounding_bytes
from engine.kernels.launch import cdiv
from engine.kernels.quant import (
    FALLBACK_VALUES,
    MXFP4_BLOCK,
    NF4_BLOCK,
    ROW_MULTIPLE,
    SCALE_BLOCK,
    BlockFp8,
    Int8,
    Mxfp4,
    Nf4,
    Quantized,
    TorchQuant,
    TritonQuant,
)
from engine.weights.quantizing import parts_to_nf4, tensors_of, to_fp8, to_int8, to_nf4, write_in_turn
from engine.weights.spec import LinearSpec, StackSpec
from engine.weights.unit import Field

Quant = TorchQuant | TritonQuant


class StorageFormat(ABC):
    name: str  # as the key `quantize` has it, unless only checkpoints come in this format
    label: str  # in messages
    needs_decoding = False  # before a matmul can read it
    has_own_matmul = False  # so LoRA cannot fold into it, and it cannot add to its output in place
    matmul_speedup = 1.0  # over 16 bits
    kernel_names: frozenset[str] = frozenset()

    def takes(self, linear: LinearSpec) -> bool:
        """A matrix that the format's kernels cannot take stays dense."""
        return True

    def for_stack(self, stack: StackSpec) -> "StorageFormat":
        """What experts are quantized to when the other matrices are quantized to this."""
        return self

    @abstractmethod
    def fields(self, rows: int, columns: int, dtype: torch.dtype) -> dict[str, Field]:
        """The tensors that hold one matrix. Their bytes are what it costs."""

    def encode(self, matrix: Tensor) -> Mapping[str, Tensor]:
        """Returns a tensor for each field."""
        raise NotImplementedError(f"Only checkpoints come in {self.label}.")

    def encode_parts(self, parts: Iterable[Tensor], stored: Mapping[str, Tensor]) -> None:
        """Fill the fields as `encode` would for the matrix in which these lie one above the other."""
        write_in_turn(map(self.encode, parts), stored)

    def encoding_bytes(self, part_values: int, values: int) -> int:
        """The temporary bytes of `encode_parts`, including the current part and the previous one."""
        return 18 * part_values

    def copy_parts(self, parts: Iterable[Quantized], stored: Mapping[str, Tensor]) -> None:
        """As `encode_parts`, for parts that a checkpoint has quantized."""
        write_in_turn(map(tensors_of, parts), stored)

    @abstractmethod
    def decode(self, stored: Mapping[str, Tensor], out: Tensor, kernel: Quant, first_row: int = 0) -> None: ...

    def decoding_bytes(self, values: int, in_triton: frozenset[str]) -> int:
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

    def decode(self, stored: Mapping[str, Tensor], out: Tensor, kernel: Quant, first_row: int = 0) -> None:
        out.copy_(stored["values"][first_row : first_row + len(out)])


class _Decoded(StorageFormat):
    needs_decoding = True
    kernel_names = frozenset({"quant"})

    def decoding_bytes(self, values: int, in_triton: frozenset[str]) -> int:
        # The PyTorch fallback holds two fp32 tensors of a chunk's size, and the scales.
        return 0 if "quant" in in_triton else 10 * min(values, FALLBACK_VALUES)


class Nf4Format(_Decoded):
    name = "nf4"
    label = "NF4"

    def __init__(self, double_quantized: bool = True) -> None:
        """With double quantization, as in QLoRA, the blocks' scales are quantized too."""
        self.double_quantized = double_quantized

    def takes(self, linear: LinearSpec) -> bool:
        return linear.inputs % ROW_MULTIPLE == 0 and linear.largest_matrix < 1 << 31

    def for_stack(self, stack: StackSpec) -> StorageFormat:
        return self if stack.stored_shape[-1] % ROW_MULTIPLE == 0 and stack.values < 1 << 34 else DENSE

    def fields(self, rows: int, columns: int, dtype: torch.dtype) -> dict[str, Field]:
        blocks = cdiv(rows * columns, NF4_BLOCK)
        values: dict[str, Field] = {"packed": ((rows * columns // 2,), torch.uint8), "code": ((16,), torch.float32)}
        if not self.double_quantized:
            return values | {"scales": ((blocks,), torch.float32)}
        return values | {
            "scales": ((blocks,), torch.uint8),
            "scale_code": ((256,), torch.float32),
            "scale_scales": ((cdiv(blocks, SCALE_BLOCK),), torch.float32),
            "offset": ((1,), torch.float32),
        }

    def encode(self, matrix: Tensor) -> Mapping[str, Tensor]:
        return tensors_of(to_nf4(matrix))

    def encode_parts(self, parts: Iterable[Tensor], stored: Mapping[str, Tensor]) -> None:
        parts_to_nf4(parts, stored)

    def encoding_bytes(self, part_values: int, values: int) -> int:
        return 10 * part_values + 6 * cdiv(values, NF4_BLOCK)

    def copy_parts(self, parts: Iterable[Quantized], stored: Mapping[str, Tensor]) -> None:
        if self.double_quantized:
            super().copy_parts(parts, stored)
            return

        def with_plain_scales(part: Quantized) -> dict[str, Tensor]:
            assert isinstance(part, Nf4)
            stored["code"].copy_(part.code)
            return {"packed": part.packed, "scales": part.scales_of(range(len(part.scales)))}

        write_in_turn(map(with_plain_scales, parts), stored)

    def decode(self, stored: Mapping[str, Tensor], out: Tensor, kernel: Quant, first_row: int = 0) -> None:
        kernel.decode(Nf4(**stored), out, first_row)


class Int8Format(_Decoded):
    name = "int8"
    label = "int8"

    def fields(self, rows: int, columns: int, dtype: torch.dtype) -> dict[str, Field]:
        return {"values": ((rows * columns,), torch.int8), "peaks": ((rows,), torch.float32)}

    def encode(self, matrix: Tensor) -> Mapping[str, Tensor]:
        return tensors_of(to_int8(matrix))

    def decode(self, stored: Mapping[str, Tensor], out: Tensor, kernel: Quant, first_row: int = 0) -> None:
        kernel.decode(Int8(**stored), out, first_row)


class BlockFp8Format(_Decoded):
    """Unlike `Fp8Format` it is decoded for a 16-bit matmul, so it runs on any GPU."""

    name = "block_fp8"
    label = "FP8"

    def __init__(self, block: tuple[int, int] = (128, 128)) -> None:
        """The rows and columns that share a scale."""
        self.block = block

    def fields(self, rows: int, columns: int, dtype: torch.dtype) -> dict[str, Field]:
        blocks = (cdiv(rows, self.block[0]), cdiv(columns, self.block[1]))
        return {"values": ((rows, columns), torch.uint8), "scales": (blocks, torch.float32)}

    def encode(self, matrix: Tensor) -> Mapping[str, Tensor]:
        assert self.block == (1, matrix.shape[1])
        values, peaks = to_fp8(matrix)
        return {"values": values.view(torch.uint8), "scales": peaks / torch.finfo(FP8).max}

    def decode(self, stored: Mapping[str, Tensor], out: Tensor, kernel: Quant, first_row: int = 0) -> None:
        kernel.decode(BlockFp8(stored["values"], stored["scales"], self.block), out, first_row)


class Mxfp4Format(_Decoded):
    name = "mxfp4"
    label = "MXFP4"

    def fields(self, rows: int, columns: int, dtype: torch.dtype) -> dict[str, Field]:
        values = rows * columns
        return {"packed": ((values // 2,), torch.uint8), "exponents": ((values // MXFP4_BLOCK,), torch.uint8)}

    def decode(self, stored: Mapping[str, Tensor], out: Tensor, kernel: Quant, first_row: int = 0) -> None:
        kernel.decode(Mxfp4(**stored), out, first_row)


class Fp8Format(StorageFormat):
    name = "fp8"
    label = "FP8"
    has_own_matmul = True
    matmul_speedup = 1.4  # measured on an H100, with the passes that round and rescale
    kernel_names = frozenset({"fp8"})

    def takes(self, linear: LinearSpec) -> bool:
        return linear.inputs % FP8_MULTIPLE == 0 and linear.rows % FP8_MULTIPLE == 0

    def for_stack(self, stack: StackSpec) -> StorageFormat:
        """The grouped matmul is in 16 bits."""
        return BlockFp8Format(block=(1, stack.stored_shape[-1]))

    def fields(self, rows: int, columns: int, dtype: torch.dtype) -> dict[str, Field]:
        return {"values": ((rows, columns), FP8), "peaks": ((rows,), torch.float32)}

    def encode(self, matrix: Tensor) -> Mapping[str, Tensor]:
        return tensors_of(to_fp8(matrix))

    def decode(self, stored: Mapping[str, Tensor], out: Tensor, kernel: Quant, first_row: int = 0) -> None:
        rows = slice(first_row, first_row + len(out))
        out.copy_(decode_fp8(Fp8(stored["values"][rows], stored["peaks"][rows])))

    def matmul_bytes(self, linear: LinearSpec, tokens: int, in_triton: frozenset[str]) -> int:
        """The other operand in FP8, and backward's transposed weight."""
        return rounding_bytes(in_triton, tokens, max(linear.rows, linear.inputs)) + linear.rows * linear.inputs


DENSE = Dense()
FORMATS: dict[str, StorageFormat] = {
    each.name: each for each in (DENSE, Nf4Format(), Int8Format(), Fp8Format(), BlockFp8Format(), Mxfp4Format())
}
