"""Llama 2 and 3, and the many models that share their layers, such as SmolLM2."""

from typing import Any

from engine.families import parts
from engine.families.family import Family, NormClass
from engine.layers.layer_spec import LayerSpec


def _layer(config: Any, number: int) -> LayerSpec:
    attention = parts.attention(config, number, **parts.attention_biases(config))
    return parts.pre_norm_layer(config, attention, parts.mlp(config, bias=config.mlp_bias))


FAMILY = Family(
    model_type="llama",
    layer=_layer,
    config_fields=("attention_bias", "mlp_bias"),
    norm_classes=(NormClass("LlamaRMSNorm"),),
    mlp_classes=("LlamaMLP",),
)
