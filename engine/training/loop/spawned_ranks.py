"""`engine.train` with `nproc`: the run goes to new processes, as if `lorafleet train --nproc` had been typed.

They are not forked, because a fork cannot use CUDA once this process has. Nor do they import the caller's main module
again, as multiprocessing would: a notebook has none, and a script would start over.
"""

import json
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from engine.config.schema import Config
from engine.errors import InputError, Stopped, TrainingError
from engine.signals import listening

# The two files through which this process talks to engine.cli.nproc.
JOB_FILE = "job.pickle"
RESULT_FILE = "result.json"

# How the command line starts the message that it ends with, and its status for bad input.
_FINAL_MESSAGE_PREFIX = "lorafleet: "
_BAD_INPUT_STATUS = 2

_FOLDER_OF_PACKAGE = Path(__file__).parents[3]


def train_on_spawned_ranks(config: Config, nproc: int) -> Any:
    # Only its owner can read or write the folder, so the pickle is as safe as this process's memory.
    with tempfile.TemporaryDirectory() as folder:
        _write_job(Path(folder, JOB_FILE), config, nproc)
        status, message = _run_and_relay_output(_launcher_command(folder))
        if status == 0:
            return json.loads(Path(folder, RESULT_FILE).read_bytes())
    if status == Stopped.STATUS:
        print(message, file=sys.stderr)
        raise Stopped(message)
    if status == _BAD_INPUT_STATUS:
        raise InputError(message)
    raise TrainingError(message or f"The ranks ended with status {status}. Their output is above.")


def _write_job(path: Path, config: Config, nproc: int) -> None:
    with path.open("wb") as file:
        try:
            pickle.dump((config, nproc), file)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise InputError(f"nproc: the rows cannot be sent to the ranks ({error}). Save them to a file.") from None


def _launcher_command(folder: str) -> list[str]:
    # The ranks must find the packages that this process has found. An empty entry stands for the current folder,
    # which may have changed since this package was imported.
    paths = [os.path.abspath(path or _FOLDER_OF_PACKAGE) for path in sys.path if isinstance(path, str)]
    code = f"import sys; sys.path[:] = {paths!r}; from engine.cli.nproc import main; main({folder!r}, {os.getpid()})"
    return [sys.executable, "-c", code]


def _run_and_relay_output(command: list[str]) -> tuple[int, str]:
    """The status, and the message that explains it. A notebook shows only what passes through `sys.stderr`."""
    message = ""
    launcher = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    )
    with launcher, listening(launcher.send_signal):
        assert launcher.stdout
        try:
            for line in launcher.stdout:
                if not line.startswith(_FINAL_MESSAGE_PREFIX):
                    print(line, end="", file=sys.stderr, flush=True)
                elif not message:
                    message = line.removeprefix(_FINAL_MESSAGE_PREFIX).rstrip()
        except BaseException:
            launcher.terminate()  # the ranks save, and none is left behind
            raise
        return launcher.wait(), message
