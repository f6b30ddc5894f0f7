"""Which format each matrix or stack of experts is held in: the one that the run asks for, or the checkpoint's own."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

from engine.errors import InputError
from engine.kernels.quant import NF4_BLOCK, ROW_MULTIPLE
from engine.weights.base import BaseWeights
from engine.weights.formats import DENSE, FORMATS, BlockFp8Format, Nf4Format, StorageFormat
from engine.weights.prequantized.config import ONLY_IN_CHECKPOINTS, fp8_block, is_left_dense
from engine.weights.spec import LinearSpec, StackSpec

# Its first argument is the parameter's full name.
FormatOf = Callable[[str, LinearSpec | StackSpec], StorageFormat]
# FP8 saves time in proportion to inputs x outputs, and quantizing the activations costs time in proportion to inputs +
# outputs. Below this ratio a matrix would not gain. The limit changes the base model, so it is saved with the adapter.
FP8_MIN_SIZE = 768


def is_too_small_for_fp8(linear: LinearSpec, min_size: int) -> bool:
    return linear.inputs * linear.rows < min_size * (linear.inputs + linear.rows)


def saved_fp8_min_size(metadata: Mapping[str, str]) -> int:
    """The limit that an adapter was trained with. An FP8 adapter that records none had every matrix in FP8."""
    if metadata.get("quantize") != "fp8":
        return FP8_MIN_SIZE
    saved = metadata.get("fp8_min_size", "0")
    if not saved.isdecimal() or len(saved) > 9:
        raise InputError(f"The adapter's file has {saved[:20]!r} as its fp8_min_size, so it is damaged. Restore it.")
    return int(saved)


def format_when_quantizing(
    quantize: str, name: str, spec: LinearSpec | StackSpec, fp8_min_size: int = FP8_MIN_SIZE
) -> StorageFormat:
    if isinstance(spec, StackSpec):
        return FORMATS[quantize].for_stack(spec)
    if quantize == "fp8" and is_too_small_for_fp8(spec, fp8_min_size):
        return DENSE
    return FORMATS[quantize] if FORMATS[quantize].takes(spec) and not spec.is_bare else DENSE


def format_in_files(base: BaseWeights, name: str, spec: LinearSpec | StackSpec) -> StorageFormat:
    """A checkpoint that is already quantized is taken as it is, including the matrices that it left dense."""
    encoding = base.encoding(name)
    keys = base.renaming.keys_of(name)
    if encoding != DENSE.name and name not in base.renaming.keys and not base.renaming.expert_keys(name):
        raise InputError(
            f"{base.folder}: {keys[0]} is quantized, and would have to be rearranged into {name}. "
            "Use the unquantized model."
        )
    if encoding == "nf4":
        return _nf4_in_files(base, name, spec, keys)
    if encoding != "block_fp8":
        return FORMATS[encoding]
    blocks = {base.quantized.block_of(key) for key in keys}
    if len(blocks) > 1:
        raise InputError(f"{base.folder}: the parts of {name} differ in their scales. Use the unquantized model.")
    block_rows, block_columns = blocks.pop()
    rows = base.shapes_of_keys(keys[:1])[0][-2]
    return BlockFp8Format((math.gcd(rows, block_rows), block_columns))


def format_in_config(
    quantize: str, config: Mapping[str, Any], quantized: Collection[str] | None, name: str, spec: LinearSpec | StackSpec
) -> StorageFormat:
    """What such a checkpoint's `quantization_config` implies, for a plan that is made without its weight files.

    `quantized` has the names of the quantized parameters, if the checkpoint's keys are known.
    """
    is_quantized = _is_quantized_by_config(quantize, config, name, spec) if quantized is None else name in quantized
    if not is_quantized:
        return DENSE
    if quantize == "block_fp8":
        return _fp8_in_config(config, spec)
    if quantize != "nf4":
        return FORMATS[quantize]
    if not _fits_nf4(spec):
        return DENSE
    return Nf4Format(bool(config.get("bnb_4bit_use_double_quant")) and not spec.experts)


def _is_quantized_by_config(quantize: str, config: Mapping[str, Any], name: str, spec: LinearSpec | StackSpec) -> bool:
    if is_left_dense(config, name) or (isinstance(spec, LinearSpec) and spec.is_bare):
        return False
    # bitsandbytes takes only linear modules, and MXFP4 only experts.
    return quantize in ONLY_IN_CHECKPOINTS if spec.experts else quantize != "mxfp4"


def _fits_nf4(spec: LinearSpec | StackSpec) -> bool:
    return FORMATS["nf4"].for_stack(spec) is not DENSE if isinstance(spec, StackSpec) else FORMATS["nf4"].takes(spec)


def _nf4_in_files(base: BaseWeights, name: str, spec: LinearSpec | StackSpec, keys: list[str]) -> StorageFormat:
    if not _fits_nf4(spec):
        raise InputError(f"{name}: NF4 needs a width that {ROW_MULTIPLE} divides. Use the unquantized model.")
    if len(keys) == 1:
        return Nf4Format(base.quantized.is_double_quantized(keys[0]))
    if math.prod(base.shapes_of_keys(keys[:1])[0]) % NF4_BLOCK:
        raise InputError(f"{name}: NF4 needs experts of a size that {NF4_BLOCK} divides. Use the unquantized model.")
    # Each expert's scales were quantized with an offset of their own, so they are held decoded.
    return Nf4Format(double_quantized=False)


def _fp8_in_config(config: Mapping[str, Any], spec: LinearSpec | StackSpec) -> StorageFormat:
    """Where the config leaves it open, this takes the smaller blocks."""
    if isinstance(spec, StackSpec):
        _, rows, columns = spec.stored_shape
    else:
        rows = math.gcd(*spec.outputs.values()) // max(spec.experts, 1)
        columns = spec.inputs
    block_rows, block_columns = fp8_block(config) or (1, columns)
    # An expert's two halves may be stored apart.
    part_rows = rows // 2 if spec.experts and rows % 2 == 0 else rows
    return BlockFp8Format((math.gcd(part_rows, block_rows), block_columns))
