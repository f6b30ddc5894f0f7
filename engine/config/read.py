"""From a YAML file and flags, or from a mapping, to settings."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from engine.config.flags import FlagParser
from engine.config.grid import check_grid
from engine.config.other_tools.defaults import describe_own_defaults
from engine.config.other_tools.draft import ConfigDraft
from engine.config.other_tools.translate import translate
from engine.config.schema import Config, DeferredValues, RunSettings, S, WrittenConfig, check
from engine.config.sources import with_rows_marked
from engine.config.values import as_grid
from engine.config.yaml_file import read_yaml
from engine.errors import InputError, Problems

log = logging.getLogger(__name__)


def read_config(path: Path | None, flags: Sequence[str] = ()) -> Config:
    return from_file(Config, path, FlagParser("--key value ...", schema=Config).parse(flags).keys)


def from_file(schema: type[S], path: Path | None, flag_values: Mapping[str, Any]) -> S:
    """The file is optional, and the flags win over it."""
    values, places = read_yaml(path) if path else ({}, {})
    values.update(flag_values)
    places.update({key: f"--{key}" for key in flag_values})
    return from_values(schema, values, places, path.parent if path else Path())


def from_values(
    schema: type[S], values: Mapping[str, Any], places: Mapping[str, str] | None = None, folder: Path = Path()
) -> S:
    """`places` says where each key was written, for messages. `folder` is that of the config's file."""
    if not issubclass(schema, RunSettings):
        return check(schema, values, places)
    written = WrittenConfig(with_rows_marked(values), places or {}, folder)
    draft = ConfigDraft(*written)
    has_foreign_keys = bool(draft.foreign)
    problems = Problems()
    with problems.collect():
        deferred = translate(draft)
    if "sweep" in draft.ours:
        with problems.collect():
            draft.ours["sweep"] = _checked_sweep(draft)
    settings: Any = check(schema, draft.ours, draft.places_of_ours(), problems).with_deferred(deferred)
    if settings.sweep:
        settings._written = written
    if "seed" in settings.sweep and settings.val_size and settings.shuffle:
        log.warning(
            "With val_size, each seed gets a different validation set. Set eval_data to give all runs the same."
        )
    draft.log_notes()
    if has_foreign_keys and (defaults := describe_own_defaults(draft)):
        log.info("Not set, so lorafleet's defaults apply, which may differ from the other tool's: %s.", defaults)
    return settings


def defaults_of_other_tool(config: RunSettings, swept: Mapping[str, Any]) -> tuple[dict[str, Any], DeferredValues]:
    """The defaults and deferred values that `config` would have, if it had been read with `swept` as flags.

    Some defaults depend on other keys. For instance, LLaMA-Factory's alpha is twice the rank.
    """
    if not config._written:
        return {key: getattr(config, key) for key in config.deferred.defaults}, config.deferred
    values, places, folder = config._written
    draft = ConfigDraft({**values, **swept}, {**places, **{key: f"--sweep {key}" for key in swept}}, folder)
    deferred = translate(draft)
    return {key: value for key, value in draft.ours.items() if key in deferred.defaults}, deferred


def _checked_sweep(draft: ConfigDraft) -> dict[str, tuple]:
    place = draft.place("sweep")
    try:
        grid = as_grid(draft.ours.pop("sweep"))
    except ValueError as error:
        raise InputError(f"{place}: {error}.") from None
    problems = Problems()
    # The sweep wins over a line of the file. It cannot win over a flag, which would then be ignored.
    for key in grid:
        if draft.is_flag(origin := draft.origins.get(key, "")):
            problems.add(InputError(f"{draft.place(origin)}: the sweep sets {key} too. Keep one."))
    with problems.collect():
        grid = check_grid(grid, draft.ours, place)
    problems.raise_any()
    return grid
