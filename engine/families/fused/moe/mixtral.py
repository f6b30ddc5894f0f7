"""Mixtral: Mistral with experts in every layer."""

from typing import Any

from engine.families import parts
from engine.families.family import Family, NormClass
from engine.layers.experts.part import ExpertsSpec
from engine.layers.layer_spec import LayerSpec


def _layer(config: Any, number: int) -> LayerSpec:
    attention = parts.attention(config, number, window=config.sliding_window)
    router = parts.router(config, config.num_local_experts)
    experts = ExpertsSpec(router, parts.routed_experts(config, router, config.intermediate_size))
    return parts.pre_norm_layer(config, attention, experts)


FAMILY = Family(
    model_type="mixtral",
    layer=_layer,
    config_fields=(*parts.ROUTER_FIELDS, "num_local_experts", "router_jitter_noise", "sliding_window"),
    norm_classes=(NormClass("MixtralRMSNorm"),),
)
