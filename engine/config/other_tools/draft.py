"""A config while other tools' keys in it are being translated."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from engine.config.schema import Config
from engine.errors import InputError

log = logging.getLogger(__name__)

_BOOLEAN_WORDS = {"yes": "true", "on": "true", "no": "false", "off": "false", "none": "false"}


def canonical(value: Any) -> str:
    """One spelling for a value, however it was written: `True` and "yes" give "true", and "1.0" gives "1"."""
    text = str(value).lower()
    if isinstance(value, bool):
        return text
    try:
        return f"{float(value):.15g}"
    except (TypeError, ValueError, OverflowError):
        return _BOOLEAN_WORDS.get(text, text)


def as_number(value: Any) -> float | None:
    """None unless it is a finite number."""
    try:
        number = float(canonical(value))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


class ConfigDraft:
    """Translation takes keys out of `foreign` and sets keys in `ours`, and notes what it does for the user."""

    def __init__(self, values: Mapping[str, Any], places: Mapping[str, str], folder: Path) -> None:
        self.places = places  # where each key was written: a file and line, or a flag
        self.folder = folder  # of the config's file
        self.ours = {key: value for key, value in values.items() if key in Config.model_fields and value is not None}
        # Other tools' flags say "unset" with an empty text.
        self.foreign = {
            str(key): value for key, value in values.items() if key not in self.ours and value not in (None, "")
        }
        self.origins = {key: key for key in self.ours}  # for each of our keys, the key that the user wrote
        self.notes: dict[str, str] = {}  # a line about each translated key
        self.defaults: set[str] = set()  # keys that hold the other tool's default
        self.ignored: dict[str, list[str]] = {}  # keys without effect, by the reason

    def place(self, key: str) -> str:
        return self.places.get(key, key)

    def is_flag(self, key: str) -> bool:
        return self.place(key).startswith("--")

    def overrides(self, key: str, other: str) -> bool:
        """Whether `key` is a flag and `other` is not."""
        return self.is_flag(key) and not self.is_flag(other)

    def places_of_ours(self) -> dict[str, str]:
        return {key: self.place(origin) for key, origin in self.origins.items()}

    def set(self, key: str, value: Any, origin: str) -> None:
        """Set our `key` from the user's key `origin`. A flag wins over the file; otherwise two keys must agree."""
        earlier = self.origins.get(key, origin)
        if earlier == origin:
            self.replace(key, value, origin)
        elif self.overrides(earlier, origin):
            self.ignore(origin, "a flag overrides it")
        elif self.overrides(origin, earlier):
            self.ignore(earlier, "a flag overrides it")
            self.replace(key, value, origin)
        elif canonical(self.ours[key]) == canonical(value):
            self.ignore(origin, "another key says the same")
        else:
            raise self.refusal(origin, f"it sets {key} to {value}, but {earlier} sets it to {self.ours[key]}. Keep one")

    def replace(self, key: str, value: Any, origin: str) -> None:
        self.ours[key] = value
        self.origins[key] = origin
        shown = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        self.notes[key] = f"{origin} -> {key}: {' '.join(shown.split())[:80]}"

    def set_default(self, key: str, value: Any, tool: str) -> None:
        if key not in self.ours:
            self.replace(key, value, f"{tool}'s default")
            self.defaults.add(key)

    def unset(self, key: str) -> Any:
        self.origins.pop(key, None)
        self.notes.pop(key, None)
        return self.ours.pop(key, None)

    def ignore(self, key: str, reason: str) -> None:
        self.foreign.pop(key, None)
        if key not in self.ignored.setdefault(reason, []):
            self.ignored[reason].append(key)

    def take_switch(self, key: str) -> bool | None:
        if key not in self.foreign:
            return None
        word = canonical(self.foreign.pop(key))
        if word not in ("true", "false", "1", "0"):
            raise self.refusal(key, f"got {word[:40]!r}. Write true or false")
        return word in ("true", "1")

    def take_number(self, key: str) -> float | None:
        if key not in self.foreign:
            return None
        value = self.foreign.pop(key)
        number = as_number(value)
        if number is None or number < 0:
            raise self.refusal(key, f"got {str(value)[:40]!r}. Give a number of 0 or more")
        return number

    def take_count(self, key: str) -> int:
        """`key` must be present."""
        value = self.foreign.pop(key)
        number = as_number(value)
        if number is None or number < 1 or not number.is_integer():
            raise self.refusal(key, f"got {str(value)[:40]!r}. Give a count of 1 or more")
        return int(number)

    def refusal(self, key: str, problem: str) -> InputError:
        return InputError(f"{self.place(key)}: {problem}.")

    def log_notes(self) -> None:
        if self.notes:
            lines = (f"\n  {note}" for note in self.notes.values())
            log.info("Translated from other tools' keys:%s", "".join(lines))
        if self.ignored:
            lines = (f"\n  {', '.join(keys)}: {reason}" for reason, keys in self.ignored.items())
            log.warning("These keys have no effect here:%s", "".join(lines))
