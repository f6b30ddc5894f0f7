"""The forms in which a config names a model or data: a path, a name on the Hub, or rows in memory."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
HUB_FILES_PREFIX = "hf://"
# huggingface_hub uses a revision as a path in its cache, so it must not contain "..".
REVISION = re.compile(r"(?!.*\.\.)\w[\w./+=-]{0,199}")


class InMemory:
    """Rows that a program passes in place of a path: a list of dicts, a `datasets.Dataset` or a DataFrame."""

    def __init__(self, rows: Any, key: str) -> None:
        self.rows = rows
        self.name = f"<{key} in memory>"

    def __str__(self) -> str:
        return self.name

    def __getstate__(self) -> dict[str, Any]:
        """A data set's transform is a function of the program, which another process cannot import."""
        return vars(self) | ({"rows": list(self.rows)} if has_transform(self.rows) else {})


def has_transform(rows: Any) -> bool:
    return hasattr(type(rows), "format") and rows.format["type"] == "custom"


def with_rows_marked(values: Mapping[str, Any]) -> dict[str, Any]:
    """Wrap rows that are given in memory in `InMemory`. Later code compares values, which raises for a DataFrame."""
    marked = dict(values)
    for key in marked.keys() & {"data", "eval_data"}:
        value = marked[key]
        is_list = isinstance(value, list | tuple)
        if _is_data_set(value) or (is_list and value and isinstance(value[0], Mapping)):
            marked[key] = InMemory(value, key)
        elif is_list:
            marked[key] = [
                InMemory(item, f"{key} {number}") if _is_data_set(item) or isinstance(item, list) else item
                for number, item in enumerate(value, start=1)
            ]
    return marked


def _is_data_set(value: Any) -> bool:
    """Whether it is a `datasets.Dataset` or a DataFrame. It goes by attributes, so as not to import either library."""
    return hasattr(type(value), "column_names") or hasattr(type(value), "columns")


def as_sources(value: Any) -> Any:
    items = list(value) if isinstance(value, list | tuple) else [value]
    if not items or not all(isinstance(item, os.PathLike | InMemory | str | int) and item != "" for item in items):
        raise ValueError(f"got {str(value)[:80]!r}. Give files, folders, names on the Hub, or a list of dicts")
    return items[0] if len(items) == 1 else items


def source_names(names: Any) -> list[Any]:
    """The keys data and eval_data. Commas also separate names, unless they are in a path that exists."""
    if isinstance(names, str | InMemory):
        names = [names]
    found: list[Any] = []
    for name in names:
        if isinstance(name, InMemory):
            found.append(name)
            continue
        if "," not in name or os.path.exists(os.path.expanduser(name)):
            found.append(name)
            continue
        inner = name[1:-1] if name.startswith("[") and name.endswith("]") else name
        words = (word.strip(" '\"") for word in inner.split(","))
        found += [word for word in words if word]
    return found


def hub_repository(name: str) -> str | None:
    """The OWNER/NAME of OWNER/NAME[@REVISION][:SUBSET][:SPLIT]. None if it has another form, or is a local path."""
    repository = re.split("[:@]", name)[0]
    is_local = os.path.exists(name) or os.path.exists(repository)
    return repository if HUB_NAME.fullmatch(repository) and not is_local else None


def without_folders(name: str) -> str:
    """A name on the Hub as it is, or a path's last part. Files that users share should not reveal their folders."""
    return name if hub_repository(name) or name.startswith(HUB_FILES_PREFIX) else Path(name).name
