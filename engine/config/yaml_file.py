"""Reading a YAML config into text, lists and mappings.

Scalars stay text until the schema reads them, so that 1e-4 is a number and a folder called 007 is not.
"""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any, ClassVar

import yaml

from engine.errors import InputError, first_line
from engine.text import text_lines

_MAX_CHARACTERS = 1 << 20
_MAX_DEPTH = 20
_MAX_VALUES = 100_000
_CHARACTERS_PER_VALUE = 100  # a long text counts as several values
_TAG = "tag:yaml.org,2002:"
_KEY_TAG = "!key"  # marks keys, which stay text even if they are blank or read `null`


def read_yaml(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The values, and for error messages the file and line of each key."""
    text = _read_text(path)
    try:
        loader = _ConfigLoader(text, path)
        root = loader.get_single_node()
        if root is None:
            return {}, {}
        if not isinstance(root, yaml.MappingNode):
            raise InputError(f"{path} is not a config. {_remedy(text)}")
        values = loader.construct_document(root)
    except InputError:
        raise
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line}: {error.problem}. {_remedy(text)}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise InputError(f"{path}: {first_line(error)}. Save the config as plain text.") from None
    return values, {key.value: f"{loader.place(key)}, {key.value}" for key, _ in root.value}


def _read_text(path: Path) -> str:
    text = ""
    for part in text_lines(path, longest=_MAX_CHARACTERS):
        text += part
        if len(text) > _MAX_CHARACTERS:
            raise InputError(f"{path} is over 1 MiB, too large for a config. Pass a data file as --data.")
    return text


def _remedy(text: str) -> str:
    before, no_break_space, _ = text.partition("\xa0")
    if no_break_space:
        line = before.count("\n") + 1
        return f"Line {line} has a no-break space: replace it with a plain one."
    if re.search(r"^\w+_(format|prompt):\s+[^\s'\"|>]", text, re.MULTILINE):
        return "Write one `key: value` a line, and put a format or a system prompt in quotes."
    return "Write one `key: value` a line."


class _ConfigLoader(yaml.SafeLoader):
    """Also refuses duplicate keys, and files whose nested aliases would expand to billions of values."""

    # Without constructors, PyYAML ignores tags and builds plain text, lists and dicts.
    yaml_constructors: ClassVar[dict[Any, Any]] = {}

    def __init__(self, text: str, path: Path) -> None:
        super().__init__(text)
        self._path = path
        self._level = 0  # of the node that is being read
        self._value_count = 0  # so far, with aliases expanded
        self._sizes: dict[Any, int] = {}  # the values in each finished node
        self._depths: defaultdict[Any, int] = defaultdict(int)  # the levels below each node

    def place(self, node_or_event: Any) -> str:
        return f"{self._path}, line {node_or_event.start_mark.line + 1}"

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        self._check_limits(event, self._level)
        count_before = self._value_count
        self._level += 1
        node = super().compose_node(parent, index)
        self._level -= 1
        if isinstance(event, yaml.AliasEvent):
            # An alias inside its own anchor, which is not finished yet, would expand without end.
            self._value_count += self._sizes.get(node, _MAX_VALUES)
        else:
            characters = len(event.value) if isinstance(event, yaml.ScalarEvent) else 0
            self._value_count += 1 + characters // _CHARACTERS_PER_VALUE
            self._sizes[node] = self._value_count - count_before
        self._check_limits(event, self._level + self._depths[node])
        self._depths[parent] = max(self._depths[parent], self._depths[node] + 1)
        return node

    def compose_mapping_node(self, anchor: Any) -> Any:
        node = super().compose_mapping_node(anchor)
        entries = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{self.place(key)}: a key is not plain text. Write one `key: value` a line.")
            name = key.value.strip()
            if name in entries and name != "<<":
                raise InputError(f"{self.place(key)}, {name}: this key is set twice. Keep one.")
            tag = f"{_TAG}merge" if name == "<<" else _KEY_TAG
            entries[name] = (yaml.ScalarNode(tag, name, key.start_mark), value)
        node.value = list(entries.values())
        return node

    def construct_scalar(self, node: Any) -> Any:
        is_blank = node.tag == f"{_TAG}null" or (node.value == "" and node.tag != _KEY_TAG)
        return None if is_blank else node.value

    def _check_limits(self, event: Any, depth: int) -> None:
        if depth > _MAX_DEPTH:
            raise InputError(f"{self.place(event)}: it is nested over the limit of {_MAX_DEPTH} levels. Flatten it.")
        if self._value_count > _MAX_VALUES:
            raise InputError(
                f"{self.place(event)}: with its aliases, it is over the limit of {_MAX_VALUES:,} values. Use fewer."
            )
