"""`engine.train` with `nproc`: the run goes to new processes, as if `lorafleet train --nproc` had been typed.

They are no forks, which could not use CUDA once this process has. Nor do they import the caller's main module again,
as multiprocessing would: a notebook has none, and a script would start over.
"""

import json
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from engine.config.schema import Config
from engine.errors import InputError, Stopped, TrainingError
from engine.hardware.profile import GpuProfile
from engine.signals import listening

JOB_FILE = "job.pickle"
RESULT_FILE = "result.json"
_LAST_WORDS = "lorafleet: "


def train_on_own_ranks(config: Config, nproc: int, gpu: GpuProfile | None) -> list[dict[str, float]]:
    # Only its owner can read or write the folder, so the pickle is as safe as this process's memory.
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, JOB_FILE).open("wb") as file:
            try:
                pickle.dump((config, nproc, gpu), file)
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                raise InputError(
                    f"nproc: the rows cannot be sent to the ranks ({error}). Save them to a file."
                ) from None
        # The ranks must find the packages that this process has found. The current folder may be another by now.
        paths = [os.path.abspath(path or Path(__file__).parents[3]) for path in sys.path if isinstance(path, str)]
        code = f"import sys; sys.path[:] = {paths!r}; from engine.cli.job import main; main({folder!r}, {os.getpid()})"
        status, message = _run_and_relay([sys.executable, "-c", code])
        if status == 0:
            return json.loads(Path(folder, RESULT_FILE).read_bytes())
    if status == Stopped.STATUS:
        print(message, file=sys.stderr)
        raise Stopped(message)
    if status == 2:
        raise InputError(message)
    raise TrainingError(message or f"The ranks ended with status {status}. Their output is above.")


def _run_and_relay(command: list[str]) -> tuple[int, str]:
    """The status, and the message that explains it. A notebook shows only what passes through `sys.stderr`."""
    message = ""
    with (
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        ) as launcher,
        listening(launcher.send_signal),
    ):
        try:
            for line in launcher.stdout or ():
                if line.startswith(_LAST_WORDS):
                    message = message or line.removeprefix(_LAST_WORDS).rstrip()
                else:
                    print(line, end="", file=sys.stderr, flush=True)
        except BaseException:
            launcher.terminate()  # the ranks save, and none is left behind
            raise
        return launcher.wait(), message
