"""Other tools' keys -> ours. Each is translated, listed as having no effect, or refused."""

from fnmatch import fnmatchcase
from typing import Any

from engine.config import other_keys
from engine.config.given import Given, as_number, word_of
from engine.config.other_data import translate_data
from engine.config.other_defaults import AXOLOTL, FACTORY, fill_defaults, find_tool
from engine.config.schema import Config, DeferredValues, unknown_key
from engine.config.values import ALL_LINEAR, as_list, listed

_OFF = ("false", "0", "[]", "{}")
_OBJECTIVES = {"sft": "sft", "pt": "pretrain", "dpo": "dpo"}


def translate(given: Given) -> DeferredValues:
    tool = find_tool(given)
    _rename(given)
    for step in (_objective, _quantize, _dtype, _targets, _warmup, _template, _order, _trackers, translate_data):
        step(given)
    fill_defaults(given, tool)
    has_default_warmup = tool == AXOLOTL and "warmup_steps" not in given.ours
    if has_default_warmup:
        given.translated["warmup_steps"] = "Axolotl's default -> warmup_steps: 3% of the steps, at most 100"
    is_packed = _is_packed(given, by_default=tool == FACTORY and given.ours.get("objective") == "pretrain")
    is_per_rank = _batch(given)
    deferred = DeferredValues(
        batch_is_per_rank=is_per_rank,
        batch_is_packed=is_packed and is_per_rank,
        bos_token=_special_tokens(given),
        has_default_warmup=has_default_warmup,
        defaults=frozenset(given.defaults),
    )
    _interval(given, deferred, "eval_steps", "evals_per_epoch", "eval_strategy", "evaluation_strategy")
    _interval(given, deferred, "save_steps", "saves_per_epoch", "save_strategy")
    for key in list(given.left):
        _dismiss(given, key)
    return deferred


def _rename(given: Given) -> None:
    def respelt(key: str, value: Any) -> Any:
        return other_keys.SPELLINGS.get(key, {}).get(word_of(value), value)

    for key, value in list(given.ours.items()):
        if respelt(key, value) is not value:
            given.replace(key, respelt(key, value), key)
    for key, names in other_keys.RENAMED.items():
        for name in sorted(given.left.keys() & names.split()):
            given.set(key, respelt(key, given.left.pop(name)), name)
    if word_of(given.ours.get("max_steps")) == "-1":
        given.unset("max_steps")


def _objective(given: Given) -> None:
    for key in given.left.keys() & {"stage", "rl"}:
        if (word := word_of(given.left.pop(key))) in _OBJECTIVES:
            given.set("objective", _OBJECTIVES[word], key)
        elif word not in _OFF:
            raise given.refusal(key, f"{word[:40]} is not supported. The objectives are sft, pretrain and dpo")


def _quantize(given: Given) -> None:
    for key, kind in {"load_in_4bit": "nf4", "load_in_8bit": "int8"}.items():
        if (is_on := given.take_switch(key)) is False:
            given.ignore(key, "it is off")
        elif is_on:
            given.set("quantize", kind, key)
    for key, kinds in {"adapter": {"qlora": "nf4", "lora": ""}, "quantization_bit": {"4": "nf4", "8": "int8"}}.items():
        if key in given.left:
            if (word := word_of(given.left.pop(key))) not in kinds:
                raise given.refusal(key, f"{word[:40]} is not supported. Use {' or '.join(kinds)}")
            if kinds[word]:
                given.set("quantize", kinds[word], key)
            else:
                given.ignore(key, "lora is the default here")


def _dtype(given: Given) -> None:
    if word_of(given.left.get("bf16")) == "auto":
        given.left.pop("fp16", None)  # which is then only the fallback
        given.left.pop("bf16")
        if "dtype" not in given.ours:
            given.replace("dtype", "auto", "bf16")
    switches = {key: given.take_switch(key) for key in ("bf16", "pure_bf16", "fp16")}
    if switches["bf16"] is switches["fp16"] is False and not switches["pure_bf16"]:
        given.set("dtype", "fp32", "fp16")
        return
    for key, is_on in switches.items():
        if is_on:
            given.set("dtype", key.removeprefix("pure_"), key)
        elif is_on is False:
            given.ignore(key, "it is off")


