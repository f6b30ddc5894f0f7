"""Gemma 3: as Gemma 2, with a norm on each head of q and k in place of the cap on the scores."""

from typing import Any

from engine.families import parts
from engine.families.family import Family, NormClass
from engine.families.fused import gemma2
from engine.layers.layer_spec import LayerSpec


def _layer(config: Any, number: int) -> LayerSpec:
    return gemma2.layer_with(config, number, qk_norms=parts.head_norms(config, adds_one=True))


FAMILY = Family(
    model_type="gemma3_text",
    layer=_layer,
    ends=gemma2.ends,
    config_fields=(*gemma2.SHARED_FIELDS, "_sliding_window_pattern"),
    norm_classes=(NormClass("Gemma3RMSNorm", adds_one=True, keeps_input_dtype=True),),
    mlp_classes=("Gemma3MLP",),
)
