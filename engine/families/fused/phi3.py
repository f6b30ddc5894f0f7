"""Phi-3, 3.5 and 4: q, k and v are one module, and so are gate and up. RoPE may rotate only part of a head."""

from typing import Any

from engine.families import parts
from engine.families.family import Family, NormClass
from engine.layers.layer_spec import LayerSpec


def _layer(config: Any, number: int) -> LayerSpec:
    attention = parts.attention(
        config, number, allows_partial_rope=True, window=config.sliding_window, has_one_qkv_module=True
    )
    return parts.pre_norm_layer(config, attention, parts.mlp(config, has_one_gate_up_module=True))


FAMILY = Family(
    model_type="phi3",
    layer=_layer,
    config_fields=("sliding_window", "original_max_position_embeddings", "resid_pdrop", "embd_pdrop"),
    norm_classes=(NormClass("Phi3RMSNorm"),),
)
