"""From a YAML file and flags, or from a mapping, to settings. Flags win."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from engine.config.given import Given
from engine.config.other_data import DATA_KEYS
from engine.config.other_defaults import own_defaults
from engine.config.other_keys import COMPUTED, RENAMED
from engine.config.schema import Config, RunSettings, S, Settings, check
from engine.config.translate import translate
from engine.config.values import as_list, tokens_to_add, with_rows_marked
from engine.config.yaml_file import read_yaml
from engine.errors import InputError

log = logging.getLogger(__name__)

_TOKEN_LISTS = {"add_tokens", *RENAMED["add_tokens"].split()}
_WORD_LISTS = {
    "gpu_memory",
    "report_to",
    "lora_target_modules",
    *RENAMED["lora_target_modules"].split(),
    *COMPUTED["train_embeddings"].split(),
}
_ITEM_LISTS = {"columns", "chat_template_kwargs", *DATA_KEYS, *DATA_KEYS["data"], *DATA_KEYS["eval_data"]}


def read_config(path: Path | None, flags: Sequence[str] = ()) -> Config:
    return read_settings(Config, path, flags)


def read_settings(schema: type[S], path: Path | None, flags: Sequence[str]) -> S:
    values, places = read_yaml(path) if path else ({}, {})
    for key, value in _read_flags(schema, flags).items():
        values[key] = value
        places[key] = f"--{key}"
    return from_values(schema, values, places, path.parent if path else Path())


def from_values(
    schema: type[S], values: Mapping[str, Any], places: Mapping[str, str] | None = None, folder: Path = Path()
) -> S:
    if not issubclass(schema, RunSettings):
        return check(schema, values, places)
    given = Given(with_rows_marked(values), places or {}, folder)
    is_foreign = bool(given.left)
    deferred = translate(given)
    settings: Any = check(schema, given.ours, given.ours_places())
    settings._deferred = deferred
    given.log_notes()
    if is_foreign and (defaults := own_defaults(given)):
        log.info("Not set, so lorafleet's defaults apply, which may differ from the other tool's: %s.", defaults)
    return settings


def last_value(flag: str, values: Sequence[Any]) -> Any:
    """Of a flag that takes one."""
    if len(values) > 1:
        log.warning("%s is given %d times, and the last wins: %s.", flag, len(values), values[-1])
    return values[-1]


def _read_flags(schema: type[Settings], flags: Sequence[str]) -> dict[str, Any]:
    given: dict[str, list[list[str]]] = {}  # for each key, the words after each of its flags
    words: list[str] | None = None
    for flag in flags:
        if flag.startswith("--"):
            key, equals, value = flag[2:].partition("=")
            words = [value] if equals else []
            given.setdefault(key.replace("-", "_"), []).append(words)
        elif words is None:
            raise InputError(f"{flag}: unexpected argument. Give one config file first, then --key value pairs.")
        else:
            words.append(flag)
    return {key: _joined(key, [_flag_value(schema, key, words) for words in each]) for key, each in given.items()}


def _flag_value(schema: type[Settings], key: str, words: list[str]) -> Any:
    field = schema.model_fields.get(key)  # without one, it is another tool's or a misspelling
    is_list = key in _TOKEN_LISTS | _WORD_LISTS | _ITEM_LISTS
    if not words:
        if is_list or (field and field.annotation is not bool and key not in ("recompute", "resume")):
            raise InputError(f"--{key}: no value follows. Write --{key} VALUE.")
        return True
    if len(words) == 1:
        return words[0]
    if field and not is_list:
        raise InputError(f"--{key}: got {len(words)} values. Give one, in quotes if it has spaces.")
    return " ".join(words) if key in _WORD_LISTS else words


def _joined(key: str, values: list[Any]) -> Any:
    """The value of a flag that may be given several times."""
    if len(values) == 1:
        return values[0]
    if key in _TOKEN_LISTS:
        return [token for value in values for token in tokens_to_add(value)]
    if key in _WORD_LISTS:
        return " ".join(word for value in values for word in as_list(value))
    if key in _ITEM_LISTS:
        return [item for value in values for item in ([value] if isinstance(value, str) else value)]
    return last_value(f"--{key}", values)
