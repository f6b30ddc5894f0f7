"""transformers' own modules for a config, without their weights."""

import copy
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM

from engine.errors import InputError, first_line


def exact_attention(config: Any) -> str | None:
    """transformers' default attention would drop a cap on the scores."""
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None


def build_skeleton(config: Any, dtype: torch.dtype = torch.float32) -> Any:
    """Parameters are on the meta device. Buffers are real, since some are computed and not stored."""
    try:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), init_empty_weights(include_buffers=False):
            model = AutoModelForCausalLM.from_config(
                copy.deepcopy(config), dtype=dtype, attn_implementation=exact_attention(config), trust_remote_code=False
            )
    except Exception as error:  # each architecture raises what it likes
        raise InputError(
            f"model {config.name_or_path}: transformers cannot build it ({type(error).__name__}: {first_line(error)}). "
            "Fix config.json, or upgrade transformers."
        ) from None
    return model.eval().requires_grad_(False)
