"""Qwen3.5-MoE: Qwen3.5 with experts in every layer, and a shared expert behind a gate."""

from typing import Any

from engine.families import parts
from engine.families.family import Family, NormClass, NotFusable
from engine.families.fused import qwen3_5
from engine.layers.experts.part import ExpertsSpec
from engine.layers.experts.shared_expert import SharedExpertSpec
from engine.layers.layer_spec import LayerSpec


def _layer(config: Any, number: int) -> LayerSpec:
    if not config.shared_expert_intermediate_size:
        raise NotFusable.because_of(config, "shared_expert_intermediate_size")
    router = parts.router(config, config.num_experts)
    routed = parts.routed_experts(config, router, config.moe_intermediate_size)
    mlp = parts.mlp(config, module="mlp.shared_expert", intermediate=config.shared_expert_intermediate_size)
    shared = SharedExpertSpec(mlp, gate="mlp.shared_expert_gate")
    return qwen3_5.layer_with(config, number, ExpertsSpec(router, routed, shared))


FAMILY = Family(
    model_type="qwen3_5_moe_text",
    layer=_layer,
    ends=qwen3_5.FAMILY.ends,
    config_fields=(
        *qwen3_5.FAMILY.config_fields,
        *parts.ROUTER_FIELDS,
        "moe_intermediate_size",
        "num_experts",
        "shared_expert_intermediate_size",
    ),
    norm_classes=(NormClass("Qwen3_5MoeRMSNorm", adds_one=True, keeps_input_dtype=True),),
    mlp_classes=("Qwen3_5MoeMLP",),
)
