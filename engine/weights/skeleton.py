"""A model's skeleton: transformers' own modules for its config, without their weights."""

import copy
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import nn

from engine.errors import InputError, first_line
from engine.weights import multimodal


def exact_attention(config: Any) -> str | None:
    """The `attn_implementation` to ask for. transformers' default would ignore a soft cap on the attention scores."""
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None


def build_skeleton(config: Any, dtype: torch.dtype = torch.float32) -> Any:
    """The class that AutoModelForCausalLM gives, or else the multimodal wrapper, whose towers have no tensors.

    Parameters are on the meta device. Buffers are real, since some are computed and not stored.
    """
    model = build_with_class(multimodal.default_class_name(config.model_type), config, dtype)
    if multimodal.is_multimodal(config):
        if reason := multimodal.why_text_cannot_run_alone(model):
            raise InputError(
                f"model {config.name_or_path} is multimodal, and its text model cannot run alone: {reason}. "
                "Use another model."
            )
        multimodal.remove_tower_weights(model)
    return model


def build_with_class(auto_class: str, config: Any, dtype: torch.dtype = torch.float32) -> Any:
    """The whole model as one of transformers' Auto classes builds it, with its parameters on the meta device."""
    try:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), init_empty_weights(include_buffers=False):
            model = getattr(transformers, auto_class).from_config(
                copy.deepcopy(config),
                dtype=dtype,
                attn_implementation=exact_attention(config),
                trust_remote_code=False,
            )
    except Exception as error:  # each architecture raises its own classes
        is_package_missing = isinstance(error, ImportError)
        remedy = "Install that package." if is_package_missing else "Fix config.json, or upgrade transformers."
        raise InputError(
            f"model {config.name_or_path}: transformers cannot build it ({type(error).__name__}: {first_line(error)}). "
            + remedy
        ) from None
    return model.eval().requires_grad_(False)


def module_name(model: nn.Module, module: nn.Module) -> str:
    return next(name for name, candidate in model.named_modules() if candidate is module)
