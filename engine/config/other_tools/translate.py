"""Turning other tools' keys into ours. Each is translated, listed as having no effect, or refused."""

from dataclasses import replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from engine.config.messages import unknown_key
from engine.config.other_tools.batch import translate_batch
from engine.config.other_tools.data import translate_data
from engine.config.other_tools.defaults import fill_defaults
from engine.config.other_tools.draft import LLAMA_FACTORY, OFF, ConfigDraft, canonical, shown
from engine.config.other_tools.keys import BLOCKS, COMPUTED, RENAMED, RENAMED_UNDER_GRPO, SPELLINGS
from engine.config.other_tools.model import translate_model
from engine.config.other_tools.objective import make_room_for_answers, objective_of, translate_objective
from engine.config.other_tools.outputs import explain_publishing, translate_trackers
from engine.config.other_tools.schedule import check_best_metric, translate_intervals, translate_order, translate_warmup
from engine.config.other_tools.template import translate_template
from engine.config.other_tools.unsupported import UNSUPPORTED
from engine.config.other_tools.without_effect import HARMLESS_PLUGINS, WITHOUT_EFFECT
from engine.config.schema import Config, DeferredValues
from engine.config.values import listed


def translate(draft: ConfigDraft) -> DeferredValues:
    """Empties `draft.foreign`. Returns what can only be worked out once the ranks and the data are known.

    Raises one InputError with all problems, after it has translated all that it can.
    """
    _rename(draft)
    translate_objective(draft)
    _respell(draft)
    translate_model(draft)
    translate_template(draft)
    translate_order(draft)
    translate_trackers(draft)
    explain_publishing(draft)
    translate_data(draft)
    fill_defaults(draft)
    make_room_for_answers(draft)
    check_best_metric(draft)
    bos_token = draft.foreign.pop("special_tokens.bos_token", None)
    if bos_token:
        draft.ignore("special_tokens.bos_token", "it is checked against the tokenizer's")
    deferred = replace(
        translate_batch(draft),
        bos_token=str(bos_token) if bos_token else None,
        has_default_warmup=translate_warmup(draft),
        skips_missing_targets=draft.tool is not None,
        defaults=frozenset(draft.defaults),
    )
    translate_intervals(draft, deferred)
    _check_plugins(draft)
    for key in list(draft.foreign):
        _ignore_or_refuse(draft, key)
    draft.problems.raise_any()
    return deferred


def _rename(draft: ConfigDraft) -> None:
    if isinstance(draft.ours.get("context_parallel"), dict):
        draft.foreign["context_parallel"] = draft.unset("context_parallel")  # Axolotl's block has our key's name
    has_both_lengths = "cutoff_len" in draft.foreign and "max_length" in draft.ours
    if draft.tool == LLAMA_FACTORY and has_both_lengths and not draft.is_flag("max_length"):
        draft.unset("max_length")
        draft.ignore("max_length", "LLaMA-Factory's is for generation, and cutoff_len limits the rows")
    for key in draft.present("base_model_config", "tokenizer_config"):
        if draft.foreign[key] == draft.foreign.get("base_model"):
            draft.ignore(key, "another key says the same")
    if isinstance(draft.foreign.get("optim_args"), dict):  # transformers' own form is one text
        draft.open_block("optim_args")
    for block in BLOCKS:
        draft.open_block(block)
    for key, names in RENAMED.items():
        for name in draft.present(*sorted(names.split())):
            draft.set(key, _our_spelling(key, draft.foreign.pop(name)), name)
    if canonical(draft.ours.get("max_steps")) == "-1":
        draft.unset("max_steps")


def _respell(draft: ConfigDraft) -> None:
    for key, value in list(draft.ours.items()):
        if _our_spelling(key, value) is not value:
            draft.replace(key, _our_spelling(key, value), draft.origins[key])


def _our_spelling(key: str, value: Any) -> Any:
    return SPELLINGS[key].get(canonical(value), value) if key in SPELLINGS else value


def _check_plugins(draft: ConfigDraft) -> None:
    for name in map(str, listed(draft.foreign.pop("plugins", None))):
        class_name = name.rpartition(".")[2]
        if class_name in HARMLESS_PLUGINS:
            draft.ignore(class_name, "plugins for speed or logging are not loaded")
        else:
            problem = f"other tools' plugins cannot run, and {shown(class_name)} may change the result. Remove it"
            draft.refuse("plugins", problem)


def _ignore_or_refuse(draft: ConfigDraft, key: str) -> None:
    # The entries of these blocks are also flat keys of TRL's.
    name = key.removeprefix("trl.").removeprefix("bnb_config_kwargs.")
    word = canonical(draft.foreign[key])
    if entry := UNSUPPORTED.get(name):
        if word in entry.allowed:
            draft.ignore(key, "turned off" if word in OFF else "this is already what lorafleet does")
        else:
            draft.refuse(key, entry.problem)
    elif reason := _why_without_effect(name):
        draft.ignore(key, reason)
    elif "." in key and (entry := UNSUPPORTED.get(key.partition(".")[0])):
        draft.refuse(key, entry.problem)
    elif key == "nproc":
        draft.refuse(key, "it belongs to the machine, not to a file. Pass --nproc, or nproc to engine.train")
    else:
        draft.problems.add(unknown_key(draft.place(key), key, _accepted_keys(draft, key)))


def _why_without_effect(key: str) -> str | None:
    for reason, patterns in WITHOUT_EFFECT.items():
        if any(fnmatchcase(key, pattern) for pattern in patterns.split()):
            return reason
    return None


def _accepted_keys(draft: ConfigDraft, key: str) -> list[str]:
    """The keys to suggest for a misspelt one. Keys that would be refused too are left out."""
    groups = [*RENAMED.values(), *COMPUTED.values(), *WITHOUT_EFFECT.values()]
    if objective_of(draft) == "grpo":
        groups += RENAMED_UNDER_GRPO.values()
    names = [name for group in groups for name in group.split() if "*" not in name]
    # Among so many names, one that is merely similar is likely to be another setting.
    return [*Config.model_fields, *get_close_matches(key[:100], [*BLOCKS, *names], cutoff=0.85)]