def _targets(given: Given) -> None:
    key, origin = "lora_target_modules", "lora_target_linear"
    if (is_on := given.take_switch(origin)) and given.is_flag(given.origins.get(key, "")) <= given.is_flag(origin):
        given.replace(key, [ALL_LINEAR, *listed(as_list(given.ours.get(key)))], origin)
    elif is_on is not None:
        given.ignore(origin, "a flag overrides it" if is_on else "it is off")
    for origin in given.left.keys() & {"lora_modules_to_save", "modules_to_save", "additional_target"}:
        names = set(map(str, listed(as_list(given.left.pop(origin)))))
        if names == {"embed_tokens", "lm_head"}:
            given.set("train_embeddings", "all", origin)
        elif names:
            raise given.refusal(origin, "only embed_tokens and lm_head can be trained whole, and together. List those")


def _warmup(given: Given) -> None:
    if (ratio := given.take_number("warmup_ratio")) is None:
        return
    if ratio >= 1:
        raise given.refusal("warmup_ratio", f"got {ratio:g}. Give a fraction below 1")
    if as_number(given.ours.get("warmup_steps")) and given.is_flag("warmup_ratio") <= given.is_flag("warmup_steps"):
        given.ignore("warmup_ratio", "warmup_steps wins, as in transformers")
    else:
        given.replace("warmup_steps", ratio, "warmup_ratio")


def _template(given: Given) -> None:
    name = word_of(given.ours.get("chat_template"))
    if name == "default" and given.origins["chat_template"] == "template":
        given.replace("chat_template", "human_assistant", "template")
        given.defaults.add("chat_template")  # a stored run keeps what the name meant to it
    if name.startswith("tokenizer_default") or (name == "jinja" and "chat_template_jinja" in given.left):
        given.unset("chat_template")
    if "chat_template_jinja" in given.left:
        given.set("chat_template", given.left.pop("chat_template_jinja"), "chat_template_jinja")


def _order(given: Given) -> None:
    for key, means_shuffle in {"disable_shuffling": False, "shuffle_merged_datasets": True}.items():
        if (is_on := given.take_switch(key)) is not None:
            given.set("shuffle", is_on == means_shuffle, key)


def _trackers(given: Given) -> None:
    wanted = {name: f"use_{name}" for name in ("tensorboard", "wandb", "mlflow") if given.take_switch(f"use_{name}")}
    if "wandb_project" in given.left:
        wanted["wandb"] = "wandb_project"
        given.set("report_project", given.left.pop("wandb_project"), "wandb_project")
    if wanted and "report_to" not in given.ours:
        given.replace("report_to", list(wanted), ", ".join(wanted.values()))
    elif wanted:
        given.ignore(", ".join(wanted.values()), "report_to names the trackers")


def _is_packed(given: Given, by_default: bool) -> bool:
    switches = {key: given.take_switch(key) for key in ("sample_packing", "packing", "neat_packing")}
    for key, is_on in switches.items():
        if is_on is False:
            given.ignore(key, "it is off")
        elif is_on:
            given.translated[key] = f"{key} -> a batch per device counts runs of max_length tokens"
    return any(switches.values()) or (by_default and switches["packing"] is None)


