"""Translating the keys that say what happens at which step: warm-up, the rows' order, evaluation and saving."""

from engine.config.other_tools.draft import AXOLOTL, OFF, ConfigDraft, as_number, canonical, shown
from engine.config.other_tools.objective import objective_of
from engine.config.schema import DeferredValues


def translate_warmup(draft: ConfigDraft) -> bool:
    """Returns whether Axolotl's default applies, which depends on the number of steps."""
    ratio = draft.take_number("warmup_ratio")
    if ratio is not None:
        if ratio >= 1:
            draft.refuse("warmup_ratio", f"got {ratio:g}. Give a fraction below 1")
        elif as_number(draft.ours.get("warmup_steps")) and not draft.overrides("warmup_ratio", "warmup_steps"):
            draft.ignore("warmup_ratio", "warmup_steps wins, as in transformers")
        else:
            draft.replace("warmup_steps", ratio, "warmup_ratio")
    if draft.tool and draft.ours.get("lr_scheduler") == "constant":
        origin = draft.origins.get("warmup_steps")
        if origin and not draft.is_flag(origin):
            draft.unset("warmup_steps")
            draft.ignore(origin, f"{draft.tool}'s constant schedule has no warm-up; see constant_with_warmup")
        return False
    if draft.tool != AXOLOTL or "warmup_steps" in draft.ours:
        return False
    draft.notes["warmup_steps"] = "Axolotl's default -> warmup_steps: 3% of the steps, at most 100"
    return True


def translate_order(draft: ConfigDraft) -> None:
    if draft.is_on("curriculum_sampling"):
        draft.set("shuffle", False, "curriculum_sampling")
    for key, means_shuffle in {"disable_shuffling": False, "shuffle_merged_datasets": True}.items():
        is_on = draft.take_switch(key)
        if is_on is not None:
            draft.set("shuffle", is_on == means_shuffle, key)


def translate_intervals(draft: ConfigDraft, deferred: DeferredValues) -> None:
    _translate_interval(draft, deferred, "eval_steps", "evals_per_epoch", "eval_strategy", "evaluation_strategy")
    _translate_interval(draft, deferred, "save_steps", "saves_per_epoch", "save_strategy")


def _translate_interval(
    draft: ConfigDraft, deferred: DeferredValues, key: str, per_epoch: str, *strategies: str
) -> None:
    """`key` is eval_steps or save_steps. The other arguments name the foreign keys that affect it."""
    origin = per_epoch
    count = draft.take_number(per_epoch)
    if count == 0:
        draft.ignore(per_epoch, "turned off")
    for name in draft.present(*strategies):
        strategy = canonical(draft.foreign.pop(name))
        if (name, strategy) == ("save_strategy", "best"):
            draft.ignore(name, "the best step is always saved")
        elif strategy not in ("steps", "epoch", "false"):
            draft.refuse(name, f"{shown(strategy)} is not supported. Use steps, epoch or no")
        elif strategy == "epoch":
            origin = name
            count = 1
        elif strategy == "false" and not draft.is_flag(key) and draft.unset(key):
            draft.ignore(key, f"{name} is no")
        else:
            draft.ignore(name, f"{key} sets the interval")
    if count and not draft.is_flag(key):
        draft.unset(key)
        deferred.share_of_epoch[key] = 1 / count
        draft.notes[key] = f"{origin} -> {key}: {count:g} times per epoch"
    elif 0 < (as_number(draft.ours.get(key)) or 0) < 1:
        deferred.share_of_run[key] = float(draft.unset(key))


def check_best_metric(draft: ConfigDraft) -> None:
    """Another metric does no harm, unless it would pick the result or end the run."""
    if all(canonical(draft.ours.get(key, False)) in OFF for key in ("keep_best", "early_stopping_patience")):
        return
    is_grpo = objective_of(draft) == "grpo"
    metric = "reward" if is_grpo else "loss"
    allowed = {"metric_for_best_model": (metric, f"eval_{metric}"), "greater_is_better": ("true",) if is_grpo else OFF}
    for key in draft.present(*allowed):
        word = canonical(draft.foreign[key])
        if word not in allowed[key]:
            draft.refuse(
                key,
                f"{shown(word)} is not supported. The best step is the one with the "
                f"{'highest' if is_grpo else 'lowest'} validation {metric}. Remove the key to go by that",
            )
