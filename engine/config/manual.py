"""The schema's keys, described for --help. `python -m engine.config.manual` prints the table in docs/config.md."""

import re
import typing
from typing import Any, NamedTuple

from engine.config.schema import Config, Settings

_LINK = re.compile(r"\[([^\[\]]+)\]\([^()]+\)")  # in Markdown
_LISTED_FIRST = ("model", "data", "eval_data", "val_size", "columns", "max_rows", "output_dir")


class KeyDescription(NamedTuple):
    name: str
    default: str  # empty if it has none
    choices: tuple[str, ...]
    meaning: str

    def help(self) -> str:
        notes = []
        if self.choices:
            notes.append(", ".join(self.choices))
        if self.default:
            notes.append(f"default {self.default}")
        meaning = _LINK.sub(r"\1", self.meaning).replace("`", "")
        return f"{meaning} ({'; '.join(notes)})" if notes else meaning


def describe_keys(schema: type[Settings]) -> list[KeyDescription]:
    """The required keys come first."""
    fields = schema.model_fields
    keys = []
    for name in sorted(fields, key=lambda name: (not fields[name].is_required(), name not in _LISTED_FIRST)):
        field = fields[name]
        choices = typing.get_args(field.annotation) if typing.get_origin(field.annotation) is typing.Literal else ()
        default = "" if field.is_required() else _as_written(field.default)
        keys.append(KeyDescription(name, default, choices, field.description or ""))
    return keys


def key_table() -> str:
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    for name, default, choices, meaning in describe_keys(Config):
        if choices:
            meaning = ", ".join(f"`{choice}`" for choice in choices) + f". {meaning}"
        lines.append(f"| `{name}` | {default} | {meaning} |")
    return "\n".join(lines) + "\n"


def _as_written(default: Any) -> str:
    if default is None:
        return ""
    if isinstance(default, tuple | dict):
        return ",".join(default)
    return str(default).lower().removesuffix(".0")


if __name__ == "__main__":
    print(key_table(), end="")
