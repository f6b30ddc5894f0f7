"""Looking up the names in LLaMA-Factory's `dataset` in its dataset_info.json."""

import os
import re
from pathlib import Path
from typing import Any

from engine.config.other_tools.draft import ConfigDraft
from engine.config.other_tools.source import Source, file_on_hub, with_split
from engine.config.values import listed
from engine.errors import suggest
from engine.text import read_json_object

# A field of an entry's `columns` or `tags`, and our name for the column or role that it gives.
_FIELDS = {
    "prompt": "instruction",
    "query": "input",
    "response": "output",
    "history": "history",
    "messages": "messages",
    "system": "system",
    "tools": "tools",
    "chosen": "chosen",
    "rejected": "rejected",
    "kto_tag": "label",
    "role_tag": "role",
    "content_tag": "content",
    "user_tag": "user",
    "assistant_tag": "assistant",
    "observation_tag": "tool",
    "function_tag": "function_call",
}
_UNSUPPORTED = {
    **dict.fromkeys(("images", "videos", "audios"), "lorafleet trains only on text. Leave that data set out"),
    "num_samples": "lorafleet cannot sample from a single data set. Remove that; max_rows limits every source",
    "script_url": "lorafleet runs no loading script. Save the rows as a file",
    "cloud_file_name": "lorafleet has no reader for cloud storage. Download the file",
}


def from_llama_factory(draft: ConfigDraft, key: str, value: Any, folder: Any) -> list[Source]:
    """A name that dataset_info.json does not have is read as a path, or as a name on the Hub."""
    if str(folder).startswith("REMOTE:"):
        repository = str(folder).removeprefix("REMOTE:")
        draft.refuse(
            "dataset_dir",
            f"lorafleet reads no dataset_info.json from the Hub. Run `hf download {repository} --repo-type dataset "
            "--local-dir data`, and remove the key",
        )
        return []
    candidates = [root / str(folder or "data") / "dataset_info.json" for root in (Path(), draft.folder)]
    path = next(filter(os.path.isfile, candidates), None)
    known = {}
    with draft.problems.collect():
        known = read_json_object(path) if path else {}
    sources = []
    for name in (word.strip() for each in listed(value) for word in str(each).split(",")):
        info = known.get(name)
        if path and isinstance(info, dict):
            sources.append(_from_entry(draft, key, name, info, path))
        elif re.fullmatch(r"[\w-]+", name) and not os.path.exists(name):
            hint = f"{path} does not list it.{suggest(name[:100], known)}" if path else f"{candidates[0]} is missing."
            draft.refuse(key, f"{name} is not a file, and {hint} Set dataset_dir, or give the file's path")
        else:
            sources.append(Source(name))
    return sources


def _from_entry(draft: ConfigDraft, key: str, name: str, info: dict[str, Any], path: Path) -> Source:
    maps = [info.get(part) or {} for part in ("columns", "tags")]
    fields = {field: str(theirs) for part in maps if isinstance(part, dict) for field, theirs in part.items() if theirs}
    if fields.get("system_tag") == "system":
        del fields["system_tag"]
    refused = [field for field in info if field in _UNSUPPORTED] + [field for field in fields if field not in _FIELDS]
    for field in refused:
        reason = _UNSUPPORTED.get(field, "lorafleet cannot map that. Rename it in the rows")
        draft.refuse(key, f"{name} in {path} has {field}, but {reason}")
    ours = _FIELDS | ({"prompt": "text"} if draft.ours.get("objective") == "pretrain" else {})
    columns = frozenset((ours[field], theirs) for field, theirs in fields.items() if field in ours)
    if repository := info.get("hf_hub_url"):
        if "folder" in info:
            return Source(file_on_hub(str(repository), info["folder"]), columns)
        return Source(with_split(str(repository), info.get("subset"), info.get("split")), columns)
    if "file_name" not in info and not refused:
        draft.refuse(key, f"{name} in {path} has no file_name or hf_hub_url. Download its rows, and give their path")
    return Source(str(path.parent / str(info.get("file_name"))), columns)
