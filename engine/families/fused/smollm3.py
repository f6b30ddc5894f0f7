"""SmolLM3: some layers have no RoPE."""

from dataclasses import replace
from typing import Any

from engine.families import parts
from engine.families.family import Family, NormClass
from engine.layers.layer_spec import LayerSpec


def _layer(config: Any, number: int) -> LayerSpec:
    window = parts.window_by_layer_type(config, number)
    attention = parts.attention(config, number, window=window, **parts.attention_biases(config))
    # Despite its name, the list has a 0 for each layer without RoPE.
    if not config.no_rope_layers[number]:
        attention = replace(attention, rope=None)
    return parts.pre_norm_layer(config, attention, parts.mlp(config, bias=config.mlp_bias))


FAMILY = Family(
    model_type="smollm3",
    layer=_layer,
    config_fields=(
        "attention_bias",
        "mlp_bias",
        "sliding_window",
        "use_sliding_window",
        "layer_types",
        "no_rope_layers",
        "no_rope_layer_interval",
    ),
    norm_classes=(NormClass("SmolLM3RMSNorm"),),
    mlp_classes=("SmolLM3MLP",),
)
