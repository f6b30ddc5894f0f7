"""An output_dir: who may write it, what a run goes on from, and the files at its top."""

import errno
import fcntl
import logging
import os
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from engine.adapters.peft_files import WEIGHTS_FILE
from engine.errors import InputError
from engine.hardware.profile import GIB
from engine.runs import checkpoints
from engine.runs.checkpoints import MANIFEST, Damaged, Saved

log = logging.getLogger(__name__)

CONFIG_FILE, METRICS_FILE = "lorafleet.yaml", "metrics.jsonl"
OPTIMIZER_FILE, REFERENCE_FILE = "optimizer.safetensors", "reference.safetensors"
REPORT_FILE, MODEL_CARD_FILE = "report.html", "README.md"
OWN_MARK = "<!-- lorafleet rewrites this file. Remove this line to keep your changes. -->"
_LOCK_FILE = ".lock"
_LOCK_SECONDS = 5  # for ranks that are still saving, although their launcher is gone
# Files that a run would replace.
_KEPT = {WEIGHTS_FILE: "an adapter", "adapter_model.bin": "an adapter", "tokenizer_config.json": "a model or tokenizer"}


@dataclass(frozen=True)
class Start:
    saved: Saved | None = None
    is_own: bool = False  # whether it lies in this output_dir
    damaged: list[Damaged] = field(default_factory=list)


def refuse_foreign(folder: Path) -> None:
    for file, what in _KEPT.items():
        if os.path.exists(folder / file) and not checkpoints.listed(folder):
            raise InputError(
                f"output_dir: {folder} already holds {what}, and no checkpoint to go on from. Choose another folder."
            )


@contextmanager
def locked(folder: Path, name: str = "output_dir") -> Iterator[None]:
    """The kernel lets go of the lock however its holder ends, so none is ever stale. `name` is for messages."""
    made = [path for path in (folder, *folder.parents) if not os.path.exists(path)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / _LOCK_FILE).open("a+b", buffering=0)
    except OSError as error:
        raise _unwritable(folder, error, name) from None
    with lock:
        deadline = time.monotonic() + _LOCK_SECONDS
        while not _try_lock(lock.fileno(), folder):
            if time.monotonic() > deadline:
                holder = (folder / _LOCK_FILE).read_text(errors="replace")[:100]
                raise InputError(f"{name}: another run ({holder}) is writing {folder}. Stop it, or choose another.")
            time.sleep(0.1)
        try:
            lock.truncate(0)
            lock.write(f"process {os.getpid()} on {socket.gethostname()}".encode())
            os.fsync(lock.fileno())
        except OSError as error:
            raise _unwritable(folder, error, name) from None
        try:
            yield
        finally:
            with suppress(OSError):
                if made and os.listdir(folder) == [_LOCK_FILE]:
                    (folder / _LOCK_FILE).unlink()
                    for path in made:
                        path.rmdir()


def find_start(folder: Path, resume: str) -> Start:
    """Changes nothing."""
    own, damaged = checkpoints.newest_whole(folder)
    if own and resume == "false":
        raise InputError(
            f"resume: false, but {folder} holds {own.folder.name}. Choose another output_dir, or remove it."
        )
    # A job that is started again has the same `resume`, and must not go back to it.
    if resume in ("auto", "false") or (own and own.record.get("resumed_from") == resume):
        return Start(own, own is not None, damaged)
    given, skipped = find_checkpoint(Path(resume).expanduser())
    if given is None:
        raise InputError(f"resume: {resume} is no checkpoint, and holds none. Give such a folder, auto or false.")
    if own and not own.folder.samefile(given.folder):
        raise InputError(
            f"resume: going on from {given.folder} would overwrite {own.folder}. Choose another output_dir for it."
        )
    for error in () if own else skipped:
        log.warning("%s is damaged: %s.", error.folder, error.reason)
    return Start(given, own is not None, damaged)


def find_checkpoint(path: Path) -> tuple[Saved | None, list[Damaged]]:
    """`path` is a checkpoint, or a folder of them."""
    is_one = any(os.path.exists(path / file) for file in (MANIFEST, OPTIMIZER_FILE))
    return (checkpoints.verify(path), []) if is_one else checkpoints.newest_whole(path)


def check_space(folder: Path, needed: int) -> None:
    if (free := shutil.disk_usage(folder).free) < needed:
        raise InputError(
            f"output_dir: {folder} has {free / GIB:.3f} GiB free, but the checkpoints and the adapter need "
            f"{needed / GIB:.3f}. Free some space, lower save_total_limit, or choose another folder."
        )


def begin(folder: Path, start: Start, config: str, metrics: str) -> None:
    try:
        for note in checkpoints.tidy(folder, start.damaged):
            log.warning("%s", note)
        earlier = [path for path in (folder / CONFIG_FILE, folder / METRICS_FILE) if path.exists()]
        is_same = start.is_own or (folder / CONFIG_FILE in earlier and earlier[0].read_bytes() == config.encode())
        if earlier and not is_same:
            (aside := checkpoints.unused_name(folder / "earlier")).mkdir()
            for path in earlier:
                path.rename(aside / path.name)
            log.warning("%s has the files of a run that saved nothing. They are now in %s.", folder, aside.name)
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
    """For files whose names users have for their own too."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        if OWN_MARK.encode() not in file.read(4096):
            raise FileExistsError(errno.EEXIST, "a file of that name is there, and is not ours to replace")
    replace_text(path, text)


def _try_lock(descriptor: int, folder: Path) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            return False
        log.warning("%s cannot be locked (%s). Make sure that no other run writes it.", folder, error.strerror)
    return True


def _unwritable(folder: Path, error: OSError, name: str = "output_dir") -> InputError:
    return InputError(f"{name}: {folder} cannot be written ({error.strerror}). Fix that, or choose another.")
