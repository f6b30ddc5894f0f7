"""A YAML file as text, lists and mappings. Scalars stay text until the schema reads them, so that 1e-4 is a number
and a folder called 007 is not. No tag makes an object.
"""

from pathlib import Path
from typing import Any

import yaml

from engine.errors import InputError, first_line
from engine.text import text_lines

_MOST_CHARACTERS, _MOST_NESTING, _MOST_VALUES = 1 << 20, 20, 100_000


def read_yaml(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The values, and each key's place."""
    text = ""
    for part in text_lines(path, longest=_MOST_CHARACTERS):
        text += part
        if len(text) > _MOST_CHARACTERS:
            raise InputError(f"{path} is over 1 MiB, too large for a config. Pass a data file as --data.")
    try:
        _check_size(path, text)
        root = yaml.compose(text, yaml.SafeLoader)
    except InputError:
        raise
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line}: {error.problem}. {_remedy(text)}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise InputError(f"{path}: {first_line(error)}. Save the config as plain text.") from None
    if root is None:
        return {}, {}
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} is not a config. {_remedy(text)}")
    entries = _entries(path, root)
    places = {key: f"{path}, line {line}, {key}" for key, (line, _) in entries.items()}
    return {key: value for key, (_, value) in entries.items()}, places


def _remedy(text: str) -> str:
    if (at := text.find("\xa0")) >= 0:
        return f"Line {text.count(chr(10), 0, at) + 1} has a no-break space: replace it with a plain one."
    return "Write one `key: value` a line."


def _check_size(path: Path, text: str) -> None:
    """Before anything is built: a few aliases of aliases can stand for billions of values."""
    count, opened = 0, []  # for each open collection: its anchor, the count before it, and its depth so far
    anchors: dict[str | None, tuple[int, int]] = {}
    for event in yaml.parse(text, yaml.SafeLoader):
        size, depth = 0, 0
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count, 1))
            size, anchors[event.anchor] = 1, (_MOST_VALUES, 0)  # an alias inside it would never end
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, depth = opened.pop()
            anchors[anchor] = count - before, depth
        elif isinstance(event, yaml.NodeEvent):
            size, depth = anchors.get(event.anchor, (1, 0)) if isinstance(event, yaml.AliasEvent) else (1, 0)
            if isinstance(event, yaml.ScalarEvent):
                size, _ = anchors[event.anchor] = 1 + len(event.value) // 100, 0
        if opened:
            opened[-1] = (*opened[-1][:2], max(opened[-1][2], depth + 1))
        count, place = count + size, f"{path}, line {event.start_mark.line + 1 if event.start_mark else 1}"
        if len(opened) + depth > _MOST_NESTING:
            raise InputError(f"{place}: it is nested over the limit of {_MOST_NESTING} levels. Flatten it.")
        if count > _MOST_VALUES:
            raise InputError(f"{place}: with its aliases, it is over the limit of {_MOST_VALUES:,} values. Use fewer.")


def _entries(path: Path, node: yaml.MappingNode) -> dict[str, tuple[int, Any]]:
    merged: dict[str, tuple[int, Any]] = {}
    own: dict[str, tuple[int, Any]] = {}
    for key_node, value in node.value:
        line = key_node.start_mark.line + 1
        if not isinstance(key_node, yaml.ScalarNode):
            raise InputError(f"{path}, line {line}: a key is not plain text. Write one `key: value` a line.")
        key, others = key_node.value.strip(), value.value if isinstance(value, yaml.SequenceNode) else [value]
        if key == "<<" and all(isinstance(other, yaml.MappingNode) for other in others):
            merged = {name: entry for other in reversed(others) for name, entry in _entries(path, other).items()}
        elif key in own:
            raise InputError(f"{path}, line {line}, {key}: this key is set twice. Keep one.")
        else:
            own[key] = line, _plain(path, value)
    return merged | own


def _plain(path: Path, node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return {key: value for key, (_, value) in _entries(path, node).items()}
    if isinstance(node, yaml.SequenceNode):
        return [_plain(path, item) for item in node.value]
    return None if node.tag == "tag:yaml.org,2002:null" or node.value == "" else node.value
