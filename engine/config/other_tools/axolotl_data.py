"""Reading an entry of Axolotl's `datasets`."""

import os
import re
from typing import Any

from engine.config.other_tools.draft import ConfigDraft, canonical, shown
from engine.config.other_tools.source import Source, file_on_hub, with_split
from engine.config.values import listed
from engine.errors import suggest

# Patterns of `type`, each with the column mapping (ours: theirs) that it implies. The first match counts.
_TYPES: dict[str, dict[str, str]] = {
    "completion": {"text": "text"},
    "summarizetldr": {"instruction": "article", "output": "summary"},
    r"alpaca_chat\.load_camel_ai": {"instruction": "message_1", "output": "message_2"},
    # These put the prompt into a chat template, which a column called prompt does not get by itself.
    r"(chatml|llama3)\.(default|prompt_pairs|ultra)": {"instruction": "prompt"},
    r"(chatml|llama3)\.(intel|icr|argilla|argilla_chat)|passthrough(\.default)?": {},
    r"(chat_template|sharegpt|alpaca_chat|alpaca_instruct|alpaca_w_system)(\.\w+)?": {},
    r"(alpaca|gpteacher|oasst)(:\w+)?|pretrain": {},
}
# A field of an entry, and our name for the column or role that it gives.
_FIELDS = {
    "field": "text",
    "text_column": "text",
    "field_messages": "messages",
    "field_tools": "tools",
    "field_system": "system",
    "field_instruction": "instruction",
    "field_prompt": "instruction",
    "field_input": "input",
    "field_output": "output",
    "field_completion": "completion",
    "field_label": "label",
    "field_chosen": "chosen",
    "field_rejected": "rejected",
    "field_human": "user",
    "field_model": "assistant",
    "message_field_role": "role",
    "message_field_content": "content",
}
_WITHOUT_EFFECT = ("type", "name", "ds_type", "trust_remote_code", "chat_template", "strict", "preprocess_shards")
_ANSWERS = ("['assistant']", "['gpt']", "['gpt', 'assistant']", "['assistant', 'gpt']")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_PART_OF_A_SET = "lorafleet has no shards, weights or skipped rows for a data set. Use a split such as train[:10%]"
_NO_FORMATS = (
    "lorafleet has no prompt format per data set, and ignoring it could change the result. Use prompt_format, "
    "answer_format, system_prompt and chat_template, which apply to all data sets"
)
_ENDS = "lorafleet always trains on the end token of every answer. Remove it"
# Fields that are accepted only with these values, and why others are not.
_FIXED = {
    "roles_to_train": (
        _ANSWERS,
        "lorafleet trains on the assistant's turns, or with train_on_inputs on all. Remove it",
    ),
    "train_on_eos": (("turn",), _ENDS),
    "train_on_eot": (("turn",), _ENDS),
    "message_field_training": (
        ("train", "training", "weight"),
        "the key that turns a message's loss off must be called train or weight",
    ),
    "message_field_training_detail": ((), "lorafleet has no training on parts of a turn. Remove it"),
    "field_thinking": (_REASONING_KEYS, f"a turn's reasoning must be called one of {', '.join(_REASONING_KEYS)}"),
    "template_thinking_key": (_REASONING_KEYS, f"a template must read one of {', '.join(_REASONING_KEYS)}"),
    "split_thinking": (("false",), "lorafleet only recognizes reasoning in the chat template's own tags. Remove it"),
    "drop_system_message": (("false",), "lorafleet has no filter for system messages. Remove them from the rows"),
    "logprobs_field": ((), "lorafleet has no distillation. Remove it"),
    "weight": (("1",), _PART_OF_A_SET),
    "shards": (("1",), _PART_OF_A_SET),
    "shards_idx": (("0",), _PART_OF_A_SET),
    "skip": (("0",), _PART_OF_A_SET),
    "format": (("{instruction}\n\n{input}", "{instruction}"), _NO_FORMATS),
    "no_input_format": (("{instruction}",), _NO_FORMATS),
    "system_format": (("{system}",), _NO_FORMATS),
    "system_prompt": ((), _NO_FORMATS),
    "input_format": ((), _NO_FORMATS),
    "input_transform": ((), _NO_FORMATS),
    **{f"{side}_format": ((f"{{{side}}}",), _NO_FORMATS) for side in ("prompt", "chosen", "rejected", "completion")},
}


