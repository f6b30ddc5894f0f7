"""Multimodal checkpoints, of which only the text model trains.

transformers runs such a checkpoint in a *wrapper*: a class that holds the text model beside *towers*, which turn images
or audio into embeddings. Everything here is read off transformers' own classes, so no wrapper is known by name.
"""

import inspect
from collections.abc import Iterator
from typing import Any

import transformers
from torch import nn
from transformers.models.auto import modeling_auto

CAUSAL_LM_CLASS = "AutoModelForCausalLM"


def wrapper_class_name(model_type: str) -> str | None:
    """The Auto class of transformers that loads the whole multimodal model, if it is one."""
    if model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return "AutoModelForImageTextToText"
    if model_type in modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES:
        return "AutoModelForMultimodalLM"
    return None


def is_language_model(model_type: str) -> bool:
    """Whether transformers has a causal language model of this type, or a multimodal model that writes text."""
    return model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or wrapper_class_name(model_type) is not None


def default_class_name(model_type: str) -> str:
    """The Auto class whose module names the engine uses.

    For some multimodal checkpoints AutoModelForCausalLM gives the wrapper, and for others the text model alone.
    """
    if model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return CAUSAL_LM_CLASS
    return wrapper_class_name(model_type) or CAUSAL_LM_CLASS


def is_multimodal(config: Any) -> bool:
    return wrapper_class_name(config.model_type) is not None


def why_text_cannot_run_alone(model: Any) -> str | None:
    needed = [
        parameter.name
        for parameter in inspect.signature(model.forward).parameters.values()
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        and parameter.default is parameter.empty
        and parameter.name != "input_ids"
    ]
    if needed:
        return f"transformers runs it only with {' and '.join(needed)}"
    try:
        model.get_input_embeddings()
    except NotImplementedError:  # which is how transformers says that a class has none
        return "transformers' class for it has no token embedding"
    if model.get_output_embeddings() is None:
        return "transformers' class for it has no LM head"
    return None


def remove_tower_weights(model: Any) -> None:
    """Afterwards nothing can load or count them. The modules stay, as a wrapper may read their settings."""
    for tower in _find_towers(model, model, is_in_decoder=model.get_decoder() is model):
        for module in tower.modules():
            for name, _ in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                setattr(module, name, None)


def _find_towers(model: Any, parent: nn.Module, is_in_decoder: bool) -> Iterator[nn.Module]:
    """The modules within `parent` that text does not pass through: image and audio encoders, and their projectors."""
    decoder = model.get_decoder()
    text_modules = {decoder, model.get_input_embeddings(), model.get_output_embeddings()}
    for child in parent.children():
        if not text_modules.isdisjoint(child.modules()):
            yield from _find_towers(model, child, is_in_decoder or child is decoder)
        elif _has_tower_config(child, model.config):
            yield child
        elif is_in_decoder:
            # A few models keep their towers among the text model's own modules.
            yield from _find_towers(model, child, is_in_decoder)
        elif not _looks_tokens_up(child):
            yield child


def _has_tower_config(module: nn.Module, config: Any) -> bool:
    if not isinstance(module, transformers.PreTrainedModel):
        return False
    return type(module.config) not in (type(config), type(config.get_text_config()))


def _looks_tokens_up(module: nn.Module) -> bool:
    """Some wrappers have an embedding for the ids of image or audio tokens, and run it on every row."""
    return any(isinstance(child, nn.Embedding) for child in module.children())
