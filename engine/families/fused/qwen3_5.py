"""Qwen3.5: Gated DeltaNet in most layers, and gated attention in the others. Norms multiply by 1 + weight."""

from typing import Any

from engine.families import parts
from engine.families.family import Ends, Family, NormClass, NotFusable
from engine.kernels.deltanet.delta_rule import DeltaHeads
from engine.layers.attention import AttentionSpec
from engine.layers.deltanet import DeltaNetSpec
from engine.layers.layer_spec import LayerSpec
from engine.layers.part import PartSpec


def _attention(config: Any, number: int) -> AttentionSpec:
    return parts.attention(
        config,
        number,
        allows_partial_rope=True,
        is_gated=True,
        qk_norms=parts.head_norms(config, adds_one=True),
        **parts.attention_biases(config),
    )


def _deltanet(config: Any, number: int) -> DeltaNetSpec:
    if config.hidden_act not in ("silu", "swish"):
        raise NotFusable.because_of(config, "hidden_act")
    if config.linear_num_value_heads % config.linear_num_key_heads:
        raise NotFusable.because_of(config, "linear_num_key_heads")
    heads = DeltaHeads(
        keys=config.linear_num_key_heads,
        values=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
    )
    return DeltaNetSpec(
        hidden=config.hidden_size, heads=heads, taps=config.linear_conv_kernel_dim, norm_eps=config.rms_norm_eps
    )


_MIXERS = {"full_attention": _attention, "linear_attention": _deltanet}


def layer_with(config: Any, number: int, feed_forward: PartSpec) -> LayerSpec:
    if config.layer_types[number] not in _MIXERS:
        raise NotFusable.because_of(config, "layer_types")
    mixer = _MIXERS[config.layer_types[number]](config, number)
    return parts.pre_norm_layer(config, mixer, feed_forward, adds_one=True)


def _layer(config: Any, number: int) -> LayerSpec:
    return layer_with(config, number, parts.mlp(config))


FAMILY = Family(
    model_type="qwen3_5_text",
    layer=_layer,
    ends=lambda _: Ends(final_norm_adds_one=True),
    config_fields=(
        "attention_bias",
        "layer_types",
        "linear_conv_kernel_dim",
        "linear_key_head_dim",
        "linear_num_key_heads",
        "linear_num_value_heads",
        "linear_value_head_dim",
        "partial_rotary_factor",
    ),
    norm_classes=(NormClass("Qwen3_5RMSNorm", adds_one=True, keeps_input_dtype=True),),
    mlp_classes=("Qwen3_5MLP",),
)
