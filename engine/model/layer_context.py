"""What a model's layers are built with on one GPU."""

import functools

import torch

from engine.errors import InputError
from engine.hardware.profile import GpuProfile
from engine.layers.context import LayerContext
from engine.model.definition import ModelDefinition
from engine.weights.base import BaseWeights
from engine.weights.format_choice import FormatOf, format_in_config, format_in_files, format_when_quantizing
from engine.weights.formats import FORMATS
from engine.weights.prequantized.config import quantization_of
from engine.weights.store import Storage


def layer_context(
    definition: ModelDefinition,
    gpu: GpuProfile,
    kernel_setting: str,
    dtype: torch.dtype,
    base: BaseWeights | None = None,
) -> LayerContext:
    """A plan is made without `base`, the weight files."""
    return LayerContext(
        gpu=gpu,
        kernel_setting=kernel_setting,
        storage=Storage(FORMATS[definition.quantize], format_of(definition, base), dtype, definition.already_quantized),
        stream_dtype=definition.spec.stream_dtype(dtype),
        lora=definition.lora,
        adapted=frozenset(definition.modules),
    )


def format_of(definition: ModelDefinition, base: BaseWeights | None) -> FormatOf:
    if not definition.already_quantized:
        return functools.partial(format_when_quantizing, definition.quantize, fp8_min_size=definition.fp8_min_size)
    if definition.quantize == "mxfp4" and definition.spec.why_generic:
        raise InputError(
            f"model {definition.source.name} is stored in MXFP4, which only the fused layers read, and it takes the "
            f"generic path: {definition.spec.why_generic}. Use its 16-bit version."
        )
    if base is not None:
        return functools.partial(format_in_files, base)
    quantization = quantization_of(definition.config)
    return functools.partial(format_in_config, definition.quantize, quantization, definition.quantized_parameters)
