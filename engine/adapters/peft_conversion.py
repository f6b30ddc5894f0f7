"""Adapters on experts in their older forms, and what the installed PEFT makes of them.

Before transformers 5, each expert was three linear modules. For some architectures PEFT takes those modules' names to
mean the stacked parameters, with twice the rank and alpha where two of them are fused. Which architectures and names
those are changes between its versions, so it is asked.
"""

import copy
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from engine.errors import InputError, first_line
from engine.weights.files import TensorFile
from engine.weights.skeleton import build_skeleton
from engine.weights.spec import StackSpec


def convert_config(peft_config: Any, model_config: Any) -> Any:
    """A copy of a LoraConfig, as PEFT applies it to this model. Raises ValueError where PEFT does."""
    from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers  # slow to import

    converted = copy.deepcopy(peft_config)
    convert_peft_config_for_transformers(converted, build_skeleton(model_config), conversions=None)
    return converted


def refuse_swapped_layout(file: TensorFile, config: Mapping[str, Any], stacks: Mapping[str, StackSpec]) -> None:
    """Before 0.19, PEFT gave A the outputs and B the inputs of a stack that is not stored transposed.

    `stacks` has the adapted ones, by the keys of their As.
    """
    affected = {key: stack for key, stack in stacks.items() if key in file.shapes and not stack.transposed}
    oblong = {key: stack for key, stack in affected.items() if stack.inputs != stack.outputs}
    if oblong:
        is_swapped = all(file.shapes[key][-1:] == (stack.outputs,) for key, stack in oblong.items())
    else:
        # Square matrices do not show it. PEFT records its version since 0.18, and lorafleet records `quantize`.
        version = [int(part) for part in re.findall(r"\d+", str(config.get("peft_version")))[:2]]
        is_swapped = bool(affected) and version < [0, 19] and "quantize" not in file.metadata
    if is_swapped:
        raise InputError(
            f"init_adapter: {file.path} is from PEFT 0.18 or older, whose adapters on experts have their inputs and "
            "outputs swapped. Merge it into its base with that version's merge_and_unload(), and use the result."
        )


class ConvertedFile:
    """The tensors of an adapter on single experts, stacked. It is read as a TensorFile is."""

    def __init__(self, file: TensorFile, config: Mapping[str, Any], model_config: Any) -> None:
        remedy = "Merge it into its base with the versions that trained it, and use the result."
        has_single_experts = any(re.search(r"\.experts\.\d+\.", key) for key in file.shapes)
        for key in ("use_rslora", "rank_pattern", "alpha_pattern"):
            # PEFT would give the fused matrices another scale than they were trained with.
            if has_single_experts and config.get(key):
                raise InputError(
                    f"init_adapter: {file.path} has an adapter for each single expert, which PEFT does not stack "
                    f"exactly under {key}. {remedy}"
                )
        self._file = file
        self._skeleton = build_skeleton(model_config)
        empty = {key: torch.empty(shape, device="meta") for key, shape in file.shapes.items()}
        try:
            self.shapes = {key: tuple(tensor.shape) for key, tensor in self._convert(empty).items()}
        except (ValueError, RuntimeError, KeyError) as error:
            raise InputError(
                f"init_adapter: PEFT cannot stack the experts' adapters in {file.path} ({first_line(error)}). {remedy}"
            ) from None

    def read(self, name: str) -> Tensor:
        if name in self._mapped:
            return self._mapped[name]
        sources = {
            key: tensor for key, tensor in self._mapped.items() if _layer_and_matrix(key) == _layer_and_matrix(name)
        }
        return self._convert(sources)[name]

    @cached_property
    def _mapped(self) -> dict[str, Tensor]:
        """Opening the file anew for each of its tens of thousands of tensors would take minutes."""
        return dict(self._file.tensors())

    def _convert(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        from peft import LoraConfig
        from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers

        return convert_peft_adapter_state_dict_for_transformers(self._skeleton, LoraConfig(), tensors)


def _layer_and_matrix(key: str) -> tuple[list[str], bool]:
    """The conversion keeps a tensor in its layer, and an A an A."""
    return re.findall(r"\.\d+\.", key)[:1], ".lora_A." in key
