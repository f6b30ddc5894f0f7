"""Checking the key `sweep`: which keys may vary between runs that share a model, and whether the runs differ."""

import math
from collections.abc import Mapping
from typing import Any

from engine.config.messages import unknown_key
from engine.config.schema import OptimizerSettings, RunSettings, check_value
from engine.errors import InputError, Problems

MOST_RUNS = 256

_ADAPTER_KEYS = [key for key in RunSettings.model_fields if key.startswith("lora_")] + ["use_rslora"]
_KEYS_THAT_VARY = [*OptimizerSettings.model_fields, *_ADAPTER_KEYS, "seed"]
_ADAM_KEYS = ("adam_beta1", "adam_beta2", "adam_epsilon")
# Any key that is not listed belongs to the objective.
_WHY_SHARED = {
    "share one loaded base model": "model revision quantize dtype add_tokens train_embeddings",
    "start from one init_adapter, which can also change the base model and the tokenizer": "init_adapter",
    "share one layout and memory plan, which does not change their results": """
        parallel pipeline_stages context_parallel gpu_memory host_memory offload_weights micro_batch_tokens
        recompute kernels""",
    "share one set of tokenized rows": """
        data eval_data val_size columns system_prompt prompt_format answer_format encoding max_length long_rows
        max_rows drop_duplicates cache_dir train_on_inputs chat_template chat_template_kwargs eos_token""",
    "take their steps together": "global_batch_size epochs max_steps shuffle",
    "are evaluated and chosen by one rule, so that they can be compared": """
        eval_steps keep_best early_stopping_patience""",
    "are saved and reported together, which does not change their results": """
        output_dir resume save_steps save_total_limit report_rows report_to report_project sweep""",
}


def check_grid(grid: Mapping[str, tuple], others: Mapping[str, Any], place: str) -> dict[str, tuple]:
    """`grid`, with each value as its key's type. `others` has the config's values, which need not be checked yet."""
    runs = math.prod(map(len, grid.values()))
    if runs > MOST_RUNS:
        raise InputError(f"{place}: that makes {runs:,} runs, over the limit of {MOST_RUNS}. Give fewer values.")
    problems = Problems()
    checked = {}
    for key, values in grid.items():
        with problems.collect():
            _check_can_vary(key, grid, others, f"{place} {key[:100]}")
            checked[key] = _checked_values(key, values, f"{place} {key}")
    problems.raise_any()
    return checked


def _check_can_vary(key: str, grid: Mapping[str, tuple], others: Mapping[str, Any], place: str) -> None:
    if key not in RunSettings.model_fields:
        raise unknown_key(place, key, _KEYS_THAT_VARY)
    if key not in _KEYS_THAT_VARY:
        reason = next((why for why, keys in _WHY_SHARED.items() if key in keys.split()), "share one objective")
        raise InputError(
            f"{place}: it cannot vary, as a sweep's runs {reason}. "
            "Only seed and the optimizer's and LoRA's keys can. Train once for each value instead."
        )
    if others.get("init_adapter") and key in _ADAPTER_KEYS and key != "lora_dropout":
        raise InputError(f"{place}: init_adapter decides it, so these runs would be identical. Remove one of the two.")
    if key in _ADAM_KEYS and set(map(str, grid.get("optimizer", [others.get("optimizer")]))) == {"sgd"}:
        raise InputError(f"{place}: sgd does not use it, so these runs would be identical. Remove one of the two.")
    if key == "loraplus_lr_embedding" and not (grid.get("loraplus_lr_ratio") or others.get("loraplus_lr_ratio")):
        raise InputError(f"{place}: only LoRA+ uses it, so these runs would be identical. Set loraplus_lr_ratio.")


def _checked_values(key: str, values: tuple, place: str) -> tuple:
    if not values or any(value is None or value == "" for value in values):
        what = "a value is blank" if values else "the list is empty"
        raise InputError(f"{place}: {what}. Give the values to try, or leave the key out.")
    checked = tuple(check_value(key, value, place) for value in values)
    # The order of targets means nothing.
    compared = [set(value) if isinstance(value, tuple) else value for value in checked]
    for index, value in enumerate(compared):
        if value in compared[:index]:
            raise InputError(f"{place}: {str(values[index])[:80]} is given twice. Keep one.")
    return checked
