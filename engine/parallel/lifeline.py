"""Noticing that a rank has died. NCCL would wait for it, and not every launcher stops the others."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from engine.parallel.ranks import Ranks

_FOR_EVER = timedelta(days=3650)


@contextmanager
def lifeline(ranks: Ranks, on_death: Callable[[int], object]) -> Iterator[None]:
    """Each rank waits for a farewell from the next. If the socket closes instead, `on_death` gets that rank.

    It is called from another thread, and should end the process, which in turn tells the rank before.
    """
    if ranks.size == 1:
        yield
        return
    group, following = dist.new_group(backend="gloo", timeout=_FOR_EVER), (ranks.rank + 1) % ranks.size

    def listen() -> None:
        try:
            dist.recv(torch.zeros(1), following, group)
        except RuntimeError:
            on_death(following)

    thread = threading.Thread(target=listen, daemon=True)
    thread.start()
    yield
    with suppress(RuntimeError):  # the work is done, whatever became of the listener
        dist.send(torch.zeros(1), (ranks.rank - 1) % ranks.size, group)
    thread.join()
