"""Gemma 2: as Gemma, with norms after the parts too, a window in some layers, and soft caps on scores and logits."""

from typing import Any

from engine.families import parts
from engine.families.family import Architecture, Family, NormClass
from engine.layers.branch import BranchSpec
from engine.layers.layer import LayerSpec

SHARED_FIELDS = (
    "attention_bias",
    "hidden_activation",
    "sliding_window",
    "layer_types",
    "query_pre_attn_scalar",
    "final_logit_softcapping",
)


def compose_with(config: Any, **attention_differences: Any) -> Architecture:
    """What Gemma 2 and 3 share."""
    return Architecture(
        tuple(_layer(config, number, attention_differences) for number in range(config.num_hidden_layers)),
        parts.final_norm(config, adds_one=True),
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
    )


def _layer(config: Any, number: int, attention_differences: dict[str, Any]) -> LayerSpec:
    attention = parts.attention(
        config,
        number,
        window=parts.window_by_layer_type(config, number),
        score_scale=(config.query_pre_attn_scalar or parts.head_dim(config)) ** -0.5,
        **parts.attention_biases(config),
        **attention_differences,
    )
    return LayerSpec(
        (
            BranchSpec(
                attention,
                norm_before=parts.norm(config, "input_layernorm", adds_one=True),
                norm_after=parts.norm(config, "post_attention_layernorm", adds_one=True),
            ),
            BranchSpec(
                parts.mlp(config, activation_field="hidden_activation"),
                norm_before=parts.norm(config, "pre_feedforward_layernorm", adds_one=True),
                norm_after=parts.norm(config, "post_feedforward_layernorm", adds_one=True),
            ),
        )
    )


def _compose(config: Any) -> Architecture:
    return compose_with(config, score_cap=config.attn_logit_softcapping)


FAMILY = Family(
    model_type="gemma2",
    compose=_compose,
    config_fields=(*SHARED_FIELDS, "attn_logit_softcapping"),
    norm_classes=(NormClass("Gemma2RMSNorm", adds_one=True, eps_attribute="eps", keeps_input_dtype=True),),
    mlp_classes=("Gemma2MLP",),
)
