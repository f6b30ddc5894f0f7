"""From a YAML file and flags, or from a mapping, to settings."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from engine.config.flags import FlagParser
from engine.config.other_tools.defaults import describe_own_defaults
from engine.config.other_tools.draft import ConfigDraft
from engine.config.other_tools.translate import translate
from engine.config.schema import Config, RunSettings, S, check
from engine.config.values import with_rows_marked
from engine.config.yaml_file import read_yaml

log = logging.getLogger(__name__)


def read_config(path: Path | None, flags: Sequence[str] = ()) -> Config:
    return read_settings(Config, path, flags)


def read_settings(schema: type[S], path: Path | None, flags: Sequence[str]) -> S:
    return from_file(schema, path, FlagParser("--key value ...", schema=schema).parse(flags).keys)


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
    draft = ConfigDraft(with_rows_marked(values), places or {}, folder)
    has_foreign_keys = bool(draft.foreign)
    deferred = translate(draft)
    settings: Any = check(schema, draft.ours, draft.places_of_ours())
    settings._deferred = deferred
    draft.log_notes()
    if has_foreign_keys and (defaults := describe_own_defaults(draft)):
        log.info("Not set, so lorafleet's defaults apply, which may differ from the other tool's: %s.", defaults)
    return settings
