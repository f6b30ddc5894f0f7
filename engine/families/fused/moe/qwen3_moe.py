"""Qwen3-MoE: Qwen3's attention, and experts in all layers or in some."""

from typing import Any

from engine.families import parts
from engine.families.family import Family, NormClass
from engine.layers.experts.part import ExpertsSpec
from engine.layers.layer_spec import LayerSpec
from engine.layers.part import PartSpec


def _feed_forward(config: Any, number: int) -> PartSpec:
    if number in config.mlp_only_layers or config.num_experts == 0 or (number + 1) % config.decoder_sparse_step:
        return parts.mlp(config)
    router = parts.router(config, config.num_experts, normalizes=config.norm_topk_prob)
    return ExpertsSpec(router, parts.routed_experts(config, router, config.moe_intermediate_size))


def _layer(config: Any, number: int) -> LayerSpec:
    attention = parts.attention(
        config,
        number,
        window=config.sliding_window,
        qk_norms=parts.head_norms(config),
        **parts.attention_biases(config),
    )
    return parts.pre_norm_layer(config, attention, _feed_forward(config, number))


FAMILY = Family(
    model_type="qwen3_moe",
    layer=_layer,
    config_fields=(
        *parts.ROUTER_FIELDS,
        "attention_bias",
        "decoder_sparse_step",
        "mlp_only_layers",
        "moe_intermediate_size",
        "norm_topk_prob",
        "num_experts",
        "num_local_experts",
        "sliding_window",
        "use_sliding_window",
    ),
    norm_classes=(NormClass("Qwen3MoeRMSNorm"),),
)