def _batch(given: Given) -> bool:
    """Returns whether global_batch_size is still to be multiplied by the ranks."""
    names, steps = ("per_device_train_batch_size", "micro_batch_size"), "gradient_accumulation_steps"
    present = sorted((key for key in (*names, steps) if key in given.left), key=given.is_flag)
    factors = {key: int(given.take_number(key, whole=True) or 0) for key in present}
    whole = given.origins.get("global_batch_size")
    if not factors or (whole and given.is_flag(present[-1]) <= given.is_flag(whole)):
        for key in factors:
            given.ignore(key, f"{whole} is the whole step, and the planner splits it")
        return False
    sizes = [key for key in present if key in names]
    if not sizes:
        raise given.refusal(steps, "it multiplies a batch per device, which is not set. Set global_batch_size instead")
    if factors[sizes[0]] != factors[sizes[-1]] and given.is_flag(sizes[0]) == given.is_flag(sizes[-1]):
        raise given.refusal(sizes[-1], f"it differs from {sizes[0]}. Keep one")
    given.replace("global_batch_size", factors[sizes[-1]] * factors.get(steps, 1), sizes[-1])
    given.translated["global_batch_size"] = (
        f"{' x '.join(present)} -> global_batch_size: {given.ours['global_batch_size']} x the data-parallel ranks"
    )
    return True


def _special_tokens(given: Given) -> str | None:
    """Returns the BOS token that the config counts on."""
    tokens = given.left.pop("special_tokens", {})
    if not isinstance(tokens, dict) or tokens.keys() - {"bos_token", "eos_token", "pad_token", "unk_token"}:
        raise given.refusal("special_tokens", "it takes bos, eos, pad and unk tokens. List others in add_tokens")
    if tokens.get("eos_token"):
        given.set("eos_token", tokens["eos_token"], "special_tokens")
    for name in sorted(tokens.keys() & {"pad_token", "unk_token"}):
        given.ignore(f"special_tokens.{name}", "no row holds such a token")
    return str(tokens["bos_token"]) if tokens.get("bos_token") else None


def _interval(given: Given, deferred: DeferredValues, key: str, per_epoch: str, *strategies: str) -> None:
    origin, count = per_epoch, given.take_number(per_epoch)
    for name in given.left.keys() & set(strategies):
        if (strategy := word_of(given.left.pop(name))) not in ("steps", "epoch", "false"):
            raise given.refusal(name, f"{strategy[:40]} is not supported. Use steps, epoch or no")
        if strategy == "epoch":
            origin, count = name, 1
        elif strategy == "false" and not given.is_flag(key) and given.unset(key):
            given.ignore(key, f"{name} is no")
        else:
            given.ignore(name, f"{key} says when")
    if count and not given.is_flag(key):
        given.unset(key)
        deferred.share_of_epoch[key] = 1 / count
        given.translated[key] = f"{origin} -> {key}: {count:g} an epoch"
    elif 0 < (as_number(given.ours.get(key)) or 0) < 1:
        deferred.share_of_run[key] = float(given.unset(key))


def _dismiss(given: Given, key: str) -> None:
    if key == "nproc":
        raise given.refusal(key, "it belongs to the machine, not to a file. Pass --nproc, or nproc to engine.train")
    word = word_of(given.left[key])
    if key == "plugins" and all(str(name).endswith(other_keys.HARMLESS_PLUGINS) for name in listed(given.left[key])):
        return given.ignore(key, "the kernels and precision are the engine's own")
    for fixed in [*other_keys.FIXED, other_keys.Fixed("plugins", (), "Other tools' plugins cannot run")]:
        if key in fixed.keys.split():
            if word not in (fixed.allowed or _OFF):
                raise given.refusal(
                    key, f"{word[:40]} is not supported, and ignoring it would change the result. {fixed.instead}. "
                    "Remove the key to train without it",
                )  # fmt: skip
            return given.ignore(key, "that is the default here" if fixed.allowed else "it is off")
    for reason, patterns in other_keys.WITHOUT_EFFECT.items():
        if any(fnmatchcase(key, pattern) for pattern in patterns.split()):
            return given.ignore(key, reason)
    tables = [*other_keys.RENAMED.values(), *other_keys.COMPUTED.values(), *other_keys.WITHOUT_EFFECT.values()]
    known = [name for names in (*tables, *(fixed.keys for fixed in other_keys.FIXED)) for name in names.split()]
    raise unknown_key(given.place(key), key, [*Config.model_fields, *(name for name in known if "*" not in name)])
