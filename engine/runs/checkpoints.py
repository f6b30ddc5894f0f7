"""Checkpoint folders: each appears whole or not at all, and has a checksum of each file. See docs/checkpoints.md."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from engine.errors import InputError, TrainingError, first_line

FORMAT = 1
MANIFEST = "checkpoint.json"
_PARTIAL = ".partial-"  # the prefix of a checkpoint that is being written
_LEAVING = ".leaving-"  # and of one that is being deleted


class Damaged(InputError):
    def __init__(self, folder: Path, reason: str) -> None:
        super().__init__(f"{folder} is not a complete checkpoint: {reason}. Copy it again, or use an earlier one.")
        self.folder = folder
        self.reason = reason

    def __reduce__(self) -> tuple[Any, ...]:
        return Damaged, (self.folder, self.reason)  # it is sent to the other ranks


@dataclass(frozen=True)
class Saved:
    """A checkpoint's folder, and the contents of its checkpoint.json."""

    folder: Path
    record: dict[str, Any]

    @property
    def step(self) -> int:
        return self.record["step"]

    @property
    def best_step(self) -> int | None:
        """The step with the best validation score, up to this one."""
        best = (self.record.get("scores") or {}).get("best")
        return best["step"] if best else None

    @property
    def provisional_steps(self) -> list[int]:
        """The checkpoints that were written only because they were the best at the time."""
        return self.record.get("provisional", [])


@dataclass(frozen=True)
class Retention:
    """Which checkpoints of a folder stay."""

    keep: int | None  # how many of the newest; None is all
    spared: int = -1  # those up to this step stay too

    @classmethod
    def by_default(cls, keep: int | None, newest: Saved | None) -> "Retention":
        """For a limit that the user did not set. It spares the checkpoints that were kept under another limit."""
        if newest is None:
            return cls(keep)
        earlier = newest.record.get("retention")
        if earlier and earlier["keep"] == keep:
            return cls(keep, earlier["spared"])
        return cls(keep, newest.step)


def write(parent: Path, record: dict[str, Any], fill: Callable[[Path], None]) -> Saved:
    """`fill` writes the files into the folder that it is given."""
    folder = folder_of(parent, record["step"])
    partial = parent / f"{_PARTIAL}{folder.name}"
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        fill(partial)
        files = {path.relative_to(partial).as_posix(): _sha256(path) for path in _files(partial)}
        record = json.loads(json.dumps({"format": FORMAT, **record, "files": files}))
        _write_manifest(partial / MANIFEST, record)
        for path in (*_files(partial), partial):
            flush(path)
        partial.rename(folder)
        flush(parent)
    except Exception as error:
        shutil.rmtree(partial, ignore_errors=True)
        if not is_write_error(error):
            raise
        raise TrainingError(
            f"{folder} cannot be written ({first_line(error)}). Earlier checkpoints are intact. "
            "Free some space or fix the folder, and run the same command again."
        ) from None
    return Saved(folder, record)


def amend(saved: Saved, fields: Mapping[str, Any]) -> Saved:
    """Update fields of a checkpoint's checkpoint.json, atomically."""
    record = json.loads(json.dumps({**saved.record, **fields}))
    partial = saved.folder / f"{_PARTIAL}{MANIFEST}"
    try:
        _write_manifest(partial, record)
        flush(partial)
        partial.replace(saved.folder / MANIFEST)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise TrainingError(f"{partial} cannot be written ({error.strerror}). Free some space.") from None
    return Saved(saved.folder, record)


def copy(saved: Saved, parent: Path) -> Saved:
    def copy_files(folder: Path) -> None:
        shutil.copytree(saved.folder, folder, ignore=shutil.ignore_patterns(MANIFEST), dirs_exist_ok=True)

    return write(parent, saved.record, copy_files)


def is_write_error(error: Exception) -> bool:
    """The tokenizer's writer raises plain Exception."""
    return isinstance(error, OSError | SafetensorError) or "os error" in str(error)


def read_manifest(folder: Path) -> Saved:
    try:
        record = json.loads((folder / MANIFEST).read_bytes())
        intact = isinstance(record, dict) and record.pop("sha256", None) == digest(record)
    except OSError as error:
        raise Damaged(folder, f"{MANIFEST} cannot be read ({error.strerror})") from None
    except (ValueError, RecursionError):
        intact = False
    if not intact:
        raise Damaged(folder, f"{MANIFEST} does not match its checksum")
    if record.get("format") != FORMAT:
        raise InputError(
            f"{folder} has format {record.get('format')}, and this version reads {FORMAT}. Upgrade lorafleet."
        )
    return Saved(folder, record)


