"""The syntax of prompt_format and answer_format: `{name}` is a column's cell, and `{{` and `}}` are braces.

`str.format` is not used. It would take a dot or a bracket in a column's name for an attribute or an index.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

_PART = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")


def columns_in(format_text: str | None) -> list[str]:
    """The names of the columns that a format has, as they are written."""
    return list(dict.fromkeys(part[1] for part in _PART.finditer(format_text or "") if part[1]))


def filled(format_text: str, cells: Mapping[str, str]) -> str:
    """The format with these cells in place of their names. It is scanned once, so a cell's braces stay text."""
    return _PART.sub(lambda part: cells[part[1]] if part[1] else part[0][0], format_text)


def _from_unquoted_yaml(value: Any) -> Any:
    """YAML reads `answer_format: {label}` as a mapping with one key and no value."""
    if isinstance(value, Mapping) and list(value.values()) == [None]:
        return f"{{{next(iter(value))}}}"
    if isinstance(value, Mapping | list):
        raise ValueError("it was read as a mapping or a list. Put it in quotes")
    return value


def _checked(format_text: str) -> str:
    for part in _PART.finditer(format_text):
        if part[0] in ("{", "}") or (not part[0][1:-1].strip() and part[1] is not None):
            raise ValueError(
                f"the {part[0][0]} at character {part.start() + 1} belongs to no column's name. Write a column as "
                "{name}, and a brace that is text twice, as {{ or }}"
            )
    if format_text and not columns_in(format_text):
        raise ValueError(f"{format_text[:80]!r} names no column, so all rows would be alike. Write one as {{name}}")
    return format_text


# An empty format is the same as none. It turns off one that a run has saved.
Format = Annotated[str, BeforeValidator(_from_unquoted_yaml), AfterValidator(_checked)]
