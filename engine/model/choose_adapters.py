"""LoRA's settings for a run, and the targets that get an adapter."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from engine.adapters.expressions import full_matches
from engine.adapters.key_forms import KeyForm
from engine.adapters.lora import Lora
from engine.adapters.patterns import with_patterns
from engine.adapters.peft_conversion import convert_config
from engine.adapters.peft_reader import StoredAdapter
from engine.adapters.targets import (
    about_experts,
    match_modules,
    match_parameters,
    parameter_names,
    selects,
    short_names,
)
from engine.config.schema import ModelSettings, ParameterTargets
from engine.config.values import ALL_LINEAR, is_regex
from engine.errors import InputError, first_line, suggest
from engine.model.spec import DecoderSpec
from engine.weights.multimodal import is_multimodal


def choose_adapters(
    settings: ModelSettings, config: Any, spec: DecoderSpec, stored: StoredAdapter | None
) -> tuple[Lora, list[str]]:
    """Of the run's own settings, init_adapter leaves only dropout."""
    if stored is None:
        return _from_settings(settings, config, spec)
    targets = stored.targets
    lora = stored.lora(settings.lora_dropout)
    stored.check_tensors(spec, targets, lora)
    modules = [target for target in targets if target not in spec.parameter_targets]
    names = tuple(parameter_names(spec, targets))
    return replace(lora, target_modules=tuple(short_names(modules)), target_parameters=names), targets


def _from_settings(settings: ModelSettings, config: Any, spec: DecoderSpec) -> tuple[Lora, list[str]]:
    lora = Lora(
        r=settings.lora_r,
        alpha=settings.lora_alpha,
        dropout=settings.lora_dropout,
        target_modules=settings.lora_target_modules,
        target_parameters=settings.lora_target_parameters,
        exclude_modules=settings.lora_exclude_modules,
        use_rslora=settings.use_rslora,
    )
    _check_parameter_names(spec, settings.lora_target_parameters)
    if not any(spec.stacks):
        module_names = _plain_names(settings)
        parameters = ParameterTargets((), {}, {})
    elif settings.resumed_parameters is None:
        module_names, parameters = _as_peft_takes_them(settings, config, spec)
    else:
        module_names = [name for name in _plain_names(settings) if _means_modules(spec, name)]
        parameters = settings.resumed_parameters
    modules = _of_expressions(settings, config, spec)
    parameter_targets = match_parameters(spec, parameters.names)
    present = [name for name in module_names if _means_modules(spec, name)]
    if settings.skips_missing_targets and (present or modules or parameter_targets):
        missing = set(module_names) - set(present)
        lora = replace(lora, target_modules=tuple(name for name in lora.target_modules if name not in missing))
        module_names = present
    modules.update(match_modules(spec, module_names))
    modules -= _excluded(settings, config, spec)
    targets = [module for module in spec.modules() if module in modules] + parameter_targets
    if not targets:
        raise InputError("lora_exclude_modules: it leaves no module with an adapter. Exclude fewer.")
    peft_names = {target: spec.parameter_targets.get(target, target) for target in targets}
    return with_patterns(lora, parameters.rank_pattern, parameters.alpha_pattern, peft_names), targets


def _plain_names(settings: ModelSettings) -> list[str]:
    return [name for name in settings.lora_target_modules if not is_regex(name)]


def _of_expressions(settings: ModelSettings, config: Any, spec: DecoderSpec) -> set[str]:
    """They never mean experts. There PEFT keeps only a match's last part, which reaches what the expression omits."""
    modules: set[str] = set()
    for expression in filter(is_regex, settings.lora_target_modules):
        matched = _match_expression("lora_target_modules", expression, config, spec)
        if not matched:
            raise _matches_nothing("lora_target_modules", expression, spec)
        modules.update(matched)
    return modules


def _excluded(settings: ModelSettings, config: Any, spec: DecoderSpec) -> set[str]:
    modules: set[str] = set()
    for name in settings.lora_exclude_modules:
        # A plain name means the modules whose path ends in it.
        expression = name if is_regex(name) else rf"(.*\.)?{re.escape(name)}"
        matched = _match_expression("lora_exclude_modules", expression, config, spec)
        # Exclusions often name an image encoder's modules, which get no adapter anyway.
        if not matched and not is_multimodal(config):
            raise _matches_nothing("lora_exclude_modules", name, spec)
        modules.update(matched)
    return modules


