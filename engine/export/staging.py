"""A temporary folder beside a command's output, so that the output can appear whole or not at all."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from engine.errors import InputError, first_line
from engine.runs.checkpoints import is_write_error
from engine.runs.folder import locked


@contextmanager
def staging_folder(staging: Path, command: str, out: Path) -> Iterator[Path]:
    """An empty folder inside `staging`. That name is fixed, so that the next run removes what a killed one has left."""
    work = staging / "model"
    try:
        with locked(staging, command):
            try:
                shutil.rmtree(work, ignore_errors=True)
                work.mkdir()
                yield work
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    except Exception as error:
        if not is_write_error(error):
            raise
        raise InputError(
            f"{out} cannot be written ({first_line(error)}). Free some space, or choose another folder."
        ) from None
