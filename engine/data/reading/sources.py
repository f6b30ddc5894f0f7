"""Finds the files and data sets behind a value of `data`: a path, a folder, a glob, a Hub name, or rows in memory."""

import glob
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from engine.config.sources import HUB_FILES_PREFIX, HUB_NAME, REVISION, InMemory, has_transform
from engine.data.reading import files
from engine.data.reading.columns import Columns
from engine.data.reading.folders import choose_split, files_of, without_duplicates
from engine.data.reading.hub_files import download_files
from engine.data.reading.in_memory import as_json_lines, read_memory
from engine.data.reading.record import Record
from engine.errors import InputError, first_line
from engine.text import no_such_file, open_bytes

_SLICE = r"[\w.-]+(?:\[[-\d%:]*\])?"
# NAME[:SUBSET][:SPLIT], where a split may be written as the datasets library takes it: train[:10%]+test.
_WITH_SPLIT = re.compile(rf"([^:]+)(?::([\w.-]+))??(?::({_SLICE}(?:\+{_SLICE})*))?")


@dataclass
class DataSource:
    """One file, or one `datasets.Dataset`."""

    name: str
    dataset: Any = None  # if None, `name` is the path of a file

    def records(self, encoding: str | None, columns: Columns) -> Iterator[Record]:
        if self.dataset is None:
            return files.read_file(Path(self.name), encoding, columns)
        return files.read_arrow(self.name, self._tables())

    @cached_property
    def digest(self) -> str:
        """A hash of the content. Modification times would not do: they are too coarse, and copying alters them."""
        self._stamp = self._current_stamp()
        return self._current_digest()

    def check_unchanged(self) -> None:
        """Call this after reading. The tokens are cached under `digest`, so they must come from that content."""
        if self.dataset is None and (self.digest, self._stamp) != (self._current_digest(), self._current_stamp()):
            raise InputError(f"{self.name} changed while it was read. Run again when it is no longer being written.")

    def _tables(self) -> Iterator[Any]:
        return self.dataset.with_format("arrow").iter(files.ARROW_ROWS)

    def _current_digest(self) -> str:
        if self.dataset is not None:
            total = hashlib.sha256(self.dataset.data.schema.remove_metadata().serialize())
            for table in self._tables():
                for batch in table.to_batches():
                    total.update(batch.serialize())
            return total.hexdigest()
        total = hashlib.sha256(files.suffix_of(Path(self.name)).encode())
        with open_bytes(Path(self.name), unpack=False) as file:
            while chunk := file.read(1 << 22):
                total.update(chunk)
        return total.hexdigest()

    def _current_stamp(self) -> tuple[int, ...]:
        """The file's inode and change time. They reveal even a change that was undone, which the hash cannot."""
        if self.dataset is not None:
            return ()
        with open_bytes(Path(self.name), unpack=False) as file:
            status = os.fstat(file.fileno())
        return status.st_ino, status.st_ctime_ns


class PythonRows(DataSource):
    """A source whose `dataset` is a list of dicts, or a DataFrame."""

    def records(self, encoding: str | None, columns: Columns) -> Iterator[Record]:
        return read_memory(self.name, self.dataset)

    def _current_digest(self) -> str:
        total = hashlib.sha256()
        for line in as_json_lines(self.name, self.dataset):
            total.update(line.encode(errors="surrogatepass"))
        return total.hexdigest()


def from_memory(data: InMemory, splits: Sequence[str]) -> DataSource:
    rows = data.rows
    if isinstance(rows, dict):  # a DatasetDict
        rows = rows[choose_split(data.name, list(rows), None, splits)]
    if not hasattr(rows, "__len__"):
        raise InputError(f"{data.name} is a stream, and the rows are read twice. Pass list(stream.take(COUNT)).")
    # Arrow is quicker, but would bypass a data set's transform.
    if hasattr(type(rows), "with_format") and not has_transform(rows):
        shown = rows.column_names if rows.format["output_all_columns"] else rows.format["columns"]
        return DataSource(data.name, rows.select_columns(shown))
    return PythonRows(data.name, rows.to_pylist() if hasattr(type(rows), "to_pylist") else rows)


