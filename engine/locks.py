"""Locks between processes, which the kernel releases however their holder ends."""

import fcntl
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock


@contextmanager
def file_lock(path: Path, timeout: float = -1) -> Iterator[bool]:
    """Hold the lock file `path`, and remove it afterwards. Yields False if its file system has no locks.

    Raises `filelock.Timeout` after `timeout` seconds, and OSError if the folder cannot be written.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    if not _supports_flock(path.parent):
        yield False
        return
    with FileLock(path, timeout=timeout):
        try:
            yield True
        finally:
            with suppress(OSError):
                path.unlink()


def _supports_flock(folder: Path) -> bool:
    """Some network file systems have no flock, and filelock must not be used there.

    Depending on its version, it would wait as if the lock were taken, or fall back to a marker file. A job that is
    killed leaves that marker behind, which would block its restart on another node.
    """
    with tempfile.TemporaryFile(dir=folder) as probe:
        try:
            fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True
