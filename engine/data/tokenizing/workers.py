"""A map over all cores. The workers are forked, so they import nothing and a user's script needs no main guard."""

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

_ALONE = 2  # items that are done before workers are worth starting
_MOST_WORKERS = 16  # as many as one reader keeps busy

_function: Any = None  # in a worker


def parallel_map(function: Callable[[T], R], items: Iterator[T]) -> Iterator[R]:
    """In order, with only a few items under way at a time."""
    count = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    yield from map(function, islice(items, None if count < 2 or multiprocessing.current_process().daemon else _ALONE))
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _become_worker, (function, os.getpid()))
    waiting: deque[Future[R]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(_work, item))
            if len(waiting) > 2 * count:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)
    except BrokenProcessPool:
        raise TrainingError("A process that tokenizes was killed. If nobody did that, check host memory.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _become_worker(function: Callable[[Any], Any], parent: int) -> None:
    global _function
    _function = function
    gc.freeze()  # the parent's garbage may hold CUDA tensors
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for ignored in (signal.SIGINT, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(ignored, signal.SIG_IGN)

    def follow() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=follow, daemon=True).start()


def _work(item: Any) -> Any:
    return _function(item)
