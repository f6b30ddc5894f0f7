"""Gemma: norms multiply by 1 + weight, and embeddings by the square root of their width."""

from typing import Any

from engine.families import parts
from engine.families.family import Architecture, Family, NormClass
from engine.layers.layer import LayerSpec


def _layer(config: Any, number: int) -> LayerSpec:
    attention = parts.attention(config, number, **parts.attention_biases(config))
    return parts.pre_norm_layer(config, attention, parts.mlp(config), adds_one=True)


def _compose(config: Any) -> Architecture:
    layers = tuple(_layer(config, number) for number in range(config.num_hidden_layers))
    return Architecture(layers, parts.final_norm(config, adds_one=True), embedding_scale=config.hidden_size**0.5)


FAMILY = Family(
    model_type="gemma",
    compose=_compose,
    config_fields=("attention_bias",),
    norm_classes=(NormClass("GemmaRMSNorm", adds_one=True, eps_attribute="eps", keeps_input_dtype=True),),
    mlp_classes=("GemmaMLP",),
)
