"""Ministral 3: queries grow with their position, once that is beyond the length of pre-training."""

from typing import Any

from engine.families import parts
from engine.families.family import Family, NormClass
from engine.layers.attention import QueryScaling
from engine.layers.layer_spec import LayerSpec


def _layer(config: Any, number: int) -> LayerSpec:
    rope = config.rope_parameters
    scaling = None
    if beta := rope.get("llama_4_scaling_beta"):
        scaling = QueryScaling(beta, period=rope["original_max_position_embeddings"])
    attention = parts.attention(config, number, window=config.sliding_window, query_scaling=scaling)
    return parts.pre_norm_layer(config, attention, parts.mlp(config))


FAMILY = Family(
    model_type="ministral3",
    layer=_layer,
    config_fields=("sliding_window",),
    norm_classes=(NormClass("Ministral3RMSNorm"),),
    mlp_classes=("Ministral3MLP",),
)
