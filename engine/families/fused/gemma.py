"""Gemma: norms multiply by 1 + weight, and embeddings by the square root of their width."""

from typing import Any

from engine.families import parts
from engine.families.family import Ends, Family, NormClass
from engine.layers.layer_spec import LayerSpec


def _layer(config: Any, number: int) -> LayerSpec:
    attention = parts.attention(config, number, **parts.attention_biases(config))
    return parts.pre_norm_layer(config, attention, parts.mlp(config), adds_one=True)


def _ends(config: Any) -> Ends:
    return Ends(embedding_scale=config.hidden_size**0.5, final_norm_adds_one=True)


FAMILY = Family(
    model_type="gemma",
    layer=_layer,
    ends=_ends,
    config_fields=("attention_bias",),
    norm_classes=(NormClass("GemmaRMSNorm", adds_one=True, keeps_input_dtype=True),),
    mlp_classes=("GemmaMLP",),
)
