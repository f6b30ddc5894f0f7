"""The matrices that a checkpoint holds quantized. Each has further keys beside its own, for its scales and settings."""

import json
import math
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from torch import Tensor

from engine.errors import InputError
from engine.kernels.launch import cdiv
from engine.kernels.quant import MXFP4_BLOCK, NF4_BLOCK, SCALE_BLOCK, BlockFp8, Int8, Mxfp4, Nf4, Quantized, TorchQuant
from engine.weights.files import TensorFile, read_tensors
from engine.weights.prequantized.config import fp8_block, quantization_in

# bitsandbytes stores an NF4 weight's shape and block sizes as JSON, in a tensor with this suffix.
_NF4_STATE = ".quant_state.bitsandbytes__nf4"
_NF4_SUFFIXES = (_NF4_STATE, ".quant_map", ".absmax", ".nested_quant_map", ".nested_absmax")
# Either multiplies the weights, whatever its name suggests.
_FP8_SCALES = ("_scale_inv", "_scale")
_REMEDY = "Use the model's 16-bit version."


class QuantizedKeys:
    """Methods take the checkpoint's keys. For an MXFP4 stack, that is its key without the suffix `_blocks`."""

    def __init__(self, folder: Path, files: Mapping[str, TensorFile]) -> None:
        self._folder = folder
        self._files = files
        self.encodings: dict[str, str] = {}  # the name of each matrix's format
        for key, file in files.items():
            if key + _NF4_STATE in files:
                self.encodings[key] = "nf4"
            elif key.endswith("weight") and _sibling(key, "SCB") in files:
                self.encodings[key] = "int8"
            elif key in file.in_fp8 or _has_fp8_scales(key, files):
                self.encodings[key] = "block_fp8"
            elif key.endswith("_blocks") and key.removesuffix("_blocks") + "_scales" in files:
                self.encodings[key.removesuffix("_blocks")] = "mxfp4"
        self._block = fp8_block(quantization_in(folder)) if "block_fp8" in self.encodings.values() else None

    def __contains__(self, key: str) -> bool:
        return key in self.encodings

    def stored_keys(self, key: str) -> list[str]:
        """All keys that belong to the matrix, including those of scales for its input."""
        for_input = (_sibling(key, "activation_scale"), _sibling(key, "input_scale"), f"{key}_activation_scale")
        possible = {
            "nf4": [key + suffix for suffix in _NF4_SUFFIXES],
            "int8": [_sibling(key, "SCB"), _sibling(key, "weight_format")],
            "block_fp8": [*(key + suffix for suffix in _FP8_SCALES), *for_input],
            "mxfp4": [f"{key}_blocks", f"{key}_scales"],
        }
        return [each for each in (key, *possible[self.encodings[key]]) if each in self._files]

    def is_double_quantized(self, key: str) -> bool:
        return key + ".nested_absmax" in self._files

    def shapes(self, keys: list[str]) -> list[tuple[int, ...]]:
        """The shapes of the parameters that these keys decode to."""
        states = read_tensors(self._files, [key + _NF4_STATE for key in keys if self.encodings[key] == "nf4"])
        return [self._shape(key, states) for key in keys]

    def block_of(self, key: str) -> tuple[int, int]:
        """The rows and columns of an FP8 matrix that share a scale."""
        *experts, rows, columns = self._stored_shape(key)
        scales = self._stored_shape(self._fp8_scales(key))
        down, across = (*scales[len(experts) :], 1, 1)[:2]
        # Without blocks, a stack may still have a scale for each of an expert's two halves.
        in_config = self._block or (cdiv(rows, 2) if experts else rows, columns)
        block_rows = _block_size(rows, down, in_config[0])
        block_columns = _block_size(columns, across, in_config[1])
        if not block_rows or not block_columns or math.prod(scales) != math.prod(experts) * down * across:
            raise InputError(
                f"{self._folder}: the scales of {key} are {list(scales)}, which does not fit its shape and the size "
                "of a block in config.json. Use the config that belongs to these weights."
            )
        return block_rows, block_columns

    def read(self, keys: list[str]) -> list[Quantized]:
        """A stack's experts lie one above the other in its matrix."""
        tensors = read_tensors(self._files, [each for key in keys for each in self.stored_keys(key)])
        try:
            return [self._assemble(key, tensors) for key in keys]
        except KeyError as missing:
            raise InputError(
                f"{self._folder}: the weights lack {missing.args[0]}. Copy or download the whole model again."
            ) from None

    def decode(self, keys: list[str], dtype: torch.dtype) -> dict[str, Tensor]:
        """Dequantize these tensors into the layout of transformers' unquantized modules."""
        decoded = {}
        for key, shape, weight in zip(keys, self.shapes(keys), self.read(keys), strict=True):
            decoded[key] = torch.empty(shape, dtype=dtype, device="cpu")
            matrices = decoded[key].view(-1, *shape[-2:])
            for expert, matrix in enumerate(matrices.mT if isinstance(weight, Mxfp4) else matrices):
                TorchQuant().decode(weight, matrix, expert * len(matrix))
        return decoded

    def _shape(self, key: str, states: Mapping[str, Tensor]) -> tuple[int, ...]:
        if self.encodings[key] == "mxfp4":
            return self._mxfp4_shape(key)
        if self.encodings[key] != "nf4":
            return self._stored_shape(key)
        state = _parse_state(states[key + _NF4_STATE])
        if state["blocksize"] != NF4_BLOCK or state.get("nested_blocksize", SCALE_BLOCK) != SCALE_BLOCK:
            raise InputError(f"{self._folder}: {key} is not in blocks of {NF4_BLOCK}. Use the unquantized model.")
        return tuple(state["shape"])

    def _mxfp4_shape(self, key: str) -> tuple[int, ...]:
        """Its blocks are `[experts, outputs, inputs / 32, 16]`, and the parameter is `[experts, inputs, outputs]`."""
        scales = self._stored_shape(f"{key}_scales")
        if len(scales) != 3 or self._stored_shape(f"{key}_blocks") != (*scales, MXFP4_BLOCK // 2):
            raise InputError(f"{self._folder}: {key} is not a stack of experts in blocks of {MXFP4_BLOCK}. {_REMEDY}")
        experts, outputs, blocks = scales
        return experts, blocks * MXFP4_BLOCK, outputs

    def _assemble(self, key: str, tensors: Mapping[str, Tensor]) -> Quantized:
        encoding = self.encodings[key]
        if encoding == "int8":
            return Int8(tensors[key], tensors[_sibling(key, "SCB")])
        if encoding == "mxfp4":
            return Mxfp4(_as_bytes(tensors[f"{key}_blocks"]), _as_bytes(tensors[f"{key}_scales"]))
        if encoding == "block_fp8":
            return self._assemble_fp8(key, tensors[key], tensors[self._fp8_scales(key)])
        weight = Nf4(tensors[key].flatten().view(torch.uint8), tensors[key + ".quant_map"], tensors[key + ".absmax"])
        if not self.is_double_quantized(key):
            return weight
        return weight._replace(
            scale_code=tensors[key + ".nested_quant_map"],
            scale_scales=tensors[key + ".nested_absmax"],
            offset=torch.tensor([_parse_state(tensors[key + _NF4_STATE])["nested_offset"]], device="cpu"),
        )

    def _assemble_fp8(self, key: str, values: Tensor, scales: Tensor) -> BlockFp8:
        if values.dtype != torch.float8_e4m3fn:
            raise InputError(
                f"{self._folder}: {key} has scales and is in {values.dtype}, but only e4m3fn is read. {_REMEDY}"
            )
        if scales.dtype == torch.uint8:
            scales = (scales.float() - 127).exp2()  # they are stored as exponents
        rows, columns = values.shape[-2:]
        block_rows, block_columns = self.block_of(key)
        scales = scales.float().view(-1, cdiv(rows, block_rows), cdiv(columns, block_columns))
        # Blocks are made short enough to divide the rows, so that several matrices can be concatenated.
        lower = math.gcd(rows, block_rows)
        scales = scales.repeat_interleave(block_rows // lower, dim=1)[:, : rows // lower]
        return BlockFp8(values.view(torch.uint8).flatten(0, -2), scales.flatten(0, 1), (lower, block_columns))

    def _fp8_scales(self, key: str) -> str:
        for suffix in _FP8_SCALES:
            if key + suffix in self._files:
                return key + suffix
        raise InputError(f"{self._folder}: {key} is in FP8, but the weights lack {key}{_FP8_SCALES[0]}. {_REMEDY}")

    def _stored_shape(self, key: str) -> tuple[int, ...]:
        return self._files[key].shapes[key]


def keys_with_scales(keys: Collection[str]) -> list[str]:
    """The quantized matrices, as far as their keys alone show them. An index lists those before any download."""
    found = []
    for key in keys:
        if key + _NF4_STATE in keys or _sibling(key, "SCB") in keys or _has_fp8_scales(key, keys):
            found.append(key)
        elif key.endswith("_blocks"):
            found.append(key.removesuffix("_blocks"))
    return found


def _has_fp8_scales(key: str, keys: Collection[str]) -> bool:
    """An unquantized model may have a parameter whose name is another's with `_scale`, but no such weight."""
    return f"{key}_scale_inv" in keys or (key.endswith(("weight", "proj")) and f"{key}_scale" in keys)


def _sibling(key: str, name: str) -> str:
    """Another tensor of the module whose weight this is."""
    return key.removesuffix("weight") + name


def _as_bytes(tensor: Tensor) -> Tensor:
    """Saving a model in 16 bits may have converted them to numbers of that type."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor.to(torch.uint8)


def _parse_state(state: Tensor) -> dict:
    return json.loads(state.numpy().tobytes())


def _block_size(size: int, scales: int, in_config: int) -> int | None:
    """The block size along an axis that has this many scales, or None if they do not fit it."""
    if scales in (1, size):
        return size // scales
    return in_config if cdiv(size, in_config) == scales else None
