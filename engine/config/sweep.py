"""A sweep's runs: one whole config for each combination of its values."""

import hashlib
import itertools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from engine.config.grid import check_grid
from engine.config.read import defaults_of_other_tool
from engine.config.schema import RunSettingsT, check
from engine.errors import Problems

_LONGEST_NAME = 200  # most file systems allow 255 bytes
_LONGEST_VALUE = 60


def combinations(config: RunSettingsT) -> dict[str, RunSettingsT]:
    """By folder name, with the last key changing fastest. A config without `sweep` has none."""
    if not config.sweep:
        return {}
    shared_keys = config.keys_set_by_user - {"sweep"}
    shared = {key: getattr(config, key) for key in shared_keys}
    grid = check_grid(config.sweep, shared, "sweep")
    problems = Problems()
    runs = {}
    for combination in itertools.product(*grid.values()):
        values = dict(zip(grid, combination, strict=True))
        name = _folder_name(values)
        defaults, deferred = defaults_of_other_tool(config, values)
        own = values | {"output_dir": str(Path(config.output_dir) / name)}
        with problems.collect():
            run = check(type(config), defaults | shared | own, {key: f"sweep {key}" for key in grid})
            runs[name] = run.with_deferred(deferred)
    problems.raise_any()
    return runs


def as_text(value: Any) -> str:
    """A swept value, as names and tables show it. Different numbers get different texts."""
    if isinstance(value, tuple | list):
        return "+".join(value) or "none"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return str(value)


def _folder_name(values: Mapping[str, Any]) -> str:
    """The keys are sorted, so that the order of the flags does not make other runs."""
    name = ",".join(f"{key}={_as_path_text(values[key])}" for key in sorted(values))
    return name if len(name) <= _LONGEST_NAME else _with_hash(name[: _LONGEST_NAME - 9], name)


def _as_path_text(value: Any) -> str:
    """Targets may be long, or regular expressions. A hash keeps those apart that are shortened to the same text."""
    text = as_text(value)
    safe = re.sub(r"[^a-z0-9_.+-]+", "_", text)[:_LONGEST_VALUE]
    is_ambiguous = isinstance(value, tuple) and any("+" in name for name in value)
    return _with_hash(safe, repr(value)) if safe != text or is_ambiguous else text


def _with_hash(shortened: str, whole: str) -> str:
    return f"{shortened}-{hashlib.sha256(whole.encode(errors='backslashreplace')).hexdigest()[:8]}"
