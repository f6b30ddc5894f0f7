"""From the config key `objective` to its class."""

from engine.config.schema import RunSettings
from engine.objectives.dpo import Dpo
from engine.objectives.interface import Objective
from engine.objectives.kto import Kto
from engine.objectives.orpo import Orpo
from engine.objectives.sft import Sft
from engine.objectives.simpo import Simpo

OBJECTIVES: dict[str, type[Objective]] = {
    "sft": Sft,
    "pretrain": Sft,  # it differs only in which tokens are trained on, which the data's labels say
    "dpo": Dpo,
    "orpo": Orpo,
    "simpo": Simpo,
    "kto": Kto,
}


def choose_objective(settings: RunSettings, has_pairs: bool) -> Objective:
    return objective_class(settings, has_pairs)(settings)


def objective_class(settings: RunSettings, has_pairs: bool) -> type[Objective]:
    """`has_pairs` says whether the rows are preference pairs, which decides `objective: auto`."""
    name: str = settings.objective
    if name == "auto":
        name = "dpo" if has_pairs else "sft"
    return OBJECTIVES[name]
