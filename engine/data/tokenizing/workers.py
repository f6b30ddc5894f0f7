"""A parallel `map`. Its workers are forked, so they import nothing and a user's script needs no `__main__` guard."""

import gc
import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import islice
from typing import Any, TypeVar

from engine.errors import TrainingError

T = TypeVar("T")
R = TypeVar("R")

# Small data is done before workers would have started, so this many items are mapped in this process first.
_ITEMS_BEFORE_WORKERS = 2
# The one process that reads the rows cannot keep more workers busy.
_MOST_WORKERS = 16

# Set in each worker. It is inherited through the fork, so it need not be picklable.
_function: Any = None


def parallel_map(function: Callable[[T], R], items: Iterator[T]) -> Iterator[R]:
    """Results come in the items' order. Only a few items are in flight at a time, which bounds the memory."""
    count = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    # A daemon process may not have children.
    if count < 2 or multiprocessing.current_process().daemon:
        yield from map(function, items)
        return
    yield from map(function, islice(items, _ITEMS_BEFORE_WORKERS))
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _become_worker, (function, os.getpid()))
    waiting: deque[Future[R]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(_work, item))
            if len(waiting) > 2 * count:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)
    except BrokenProcessPool:
        raise TrainingError(
            "A tokenizing worker was killed, probably for lack of RAM. Free some, and run again."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _become_worker(function: Callable[[Any], Any], parent: int) -> None:
    global _function
    _function = function
    gc.freeze()  # the parent's garbage may hold CUDA tensors, which a forked process must not free
    # The parent handles signals, and shuts the workers down.
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for ignored in (signal.SIGINT, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(ignored, signal.SIG_IGN)

    def exit_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def _work(item: Any) -> Any:
    return _function(item)
