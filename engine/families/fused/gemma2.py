"""Gemma 2: as Gemma, with norms after the parts too, a window in some layers, and soft caps on scores and logits."""

from typing import Any

from engine.families import parts
from engine.families.family import Ends, Family, NormClass
from engine.layers.branches.branch import BranchSpec
from engine.layers.layer_spec import LayerSpec

SHARED_FIELDS = (
    "attention_bias",
    "hidden_activation",
    "sliding_window",
    "layer_types",
    "query_pre_attn_scalar",
    "final_logit_softcapping",
)


def ends(config: Any) -> Ends:
    return Ends(
        embedding_scale=config.hidden_size**0.5, final_norm_adds_one=True, logit_cap=config.final_logit_softcapping
    )


def layer_with(config: Any, number: int, **attention_differences: Any) -> LayerSpec:
    """What the layers of Gemma 2 and 3 share."""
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


def _layer(config: Any, number: int) -> LayerSpec:
    return layer_with(config, number, score_cap=config.attn_logit_softcapping)


FAMILY = Family(
    model_type="gemma2",
    layer=_layer,
    ends=ends,
    config_fields=(*SHARED_FIELDS, "attn_logit_softcapping"),
    norm_classes=(NormClass("Gemma2RMSNorm", adds_one=True, keeps_input_dtype=True),),
    mlp_classes=("Gemma2MLP",),
)
