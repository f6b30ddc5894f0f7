"""Gemma 4 Unified: its text model is Gemma 4's, without per-layer inputs."""

from dataclasses import replace

from engine.families.family import NormClass, Wrapper
from engine.families.fused import gemma4

FAMILY = replace(
    gemma4.FAMILY,
    model_type="gemma4_unified_text",
    norm_classes=(NormClass("Gemma4UnifiedRMSNorm", keeps_input_dtype=True),),
    mlp_classes=("Gemma4UnifiedTextMLP",),
    wrapper=Wrapper("gemma4_unified", gemma4.PLACEHOLDER_FIELDS),
)
