"""Ministral 8B: a sliding window in some layers."""

from typing import Any

from engine.families import parts
from engine.families.family import Family, NormClass
from engine.layers.layer_spec import LayerSpec


def _layer(config: Any, number: int) -> LayerSpec:
    attention = parts.attention(config, number, window=parts.window_by_layer_type(config, number))
    return parts.pre_norm_layer(config, attention, parts.mlp(config))


FAMILY = Family(
    model_type="ministral",
    layer=_layer,
    config_fields=("sliding_window", "layer_types"),
    norm_classes=(NormClass("MinistralRMSNorm"),),
    mlp_classes=("MinistralMLP",),
)
