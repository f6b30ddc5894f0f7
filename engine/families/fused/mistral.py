"""Mistral, and the text model of Mistral Small 3: a sliding window in every layer, or in none."""

from typing import Any

from engine.families import parts
from engine.families.family import Family, NormClass
from engine.layers.layer_spec import LayerSpec


def _layer(config: Any, number: int) -> LayerSpec:
    attention = parts.attention(config, number, window=config.sliding_window)
    return parts.pre_norm_layer(config, attention, parts.mlp(config))


FAMILY = Family(
    model_type="mistral",
    layer=_layer,
    config_fields=("sliding_window",),
    norm_classes=(NormClass("MistralRMSNorm"),),
    mlp_classes=("MistralMLP",),
)