def verify(folder: Path) -> Saved:
    saved = read_manifest(folder)
    for name, expected in saved.record["files"].items():
        try:
            if _sha256(folder / name) != expected:
                raise Damaged(folder, f"{name} does not match its checksum")
        except OSError as error:
            raise Damaged(folder, f"{name} cannot be read ({error.strerror})") from None
    return saved


def folder_of(parent: Path, step: int) -> Path:
    return parent / f"checkpoint-{step}"


def of_same_run(saved: Saved, step: int | None) -> Saved | None:
    """The checkpoint of this step that lies beside `saved`, if it is there and intact."""
    if step == saved.step:
        return saved
    if step is None:
        return None
    try:
        other = verify(folder_of(saved.folder.parent, step))
    except Damaged:
        return None
    return other if other.record["run"] == saved.record["run"] else None


def listed(parent: Path) -> list[Path]:
    """The checkpoint folders in `parent`, newest first."""
    folders = [path for path in parent.glob("checkpoint-*") if re.fullmatch(r"checkpoint-[0-9]+", path.name)]
    return sorted(folders, key=step_of, reverse=True)


def step_of(folder: Path) -> int:
    return int(folder.name.rpartition("-")[2])


def newest_intact(parent: Path) -> tuple[Saved | None, list[Damaged]]:
    """The newest intact checkpoint, and the damaged ones after it.

    If all are damaged it raises, so that a run never silently starts again from step 0.
    """
    damaged: list[Damaged] = []
    for folder in listed(parent):
        try:
            return verify(folder), damaged
        except Damaged as error:
            damaged.append(error)
    if damaged:
        raise InputError(
            f"{damaged[0].folder} is not a complete lorafleet checkpoint ({damaged[0].reason}), and no earlier one is. "
            "Copy it again; or choose another output_dir, with init_adapter to start from its adapter."
        )
    return None, []


def tidy(parent: Path, damaged: list[Damaged]) -> Iterator[str]:
    """Move damaged checkpoints aside and delete unfinished ones. Yields a note for the user about each."""
    for error in damaged:
        aside = unused_name(parent / f"damaged-{error.folder.name}")
        error.folder.rename(aside)
        yield f"{error.folder.name} is damaged: {error.reason}. It is now {aside.name}."
    for path in sorted([*parent.glob(f"{_PARTIAL}checkpoint-*"), *parent.glob(f"{_LEAVING}checkpoint-*")]):
        shutil.rmtree(path, ignore_errors=True)
        if path.name.startswith(_PARTIAL):
            yield f"The save of {path.name.removeprefix(_PARTIAL)} did not finish."


def prune(parent: Path, retention: Retention) -> None:
    """The newest checkpoint on the disk names the best, so the old best stays if the new one could not be written."""
    folders = listed(parent)
    if not folders:
        return
    try:
        newest = read_manifest(folders[0])
    except Damaged:
        return
    provisional = [folder for folder in folders if step_of(folder) in newest.provisional_steps]
    regular = [folder for folder in folders if folder not in provisional]
    beyond_limit = regular[retention.keep :] if retention.keep else []
    for folder in provisional + [folder for folder in beyond_limit if step_of(folder) > retention.spared]:
        if step_of(folder) not in (newest.step, newest.best_step):
            # Renamed first, so that a crash cannot leave a half-deleted checkpoint under its name.
            with suppress(OSError):
                shutil.rmtree(folder.rename(parent / f"{_LEAVING}{folder.name}"))


def unused_name(path: Path) -> Path:
    """`path`, or if that exists the first of `path`-2, `path`-3 and so on that does not."""
    candidates = chain([path], (path.with_name(f"{path.name}-{number}") for number in count(2)))
    return next(candidate for candidate in candidates if not candidate.exists())


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot flush a folder
            raise
    finally:
        os.close(descriptor)


def _write_manifest(path: Path, record: dict[str, Any]) -> None:
    path.write_text(json.dumps(record | {"sha256": digest(record)}, indent=2) + "\n", encoding="utf-8")


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _sha256(path: Path) -> str:
    total = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            total.update(block)
    return total.hexdigest()
