"""A config while it is translated: the keys that are left, ours so far, and where each came from."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from engine.config.schema import Config
from engine.errors import InputError

log = logging.getLogger(__name__)

_WORDS = {"yes": "true", "on": "true", "no": "false", "off": "false", "none": "false"}


def word_of(value: Any) -> str:
    """One spelling of a value, whether it came as text or as Python's own."""
    try:
        return str(value).lower() if isinstance(value, bool) else f"{float(value):.15g}"
    except (TypeError, ValueError, OverflowError):
        return _WORDS.get(str(value).lower(), str(value).lower())


class Given:
    def __init__(self, values: Mapping[str, Any], places: Mapping[str, str], folder: Path) -> None:
        """`folder` holds the config's file."""
        self.places, self.folder = places, folder
        self.ours = {key: value for key, value in values.items() if key in Config.model_fields and value is not None}
        # Other tools' flags say "unset" with an empty text.
        self.left = {str(k): value for k, value in values.items() if k not in self.ours and value not in (None, "")}
        self.origins = {key: key for key in self.ours}
        self.translated: dict[str, str] = {}
        self.defaults: set[str] = set()  # keys that hold the other tool's default
        self.idle: dict[str, list[str]] = {}  # keys without effect, by the reason

    def place(self, key: str) -> str:
        return self.places.get(key, key)

    def is_flag(self, key: str) -> bool:
        return self.place(key).startswith("--")

    def ours_places(self) -> dict[str, str]:
        return {key: self.place(origin) for key, origin in self.origins.items()}

    def set(self, key: str, value: Any, origin: str) -> None:
        """A flag wins over the file; otherwise two keys must agree."""
        other = self.origins.get(key, origin)
        if other != origin and self.is_flag(other) != self.is_flag(origin):
            self.ignore(origin if self.is_flag(other) else other, "a flag overrides it")
            if self.is_flag(other):
                return
        elif other != origin and word_of(self.ours[key]) != word_of(value):
            raise self.refusal(origin, f"it sets {key} to {value}, but {other} sets it to {self.ours[key]}. Keep one")
        elif other != origin:
            self.ignore(origin, "another key says the same")
            return
        self.replace(key, value, origin)

    def replace(self, key: str, value: Any, origin: str) -> None:
        self.ours[key], self.origins[key] = value, origin
        shown = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        self.translated[key] = f"{origin} -> {key}: {' '.join(shown.split())[:80]}"

    def default(self, key: str, value: Any, tool: str) -> None:
        if key not in self.ours:
            self.replace(key, value, f"{tool}'s default")
            self.defaults.add(key)

    def unset(self, key: str) -> Any:
        self.origins.pop(key, None)
        self.translated.pop(key, None)
        return self.ours.pop(key, None)

    def ignore(self, key: str, reason: str) -> None:
        self.left.pop(key, None)
        if key not in self.idle.setdefault(reason, []):
            self.idle[reason].append(key)

    def take_switch(self, key: str) -> bool | None:
        if key not in self.left:
            return None
        if (word := word_of(self.left.pop(key))) not in ("true", "false", "1", "0"):
            raise self.refusal(key, f"got {word[:40]!r}. Write true or false")
        return word in ("true", "1")

    def take_number(self, key: str, whole: bool = False) -> float | None:
        if key not in self.left:
            return None
        number = as_number(value := self.left.pop(key))
        if number is None or number < whole or (whole and number % 1):
            raise self.refusal(
                key, f"got {str(value)[:40]!r}. Give a {'count of 1' if whole else 'number of 0'} or more"
            )
        return number

    def refusal(self, key: str, problem: str) -> InputError:
        return InputError(f"{self.place(key)}: {problem}.")

    def log_notes(self) -> None:
        if self.translated:
            log.info("Translated from other tools' keys:%s", "".join(f"\n  {n}" for n in self.translated.values()))
        if self.idle:
            lines = (f"\n  {', '.join(keys)}: {reason}" for reason, keys in self.idle.items())
            log.warning("These keys have no effect here:%s", "".join(lines))


def as_number(value: Any) -> float | None:
    try:
        return number if math.isfinite(number := float(word_of(value))) else None
    except ValueError:
        return None
