"""GLM-4 MoE: dense layers first, then experts that are chosen by corrected sigmoid scores, beside a shared one.

RoPE rotates only part of each head. The checkpoint's further layers, for multi-token prediction, are not read.
"""

from typing import Any

from engine.families import parts
from engine.families.family import Family, NormClass, NotFusable
from engine.layers.experts.part import ExpertsSpec
from engine.layers.experts.router import SigmoidScores
from engine.layers.experts.shared_expert import SharedExpertSpec
from engine.layers.layer_spec import LayerSpec
from engine.weights.spec import TensorSpec


def _scores(config: Any) -> SigmoidScores:
    in_group, left_over = divmod(config.n_routed_experts, config.n_group)
    if left_over or in_group < 2:
        raise NotFusable.because_of(config, "n_group")
    if config.topk_group * in_group < config.num_experts_per_tok:
        raise NotFusable.because_of(config, "topk_group")
    correction = TensorSpec("mlp.gate.e_score_correction_bias", (config.n_routed_experts,))
    return SigmoidScores(correction=correction, groups=config.n_group, active_groups=config.topk_group)


def _experts(config: Any) -> ExpertsSpec:
    if not config.n_shared_experts:
        raise NotFusable.because_of(config, "n_shared_experts")
    router = parts.router(
        config,
        config.n_routed_experts,
        sigmoid=_scores(config),
        normalizes=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
    )
    routed = parts.routed_experts(config, router, config.moe_intermediate_size)
    shared_width = config.n_shared_experts * config.moe_intermediate_size
    shared = SharedExpertSpec(parts.mlp(config, module="mlp.shared_experts", intermediate=shared_width))
    return ExpertsSpec(router, routed, shared)


def _layer(config: Any, number: int) -> LayerSpec:
    attention = parts.attention(
        config,
        number,
        allows_partial_rope=True,
        qk_norms=parts.head_norms(config) if config.use_qk_norm else None,
        qkv_bias=config.attention_bias,
    )
    feed_forward = parts.mlp(config) if number < config.first_k_dense_replace else _experts(config)
    return parts.pre_norm_layer(config, attention, feed_forward)


FAMILY = Family(
    model_type="glm4_moe",
    layer=_layer,
    config_fields=(
        *parts.ROUTER_FIELDS,
        "attention_bias",
        "first_k_dense_replace",
        "moe_intermediate_size",
        "n_group",
        "n_routed_experts",
        "n_shared_experts",
        "norm_topk_prob",
        "num_mtp_layers",
        "num_nextn_predict_layers",
        "partial_rotary_factor",
        "routed_scaling_factor",
        "topk_group",
        "use_qk_norm",
    ),
    norm_classes=(NormClass("Glm4MoeRMSNorm"),),
    mlp_classes=("Glm4MoeMLP",),
)
