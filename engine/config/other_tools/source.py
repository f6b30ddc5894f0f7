"""One data set of another tool's config, with its name as the key `data` takes it."""

import os
from typing import Any, NamedTuple


class Source(NamedTuple):
    name: str
    columns: frozenset[tuple[str, str]] = frozenset()  # pairs of our name for a column and the data's


def with_split(name: str, subset: Any, split: Any) -> str:
    if subset and not os.path.exists(name):
        return f"{name}:{subset}:{split or 'train'}"
    return f"{name}:{split}" if split else name


def file_on_hub(repository: str, path: str) -> str:
    return f"hf://datasets/{repository}/{path}"
