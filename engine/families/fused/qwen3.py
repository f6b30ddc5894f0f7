"""Qwen3: a norm on each head of q and k."""

from typing import Any

from engine.families import parts
from engine.families.family import Family, NormClass
from engine.layers.layer_spec import LayerSpec


def _layer(config: Any, number: int) -> LayerSpec:
    attention = parts.attention(
        config,
        number,
        window=parts.window_by_layer_type(config, number),
        qk_norms=parts.head_norms(config),
        **parts.attention_biases(config),
    )
    return parts.pre_norm_layer(config, attention, parts.mlp(config))


FAMILY = Family(
    model_type="qwen3",
    layer=_layer,
    config_fields=("attention_bias", "sliding_window", "layer_types", "use_sliding_window", "max_window_layers"),
    norm_classes=(NormClass("Qwen3RMSNorm"),),
    mlp_classes=("Qwen3MLP",),
)
