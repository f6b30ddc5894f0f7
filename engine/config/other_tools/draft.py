"""A config while other tools' keys in it are being translated."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from engine.config.schema import Config
from engine.errors import InputError, Problems

log = logging.getLogger(__name__)

AXOLOTL = "Axolotl"
LLAMA_FACTORY = "LLaMA-Factory"
TRL = "TRL"

OFF = ("false", "0", "[]", "{}")  # as `canonical` writes them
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


def shown(value: Any) -> str:
    """A value for a message: on one line, and truncated."""
    return " ".join(str(value).split())[:60]


class ConfigDraft:
    """Translation takes keys out of `foreign` and sets keys in `ours`, and notes what it does for the user."""

    def __init__(self, values: Mapping[str, Any], places: Mapping[str, str], folder: Path) -> None:
        self.places = dict(places)  # where each key was written: a file and line, or a flag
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
        self.problems = Problems()
        self.tool = self._find_tool()

    def _find_tool(self) -> str | None:
        """The tool that the config was written for, recognised by keys that only that tool has."""
        keys = self.foreign.keys()
        if keys & {"finetuning_type", "stage"} or keys >= {"dataset", "template", "cutoff_len"}:
            return LLAMA_FACTORY
        if "adapter" in keys or keys >= {"base_model", "sequence_len"}:
            return AXOLOTL
        return TRL if "use_peft" in keys else None

    def place(self, key: str) -> str:
        return self.places.get(key, key)

    def is_flag(self, key: str) -> bool:
        return self.place(key).startswith("--")

    def overrides(self, key: str, other: str) -> bool:
        """Whether `key` is a flag and `other` is not."""
        return self.is_flag(key) and not self.is_flag(other)

    def present(self, *keys: str) -> list[str]:
        """Those of these keys that are still to be translated."""
        return [key for key in keys if key in self.foreign]

    def open_block(self, key: str) -> None:
        """Replace a mapping by its entries, so that `beta` under `trl` becomes the key `trl.beta`."""
        block = self.foreign.pop(key, {})
        if not isinstance(block, Mapping):
            self.refuse(key, f"got {shown(block)!r}. Write its keys below it, indented")
            return
        for name, value in block.items():
            if value is not None:
                self.foreign[f"{key}.{name}"] = value
                self.places[f"{key}.{name}"] = f"{self.place(key)}.{name}"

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
            problem = f"it sets {key} to {shown(value)}, but {earlier} sets it to {shown(self.ours[key])}"
            self.refuse(origin, f"{problem}. Keep one")

    def rename(self, origin: str, key: str) -> None:
        """If the config has `origin`, set our `key` to its value."""
        if origin in self.foreign:
            self.set(key, self.foreign.pop(origin), origin)

    def replace(self, key: str, value: Any, origin: str) -> None:
        self.ours[key] = value
        self.origins[key] = origin
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        self.notes[key] = f"{origin} -> {key}: {' '.join(text.split())[:80]}"

    def set_default(self, key: str, value: Any) -> None:
        if key not in self.ours:
            self.replace(key, value, f"{self.tool or 'the other tool'}'s default")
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
        """Remove a key and return its value. Like the other `take_` methods, None if it is absent or invalid."""
        if key not in self.foreign:
            return None
        word = canonical(self.foreign.pop(key))
        if word in ("true", "false", "1", "0"):
            return word in ("true", "1")
        self.refuse(key, f"got {shown(word)!r}. Write true or false")
        return None

    def is_on(self, key: str) -> bool:
        """Remove a boolean key and return it. If it is false, it is listed as having no effect."""
        is_on = self.take_switch(key)
        if is_on is False:
            self.ignore(key, "turned off")
        return bool(is_on)

    def take_number(self, key: str) -> float | None:
        if key not in self.foreign:
            return None
        value = self.foreign.pop(key)
        number = as_number(value)
        if number is not None and number >= 0:
            return number
        self.refuse(key, f"got {shown(value)!r}. Give a number of 0 or more")
        return None

    def take_count(self, key: str) -> int | None:
        if key not in self.foreign:
            return None
        value = self.foreign.pop(key)
        number = as_number(value)
        if number is not None and number >= 1 and number.is_integer():
            return int(number)
        self.refuse(key, f"got {shown(value)!r}. Give a count of 1 or more")
        return None

    def refuse(self, key: str, problem: str) -> None:
        """Translation goes on, so that the user hears of all problems at once."""
        self.foreign.pop(key, None)
        self.problems.add(InputError(f"{self.place(key)}: {problem}."))

    def log_notes(self) -> None:
        if self.notes:
            lines = (f"\n  {note}" for note in self.notes.values())
            log.info("Translated from other tools' keys:%s", "".join(lines))
        if self.ignored:
            lines = (f"\n  {', '.join(keys)}: {reason}" for reason, keys in self.ignored.items())
            log.warning("These keys have no effect here:%s", "".join(lines))