def from_axolotl(draft: ConfigDraft, key: str, entry: Any) -> list[Source]:
    if not isinstance(entry, dict):
        return [Source(str(entry))]
    kind = entry.get("type")
    fields = {str(name): value for name, value in (entry | (kind if isinstance(kind, dict) else {})).items() if value}
    names = _take_names(draft, key, fields)
    columns = set()
    for name, value in fields.items():
        if name in _FIELDS:
            columns.add((_FIELDS[name], str(value)))
        elif name in ("message_property_mappings", "roles") and isinstance(value, dict):
            columns |= {(ours, str(each)) for ours, theirs in value.items() for each in listed(theirs) if each != ours}
        else:
            _translate_field(draft, key, name, value)
    if kind:
        draft.ignore(f"{key}.type", "a row's columns give its shape, and the chat template its text")
        columns |= {pair for pair in _columns_of_type(draft, key, kind).items() if pair[0] not in dict(columns)}
    return [Source(name, frozenset(columns)) for name in names]


def _take_names(draft: ConfigDraft, key: str, fields: dict[str, Any]) -> list[str]:
    """Remove the fields that say where the rows are, and return that as names for `data`."""
    path = str(fields.pop("path", ""))
    files = [str(file) for file in listed(fields.pop("data_files", None))]
    split = fields.pop("split", None) or fields.pop("train_on_split", None)
    revision = fields.pop("revision", "main")
    is_local = path in ("json", "csv", "parquet", "arrow", "text", "") or os.path.exists(path)
    if not is_local and revision != "main":
        path += f"@{revision}"
    if re.match("(s3|gs|gcs|az|abfs|adl|oci|https?)://", path):
        draft.refuse(key, f"lorafleet has no reader for {shown(path)}. Download it, and give its path")
    if not files and not path:
        draft.refuse(key, "an entry has no path. Add one")
        return []
    if not files:
        return [with_split(path, fields.get("name"), split)]
    if "[" in str(split):
        draft.refuse(key, f"lorafleet has no slices of data_files, as in {shown(split)}. Use max_rows")
    if is_local:
        return [os.path.join(path, file) if os.path.isdir(path) else file for file in files]
    return [file_on_hub(path, file) for file in files]


def _translate_field(draft: ConfigDraft, key: str, name: str, value: Any) -> None:
    is_template = name in ("chat_template", "chat_template_jinja", "conversation")
    if is_template and not canonical(value).startswith(("tokenizer_default", "jinja")):
        draft.set("chat_template", value, key)
    elif name in _FIXED:
        allowed, reason = _FIXED[name]
        if canonical(value) not in allowed:
            draft.refuse(key, f"{name} is {shown(value)!r}, but {reason}")
    elif name not in _WITHOUT_EFFECT:
        hint = suggest(name[:100], [*_FIELDS, "path", "type", "split", "data_files", "message_property_mappings"])
        draft.refuse(key, f"the field {shown(name)} is unknown, and could change the result.{hint} Remove it")


def _columns_of_type(draft: ConfigDraft, key: str, kind: Any) -> dict[str, str]:
    if isinstance(kind, dict):
        return {} if kind.keys() & {"field_chosen", "field_completion"} else {"output": "output"}
    if str(kind).endswith(".argilla_chat") and draft.ours.get("objective") == "kto":
        return {"messages": "completion"}
    for pattern, columns in _TYPES.items():
        if re.fullmatch(pattern, str(kind)):
            return columns
    draft.refuse(
        key,
        f"lorafleet has no reader for the type {shown(kind)}, and runs no code to transform rows. Leave the type out, "
        "and shape the rows with columns, or with prompt_format and answer_format",
    )
    return {}
