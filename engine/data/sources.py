"""What `data` names -> the files and data sets behind it."""

import glob
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.data import files
from engine.data.columns import Columns
from engine.data.record import Record
from engine.errors import InputError, first_line, suggest
from engine.text import no_such_file, open_bytes

TRAINING, EVALUATION = ("train", "training"), ("validation", "valid", "val", "eval", "dev", "test")

_ROW_SUFFIXES = files.JSON_SUFFIXES | files.TABLE_SUFFIXES | files.BINARY_SUFFIXES
_NOT_DATA = re.compile(r"(readme|license|dataset_infos?)(\.\w+)?", re.IGNORECASE)
_SLICE = r"[\w.-]+(?:\[[-\d%:]*\])?"
_WITH_SPLIT = re.compile(rf"([^:]+)(?::([\w.-]+))??(?::({_SLICE}(?:\+{_SLICE})*))?")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class Source:
    name: str
    paths: tuple[Path, ...]
    split: str = ""
    dataset: Any = None  # of the datasets library

    def records(self, columns: Columns) -> Iterator[Record]:
        if self.dataset is None:
            return files.read_file(self.paths[0], columns)
        return files.read_arrow(self.name, self.dataset.with_format("arrow").iter(files.ARROW_ROWS))

    def digest(self) -> str:
        """Of the content: times of change are too coarse, and copying a file alters them."""
        total = hashlib.sha256(f"{files.suffix_of(self.paths[0]) if self.paths else ''} {self.split}".encode())
        for path in self.paths:
            with open_bytes(path, unpack=False) as file:
                while chunk := file.read(1 << 22):
                    total.update(chunk)
        return total.hexdigest()


def find_sources(name: str, splits: Sequence[str]) -> list[Source]:
    """`splits` are those to take, the best first, where there are several and the name gives none."""
    whole, parts = os.path.expanduser(name), _WITH_SPLIT.fullmatch(name) if len(name) < 500 else None
    if os.path.exists(whole):
        return _local(Path(whole), None, splits)
    base, subset, split = parts.groups() if parts else (name, None, None)
    if subset is None and os.path.exists(os.path.expanduser(base)):
        return _local(Path(base).expanduser(), split, splits)
    if glob.has_magic(base):
        matches = [Path(match) for match in sorted(glob.glob(whole, recursive=True)) if os.path.isfile(match)]
        if not matches:
            raise InputError(f"{name}: no file matches. Check the pattern; relative ones start from {Path.cwd()}.")
        return [Source(str(path), (path,)) for path in matches]
    is_file_name = files.suffix_of(Path(base)) in _ROW_SUFFIXES | files.TEXT_SUFFIXES
    if is_file_name or not _HUB_NAME.fullmatch(base):
        raise no_such_file(name)
    return [_from_hub(name, base, subset, split, splits)]


def several(names: str | Sequence[str]) -> list[str]:
    """Commas part names too, unless they are in a path that exists."""
    found = []
    for name in [names] if isinstance(names, str) else names:
        is_list = "," in name and not os.path.exists(os.path.expanduser(name))
        inner = name[1:-1] if name.startswith("[") and name.endswith("]") else name
        found += [word.strip(" '\"") for word in inner.split(",") if word.strip(" '\"")] if is_list else [name]
    return found


def _local(path: Path, split: str | None, splits: Sequence[str]) -> list[Source]:
    if not os.path.isdir(path):
        if not os.path.isfile(path):
            raise InputError(f"{path} is a pipe or a device, which cannot be read twice. Save it as a file.")
        if split not in (None, "train"):
            raise InputError(
                f"{path} is one file, and has no split {split}. Leave that out; max_rows takes fewer rows."
            )
        return [Source(str(path), (path,))]
    if any(os.path.exists(path / name) for name in ("state.json", "dataset_dict.json")):
        return [_from_disk(path, split, splits)]
    inside = [Path(name) for name in sorted(glob.glob("**", root_dir=path, recursive=True))]
    inside = [name for name in inside if os.path.isfile(path / name) and not _NOT_DATA.fullmatch(name.name)]
    found = [name for name in inside if files.suffix_of(name) in _ROW_SUFFIXES]
    if not (found := found or [name for name in inside if files.suffix_of(name) in files.TEXT_SUFFIXES]):
        raise InputError(f"{path} holds no JSON, CSV, TSV, Parquet, Arrow or text file. Give a folder that does.")
    # train.jsonl and test.jsonl lie side by side, and training on the second would go unnoticed.
    by_split: dict[str, list[Path]] = {}
    for name in found:
        words = re.findall("[a-z]+", str(name).lower())
        if word := next((word for word in (*TRAINING, *EVALUATION, split) if word in words), None):
            by_split.setdefault(word, []).append(name)
    if split or by_split.keys() & set(EVALUATION):
        if len(found) > sum(map(len, by_split.values())) and not split:
            raise InputError(
                f"{path}: only some of its files are named for a split. List those to use, or give a glob."
            )
        found = by_split[_choose(str(path), list(by_split), split, splits)]
    return [Source(str(path / name), (path / name,)) for name in found]


def _from_disk(path: Path, split: str | None, splits: Sequence[str]) -> Source:
    import datasets  # it takes a second, and most runs read plain files

    try:
        saved = datasets.load_from_disk(path)
    except Exception as error:  # it raises whatever its JSON and Arrow readers do
        raise InputError(f"{path}: the data set does not load ({first_line(error)}). Save it again.") from None
    if isinstance(saved, dict):
        return _of_dataset(f"{path}:{(split := _choose(str(path), list(saved), split, splits))}", saved[split], split)
    return _of_dataset(str(path), saved, _choose(str(path), ["train"], split, splits))


def _from_hub(name: str, repository: str, subset: str | None, split: str | None, splits: Sequence[str]) -> Source:
    import datasets

    try:
        loaded = datasets.load_dataset(repository, subset, split=split)
    except Exception as error:  # the HTTP client's classes differ between versions of huggingface_hub
        raise InputError(
            f"{name}: no such file or folder, and the Hub gives no such data set ({first_line(error)}). Check the "
            "path, or the name, which is OWNER/NAME[:SUBSET]:SPLIT. For a private one, run `hf auth login`."
        ) from None
    if split is None:
        split = _choose(name, list(loaded), None, splits)
        name, loaded = f"{name}:{split}", loaded[split]
    return _of_dataset(name, loaded, split)


def _of_dataset(name: str, dataset: Any, split: str) -> Source:
    return Source(name, tuple(Path(file["filename"]) for file in dataset.cache_files), split, dataset)


def _choose(name: str, present: Sequence[str], asked: str | None, preferred: Sequence[str]) -> str:
    wanted = [asked] if asked else [*preferred, *present] if len(present) == 1 else preferred
    if chosen := next((split for split in wanted if split in present), None):
        return chosen
    raise InputError(
        f"{name} has no split {wanted[0]}.{suggest(wanted[0], present)} Its splits are: "
        f"{', '.join(present) or 'none'}. Write {name}:SPLIT."
    )
