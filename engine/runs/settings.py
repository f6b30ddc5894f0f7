"""A resumed run takes the keys that it leaves unset from its checkpoint, so a changed default does not change it."""

import logging
from dataclasses import replace
from typing import Any

from engine.adapters import peft_files
from engine.config.schema import Config, ParameterTargets, check
from engine.config.yaml_file import read_yaml
from engine.runs.checkpoints import Saved
from engine.runs.folder import CONFIG_FILE
from engine.text import read_json_object
from engine.weights.source import read_tokenizer

log = logging.getLogger(__name__)

# These belong to the machine or to the command, and not to the run. `dtype: auto` follows the checkpoint anyway.
_NOT_INHERITED = {
    "reward",  # only the user names code to run, and never a checkpoint
    "model",
    "data",
    "output_dir",
    "resume",
    "cache_dir",
    "parallel",
    "pipeline_stages",
    "context_parallel",
    "dtype",
    "gpu_memory",
    "host_memory",
    "offload_weights",
    "micro_batch_tokens",
    "recompute",
    "kernels",
}
# If the user sets one key of such a pair, the other is not inherited, since it would override or contradict it.
_ALTERNATIVES = {"max_steps": "epochs", "epochs": "max_steps", "val_size": "eval_data", "eval_data": "val_size"}
_IDENTITY_KEYS = ("quantize", "lora_r", "lora_alpha", "use_rslora", "global_batch_size", "shuffle", "seed")


def to_record(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in _NOT_INHERITED}


def recorded(saved: Saved) -> dict[str, Any]:
    """The settings of a checkpoint's run. An older one holds only some, and the rest are in lorafleet.yaml."""
    record = saved.record
    if "config" in record:
        return to_record(record["config"])
    if "settings" not in record:
        return {}  # saved by a custom loop, which is refused later
    beside = saved.folder.parent / CONFIG_FILE
    values = read_yaml(beside)[0] if beside.exists() else {}
    values |= record["settings"] | {key: record["identity"][key] for key in _IDENTITY_KEYS}
    if record["identity"]["init_adapter"]:
        # The run may have used the base's end token and template, while they now default to init_adapter's.
        tokenizer = read_tokenizer(saved.folder)
        values["eos_token"] = tokenizer.eos_token
        if isinstance(tokenizer.chat_template, str):
            values["chat_template"] = tokenizer.chat_template
    return {key: value for key, value in to_record(values).items() if key in Config.model_fields}


def inherit(config: Config, earlier: dict[str, Any]) -> Config:
    """`config`, with the keys that the user left unset taken from `earlier`."""
    if not earlier:
        return config
    deferred = config.deferred
    set_by_user = config.keys_set_by_user | {*deferred.share_of_epoch, *deferred.share_of_run}
    taken = {
        key: value
        for key, value in earlier.items()
        if key not in set_by_user and _ALTERNATIVES.get(key) not in set_by_user
    }
    resumed = check(Config, taken | {key: getattr(config, key) for key in set_by_user})
    deferred = replace(deferred, has_default_warmup=False)
    if "global_batch_size" in taken:
        deferred = replace(deferred, batch_is_per_rank=False, batch_is_packed=False)
    changed = {key: str(getattr(resumed, key)) for key in taken if getattr(resumed, key) != getattr(config, key)}
    if changed:
        shown = (f"{key}: {value}" if len(value) < 40 else key for key, value in changed.items())
        log.info("Settings taken from the checkpoint: %s.", ", ".join(shown))
    return resumed.with_deferred(deferred)


def adapted_parameters(saved: Saved, config: Config) -> ParameterTargets | None:
    """The parameters that the checkpoint has adapters on, if `config` names the targets as its run did.

    Whether a module's name also means the experts depends on the versions of lorafleet and PEFT.
    """
    earlier = recorded(saved)
    modules = earlier.get("lora_target_modules", config.lora_target_modules)
    parameters = earlier.get("lora_target_parameters", ())
    if set(modules) != set(config.lora_target_modules) or set(parameters) != set(config.lora_target_parameters):
        return None
    adapter = read_json_object(saved.folder / peft_files.CONFIG_FILE)
    names = tuple(adapter.get("target_parameters", ()))
    return ParameterTargets(names, adapter.get("rank_pattern", {}), adapter.get("alpha_pattern", {}))
