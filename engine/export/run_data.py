"""How `eval` and `generate --data` read rows: as the run read its own, unless a flag says otherwise."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

from engine.config.formats import columns_in
from engine.config.result_settings import InferenceSettings
from engine.config.schema import Config, RunSettings, check
from engine.config.values import COLUMN_NAMES
from engine.config.yaml_file import read_yaml
from engine.data.prompts import PromptReader, PromptRow
from engine.data.reading.columns import Columns
from engine.data.reading.folders import EVALUATION
from engine.data.reading.record import plain_name
from engine.data.reading.sources import DataSource
from engine.data.rows import NamedSources, read_rows, recipe_of, sources_of
from engine.data.saved_settings import saved_settings
from engine.data.token_file import Rows
from engine.errors import InputError
from engine.export.inference import RunOrModel
from engine.runs.folder import CONFIG_FILE
from engine.runs.settings import recorded
from engine.training.loop.dataset import Dataset

log = logging.getLogger(__name__)

_FLAGS_FOR_DATA = ("prompt_format", "answer_format", "columns", "encoding", "max_length", "max_rows")
# These decide a row's loss. Older runs also have their `columns` and `encoding` only in their config.
_KEYS_OF_THE_RUN = ("max_length", "long_rows", "train_on_inputs", "columns", "encoding", "max_new_tokens")
# These objectives read rows differently from SFT.
_READ_IN_THEIR_OWN_WAY = ("pretrain", "kto", "grpo")
# A row with one of these columns has a prompt that needs no format.
_FINISHED_PROMPTS = {"prompt", "instruction", "messages", "conversations", "input_ids"}


class RunData(NamedTuple):
    sources: NamedSources
    settings: RunSettings  # its max_length is within the model's positions
    held_out: Rows | None = None  # if only these rows of the sources are meant

    def read_prompts(self, tokenizer: Any) -> tuple[PromptReader, list[PromptRow]]:
        reader = PromptReader(tokenizer, recipe_of(self.settings, tokenizer))
        return reader, [row for _, sources in self.sources for row in reader.read(sources)]


def refuse_flags_for_data(flags: InferenceSettings, *further: str) -> None:
    for name in (*_FLAGS_FOR_DATA, *further):
        if name in flags.model_fields_set:
            raise InputError(f"--{name} says how to read --data, which is not given. Pass that too.")


def given_data(opened: RunOrModel) -> RunData:
    """The rows of --data."""
    flags = opened.settings
    sources = sources_of(flags.data, EVALUATION)
    last = opened.result.last_checkpoint() if opened.result else None
    of_run = recorded(last) if last else {}
    saved = {key: of_run[key] for key in _KEYS_OF_THE_RUN if of_run.get(key)}
    saved |= saved_settings(opened.tokenizer).model_dump(exclude_defaults=True)
    given = flags.model_dump(include=flags.model_fields_set.intersection(_FLAGS_FOR_DATA))
    values = _without_unfitting(saved, given, sources[0][1][0]) | given
    objective = of_run.get("objective")
    values["objective"] = objective if objective in _READ_IN_THEIR_OWN_WAY else "sft"
    if flags.system is not None:
        values["system_prompt"] = flags.system
    return RunData(sources, _within_positions(check(RunSettings, values | {"model": "-"}), opened))


def held_out_data(opened: RunOrModel) -> RunData:
    """The rows that the run held out, if its files are still where they were."""
    refuse_flags_for_data(opened.settings, "system")
    last = opened.result.last_checkpoint() if opened.result else None
    of_run = recorded(last) if last else {}
    if not of_run.get("eval_data") and not of_run.get("val_size"):
        raise InputError("The run has no validation set. Pass --data FILE, with rows that it was not trained on.")
    assert last
    try:
        data = of_run.get("eval_data") or read_yaml(last.folder.parent / CONFIG_FILE)[0].get("data")
        config = _within_positions(check(Config, of_run | {"model": "-", "data": data}), opened)
        if config.eval_data:
            sources = sources_of(config.eval_data, EVALUATION)
            kept = read_rows(sources, config, opened.tokenizer, config.max_length) if config.drop_duplicates else None
            return RunData(sources, config, kept)
        dataset = Dataset.read(config, replace(opened.definition, max_length=config.max_length))
        if dataset.train.digest() != last.record["identity"]["data"]:
            raise InputError(f"{data} no longer gives the tokens that were trained on.")
        return RunData(sources_of(config.data), config, dataset.held_out)
    except InputError as error:
        cause = str(error).partition(". ")[0].rstrip(".")
        raise InputError(f"The run's validation set cannot be found ({cause}). Pass --data FILE.") from None


def _within_positions(settings: RunSettings, opened: RunOrModel) -> RunSettings:
    positions = opened.definition.spec.positions or settings.max_length
    return settings.model_copy(update={"max_length": min(settings.max_length, positions)})


def _without_unfitting(saved: dict[str, Any], given: dict[str, Any], source: DataSource) -> dict[str, Any]:
    """Drop the run's formats and `columns` if the file has ready-made prompts and none of the columns they name."""
    keys = saved | given
    columns = Columns(keys.get("columns", ()), False, keys.get("prompt_format"), keys.get("answer_format"))
    first = next(source.records(keys.get("encoding"), columns), None)
    present = set(map(plain_name, first.values)) if first else set()
    if present.isdisjoint(_FINISHED_PROMPTS):
        return saved
    mapped = [item.split("=", 1) for item in saved.get("columns", ())]
    named = {
        "prompt_format": columns_in(saved.get("prompt_format")),
        "answer_format": columns_in(saved.get("answer_format")),
        "columns": [theirs for ours, theirs in mapped if ours in COLUMN_NAMES],
    }
    unfitting = [key for key, names in named.items() if names and present.isdisjoint(map(plain_name, names))]
    if "prompt_format" in unfitting and "prompt_format" not in given:
        log.warning("%s has none of the columns of the run's prompt_format, so it is read as it is.", source.name)
    return {key: value for key, value in saved.items() if key not in unfitting}