def find_sources(name: str, splits: Sequence[str]) -> list[DataSource]:
    """If the data has several splits and the name gives none, the first of `splits` that it has is taken."""
    if re.fullmatch("<.* in memory>", name):
        raise InputError(f"{name}: these rows came from a Python program. Pass them to engine.train again.")
    if name.startswith(HUB_FILES_PREFIX):
        return _files_on_hub(name, splits)
    expanded = os.path.expanduser(name)
    if os.path.exists(expanded):
        return _local(Path(expanded), None, splits)
    parts = _WITH_SPLIT.fullmatch(name) if len(name) < 500 else None
    base, subset, split = parts.groups() if parts else (name, None, None)
    if subset is None and os.path.exists(os.path.expanduser(base)):
        return _local(Path(base).expanduser(), split, splits)
    if glob.has_magic(base):
        return _matching(name, expanded, f"Check the pattern; relative ones start from {Path.cwd()}")
    is_file_name = files.suffix_of(Path(base)) in files.ROW_SUFFIXES | files.TEXT_SUFFIXES
    repository, at, revision = base.partition("@")
    if is_file_name or not HUB_NAME.fullmatch(repository) or (at and not REVISION.fullmatch(revision)):
        raise no_such_file(name)
    return [_from_hub(name, base, subset, split, splits)]


def _matching(name: str, pattern: str, remedy: str) -> list[DataSource]:
    matches = [Path(match) for match in sorted(glob.glob(pattern, recursive=True)) if os.path.isfile(match)]
    if not matches:
        raise InputError(f"{name}: no file matches. {remedy}.")
    return [DataSource(str(path)) for path in without_duplicates(name, matches)]


def _files_on_hub(name: str, splits: Sequence[str]) -> list[DataSource]:
    folder, path = download_files(name)
    if os.path.exists(folder / path):
        return _local(folder / path, None, splits)
    return _matching(name, f"{glob.escape(str(folder))}/{path}", "Check the path against the data set's files")


def _local(path: Path, split: str | None, splits: Sequence[str]) -> list[DataSource]:
    if any(os.path.exists(path / name) for name in ("state.json", "dataset_dict.json")):
        return [_from_disk(path, split, splits)]
    if os.path.isdir(path):
        return [DataSource(str(file)) for file in files_of(path, split, splits)]
    if not os.path.isfile(path):
        raise InputError(f"{path} is a pipe or a device, which cannot be read twice. Save it as a file.")
    if split not in (None, "train"):
        raise InputError(f"{path} is one file, and has no split {split}. Leave that out; max_rows takes fewer rows.")
    return [DataSource(str(path))]


def _from_disk(path: Path, split: str | None, splits: Sequence[str]) -> DataSource:
    import datasets  # imported late: it takes a second, and most runs read plain files

    try:
        saved = datasets.load_from_disk(path)
    except Exception as error:  # it raises whatever its JSON and Arrow readers do
        raise InputError(f"{path}: the data set does not load ({first_line(error)}). Save it again.") from None
    if isinstance(saved, dict):
        chosen = choose_split(str(path), list(saved), split, splits)
        return DataSource(f"{path}:{chosen}", saved[chosen])
    choose_split(str(path), ["train"], split, splits)  # refuses a split that a single data set cannot have
    return DataSource(str(path), saved)


def _from_hub(name: str, base: str, subset: str | None, split: str | None, splits: Sequence[str]) -> DataSource:
    import datasets

    repository, _, revision = base.partition("@")
    try:
        loaded = datasets.load_dataset(repository, subset, split=split, revision=revision or None)
    except Exception as error:  # the HTTP client's classes differ between versions of huggingface_hub
        raise InputError(
            f"{name}: no such file or folder, and it cannot be loaded from the Hub ({first_line(error)}). Check the "
            "path, or the name, which is OWNER/NAME[@REVISION][:SUBSET]:SPLIT. For a private one, run `hf auth login`."
        ) from None
    if split:
        return DataSource(name, loaded)
    chosen = choose_split(name, list(loaded), None, splits)
    return DataSource(f"{name}:{chosen}", loaded[chosen])
