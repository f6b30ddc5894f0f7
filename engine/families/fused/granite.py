"""Granite 3: constant multipliers on the embeddings, the attention scores, each branch and the logits."""

from typing import Any

from engine.families import parts
from engine.families.family import Ends, Family, NormClass
from engine.layers.layer_spec import LayerSpec
from engine.layers.part import PartSpec

FIELDS_BESIDE_MLP = (
    "attention_bias",
    "attention_multiplier",
    "embedding_multiplier",
    "residual_multiplier",
    "logits_scaling",
)


def layer_with(config: Any, number: int, feed_forward: PartSpec) -> LayerSpec:
    attention = parts.attention(
        config, number, score_scale=config.attention_multiplier, **parts.attention_biases(config)
    )
    return parts.pre_norm_layer(config, attention, feed_forward, scale=config.residual_multiplier)


def _layer(config: Any, number: int) -> LayerSpec:
    return layer_with(config, number, parts.mlp(config, bias=config.mlp_bias))


def _ends(config: Any) -> Ends:
    return Ends(embedding_scale=config.embedding_multiplier, logit_scale=1 / config.logits_scaling)


FAMILY = Family(
    model_type="granite",
    layer=_layer,
    ends=_ends,
    config_fields=(*FIELDS_BESIDE_MLP, "mlp_bias"),
    norm_classes=(NormClass("GraniteRMSNorm"),),
    mlp_classes=("GraniteMLP",),
)
