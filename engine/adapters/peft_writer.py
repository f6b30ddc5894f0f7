"""Writing an adapter as PEFT's two files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from engine.adapters.key_forms import KeyForm
from engine.adapters.lora import Lora
from engine.adapters.patterns import LoraWithPatterns
from engine.adapters.peft_files import (
    CONFIG_FILE,
    WEIGHTS_FILE,
    weight_under_lora_key,
    weight_under_rows_key,
    whole_weight_key,
)
from engine.adapters.peft_reader import StoredAdapter
from engine.adapters.targets import parameter_names, short_name, short_names
from engine.adapters.vocabulary import Vocabulary
from engine.text import write_json
from engine.weights.files import save_tensors
from engine.weights.spec import ModelSpec


@dataclass(frozen=True, kw_only=True)
class AdapterWriter:
    base_name: str
    base_revision: str | None
    spec: ModelSpec
    lora: Lora
    modules: Sequence[str]  # and stacks of experts, with an adapter
    vocabulary: Vocabulary
    key_form: KeyForm
    init_adapter: StoredAdapter | None

    def write(self, folder: Path, trained: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
        """`trained` has the As, the Bs and the trained embedding rows, by the engine's keys."""
        tensors = {**trained, **self._frozen_weights()}
        if self.vocabulary.all_trained and self.spec.tied:
            # PEFT expects both of the tied weights in the file.
            tensors[whole_weight_key(self.spec.head)] = tensors[whole_weight_key(self.spec.embedding)].clone()
        tensors = {self.key_form.key_in_files(key): tensor for key, tensor in tensors.items()}
        save_tensors(tensors, folder / WEIGHTS_FILE, **metadata)
        write_json(folder / CONFIG_FILE, self._config())

    def _config(self) -> dict[str, Any]:
        """It has only the keys in use, so that older versions of PEFT read it too."""
        lora = self.lora
        config: dict[str, Any] = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": self.base_name,
            "inference_mode": True,
            "r": lora.r,
            "lora_alpha": _plain(lora.alpha),
            "lora_dropout": lora.dropout,
            "use_rslora": lora.use_rslora,
            "bias": "none",
            "target_modules": self._target_modules(),
        }
        if self.base_revision:
            config["revision"] = self.base_revision
        if names := parameter_names(self.spec, self.modules):
            config["target_parameters"] = names
            config["lora_dropout"] = 0.0  # PEFT refuses any other beside target_parameters
        if isinstance(lora, LoraWithPatterns):
            config["rank_pattern"] = dict(lora.rank_pattern)
            config["alpha_pattern"] = {pattern: _plain(alpha) for pattern, alpha in lora.alpha_pattern.items()}
        if any(linear.transposed for linear in self.spec.linears[0].values()):
            config["fan_in_fan_out"] = True
        embeddings = [self._name_in_config(module) for module in self.spec.embeddings]
        if self.vocabulary.all_trained:
            config["modules_to_save"] = embeddings
            if self.spec.tied:
                config["ensure_weight_tying"] = True
        elif self.vocabulary.trained:
            ids = list(self.vocabulary.trained)
            config["trainable_token_indices"] = ids if self.spec.tied else dict.fromkeys(embeddings, ids)
        return config

    def _target_modules(self) -> list[str]:
        """Short names where they match exactly the modules with an adapter, and full names otherwise."""
        modules = [module for module in self.modules if module not in self.spec.parameter_targets]
        # PEFT may take a short name such as `down_proj` to mean the experts too.
        if self.spec.lists_every_module and not self.key_form.key_mapping() and not self.spec.has_experts:
            short = short_names(modules)
            matched = [module for module in self.spec.modules() if short_name(module) in short]
            return sorted(short) if matched == modules else modules
        names = [self._name_in_config(module) for module in modules]
        if self.key_form.is_of_old_transformers:
            names += map(self.key_form.name_in_auto_class, modules)
        return list(dict.fromkeys(names))

    def _name_in_config(self, module: str) -> str:
        # A short name holds in every form of keys. PEFT's key_mapping does not rename what the config lists.
        if module in self.spec.embeddings and (self.spec.lists_every_module or self.key_form.key_mapping()):
            return short_name(module)
        return self.key_form.name_in_files(module)

    def _frozen_weights(self) -> dict[str, Tensor]:
        """The frozen embedding and LM head that init_adapter stores. The new adapter needs them too."""
        if not self.init_adapter or self.vocabulary.all_trained:
            return {}
        weights = {}
        for module in self.spec.embeddings:
            if key := self.init_adapter.frozen_weight_key(module):
                weight = self.init_adapter.read(key)
                added_rows = self.vocabulary.size - len(weight)
                weights[self._frozen_weight_key(module)] = torch.nn.functional.pad(weight, (0, 0, 0, added_rows))
        return weights

    def _frozen_weight_key(self, module: str) -> str:
        if self.vocabulary.trained:
            return weight_under_rows_key(module)
        return weight_under_lora_key(module) if module in self.modules else whole_weight_key(module)


def _plain(alpha: float) -> float:
    return int(alpha) if alpha == int(alpha) else alpha
