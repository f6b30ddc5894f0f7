"""The keys as --help lists them. `python -m engine.config.manual` prints the manual's table."""

import textwrap
import typing
from collections.abc import Iterator

from engine.config.other_keys import COMPUTED, RENAMED
from engine.config.schema import Config, Settings

_FIRST = ("model", "data", "eval_data", "val_size", "columns", "max_rows", "output_dir")


def flag_lines(schema: type[Settings]) -> str:
    lines = []
    for key, default, choices, meaning in _keys(schema):
        note = "; ".join(filter(None, [", ".join(choices), default and f"default {default}"]))
        text = meaning.replace("`", "") + (f" ({note})" if note else "")
        lines.append(textwrap.fill(text, 120, initial_indent=f"  --{key:25}", subsequent_indent=" " * 29))
    return "\n".join(lines)


def key_table() -> str:
    lines = ["| Key | Default | Meaning | Other tools' keys |", "|---|---|---|---|"]
    for key, default, choices, meaning in _keys(Config):
        others = ", ".join(f"{RENAMED.get(key, '')} {COMPUTED.get(key, '')}".split())
        values = ", ".join(f"`{choice}`" for choice in choices) + ". " * bool(choices)
        lines.append(f"| `{key}` | {default} | {values}{meaning} | {others} |")
    return "\n".join(lines) + "\n"


def _keys(schema: type[Settings]) -> Iterator[tuple[str, str, tuple[str, ...], str]]:
    fields = schema.model_fields
    for key in sorted(fields, key=lambda key: (not fields[key].is_required(), key not in _FIRST)):
        field = fields[key]
        choices = typing.get_args(field.annotation) if typing.get_origin(field.annotation) is typing.Literal else ()
        default = "" if field.is_required() or field.default is None else field.default
        shown = ",".join(default) if isinstance(default, tuple) else str(default).lower().removesuffix(".0")
        yield key, shown, choices, field.description or ""


if __name__ == "__main__":
    print(key_table(), end="")
