"""Translating other tools' data sets into `data`, `eval_data` and `columns`."""

import re
from typing import Any

from engine.config.other_tools.axolotl_data import from_axolotl
from engine.config.other_tools.draft import ConfigDraft
from engine.config.other_tools.llama_factory_data import from_llama_factory
from engine.config.other_tools.source import Source, with_split
from engine.config.sources import hub_repository, source_names
from engine.config.values import COLUMN_NAMES, listed

DATA_KEYS = {
    "data": ("data_path", "dataset", "dataset_name", "datasets", "pretraining_dataset"),
    "eval_data": ("eval_dataset", "test_datasets"),
}


def translate_data(draft: ConfigDraft) -> None:
    folder = draft.foreign.pop("dataset_dir", None)
    subset, split = _take_subset_and_split(draft)
    streaming_keys = [key for key in ("streaming", "dataset_streaming") if draft.is_on(key)]
    if "pretraining_dataset" in draft.foreign:
        streaming_keys = ["pretraining_dataset"]  # Axolotl always streams it
        draft.set("objective", "pretrain", "pretraining_dataset")
    used: list[Source] = []
    for key, names in DATA_KEYS.items():
        for name in draft.present(*names):
            value = draft.foreign.pop(name)
            if key in draft.ours and draft.overrides(draft.origins[key], name):
                draft.ignore(name, "a flag overrides it")
                continue
            if name in ("dataset", "eval_dataset") and not any(isinstance(each, dict) for each in listed(value)):
                sources = from_llama_factory(draft, name, value, folder)
            else:
                sources = [source for each in listed(value) for source in from_axolotl(draft, name, each)]
            if key == "data":
                sources = [source._replace(name=with_split(source.name, subset, split)) for source in sources]
            if sources:
                draft.set(key, [source.name for source in sources], name)
            used += sources
    if "dataset_text_field" in draft.foreign:
        draft.set("columns", [f"text={draft.foreign.pop('dataset_text_field')}"], "dataset_text_field")
    _set_columns(draft, used)
    for key in streaming_keys:
        _refuse_download(draft, key)


def _take_subset_and_split(draft: ConfigDraft) -> tuple[Any, Any]:
    """TRL's keys for them belong to its dataset_name. Our `data` has both in its name."""
    keys = ("dataset_config", "dataset_train_split")
    for key in draft.present(*keys) if "data" in draft.ours else ():
        if draft.overrides("data", key):
            draft.ignore(key, "a flag overrides it")
        else:
            draft.refuse(key, "it does not apply to data. Remove it, and write data as OWNER/NAME[:SUBSET]:SPLIT")
    subset, split = (draft.foreign.pop(key, None) for key in keys)
    return subset, split


def _refuse_download(draft: ConfigDraft, key: str) -> None:
    """A corpus that is meant to be streamed may have terabytes, and we would download it before the first step."""
    for name in source_names([str(name) for name in listed(draft.ours.get("data"))]):
        base = hub_repository(name)
        if base and not re.search(r"\.(jsonl?|csv|parquet|gz)$", base):
            draft.refuse(
                key,
                f"data is not streamed here, so all of {base} would be downloaded. Fetch the files that you need, as "
                f"with `hf download {base} --repo-type dataset --include PATTERN --local-dir rows`, and give that "
                "folder. To download it all, give it as data, without this key",
            )
    if key != "pretraining_dataset":
        draft.ignore(key, "files are read a row at a time anyway")


def _set_columns(draft: ConfigDraft, sources: list[Source]) -> None:
    """`columns` applies to all sources, so none may rename a column that means something else in another."""
    is_preference = draft.ours.get("objective") in ("dpo", "orpo", "simpo", "kto")
    pairs = sorted({pair for source in sources for pair in source.columns})
    for ours, theirs in pairs:
        is_contested = theirs in COLUMN_NAMES or any(other != ours and name == theirs for other, name in pairs)
        if is_preference and (ours, theirs) == ("instruction", "prompt"):
            continue  # the other tools put every such prompt into the chat template, so all sources agree
        if ours != theirs and is_contested and not all((ours, theirs) in source.columns for source in sources):
            origin = draft.origins.get("data", "data")
            draft.refuse(origin, f"the column {theirs} means {ours} in only some sources. Rename it in those")
    if pairs and "columns" not in draft.ours:
        draft.replace("columns", [f"{ours}={theirs}" for ours, theirs in pairs], draft.origins.get("data", "data"))
