"""Ministral 8B: a sliding window in some layers."""

from typing import Any

from engine.families import parts
from engine.families.family import Architecture, Family, NormClass
from engine.layers.layer import LayerSpec


def _layer(config: Any, number: int) -> LayerSpec:
    attention = parts.attention(config, number, window=parts.window_by_layer_type(config, number))
    return parts.pre_norm_layer(config, attention, parts.mlp(config))


def _compose(config: Any) -> Architecture:
    layers = tuple(_layer(config, number) for number in range(config.num_hidden_layers))
    return Architecture(layers, parts.final_norm(config))


FAMILY = Family(
    model_type="ministral",
    compose=_compose,
    config_fields=("sliding_window", "layer_types"),
    norm_classes=(NormClass("MinistralRMSNorm"),),
    mlp_classes=("MinistralMLP",),
)
