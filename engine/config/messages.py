"""The errors for a key that is unknown, or whose value is invalid."""

from collections.abc import Iterable
from typing import Any

from engine.errors import InputError, suggest

# pydantic's messages speak of Python's types. These go by the first word of its error's name, such as `int_parsing`.
_TYPES = {"int": "a whole number", "float": "a number", "bool": "true or false", "string": "text", "tuple": "a list"}
_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}


def unknown_key(place: str, key: str, known: Iterable[str]) -> InputError:
    return InputError(f"{place}: unknown key.{suggest(key[:100], known)} The command's --help lists the keys.")


def bad_value(place: str, value: Any, errors: list[Any]) -> InputError:
    """`errors` are pydantic's. A union type has one for each of its members."""
    for error in errors:
        if error["type"] == "value_error":  # from one of our validators, which give the remedy
            return InputError(f"{place}: {error['ctx']['error']}.")
        if error["type"] == "string_too_short":
            return InputError(f"{place}: the value is empty. Give one, or leave the key out.")
    wanted = dict.fromkeys(_expectation(error) for error in errors if error["type"] != "is_instance_of")
    return InputError(f"{place}: got {str(value)[:80]!r}. It should be {' or '.join(wanted)}.")


def _expectation(error: Any) -> str:
    for name, bound in error.get("ctx", {}).items():
        if name in _BOUNDS:
            return f"{_BOUNDS[name]} {str(bound).removesuffix('.0')}"
    return _TYPES.get(error["type"].partition("_")[0]) or error["msg"].removeprefix("Input should be ")
