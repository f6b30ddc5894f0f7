"""Turning other tools' keys into ours. Each is translated, listed as having no effect, or refused."""

from fnmatch import fnmatchcase
from typing import Any

from engine.config.other_tools import keys
from engine.config.other_tools.data import translate_data
from engine.config.other_tools.defaults import AXOLOTL, LLAMA_FACTORY, fill_defaults, find_tool
from engine.config.other_tools.draft import ConfigDraft, as_number, canonical
from engine.config.schema import Config, DeferredValues, unknown_key
from engine.config.values import ALL_LINEAR, as_list, listed

_OFF = ("false", "0", "[]", "{}")
_OBJECTIVES = {"sft": "sft", "pt": "pretrain", "dpo": "dpo"}


def translate(draft: ConfigDraft) -> DeferredValues:
    """Empties `draft.foreign`. Returns what can only be worked out once the ranks and the data are known."""
    tool = find_tool(draft)
    _rename(draft)
    _translate_objective(draft)
    _translate_quantize(draft)
    _translate_dtype(draft)
    _translate_targets(draft)
    _translate_warmup(draft)
    _translate_template(draft)
    _translate_order(draft)
    _translate_trackers(draft)
    translate_data(draft)
    fill_defaults(draft, tool)
    _check_best_metric(draft)
    has_default_warmup = tool == AXOLOTL and "warmup_steps" not in draft.ours
    if has_default_warmup:
        draft.notes["warmup_steps"] = "Axolotl's default -> warmup_steps: 3% of the steps, at most 100"
    is_packed = _translate_packing(
        draft, by_default=tool == LLAMA_FACTORY and draft.ours.get("objective") == "pretrain"
    )
    is_per_rank = _translate_batch(draft)
    deferred = DeferredValues(
        batch_is_per_rank=is_per_rank,
        batch_is_packed=is_packed and is_per_rank,
        bos_token=_translate_special_tokens(draft),
        has_default_warmup=has_default_warmup,
        defaults=frozenset(draft.defaults),
    )
    _translate_interval(draft, deferred, "eval_steps", "evals_per_epoch", "eval_strategy", "evaluation_strategy")
    _translate_interval(draft, deferred, "save_steps", "saves_per_epoch", "save_strategy")
    for key in list(draft.foreign):
        _ignore_or_refuse(draft, key)
    return deferred


def _rename(draft: ConfigDraft) -> None:
    def our_spelling(key: str, value: Any) -> Any:
        return keys.SPELLINGS.get(key, {}).get(canonical(value), value)

    for key, value in list(draft.ours.items()):
        if our_spelling(key, value) is not value:
            draft.replace(key, our_spelling(key, value), key)
    for key, names in keys.RENAMED.items():
        for name in sorted(draft.foreign.keys() & names.split()):
            draft.set(key, our_spelling(key, draft.foreign.pop(name)), name)
    if canonical(draft.ours.get("max_steps")) == "-1":
        draft.unset("max_steps")


def _translate_objective(draft: ConfigDraft) -> None:
    for key in draft.foreign.keys() & {"stage", "rl"}:
        word = canonical(draft.foreign.pop(key))
        if word in _OBJECTIVES:
            draft.set("objective", _OBJECTIVES[word], key)
        elif word not in _OFF:
            raise draft.refusal(
                key, f"{word[:40]} is not translated. For orpo, simpo, kto or grpo, set objective in a lorafleet config"
            )


def _translate_quantize(draft: ConfigDraft) -> None:
    for key, kind in {"load_in_4bit": "nf4", "load_in_8bit": "int8"}.items():
        is_on = draft.take_switch(key)
        if is_on is False:
            draft.ignore(key, "it is off")
        elif is_on:
            draft.set("quantize", kind, key)
    for key, kinds in {"adapter": {"qlora": "nf4", "lora": ""}, "quantization_bit": {"4": "nf4", "8": "int8"}}.items():
        if key in draft.foreign:
            word = canonical(draft.foreign.pop(key))
            if word not in kinds:
                raise draft.refusal(key, f"{word[:40]} is not supported. Use {' or '.join(kinds)}")
            if kinds[word]:
                draft.set("quantize", kinds[word], key)
            else:
                draft.ignore(key, "lora is the default here")
    key = "quantize_moe_experts"
    quantizes_experts = draft.take_switch(key)
    if quantizes_experts is False and canonical(draft.ours.get("quantize", "none")) != "none":
        raise draft.refusal(key, "false is not supported, as quantize always includes the experts. Remove the key")
    if quantizes_experts is not None:
        draft.ignore(key, "quantize always includes the experts")


