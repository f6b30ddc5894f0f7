"""Running a command as one rank of many: rank 0 logs, and a failure is told once, by whoever meets it first."""

import gc
import importlib
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from engine.errors import InputError, TrainingError, memory_shortage
from engine.parallel.launchers import find_launch

# A launcher that watches its ranks knows more about a death than they do, so it gets to speak first.
_GRACE_SECONDS = 3
_FAILING = threading.Lock()  # the lifeline's thread and the main one may both notice
_MEMORY_REMEDY = "Check that nothing else uses the card, then set a lower gpu_memory, or quantize: nf4."


class _CurrentStderr(logging.Handler):
    """Looks the stream up for each line, because the progress bar replaces it to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr, flush=True)


def import_quickly(module: str) -> None:
    """Importing torch and transformers takes a third less time if the garbage collector keeps out of it."""
    if module not in sys.modules:
        gc.disable()
        try:
            importlib.import_module(module)
            gc.freeze()
        finally:
            gc.enable()


def run_as_rank(command: Callable[[], object]) -> None:
    store = None
    try:
        launch = find_launch()
        logger = logging.getLogger("engine")
        logger.handlers, logger.propagate = [_CurrentStderr()], False
        logger.setLevel(logging.ERROR if launch and launch.rank else logging.INFO)
        if launch:
            import_quickly("torch")
            from engine.parallel.lifeline import lifeline
            from engine.parallel.ranks import join

            store = join().store
            with lifeline(join(), lambda rank: _mourn(rank, store)):
                command()
        else:
            command()
    except (InputError, TrainingError) as error:
        _fail(f"lorafleet: {error}", 2 if isinstance(error, InputError) else 1, store)
    except KeyboardInterrupt:
        _fail("lorafleet: interrupted.", 130, store)
    except Exception as error:
        if shortage := memory_shortage(error):
            _fail(f"lorafleet: {shortage}. {_MEMORY_REMEDY}", 1, store)
        _fail(traceback.format_exc().rstrip(), 1, store)


def on_first_rank(work: Callable[[], object]) -> None:
    """For a command that needs only one process, but was given to a launcher."""
    launch = find_launch()
    if not launch or launch.rank == 0:
        work()
    if launch:
        from engine.parallel.ranks import join

        join().wait()


def _mourn(rank: int, store: Any) -> NoReturn:
    unexplained = False
    with _FAILING, suppress(RuntimeError), _muted():
        unexplained = not store.check([_failure_key()])
    time.sleep(_GRACE_SECONDS * unexplained)
    _fail(f"lorafleet: Rank {rank} is gone. If nobody killed it, check its node's memory and logs.", 1, store)


def _fail(message: str, status: int, store: Any) -> NoReturn:
    if store is None:
        print(message, file=sys.stderr)
        sys.exit(status)
    # A launcher kills all ranks when one exits, so none leaves before the message is out. If the store is gone,
    # its host has failed first, and has been heard of.
    with _FAILING, suppress(RuntimeError):
        with _muted():
            is_first = store.add(f"{_failure_key()}/claims", 1) == 1
        if is_first:
            print(message, file=sys.stderr, flush=True)
            store.set(_failure_key(), str(status))
        with _muted():
            status = int(store.get(_failure_key()))
    sys.stdout.flush()
    os._exit(status)  # a normal exit would wait on collectives that the other ranks will never join


def _failure_key() -> str:
    return f"lorafleet/failure/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"


@contextmanager
def _muted() -> Iterator[None]:
    """A store whose host is gone prints a C++ stack before it raises."""
    with open(os.devnull, "w") as nowhere, open(os.dup(2), "w") as stderr:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
