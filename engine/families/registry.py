"""The fused families, by the `model_type` of their text model."""

from engine.families.family import Family
from engine.families.fused import (
    gemma,
    gemma2,
    gemma3,
    gemma4,
    gemma4_unified,
    granite,
    llama,
    ministral,
    ministral3,
    mistral,
    olmo3,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    smollm3,
)
from engine.families.fused.moe import glm4_moe, gpt_oss, granitemoe, mixtral, qwen3_5_moe, qwen3_moe

_FILES = (
    gemma,
    gemma2,
    gemma3,
    gemma4,
    gemma4_unified,
    granite,
    llama,
    ministral,
    ministral3,
    mistral,
    olmo3,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    smollm3,
    glm4_moe,
    gpt_oss,
    granitemoe,
    mixtral,
    qwen3_5_moe,
    qwen3_moe,
)
FAMILIES: dict[str, Family] = {file.FAMILY.model_type: file.FAMILY for file in _FILES}