def _translate_dtype(draft: ConfigDraft) -> None:
    if canonical(draft.foreign.get("bf16")) == "auto":
        draft.foreign.pop("fp16", None)  # beside `bf16: auto`, it only names the fallback
        draft.foreign.pop("bf16")
        if "dtype" not in draft.ours:
            draft.replace("dtype", "auto", "bf16")
    switches = {key: draft.take_switch(key) for key in ("bf16", "pure_bf16", "fp16")}
    if switches["bf16"] is False and switches["fp16"] is False and not switches["pure_bf16"]:
        draft.set("dtype", "fp32", "fp16")
        return
    for key, is_on in switches.items():
        if is_on:
            draft.set("dtype", key.removeprefix("pure_"), key)
        elif is_on is False:
            draft.ignore(key, "it is off")


def _translate_targets(draft: ConfigDraft) -> None:
    key = "lora_target_modules"
    origin = "lora_target_linear"
    is_on = draft.take_switch(origin)
    if is_on and not draft.overrides(draft.origins.get(key, ""), origin):
        draft.replace(key, [ALL_LINEAR, *listed(as_list(draft.ours.get(key)))], origin)
    elif is_on is not None:
        draft.ignore(origin, "a flag overrides it" if is_on else "it is off")
    for origin in draft.foreign.keys() & {"lora_modules_to_save", "modules_to_save", "additional_target"}:
        names = set(map(str, listed(as_list(draft.foreign.pop(origin)))))
        if names == {"embed_tokens", "lm_head"}:
            draft.set("train_embeddings", "all", origin)
        elif names:
            raise draft.refusal(origin, "only embed_tokens and lm_head can be trained whole, and together. List those")


def _translate_warmup(draft: ConfigDraft) -> None:
    ratio = draft.take_number("warmup_ratio")
    if ratio is None:
        return
    if ratio >= 1:
        raise draft.refusal("warmup_ratio", f"got {ratio:g}. Give a fraction below 1")
    if as_number(draft.ours.get("warmup_steps")) and not draft.overrides("warmup_ratio", "warmup_steps"):
        draft.ignore("warmup_ratio", "warmup_steps wins, as in transformers")
    else:
        draft.replace("warmup_steps", ratio, "warmup_ratio")


def _translate_template(draft: ConfigDraft) -> None:
    name = canonical(draft.ours.get("chat_template"))
    if name == "default" and draft.origins["chat_template"] == "template":
        draft.replace("chat_template", "human_assistant", "template")
        draft.defaults.add("chat_template")  # so that a resumed run keeps the template that it started with
    if name.startswith("tokenizer_default") or (name == "jinja" and "chat_template_jinja" in draft.foreign):
        draft.unset("chat_template")
    if "chat_template_jinja" in draft.foreign:
        draft.set("chat_template", draft.foreign.pop("chat_template_jinja"), "chat_template_jinja")


def _translate_order(draft: ConfigDraft) -> None:
    for key, means_shuffle in {"disable_shuffling": False, "shuffle_merged_datasets": True}.items():
        is_on = draft.take_switch(key)
        if is_on is not None:
            draft.set("shuffle", is_on == means_shuffle, key)


def _translate_trackers(draft: ConfigDraft) -> None:
    wanted = {name: f"use_{name}" for name in ("tensorboard", "wandb", "mlflow") if draft.take_switch(f"use_{name}")}
    if "wandb_project" in draft.foreign:
        wanted["wandb"] = "wandb_project"
        draft.set("report_project", draft.foreign.pop("wandb_project"), "wandb_project")
    if wanted and "report_to" not in draft.ours:
        draft.replace("report_to", list(wanted), ", ".join(wanted.values()))
    elif wanted:
        draft.ignore(", ".join(wanted.values()), "report_to names the trackers")


def _check_best_metric(draft: ConfigDraft) -> None:
    """Another metric does no harm, unless it would pick the result or end the run."""
    if all(canonical(draft.ours.get(key, False)) in _OFF for key in ("keep_best", "early_stopping_patience")):
        return
    for key, allowed in {"metric_for_best_model": ("loss", "eval_loss"), "greater_is_better": _OFF}.items():
        if key in draft.foreign and canonical(draft.foreign[key]) not in allowed:
            raise draft.refusal(
                key,
                f"{canonical(draft.foreign[key])[:40]} is not supported. The best step is the one with the lowest "
                "held-out loss. Remove the key to go by that",
            )


def _translate_packing(draft: ConfigDraft, by_default: bool) -> bool:
    """Returns whether the batch size counts packed sequences, and not rows."""
    switches = {key: draft.take_switch(key) for key in ("sample_packing", "packing", "neat_packing")}
    for key, is_on in switches.items():
        if is_on is False:
            draft.ignore(key, "it is off")
        elif is_on:
            draft.notes[key] = f"{key} -> a batch per device counts runs of max_length tokens"
    return any(switches.values()) or (by_default and switches["packing"] is None)


