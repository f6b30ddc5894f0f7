"""Qwen2 and Qwen2.5: biases on q, k and v."""

from typing import Any

from engine.families import parts
from engine.families.family import Family, NormClass
from engine.layers.layer_spec import LayerSpec


def _layer(config: Any, number: int) -> LayerSpec:
    attention = parts.attention(config, number, window=parts.window_by_layer_type(config, number), qkv_bias=True)
    return parts.pre_norm_layer(config, attention, parts.mlp(config))


FAMILY = Family(
    model_type="qwen2",
    layer=_layer,
    config_fields=("sliding_window", "layer_types", "use_sliding_window", "max_window_layers"),
    norm_classes=(NormClass("Qwen2RMSNorm"), NormClass("Qwen2MoeRMSNorm")),
    mlp_classes=("Qwen2MLP",),
)
