"""Which modules get an adapter: matching the names in `lora_target_modules` as PEFT does."""

from collections.abc import Iterable, Sequence

from engine.config.values import ALL_LINEAR
from engine.errors import InputError, suggest
from engine.weights.spec import ModelSpec


def match_targets(spec: ModelSpec, targets: Sequence[str]) -> list[str]:
    """The full names of the targeted modules, in the model's order.

    A name that matches nothing is refused. PEFT skips it, and the run would silently train less than was asked for.
    """
    modules = list(spec.modules())
    matched: set[str] = set()
    for target in targets:
        if target == ALL_LINEAR:
            matched.update(all_linear(spec))
        elif selects(target, *modules):
            matched.update(module for module in modules if selects(target, module))
        else:
            known = short_names(modules)
            raise InputError(
                f"lora_target_modules: this model has no module {target!r} that takes an adapter."
                f"{suggest(target, known)} Choose from {', '.join(known)}, or {ALL_LINEAR}."
            )
    return [module for module in modules if module in matched]


def all_linear(spec: ModelSpec) -> list[str]:
    return [module for module in spec.modules() if module not in spec.embeddings]


def selects(target: str, *modules: str) -> bool:
    """Whether a name in one of PEFT's lists means any of these modules. It means those whose path ends in it."""
    return any(f".{module}".endswith(f".{target}") for module in modules)


def short_name(module: str) -> str:
    """The last part of a module's path, such as `q_proj`."""
    return module.split(".")[-1]


def short_names(modules: Iterable[str]) -> list[str]:
    """Each once, in the order of first use."""
    return list(dict.fromkeys(map(short_name, modules)))
