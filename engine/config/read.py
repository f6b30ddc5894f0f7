"""From a YAML file and flags to a Config. Flags win."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from engine.config.schema import Config, S, Settings, check
from engine.errors import InputError, first_line
from engine.text import read_text

_MAX_CHARACTERS = 1 << 20
_MAX_DEPTH = 2  # a mapping of lists
_LISTS = {"lora_target_modules", "add_tokens", "gpu_memory"}


def read_config(path: Path | None, flags: Sequence[str] = ()) -> Config:
    return read_settings(Config, path, flags)


def read_settings(schema: type[S], path: Path | None, flags: Sequence[str]) -> S:
    values, places = _read_yaml(path) if path else ({}, {})
    for key, value in _read_flags(schema, flags).items():
        values[key], places[key] = value, f"--{key}"
    return check(schema, values, places)


def _read_yaml(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    text = read_text(path)
    if len(text) > _MAX_CHARACTERS:
        raise InputError(f"{path} is over 1 MiB, too large for a config. Pass a data file as --data.")
    try:
        _refuse_nesting(path, text)
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line}: {error.problem}. Write one `key: value` a line.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path}: {first_line(error)}. Save the config as plain text.") from None
    if root is None:
        return {}, {}
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} is not a config. Write one `key: value` a line.")
    values: dict[str, Any] = {}
    places: dict[str, str] = {}
    for key_node, node in root.value:
        key = str(key_node.value)
        places[key] = f"{path}, line {key_node.start_mark.line + 1}, {key}"
        if key in values:
            raise InputError(f"{places[key]}: this key is set twice. Keep one.")
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if not all(isinstance(item, yaml.ScalarNode) for item in items):
            raise InputError(f"{places[key]}: the config is flat. Give one value or a list of values.")
        # Values stay text until the schema reads them, so that 1e-4 is a number and a folder called 007 is not.
        unset = node.tag == "tag:yaml.org,2002:null" or node.value == ""
        values[key] = None if unset else node.value if isinstance(node, yaml.ScalarNode) else [i.value for i in items]
    return values, places


def _refuse_nesting(path: Path, text: str) -> None:
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > _MAX_DEPTH:
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise InputError(f"{path}, line {line}: the config is flat. Give one value or a list of values.")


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
    if key not in schema.model_fields:
        return words  # the schema names it, with a suggestion
    if not words:
        if schema.model_fields[key].annotation is not bool and key not in ("recompute", "resume"):
            raise InputError(f"--{key}: no value follows. Write --{key} VALUE.")
        return True
    if len(words) > 1:
        if key not in _LISTS:
            raise InputError(f"--{key}: got {len(words)} values. Give one, in quotes if it has spaces.")
        return words if key == "add_tokens" else " ".join(words)
    return words[0]
