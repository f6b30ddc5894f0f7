"""A cell's value as text."""

import datetime
import decimal
import json
from typing import Any

from engine.data.reading.record import DecimalText
from engine.errors import InputError

# A dict with this key stands for a Python object that JSON cannot hold.
UNREADABLE = "<unreadable>"


def is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def text_of(row: dict[str, Any], key: str, place: str) -> str:
    value = row.get(key)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float | decimal.Decimal | datetime.date):
        return str(value)
    if not isinstance(value, str):
        problem = "is missing" if value is None else f"is a {type(value).__name__}, not text"
        raise InputError(f"{place}: {key} {problem}. Fix or remove the row.")
    return str(value)


def text_for_format(row: dict[str, Any], key: str, place: str) -> str:
    """As `text_of`, but null is an empty text, and a list or an object is written as JSON."""
    value = row[key]
    if value is None:
        return ""
    if not isinstance(value, list | dict):
        return text_of(row, key, place)
    if _holds_binary(value):
        raise InputError(f"{place}: {key} holds an object that is not text. Take it out of the format.")
    return json.dumps(with_floats(value), ensure_ascii=False)


def with_floats(value: Any) -> Any:
    """Turn decimals, which were kept as text, back into numbers, so that they are printed as JSON numbers."""
    if isinstance(value, dict):
        return {key: with_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(with_floats, value))
    if isinstance(value, DecimalText | decimal.Decimal):
        return float(value)
    return value if isinstance(value, str | int | float | None) else str(value)


def _holds_binary(value: Any) -> bool:
    if isinstance(value, dict):
        return UNREADABLE in value or any(map(_holds_binary, value.values()))
    return isinstance(value, bytes) or (isinstance(value, list) and any(map(_holds_binary, value)))