def _match_expression(key: str, expression: str, config: Any, spec: DecoderSpec) -> list[str]:
    """It may be written for any class that holds this text model, and their paths to the layers differ."""
    names_a_wrapper = "language_model" in expression
    forms = KeyForm.every(config, spec) if names_a_wrapper or is_multimodal(config) else [KeyForm.default(config, spec)]
    forms.sort(key=lambda form: names_a_wrapper and "language_model" not in form.in_files.decoder)
    try:
        matches = [
            full_matches(expression, {module: form.name_in_files(module) for module in spec.modules()})
            for form in forms
        ]
    except ValueError as error:
        raise InputError(f"{key}: {error}. Fix it, or list the modules' names.") from None
    in_layers = [matched for matched in matches if set(matched) - set(spec.embeddings)]
    return next(filter(None, in_layers + matches), [])


def _matches_nothing(key: str, name: str, spec: DecoderSpec) -> InputError:
    example = next(module for module in spec.modules() if module.startswith(spec.stack))
    rule = "A regular expression has to match a whole name" if is_regex(name) else "Give the end of a name"
    return InputError(
        f"{key}: {name[:200]!r} matches no module that takes an adapter.{suggest(name, short_names(spec.modules()))} "
        f"{rule}, such as {example}.{about_experts(spec)}"
    )


def _as_peft_takes_them(settings: ModelSettings, config: Any, spec: DecoderSpec) -> tuple[list[str], ParameterTargets]:
    """The names of lora_target_modules that are left for modules, and the parameters, with those that the rest mean.

    `all-linear` is not passed on, since PEFT would add the experts and the routers of some architectures to it.
    """
    given = _plain_names(settings)
    names = [name for name in given if name != ALL_LINEAR]
    if not names:
        return given, ParameterTargets(settings.lora_target_parameters, {}, {})

    from peft import LoraConfig  # slow to import

    alpha: Any = settings.lora_alpha  # PEFT declares an int, and takes a float
    try:
        converted = convert_config(LoraConfig(r=settings.lora_r, lora_alpha=alpha, target_modules=names), config)
    except ValueError as error:
        raise InputError(
            f"lora_target_modules: PEFT takes some of these names to mean this model's experts, and refuses them: "
            f"{first_line(error).rstrip('.')}. Name both, or use longer names that only other modules end in."
        ) from None
    reached = sorted(converted.target_parameters or ())
    module_names = [name for name in given if name in converted.target_modules or _means_modules(spec, name)]
    for name in reached:
        if not match_parameters(spec, [name]):
            # PEFT has replaced only the last part of a name. Matching that name with the modules will refuse it.
            path = name.removesuffix(".weight").rpartition(".")[0]
            module_names += [other for other in names if other.rpartition(".")[0] == path]
    all_names = (*settings.lora_target_parameters, *reached)
    return module_names, ParameterTargets(all_names, converted.rank_pattern, converted.alpha_pattern)


def _means_modules(spec: DecoderSpec, name: str) -> bool:
    return name == ALL_LINEAR or selects(name, *spec.modules())


def _check_parameter_names(spec: DecoderSpec, names: Sequence[str]) -> None:
    for name in names:
        if match_parameters(spec, [name]):
            continue
        if selects(name.removesuffix(".weight"), *spec.modules()):
            raise InputError(
                f"lora_target_parameters: {name!r} is a linear module or its weight. Name that module in "
                "lora_target_modules."
            )
        if spec.why_generic:
            raise InputError(
                f"lora_target_parameters needs the fused layers, which this model does not run on: "
                f"{spec.why_generic}. Leave the key out, and any experts stay frozen."
            )
        known = parameter_names(spec, spec.parameter_targets)
        choices = f"Choose from {', '.join(known)}." if known else "It has no experts, so leave the key out."
        raise InputError(
            f"lora_target_parameters: this model has no parameter {name!r} that takes an adapter."
            f"{suggest(name, known)} {choices}"
        )
