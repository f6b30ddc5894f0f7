"""Running a command as one rank of many: rank 0 logs, and whatever ends one rank ends them all."""

import atexit
import gc
import importlib
import io
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any, NoReturn

from engine.cli.ending import Ending, muted
from engine.errors import Stopped
from engine.parallel.launch.launchers import find_launch
from engine.signals import listening
from engine.text import printable

_ORPHAN_SECONDS = 45  # for a rank to save, after its launcher has died


class _CurrentStderr(logging.Handler):
    """Looks the stream up for each line, because the progress bar replaces it to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        print(printable(record.getMessage()), file=sys.stderr, flush=True)


class _NonRaisingStderr(io.FileIO):
    """Once its terminal or pipe has closed, a plain stderr would raise in the middle of a step or of a save.

    This one discards the text. With `hangs_up` it also sends SIGHUP, which makes a run save and stop.
    """

    def __init__(self, hangs_up: bool) -> None:
        super().__init__(2, "w", closefd=False)
        self.hangs_up = hangs_up

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())
            if self.hangs_up:
                os.kill(os.getpid(), signal.SIGHUP)
            return len(data)


def import_quickly(module: str) -> None:
    """Importing torch and transformers takes a third less time with the garbage collector off."""
    if module not in sys.modules:
        gc.disable()
        try:
            importlib.import_module(module)
            gc.freeze()
            atexit.register(gc.unfreeze)  # or Triton 3.9 reports the frozen objects as leaks
        finally:
            gc.enable()


def run_as_rank(command: Callable[[], object], resumable: bool = False, launcher: int | None = None) -> None:
    """A signal ends a `resumable` command as a stopped run, also before it trains. `launcher` is a process id."""
    ending = Ending()
    threading.excepthook = ending.on_thread_error
    if sys.__stderr__ and sys.stderr is sys.__stderr__:
        stream = io.BufferedWriter(_NonRaisingStderr(hangs_up=resumable))
        sys.stderr = io.TextIOWrapper(stream, sys.__stderr__.encoding, "backslashreplace", line_buffering=True)
    try:
        launch = find_launch()
        if not sys.stderr.isatty():  # the libraries' bars would fill a log with carriage returns
            for library in ("HF_HUB", "HF_DATASETS"):
                os.environ.setdefault(f"{library}_DISABLE_PROGRESS_BARS", "1")
        logger = logging.getLogger("engine")
        logger.handlers = [_CurrentStderr()]
        logger.propagate = False
        logger.setLevel(logging.ERROR if launch and launch.rank else logging.INFO)
        with listening(_stop_at_once) if resumable else nullcontext():
            if launch is None:
                command()
                return
            if launcher or launch.by_torchrun:
                threading.Thread(target=stop_with_launcher, args=[launcher or os.getppid()], daemon=True).start()
            import_quickly("torch")
            from engine.parallel.launch.lifeline import lifeline
            from engine.parallel.ranks import join

            with ExitStack() as stack:
                with muted(1):  # torch 2.10's gloo announces each group on stdout, which would spoil --json
                    ending.store = join().store
                    ending.rank = launch.rank
                    ending.size = launch.size
                    stack.enter_context(lifeline(join(), ending.on_rank_death))
                command()
    except (Exception, KeyboardInterrupt, Stopped) as error:
        ending.exit_for(error)


def on_first_rank(work: Callable[[], object]) -> None:
    """For a command that needs only one process, but may have been started on several by a launcher."""
    launch = find_launch()
    if not launch or launch.rank == 0:
        work()
    if launch:
        from engine.parallel.ranks import join

        join().wait()


def _stop_at_once(received: signal.Signals) -> NoReturn:
    raise Stopped(f"Stopped by {received.name}, with nothing new to save.")


def stop_with_launcher(launcher: int) -> None:
    """A launcher that is killed cannot stop its ranks, so they stop themselves."""
    while os.getppid() == launcher:
        time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_ORPHAN_SECONDS)
    os._exit(1)
