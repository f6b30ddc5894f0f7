"""gpt-oss: attention with sinks, and experts with biases and a clamped activation. Their matrices are transposed."""

from typing import Any

from engine.families import parts
from engine.families.family import Family, NormClass, NotFusable
from engine.kernels.experts.activation import Activation
from engine.layers.experts.part import ExpertsSpec
from engine.layers.layer_spec import LayerSpec


def _activation(config: Any) -> Activation:
    # Versions of transformers whose config class lacks these fields ignore them in config.json.
    limit = config.swiglu_limit if hasattr(type(config), "swiglu_limit") else 7.0
    slope = config.swiglu_alpha if hasattr(type(config), "swiglu_alpha") else 1.702
    return Activation(limit=limit, slope=slope)


def _layer(config: Any, number: int) -> LayerSpec:
    if parts.head_dim(config) % 8:
        raise NotFusable.because_of(config, "head_dim")
    attention = parts.attention(
        config,
        number,
        window=parts.window_by_layer_type(config, number),
        has_sinks=True,
        **parts.attention_biases(config),
    )
    router = parts.router(config, config.num_local_experts, module="mlp.router", bias=True)
    routed = parts.routed_experts(
        config,
        router,
        config.intermediate_size,
        activation=_activation(config),
        transposed=True,
        bias=True,
        overflows_fp16=True,
    )
    return parts.pre_norm_layer(config, attention, ExpertsSpec(router, routed))


FAMILY = Family(
    model_type="gpt_oss",
    layer=_layer,
    config_fields=(
        *parts.ROUTER_FIELDS,
        "attention_bias",
        "layer_types",
        "num_local_experts",
        "sliding_window",
        "swiglu_alpha",
        "swiglu_limit",
    ),
    norm_classes=(NormClass("GptOssRMSNorm", keeps_input_dtype=True),),
)
