"""LoRA's settings for a run, and the targets that get an adapter."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from engine.adapters.lora import Lora
from engine.adapters.patterns import with_patterns
from engine.adapters.peft_conversion import convert_config
from engine.adapters.peft_reader import StoredAdapter
from engine.adapters.targets import match_modules, match_parameters, parameter_names, selects, short_names
from engine.config.schema import ModelSettings, ParameterTargets
from engine.config.values import ALL_LINEAR
from engine.errors import InputError, first_line, suggest
from engine.model.spec import DecoderSpec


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
        use_rslora=settings.use_rslora,
    )
    _check_parameter_names(spec, settings.lora_target_parameters)
    if not any(spec.stacks):
        return lora, match_modules(spec, settings.lora_target_modules)
    if settings._resumed_parameters is None:
        module_names, parameters = _as_peft_takes_them(settings, config, spec)
    else:
        module_names = [name for name in settings.lora_target_modules if _means_modules(spec, name)]
        parameters = settings._resumed_parameters
    targets = match_modules(spec, module_names) + match_parameters(spec, parameters.names)
    peft_names = {target: spec.parameter_targets.get(target, target) for target in targets}
    return with_patterns(lora, parameters.rank_pattern, parameters.alpha_pattern, peft_names), targets


def _as_peft_takes_them(settings: ModelSettings, config: Any, spec: DecoderSpec) -> tuple[list[str], ParameterTargets]:
    """The names of lora_target_modules that are left for modules, and the parameters, with those that the rest mean.

    `all-linear` is not passed on, since PEFT would add the experts and the routers of some architectures to it.
    """
    given = settings.lora_target_modules
    names = [name for name in given if name != ALL_LINEAR]
    if not names:
        return list(given), ParameterTargets(settings.lora_target_parameters, {}, {})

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
