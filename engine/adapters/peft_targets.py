"""Which targets an adapter_config.json gives an adapter, and with which rank and alpha."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from engine.adapters.key_forms import KeyForm
from engine.adapters.lora import Lora
from engine.adapters.patterns import with_patterns
from engine.adapters.peft_conversion import convert_config
from engine.adapters.targets import all_linear, selects, short_name
from engine.config.schema import check_value
from engine.config.values import ALL_LINEAR
from engine.errors import InputError, first_line
from engine.weights.spec import ModelSpec

TARGET_KEYS = (
    "target_modules",
    "target_parameters",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "modules_to_save",
)
_PEFT_DEFAULTS = {"r": 8, "lora_alpha": 8, "use_rslora": False}


class Reading(NamedTuple):
    """One interpretation of an adapter's config. The reader takes the one that fits the stored tensors best."""

    targets: list[str]
    lora: Lora


@dataclass(frozen=True)
class StoredTargets:
    path: Path
    config: Mapping[str, Any]
    model_config: Any
    spec: ModelSpec
    key_form: KeyForm

    def readings(self) -> Iterator[Reading]:
        """The installed PEFT's comes first. The others are for files that it would not load as they were trained.

        Where keys have been renamed, the config may still name the modules as the model's own class does. And the
        version of PEFT that wrote the config may not have taken the modules' names to mean the experts.
        """
        from peft import LoraConfig  # slow to import, and only this needs it

        lora = self._checked_lora()
        values = {key: self.config.get(key) for key in TARGET_KEYS}
        values |= {"r": lora.r, "lora_alpha": lora.alpha}
        values["rank_pattern"] = self._checked_pattern("rank_pattern", "lora_r")
        values["alpha_pattern"] = self._checked_pattern("alpha_pattern", "lora_alpha")
        try:
            configs = [LoraConfig(**values)]
            if any(self.spec.stacks):
                configs = self._converted(configs[0]) + configs
            candidates = [(config, targets) for config in configs for targets in self._matches(config)]
        except (ValueError, TypeError, re.error) as error:
            raise InputError(f"{self.path}: {first_line(error)}. Fix target_modules.") from None
        for config, targets in candidates:
            yield Reading(targets, self._with_patterns(lora, config, targets))

    def _converted(self, config: Any) -> list[Any]:
        try:
            return [convert_config(config, self.model_config)]
        except ValueError:  # it names one half of a fused parameter, which can then only mean linear modules
            return []

    def _matches(self, config: Any) -> Iterator[list[str]]:
        from peft.tuners.tuners_utils import check_target_module_exists

        for name_of in (self.key_form.name_in_files, self.key_form.name_in_auto_class):
            if config.target_modules == ALL_LINEAR:
                modules = all_linear(self.spec)
            else:
                modules = [each for each in self.spec.modules() if check_target_module_exists(config, name_of(each))]
            parameters = [
                target
                for target, parameter in self.spec.parameter_targets.items()
                if any(selects(name, name_of(parameter)) for name in config.target_parameters or ())
            ]
            yield modules + parameters

    def _with_patterns(self, lora: Lora, config: Any, targets: list[str]) -> Lora:
        names = {target: self.spec.parameter_targets.get(target, target) for target in targets}

        def matched_as(name_of: Callable[[str], str]) -> Lora:
            peft_names = {target: name_of(name) for target, name in names.items()}
            try:
                return with_patterns(lora, config.rank_pattern, config.alpha_pattern, peft_names)
            except ValueError as error:
                raise InputError(f"{self.path}: {error}. Fix it in rank_pattern or alpha_pattern.") from None

        matched = matched_as(self.key_form.name_in_auto_class)
        if self.key_form.key_mapping() and matched != matched_as(self.key_form.name_in_files):
            raise InputError(
                f"{self.path}: rank_pattern or alpha_pattern depends on the class that the adapter was trained on, "
                f"which has other names for the modules. Start its names at `{short_name(self.spec.stack)}.`."
            )
        return matched

    def _checked_lora(self) -> Lora:
        def checked(key: str, peft_key: str) -> Any:
            return check_value(key, self.config.get(peft_key, _PEFT_DEFAULTS[peft_key]), f"{self.path}, {peft_key}")

        use_rslora = checked("use_rslora", "use_rslora")
        return Lora(checked("lora_r", "r"), checked("lora_alpha", "lora_alpha"), use_rslora=use_rslora)

    def _checked_pattern(self, peft_key: str, key: str) -> dict[str, Any]:
        """Each value is checked as our own `key` is."""
        patterns = self.config.get(peft_key) or {}
        if not isinstance(patterns, dict) or None in patterns.values():
            raise InputError(f"{self.path}, {peft_key}: got {str(patterns)[:80]}. It should map names to numbers.")
        return {
            pattern: check_value(key, value, f"{self.path}, {peft_key} of {pattern[:80]!r}")
            for pattern, value in patterns.items()
        }
