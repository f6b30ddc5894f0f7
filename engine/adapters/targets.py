"""What gets an adapter: matching `lora_target_modules` and `lora_target_parameters` as PEFT does.

A target is a module or a stack of experts, by its full name. A name that matches nothing is refused here. PEFT
skips it, and silently trains less than was asked for.
"""

from collections.abc import Collection, Iterable, Sequence

from engine.config.values import ALL_LINEAR
from engine.errors import InputError, suggest
from engine.weights.spec import ModelSpec


def match_modules(spec: ModelSpec, names: Sequence[str]) -> list[str]:
    """The modules that these names mean, in the model's order."""
    modules = list(spec.modules())
    matched: set[str] = set()
    for name in names:
        if name == ALL_LINEAR:
            matched.update(all_linear(spec))
        elif selects(name, *modules):
            matched.update(module for module in modules if selects(name, module))
        else:
            known = short_names(modules)
            raise InputError(
                f"lora_target_modules: this model has no module {name!r} that takes an adapter."
                f"{suggest(name, known)} Choose from {', '.join(known)}, or {ALL_LINEAR}.{about_experts(spec)}"
            )
    return [module for module in modules if module in matched]


def match_parameters(spec: ModelSpec, names: Collection[str]) -> list[str]:
    """The stacks and the bare linear modules whose parameters these names mean."""
    return [
        target
        for target, parameter in spec.parameter_targets.items()
        if any(selects(name, parameter) for name in names)
    ]


def parameter_names(spec: ModelSpec, targets: Collection[str]) -> list[str]:
    """Names that mean exactly the parameters among these targets, in whichever class the text model is loaded."""
    names = []
    for target, parameter in spec.parameter_targets.items():
        if target in targets:
            layer, _, in_layer = parameter.removeprefix(f"{spec.stack}.").partition(".")
            names.append((in_layer, f"{short_name(spec.stack)}.{layer}.{in_layer}"))
    in_every_layer = {
        in_layer for in_layer in dict(names) if all(target in targets for target in match_parameters(spec, [in_layer]))
    }
    return list(dict.fromkeys(in_layer if in_layer in in_every_layer else with_layer for in_layer, with_layer in names))


def about_experts(spec: ModelSpec) -> str:
    if spec.parameter_targets:
        names = ", ".join(parameter_names(spec, spec.parameter_targets))
        return f" Its experts and routers go into lora_target_parameters: {names}."
    if spec.has_experts:
        return " Its experts can get adapters only on the fused path, which this model does not take."
    return ""


def all_linear(spec: ModelSpec) -> list[str]:
    return [module for module in spec.modules() if module not in spec.embeddings]


def selects(target: str, *modules: str) -> bool:
    """Whether a name in one of PEFT's lists means any of these modules. It means those whose path ends in it."""
    return any(f".{module}".endswith(f".{target}") for module in modules)


def short_name(module: str) -> str:
    """The last part of a module's path, such as `q_proj`."""
    return module.split(".")[-1]


def short_names(modules: Iterable[str]) -> list[str]:
    """Without duplicates, in the order of first use."""
    return list(dict.fromkeys(map(short_name, modules)))
