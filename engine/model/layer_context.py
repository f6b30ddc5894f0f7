"""What a model's layers are built with on one GPU."""

import functools

import torch

from engine.hardware.profile import GpuProfile
from engine.layers.context import LayerContext
from engine.model.definition import ModelDefinition
from engine.weights.base import BaseWeights
from engine.weights.formats import FORMATS, format_in_config, format_in_files, format_when_quantizing
from engine.weights.store import Storage


def layer_context(
    definition: ModelDefinition,
    gpu: GpuProfile,
    kernel_setting: str,
    dtype: torch.dtype,
    base: BaseWeights | None = None,
) -> LayerContext:
    """A plan is made without `base`, the weight files."""
    if not definition.already_quantized:
        format_of = functools.partial(format_when_quantizing, definition.quantize)
    elif base is None:
        format_of = functools.partial(format_in_config, definition.quantize, definition.config.quantization_config)
    else:
        format_of = functools.partial(format_in_files, base)
    return LayerContext(
        gpu=gpu,
        kernel_setting=kernel_setting,
        storage=Storage(FORMATS[definition.quantize], format_of, dtype),
        stream_dtype=definition.spec.stream_dtype(dtype),
        lora=definition.lora,
        adapted=frozenset(definition.modules),
    )
