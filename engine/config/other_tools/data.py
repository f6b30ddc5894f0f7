"""Turning Axolotl's `datasets` and LLaMA-Factory's dataset_info.json into `data`, `eval_data` and `columns`."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from engine.config.other_tools.draft import ConfigDraft, canonical
from engine.config.values import COLUMN_NAMES, HUB_NAME, listed, source_names
from engine.errors import suggest
from engine.text import read_json_object

DATA_KEYS = {
    "data": ("data_path", "dataset", "dataset_name", "datasets", "pretraining_dataset"),
    "eval_data": ("eval_dataset", "test_datasets"),
}
_AXOLOTL_TYPES = re.compile(
    r"alpaca|gpteacher|sharegpt(\.\w+)?|chat_template(\.\w+)?|completion|pretrain|alpaca_chat\.load_qa"
    r"|(chatml|llama3)\.(intel|prompt_pairs|ultra|icr)"
)
# A field of an entry in `datasets`, and our name for the column or role that it gives.
_AXOLOTL_FIELDS = {
    "field": "text",
    "text_column": "text",
    "field_messages": "messages",
    "field_tools": "tools",
    "field_system": "system",
    "field_instruction": "instruction",
    "field_prompt": "instruction",
    "field_input": "input",
    "field_output": "output",
    "field_chosen": "chosen",
    "field_rejected": "rejected",
    "field_human": "user",
    "field_model": "assistant",
    "message_field_role": "role",
    "message_field_content": "content",
}
# Fields that are accepted only with these values.
_AXOLOTL_FIXED = {
    "roles_to_train": ("['assistant']", "['gpt']", "['gpt', 'assistant']", "['assistant', 'gpt']"),
    "train_on_eos": ("turn",),
    "train_on_eot": ("turn",),
    "message_field_training": ("train", "training", "weight"),
    "revision": ("main",),
    "drop_system_message": ("false",),
    "split_thinking": ("false",),
    "format": ("{instruction}\n\n{input}", "{instruction}"),
    "no_input_format": ("{instruction}",),
}
_LLAMA_FACTORY_FIELDS = {
    "prompt": "instruction",
    "query": "input",
    "response": "output",
    "history": "history",
    "messages": "messages",
    "system": "system",
    "tools": "tools",
    "chosen": "chosen",
    "rejected": "rejected",
    "role_tag": "role",
    "content_tag": "content",
    "user_tag": "user",
    "assistant_tag": "assistant",
    "observation_tag": "tool",
    "function_tag": "function_call",
}


class _Entry(NamedTuple):
    name: str
    columns: frozenset[tuple[str, str]] = frozenset()  # pairs of our name for a column and the data's


def translate_data(draft: ConfigDraft) -> None:
    folder = draft.foreign.pop("dataset_dir", None)
    subset = draft.foreign.pop("dataset_config", None)
    split = draft.foreign.pop("dataset_train_split", None)
    streaming_key = "streaming" if draft.take_switch("streaming") else None
    if "pretraining_dataset" in draft.foreign:
        streaming_key = "pretraining_dataset"  # Axolotl always streams it
        draft.set("objective", "pretrain", "pretraining_dataset")
    used: list[_Entry] = []
    for key, names in DATA_KEYS.items():
        for name in names:
            if name not in draft.foreign:
                continue
            value = draft.foreign.pop(name)
            if key in draft.ours and draft.overrides(draft.origins[key], name):
                draft.ignore(name, "a flag overrides it")
                continue
            if name in ("dataset", "eval_dataset") and not any(isinstance(each, dict) for each in listed(value)):
                entries = _from_llama_factory(draft, name, value, folder)
            else:
                entries = [entry for each in listed(value) for entry in _from_axolotl(draft, name, each)]
            if key == "data":
                entries = [entry._replace(name=_with_split(entry.name, subset, split)) for entry in entries]
            draft.set(key, [entry.name for entry in entries], name)
            used += entries
    if "dataset_text_field" in draft.foreign:
        draft.set("columns", [f"text={draft.foreign.pop('dataset_text_field')}"], "dataset_text_field")
    _set_columns(draft, used)
    if streaming_key:
        _refuse_download(draft, streaming_key)


def _refuse_download(draft: ConfigDraft, key: str) -> None:
    """A corpus that is meant to be streamed may have terabytes, which we would all fetch before the first step."""
    for name in source_names([str(name) for name in listed(draft.ours.get("data"))]):
        base = os.path.expanduser(name.partition(":")[0])
        if HUB_NAME.fullmatch(base) and not os.path.exists(base) and not re.search(r"\.(jsonl?|csv|parquet|gz)$", base):
            raise draft.refusal(
                key,
                f"data is not streamed here, so all of {base} would be downloaded. Fetch the files that you need, as "
                f"with `hf download {base} --repo-type dataset --include PATTERN --local-dir rows`, and give that "
                "folder. To download it all, give it as data, without this key",
            )
    if key == "streaming":
        draft.ignore(key, "files are read a row at a time anyway")


def _set_columns(draft: ConfigDraft, entries: list[_Entry]) -> None:
    """One map serves all sources, so none may rename a column that another has under its usual meaning."""
    pairs = sorted({pair for entry in entries for pair in entry.columns})
    for ours, theirs in pairs:
        is_contested = theirs in COLUMN_NAMES or any(other != ours and name == theirs for other, name in pairs)
        if draft.ours.get("objective") == "dpo" and (ours, theirs) == ("instruction", "prompt"):
            continue  # the other tools put every DPO prompt into the chat template, so all sources agree
        if ours != theirs and is_contested and not all((ours, theirs) in entry.columns for entry in entries):
            origin = draft.origins.get("data", "data")
            raise draft.refusal(origin, f"the column {theirs} means {ours} in only some sources. Rename it in those")
    if pairs and "columns" not in draft.ours:
        draft.replace("columns", [f"{ours}={theirs}" for ours, theirs in pairs], draft.origins.get("data", "data"))


def _from_axolotl(draft: ConfigDraft, key: str, entry: Any) -> list[_Entry]:
    if not isinstance(entry, dict):
        return [_Entry(str(entry))]
    kind = entry.get("type")
    custom_type = kind if isinstance(kind, dict) else {}
    fields = {name: value for name, value in (entry | custom_type).items() if value}
    if kind and not isinstance(kind, dict) and not _AXOLOTL_TYPES.fullmatch(str(kind)):
        raise draft.refusal(
            key, f"type {str(kind)[:40]} is not supported. Leave it out, and map the columns with columns"
        )
    if isinstance(kind, dict) and "field_output" not in kind and "field_chosen" not in kind:
        fields["field_output"] = "output"
    path = str(fields.pop("path", ""))
    files = [str(file) for file in listed(fields.pop("data_files", None))]
    split = fields.pop("split", None) or fields.pop("train_on_split", None)
    if files and path not in ("json", "csv", "parquet", "arrow", "text", "") and not os.path.exists(path):
        raise draft.refusal(key, f"data_files of {path} on the Hub are not read. Download them, and give their paths")
    names = [os.path.join(path, file) if os.path.isdir(path) else file for file in files]
    names = names or [_with_split(path, fields.get("name"), split) if path else ""]
    if not all(names):
        raise draft.refusal(key, "an entry has no path. Add one")
    columns = {("text", "text")} if kind == "completion" and "field" not in fields else set()
    # These put the prompt into a chat template, which a column called prompt does not get by itself.
    if str(kind).endswith((".prompt_pairs", ".ultra")) and "field_prompt" not in fields:
        columns.add(("instruction", "prompt"))
    for name, value in fields.items():
        if name in _AXOLOTL_FIELDS:
            columns.add((_AXOLOTL_FIELDS[name], str(value)))
        elif name in ("message_property_mappings", "roles") and isinstance(value, dict):
            columns |= {(ours, str(each)) for ours, theirs in value.items() for each in listed(theirs) if each != ours}
        elif name in ("chat_template", "conversation") and canonical(value) != "tokenizer_default":
            draft.set("chat_template", value, key)
        elif name in ("type", "name", "ds_type", "trust_remote_code", "chat_template", "strict"):
            continue
        elif canonical(value) not in _AXOLOTL_FIXED.get(name, ()):
            hint = "" if name in _AXOLOTL_FIXED else suggest(name[:100], [*_AXOLOTL_FIELDS, "path", "type", "split"])
            raise draft.refusal(
                key,
                f"{name}: {str(value)[:40]!r} is not supported, and could change the result.{hint} Remove it",
            )
    if kind:
        draft.ignore(f"{key}.type", "a row's columns give its shape, and the chat template its text")
    return [_Entry(name, frozenset(columns)) for name in names]


def _from_llama_factory(draft: ConfigDraft, key: str, value: Any, folder: Any) -> list[_Entry]:
    """A name that dataset_info.json does not have is read as a path, or as a name on the Hub."""
    candidates = [root / str(folder or "data") / "dataset_info.json" for root in (Path(), draft.folder)]
    path = next((path for path in candidates if os.path.isfile(path)), None)
    known = read_json_object(path) if path else {}
    entries = []
    for name in (word.strip() for each in listed(value) for word in str(each).split(",")):
        info = known.get(name)
        if path and isinstance(info, dict):
            entries.append(_llama_factory_entry(draft, key, name, info, path))
        elif re.fullmatch(r"[\w-]+", name) and not os.path.exists(name):
            hint = f"{path} does not list it.{suggest(name[:100], known)}" if path else f"{candidates[0]} is missing."
            raise draft.refusal(key, f"{name} is no file, and {hint} Set dataset_dir, or give the file's path")
        else:
            entries.append(_Entry(name))
    return entries


def _llama_factory_entry(draft: ConfigDraft, key: str, name: str, info: dict[str, Any], path: Path) -> _Entry:
    maps = [info.get(part) or {} for part in ("columns", "tags")]
    fields = {field: str(theirs) for part in maps if isinstance(part, dict) for field, theirs in part.items() if theirs}
    if fields.get("system_tag") == "system":
        del fields["system_tag"]
    unknown = [
        *(info.keys() & {"num_samples", "folder", "script_url"}),
        *(fields.keys() - _LLAMA_FACTORY_FIELDS.keys()),
    ]
    if unknown or not info.keys() & {"hf_hub_url", "file_name"}:
        problem = f"has {unknown[0]}, which is not supported" if unknown else "has no file_name or hf_hub_url"
        raise draft.refusal(key, f"{name} in {path} {problem}. Fix that entry")
    ours = _LLAMA_FACTORY_FIELDS | ({"prompt": "text"} if draft.ours.get("objective") == "pretrain" else {})
    columns = frozenset((ours[field], theirs) for field, theirs in fields.items())
    if "hf_hub_url" in info:
        return _Entry(_with_split(str(info["hf_hub_url"]), info.get("subset"), info.get("split")), columns)
    return _Entry(str(path.parent / str(info["file_name"])), columns)


def _with_split(name: str, subset: Any, split: Any) -> str:
    if subset and not os.path.exists(name):
        return f"{name}:{subset}:{split or 'train'}"
    return f"{name}:{split}" if split else name