def _translate_batch(draft: ConfigDraft) -> bool:
    """Returns whether global_batch_size is still to be multiplied by the ranks."""
    size_keys = ("per_device_train_batch_size", "micro_batch_size")
    steps_key = "gradient_accumulation_steps"
    # Flags come last, since they win.
    present = sorted((key for key in (*size_keys, steps_key) if key in draft.foreign), key=draft.is_flag)
    if not present:
        return False
    factors = {key: draft.take_count(key) for key in present}
    global_key = draft.origins.get("global_batch_size")
    if global_key and not draft.overrides(present[-1], global_key):
        for key in factors:
            draft.ignore(key, f"{global_key} is the whole step, and the planner splits it")
        return False
    sizes = [key for key in present if key in size_keys]
    if not sizes:
        raise draft.refusal(
            steps_key, "it multiplies a batch per device, which is not set. Set global_batch_size instead"
        )
    if factors[sizes[0]] != factors[sizes[-1]] and not draft.overrides(sizes[-1], sizes[0]):
        raise draft.refusal(sizes[-1], f"it differs from {sizes[0]}. Keep one")
    size = factors[sizes[-1]] * factors.get(steps_key, 1)
    draft.replace("global_batch_size", size, sizes[-1])
    draft.notes["global_batch_size"] = f"{' x '.join(present)} -> global_batch_size: {size} x the data-parallel ranks"
    return True


def _translate_special_tokens(draft: ConfigDraft) -> str | None:
    """Returns the BOS token that the config expects the tokenizer to have."""
    tokens = draft.foreign.pop("special_tokens", {})
    if not isinstance(tokens, dict) or tokens.keys() - {"bos_token", "eos_token", "pad_token", "unk_token"}:
        raise draft.refusal("special_tokens", "it takes bos, eos, pad and unk tokens. List others in add_tokens")
    if tokens.get("eos_token"):
        draft.set("eos_token", tokens["eos_token"], "special_tokens")
    for name in sorted(tokens.keys() & {"pad_token", "unk_token"}):
        draft.ignore(f"special_tokens.{name}", "no row holds such a token")
    return str(tokens["bos_token"]) if tokens.get("bos_token") else None


def _translate_interval(
    draft: ConfigDraft, deferred: DeferredValues, key: str, per_epoch: str, *strategies: str
) -> None:
    """`key` is eval_steps or save_steps. The other arguments name the foreign keys that affect it."""
    origin = per_epoch
    count = draft.take_number(per_epoch)
    for name in draft.foreign.keys() & set(strategies):
        strategy = canonical(draft.foreign.pop(name))
        if (name, strategy) == ("save_strategy", "best"):
            draft.ignore(name, "the best step is always saved")
            continue
        if strategy not in ("steps", "epoch", "false"):
            raise draft.refusal(name, f"{strategy[:40]} is not supported. Use steps, epoch or no")
        if strategy == "epoch":
            origin = name
            count = 1
        elif strategy == "false" and not draft.is_flag(key) and draft.unset(key):
            draft.ignore(key, f"{name} is no")
        else:
            draft.ignore(name, f"{key} sets the interval")
    if count and not draft.is_flag(key):
        draft.unset(key)
        deferred.share_of_epoch[key] = 1 / count
        draft.notes[key] = f"{origin} -> {key}: {count:g} an epoch"
    elif 0 < (as_number(draft.ours.get(key)) or 0) < 1:
        deferred.share_of_run[key] = float(draft.unset(key))


def _ignore_or_refuse(draft: ConfigDraft, key: str) -> None:
    if key == "nproc":
        raise draft.refusal(key, "it belongs to the machine, not to a file. Pass --nproc, or nproc to engine.train")
    value = draft.foreign[key]
    if key == "plugins" and all(str(name).endswith(keys.HARMLESS_PLUGINS) for name in listed(value)):
        draft.ignore(key, "the kernels and precision are the engine's own")
        return
    for fixed in keys.FIXED:
        if key in fixed.keys.split():
            word = canonical(value)
            if word not in (fixed.allowed or _OFF):
                raise draft.refusal(
                    key,
                    f"{word[:40]} is not supported, and ignoring it would change the result. {fixed.explanation}. "
                    "Remove the key to train without it",
                )
            draft.ignore(key, f"{word} is the default here" if fixed.allowed else "it is off")
            return
    for reason, patterns in keys.WITHOUT_EFFECT.items():
        if any(fnmatchcase(key, pattern) for pattern in patterns.split()):
            draft.ignore(key, reason)
            return
    raise unknown_key(draft.place(key), key, [*Config.model_fields, *_foreign_key_names()])


def _foreign_key_names() -> list[str]:
    groups = [*keys.RENAMED.values(), *keys.COMPUTED.values(), *keys.WITHOUT_EFFECT.values()]
    groups += [fixed.keys for fixed in keys.FIXED]
    return [name for group in groups for name in group.split() if "*" not in name]
