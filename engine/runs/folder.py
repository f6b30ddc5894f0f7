"""A run's output_dir: its lock, the checkpoint to resume from, and the files beside the checkpoints."""

import errno
import logging
import os
import shutil
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import filelock

from engine.adapters.peft_files import WEIGHTS_FILE
from engine.errors import InputError
from engine.hardware.profile import GIB
from engine.locks import file_lock
from engine.runs import checkpoints
from engine.runs.checkpoints import MANIFEST, Damaged, Saved

log = logging.getLogger(__name__)

CONFIG_FILE = "lorafleet.yaml"
METRICS_FILE = "metrics.jsonl"
OPTIMIZER_FILE = "optimizer.safetensors"
REFERENCE_FILE = "reference.safetensors"
REPORT_FILE = "report.html"
SWEEP_FILE = "sweep.json"  # marks a folder of run folders
DIVERGED_FILE = "diverged.json"  # in the folder of a run that a sweep has given up
MODEL_CARD_FILE = "README.md"
OWN_MARK = "<!-- lorafleet rewrites this file. Remove this line to keep your changes. -->"
_LOCK_FILE = ".lock"
_HOLDER_FILE = ".lock-holder"  # names the process with the lock; filelock may empty the lock file itself
_LOCK_SECONDS = 5  # an earlier run's ranks may still be saving, although their launcher is gone
# Files that a run would overwrite, and what each shows the folder to hold.
_FOREIGN_FILES = {
    WEIGHTS_FILE: "an adapter",
    "adapter_model.bin": "an adapter",
    "tokenizer_config.json": "a model or tokenizer",
}


@dataclass(frozen=True)
class Start:
    """Where a run starts: at a checkpoint, or at step 0 if `saved` is None."""

    saved: Saved | None = None
    is_own: bool = False  # whether that checkpoint is in this output_dir
    damaged: list[Damaged] = field(default_factory=list)  # newer checkpoints in this output_dir


def refuse_foreign(folder: Path) -> None:
    """Refuse a folder with an adapter or a model that no run of ours has written, or with a sweep."""
    if os.path.exists(folder / SWEEP_FILE):
        raise InputError(
            f"output_dir: {folder} holds a sweep. Set sweep to resume it, give one of the folders inside to resume "
            "that run alone, or choose another folder."
        )
    for file, what in _FOREIGN_FILES.items():
        if os.path.exists(folder / file) and not checkpoints.listed(folder):
            raise InputError(
                f"output_dir: {folder} already holds {what}, and no checkpoint to resume from. Choose another folder."
            )


def refuse_single_run(folder: Path) -> None:
    """A sweep's report would take the place of the run's, and its folder would pass for that run's result."""
    if checkpoints.listed(folder) or any(os.path.exists(folder / file) for file in (CONFIG_FILE, *_FOREIGN_FILES)):
        raise InputError(f"output_dir: {folder} holds a single run or a model. Choose another folder for the sweep.")


@contextmanager
def locked(folder: Path, name: str = "output_dir") -> Iterator[None]:
    """Keep other runs out of `folder`, which messages call `name`. If it is new and stays empty, it is removed."""
    new_folders = [path for path in (folder, *folder.parents) if not os.path.exists(path)]
    holder_file = folder / _HOLDER_FILE
    with ExitStack() as stack:
        stack.callback(_remove_if_empty, new_folders)
        try:
            is_locked = stack.enter_context(file_lock(folder / _LOCK_FILE, _LOCK_SECONDS))
            stack.callback(_remove_file, holder_file)
            holder_file.write_text(f"process {os.getpid()} on {socket.gethostname()}")
        except filelock.Timeout:
            holder = _read_holder(holder_file)
            raise InputError(
                f"{name}: another run ({holder}) is writing {folder}. Stop it, or choose another."
            ) from None
        except OSError as error:
            raise _unwritable(folder, error, name) from None
        if not is_locked:
            log.warning("%s cannot be locked on its file system. Make sure that no other run writes it.", folder)
        yield


def find_start(folder: Path, resume: str) -> Start:
    """The checkpoint that the key `resume` stands for. No file is changed."""
    own, damaged = checkpoints.newest_intact(folder)
    if own and resume == "false":
        raise InputError(
            f"resume: false, but {folder} holds {own.folder.name}. Choose another output_dir, or remove it."
        )
    # A restarted job still has its first `resume`, but must continue from its own, later checkpoint.
    if resume in ("auto", "false") or (own and own.record.get("resumed_from") == resume):
        return Start(own, own is not None, damaged)
    requested, skipped = find_checkpoint(Path(resume).expanduser())
    if requested is None:
        raise InputError(f"resume: {resume} is no checkpoint, and holds none. Give such a folder, auto or false.")
    if own and not own.folder.samefile(requested.folder):
        raise InputError(
            f"resume: continuing from {requested.folder} would overwrite {own.folder}. Choose another output_dir."
        )
    if not own:
        for error in skipped:
            log.warning("%s is damaged: %s.", error.folder, error.reason)
    return Start(requested, own is not None, damaged)


def find_checkpoint(path: Path) -> tuple[Saved | None, list[Damaged]]:
    """`path` is a checkpoint, or a folder of them."""
    is_checkpoint = any(os.path.exists(path / file) for file in (MANIFEST, OPTIMIZER_FILE))
    return (checkpoints.verify(path), []) if is_checkpoint else checkpoints.newest_intact(path)


def check_space(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise InputError(
            f"output_dir: {folder} has {free / GIB:.3f} GiB free, but the checkpoints and the adapter need "
            f"{needed / GIB:.3f}. Free some space, lower save_total_limit, or choose another folder."
        )


def begin(folder: Path, start: Start, config: str, metrics: str) -> None:
    """Clear away what earlier runs left, and write this run's config and its metrics so far."""
    try:
        for note in checkpoints.tidy(folder, start.damaged):
            log.warning("%s", note)
        earlier = [path for path in (folder / CONFIG_FILE, folder / METRICS_FILE) if path.exists()]
        is_same = start.is_own or (folder / CONFIG_FILE in earlier and earlier[0].read_bytes() == config.encode())
        if earlier and not is_same:
            aside = checkpoints.unused_name(folder / "earlier")
            aside.mkdir()
            for path in earlier:
                path.rename(aside / path.name)
            log.warning("%s has files from a run that saved no checkpoint. They were moved to %s.", folder, aside.name)
        (folder / DIVERGED_FILE).unlink(missing_ok=True)
        replace_text(folder / CONFIG_FILE, config)
        replace_text(folder / METRICS_FILE, metrics)
    except OSError as error:
        raise _unwritable(folder, error) from None


def replace_text(path: Path, text: str) -> None:
    partial = path.with_name(".partial-file")
    try:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def replace_own(path: Path, text: str) -> None:
    """Replace a file such as README.md only if it has our mark, since the user may have written it."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        if OWN_MARK.encode() not in file.read(4096):
            raise FileExistsError(errno.EEXIST, "a file of that name is there, and is not ours to replace")
    replace_text(path, text)


def _read_holder(path: Path) -> str:
    try:
        return path.read_text(errors="replace")[:100]
    except OSError:
        return "an unknown process"


def _remove_file(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _remove_if_empty(folders: list[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()


def _unwritable(folder: Path, error: OSError, name: str = "output_dir") -> InputError:
    return InputError(f"{name}: {folder} cannot be written ({error.strerror}). Fix that, or choose another.")
