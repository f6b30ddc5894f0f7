"""A model's skeleton: transformers' own modules for its config, without their weights."""

import copy
from collections.abc import Collection
from typing import Any

import torch
import transformers
from torch import nn

from engine.errors import InputError, first_line, memory_shortage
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
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            model = getattr(transformers, auto_class).from_config(
                copy.deepcopy(config),
                dtype=dtype,
                attn_implementation=exact_attention(config),
                trust_remote_code=False,
            )
            _keep_only_buffers_real(model)
    except Exception as error:  # each architecture raises its own classes
        if memory_shortage(error):
            raise
        is_package_missing = isinstance(error, ImportError)
        remedy = "Install that package." if is_package_missing else "Fix config.json, or upgrade transformers."
        raise InputError(
            f"model {config.name_or_path}: transformers cannot build it ({type(error).__name__}: {first_line(error)}). "
            + remedy
        ) from None
    return model.eval().requires_grad_(False)


def advice_on_missing_weights(skeleton: Any, found: Collection[str], stored: int) -> str:
    """A checkpoint may lack a tensor although it is complete. Of its `stored` tensors, these names were `found`."""
    for name in skeleton.config.architectures or ():
        saved_from = getattr(transformers, name, None)
        if saved_from and not saved_from.can_generate():
            return f"It is a {name}, which is not a causal language model. Use the model that it was made from."
    expected = skeleton.state_dict().keys()
    if stored >= len(expected) and len(expected & set(found)) < len(expected) / 2:
        return (
            f"They are named for another class than {type(skeleton).__name__}, which transformers gives for "
            "config.json. Use another model."
        )
    return "Copy or download the whole model again."


def _keep_only_buffers_real(model: Any) -> None:
    """Buffers are computed as in `from_pretrained`. Building on the CPU instead would allocate every parameter."""
    with torch.device("cpu"):
        for module in model.modules():
            # A few classes make a parameter with a constructor that ignores the default device.
            for name, parameter in module.named_parameters(recurse=False):
                if not parameter.is_meta:
                    setattr(module, name, nn.Parameter(parameter.to("meta")))
            for name, buffer in module.named_buffers(recurse=False):
                if buffer.is_meta:
                    setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        model.initialize_weights()


def module_name(model: nn.Module, module: nn.Module) -> str:
    return next(name for name, candidate in model.named_modules() if candidate is module)
