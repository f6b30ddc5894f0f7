"""From a YAML file and flags, or from a mapping, to settings. Flags win."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from engine.config.given import Given
from engine.config.schema import Config, RunSettings, S, Settings, check
from engine.config.translate import translate
from engine.config.yaml_file import read_yaml
from engine.errors import InputError

_SPLIT_BY_THE_SCHEMA = {"lora_target_modules", "gpu_memory"}
_LISTS = {"add_tokens", "data", "eval_data", "columns", "report_to"}


def read_config(path: Path | None, flags: Sequence[str] = ()) -> Config:
    return read_settings(Config, path, flags)


def read_settings(schema: type[S], path: Path | None, flags: Sequence[str]) -> S:
    values, places = read_yaml(path) if path else ({}, {})
    for key, value in _read_flags(schema, flags).items():
        values[key], places[key] = value, f"--{key}"
    return from_values(schema, values, places, path.parent if path else Path())


def from_values(
    schema: type[S], values: Mapping[str, Any], places: Mapping[str, str] | None = None, folder: Path = Path()
) -> S:
    if not issubclass(schema, RunSettings):
        return check(schema, values, places)
    given = Given(values, places or {}, folder)
    unsettled = translate(given)
    settings: Any = check(schema, given.ours, given.ours_places())
    settings._unsettled = unsettled
    given.log_notes()
    return settings


def _read_flags(schema: type[Settings], flags: Sequence[str]) -> dict[str, Any]:
    given: dict[str, list[str]] = {}
    words: list[str] | None = None
    for flag in flags:
        if flag.startswith("--"):
            key, equals, value = flag[2:].partition("=")
            words = given[key.replace("-", "_")] = [value] if equals else []
        elif words is None:
            raise InputError(f"{flag}: unexpected argument. Give one config file first, then --key value pairs.")
        else:
            words.append(flag)
    return {key: _flag_value(schema, key, words) for key, words in given.items()}


def _flag_value(schema: type[Settings], key: str, words: list[str]) -> Any:
    field = schema.model_fields.get(key)  # without one, it is another tool's or a misspelling
    if not words:
        if field and field.annotation is not bool and key not in ("recompute", "resume"):
            raise InputError(f"--{key}: no value follows. Write --{key} VALUE.")
        return True
    if len(words) == 1:
        return words[0]
    if field and key not in _LISTS | _SPLIT_BY_THE_SCHEMA:
        raise InputError(f"--{key}: got {len(words)} values. Give one, in quotes if it has spaces.")
    return " ".join(words) if key in _SPLIT_BY_THE_SCHEMA else words
