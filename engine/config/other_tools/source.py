"""One data set of another tool's config, with its name as the key `data` takes it."""

import os
from typing import Any, NamedTuple
from urllib.parse import quote

from engine.config.sources import HUB_FILES_PREFIX


class Source(NamedTuple):
    name: str
    columns: frozenset[tuple[str, str]] = frozenset()  # pairs of our name for a column and the data's


def with_split(name: str, subset: Any, split: Any) -> str:
    if name.startswith(HUB_FILES_PREFIX):
        return name  # it names the files themselves
    if subset and not os.path.exists(name):
        return f"{name}:{subset}:{split or 'train'}"
    return f"{name}:{split}" if split else name


def file_on_hub(name: str, path: str) -> str:
    """`name` is OWNER/NAME[@REVISION]. A slash in the revision is encoded, or it would start the path."""
    repository, at, revision = name.partition("@")
    return f"{HUB_FILES_PREFIX}datasets/{repository}{at}{quote(revision, safe='')}/{path}"
