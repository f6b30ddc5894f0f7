"""Translating the choice of an objective, and the settings of DPO, ORPO, SimPO, KTO and GRPO."""

import os
import re
from pathlib import Path

from engine.config.other_tools.draft import LLAMA_FACTORY, OFF, ConfigDraft, as_number, canonical, shown
from engine.config.other_tools.keys import COMPUTED, RENAMED_UNDER_GRPO
from engine.config.other_tools.unsupported import UNSUPPORTED_OBJECTIVES
from engine.config.schema import Config
from engine.config.values import listed

_WITH_BETA = ("dpo", "orpo", "simpo", "kto", "grpo")
_OBJECTIVES = {"sft": "sft", "pt": "pretrain", "sigmoid": "dpo"} | {name: name for name in _WITH_BETA}


def translate_objective(draft: ConfigDraft) -> None:
    _translate_choice(draft)
    _translate_rewards(draft)
    objective = objective_of(draft)
    origin = draft.origins.get("objective")
    _translate_beta(draft, objective)
    if objective == "simpo":
        draft.rename("cpo_alpha", "simpo_sft_weight")
        if origin in ("rl", "pref_loss"):
            draft.set_default("simpo_beta", 0.1)
        if origin == "rl":
            draft.set_default("simpo_sft_weight", 1)
    if objective == "orpo" and origin == "pref_loss":
        draft.notes["objective"] += ", as in TRL: its cross-entropy covers the prompts too"
    if draft.tool == LLAMA_FACTORY and "init_adapter" in draft.ours:
        _compare_with_base(draft, objective)
    if objective == "grpo":
        for key, names in RENAMED_UNDER_GRPO.items():
            for name in names.split():
                draft.rename(name, key)
    _ignore_keys_of_others(draft, objective)


def objective_of(draft: ConfigDraft) -> str:
    chosen = str(draft.ours.get("objective", "auto"))
    return "grpo" if chosen == "auto" and draft.ours.get("reward") else chosen


def make_room_for_answers(draft: ConfigDraft) -> None:
    """Axolotl's sequence_len does not count the tokens that GRPO samples, and our max_length does."""
    length = as_number(draft.ours.get("max_length"))
    answer = as_number(draft.ours.get("max_new_tokens", Config.model_fields["max_new_tokens"].default))
    is_axolotls = draft.origins.get("max_length") == "sequence_len" or "max_length" in draft.defaults
    if objective_of(draft) == "grpo" and is_axolotls and length and answer:
        draft.replace("max_length", canonical(length + answer), draft.origins["max_length"])
        draft.notes["max_length"] += f", which is {length:g} for the prompt and {answer:g} for the answer"


def _translate_choice(draft: ConfigDraft) -> None:
    # LLaMA-Factory's `stage: dpo` stands for all objectives on pairs, and its pref_loss says which.
    if "pref_loss" in draft.foreign and canonical(draft.foreign.get("stage")) == "dpo":
        draft.ignore("stage", "pref_loss names the objective")
    elif "stage" in draft.foreign or canonical(draft.foreign.get("pref_loss")) == "sigmoid":
        for key in draft.present("pref_loss"):
            draft.ignore(key, "only stage: dpo reads it")
    for key in draft.present("stage", "rl", "pref_loss"):
        word = canonical(draft.foreign.pop(key))
        if word in _OBJECTIVES:
            draft.set("objective", _OBJECTIVES[word], key)
        elif word in OFF:
            draft.ignore(key, "turned off")
        elif draft.overrides("objective", key):
            draft.ignore(key, "a flag overrides it")
        else:
            feature = UNSUPPORTED_OBJECTIVES.get(word, f"objective {shown(word)!r}")
            draft.refuse(key, f"lorafleet has no {feature}. Its objectives are sft, {', '.join(_WITH_BETA)}")


def _translate_beta(draft: ConfigDraft, objective: str) -> None:
    """The other tools have one beta for all objectives. Of Axolotl's keys for it, the first here wins."""
    key = f"{objective}_beta" if objective in _WITH_BETA else "dpo_beta"
    names = draft.present(*COMPUTED["dpo_beta"].split(), *(["orpo_alpha"] if objective == "orpo" else []))
    names.sort(key=lambda name: not draft.is_flag(name))
    for name in names[:1]:
        draft.rename(name, key)
    for name in names[1:]:
        draft.ignore(name, f"{names[0]} wins")


def _compare_with_base(draft: ConfigDraft, objective: str) -> None:
    """LLaMA-Factory gets its reference by turning the adapter off, so its reference lacks init_adapter."""
    if objective == "dpo":
        draft.set_default("dpo_reference", "base")
    elif objective == "kto" and draft.origins["objective"] == "stage":
        draft.refuse(
            draft.origins["init_adapter"],
            "lorafleet has no KTO against the base without this adapter. To compare with the model that the run starts "
            "from, write objective: kto in place of stage",
        )


def _translate_rewards(draft: ConfigDraft) -> None:
    """Axolotl and TRL name a reward function as an import does: rewards.is_right."""
    for key in draft.present(*COMPUTED["reward"].split()):
        if draft.overrides("reward", key):
            draft.ignore(key, "a flag overrides it")
            continue
        rewards = []
        for name in map(str, listed(draft.foreign.pop(key))):
            if re.fullmatch(r"\w+(\.\w+)+", name):
                *modules, function = name.split(".")
                rewards.append(f"{_file_of(draft, Path(*modules))}:{function}")
            else:
                draft.refuse(
                    key,
                    f"{shown(name)} is not MODULE.FUNCTION, and lorafleet has no reward models and none of TRL's "
                    "built-in rewards. Call it from a function in a file of yours, and name that",
                )
        draft.set("reward", rewards, key)


def _file_of(draft: ConfigDraft, module: Path) -> Path:
    """Under the working directory, as in the other tools, or else beside the config. A missing one is refused later."""
    files = (module.with_suffix(".py"), module / "__init__.py")
    candidates = [root / file for root in (Path(), draft.folder) for file in files]
    return next(filter(os.path.isfile, candidates), candidates[0])


def _ignore_keys_of_others(draft: ConfigDraft, objective: str) -> None:
    unread = draft.present("orpo_alpha", "cpo_alpha")
    if objective != "grpo":
        unread += [key for key in draft.foreign if key.startswith("trl.") or key == "max_completion_length"]
    if objective != "grpo" and draft.tool == LLAMA_FACTORY:
        # LLaMA-Factory uses these only for chat and prediction.
        unread += [key for key in ("temperature", "top_p", "max_new_tokens") if draft.unset(key) is not None]
        unread += draft.present("top_k", "repetition_penalty")
    for key in unread:
        draft.ignore(key, "only another objective reads it")
