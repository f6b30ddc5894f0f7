"""From the config key `objective` to its class."""

from engine.config.schema import RunSettings
from engine.errors import InputError
from engine.objectives.dpo import Dpo
from engine.objectives.grpo import Grpo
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
    "grpo": Grpo,
}


def choose_objective(settings: RunSettings, has_pairs: bool) -> Objective:
    """`has_pairs` says whether the rows are preference pairs, which decides `objective: auto`."""
    name: str = settings.objective
    if name == "auto":
        name = "dpo" if has_pairs else "sft"
    chosen = OBJECTIVES[name]
    _refuse_keys_of_others(settings, chosen)
    return chosen(settings)


def _refuse_keys_of_others(settings: RunSettings, chosen: type[Objective]) -> None:
    """They would have no effect. One that has its default is let through, as in a run's own lorafleet.yaml."""
    owners = {key: owner for owner in OBJECTIVES.values() for key in owner.keys}
    if chosen is not Sft:
        owners |= dict.fromkeys(("dpo_beta", "dpo_reference"), Dpo)
    for key, owner in owners.items():
        if owner is not chosen and getattr(settings, key) != RunSettings.model_fields[key].default:
            own_keys = f" Its keys are: {', '.join(chosen.keys)}." if chosen.keys else ""
            raise InputError(
                f"{key}: only objective: {owner.name} reads it, and this run's is {chosen.name}. "
                f"Leave it out, or change the objective.{own_keys}"
            )
