"""Granite MoE: Granite 3 with experts in every layer."""

from typing import Any

from engine.families import parts
from engine.families.family import Family, NormClass
from engine.families.fused import granite
from engine.layers.experts.part import ExpertsSpec
from engine.layers.layer_spec import LayerSpec


def _layer(config: Any, number: int) -> LayerSpec:
    router = parts.router(config, config.num_local_experts, module="block_sparse_moe.router")
    routed = parts.routed_experts(config, router, config.intermediate_size, module="block_sparse_moe.experts")
    return granite.layer_with(config, number, ExpertsSpec(router, routed))


FAMILY = Family(
    model_type="granitemoe",
    layer=_layer,
    ends=granite.FAMILY.ends,
    config_fields=(*granite.FIELDS_BESIDE_MLP, *parts.ROUTER_FIELDS, "num_local_experts"),
    norm_classes=(NormClass("GraniteMoeRMSNorm"),),
)
