"""OLMo 3: norms come after the parts and not before them, and those of q and k span all heads."""

from typing import Any

from engine.families import parts
from engine.families.family import Family, NormClass
from engine.layers.attention import QkNorms
from engine.layers.branches.branch import BranchSpec
from engine.layers.layer_spec import LayerSpec
from engine.weights.spec import NormSpec


def _layer(config: Any, number: int) -> LayerSpec:
    head_dim = parts.head_dim(config)
    qk_norms = QkNorms(
        NormSpec("self_attn.q_norm", config.num_attention_heads * head_dim, config.rms_norm_eps),
        NormSpec("self_attn.k_norm", config.num_key_value_heads * head_dim, config.rms_norm_eps),
    )
    window = parts.window_by_layer_type(config, number)
    attention = parts.attention(config, number, window=window, qk_norms=qk_norms, **parts.attention_biases(config))
    return LayerSpec(
        (
            BranchSpec(attention, norm_after=parts.norm(config, "post_attention_layernorm")),
            BranchSpec(parts.mlp(config), norm_after=parts.norm(config, "post_feedforward_layernorm")),
        )
    )


FAMILY = Family(
    model_type="olmo3",
    layer=_layer,
    config_fields=("attention_bias", "sliding_window", "layer_types"),
    norm_classes=(NormClass("Olmo3RMSNorm", keeps_input_dtype=True),),
    mlp_classes=("Olmo3MLP",),
)
