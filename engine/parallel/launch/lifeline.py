"""Noticing that a rank has died. NCCL would wait for it, and not every launcher stops the others."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from engine.errors import TrainingError, VitalThread
from engine.parallel.ranks import Ranks

_FOR_EVER = timedelta(days=3650)
_PROBE_SECONDS = 5
_LOST_PROBES = 7


@contextmanager
def lifeline(ranks: Ranks, on_death: Callable[[int], object]) -> Iterator[None]:
    """Each rank waits for the next to say that it has finished. If its socket closes first, `on_death` gets that rank.

    `on_death` is called from another thread. It should end the process, which the previous rank then notices in turn.
    """
    if ranks.size == 1:
        yield
        return
    group = dist.new_group(backend="gloo", timeout=_FOR_EVER)
    following = (ranks.rank + 1) % ranks.size

    def listen() -> None:
        try:
            dist.recv(torch.zeros(1), following, group)
        except RuntimeError:
            on_death(following)

    thread = threading.Thread(target=listen, daemon=True)
    thread.start()
    if sockets := ranks.ring_sockets:
        VitalThread(lambda: _watch_network(sockets.to_next, following)).start()
    yield
    with suppress(RuntimeError):  # the work is done, even if the previous rank is gone
        dist.send(torch.zeros(1), (ranks.rank - 1) % ranks.size, group)
    thread.join()


def _watch_network(connection: socket.socket, rank: int) -> None:
    """A node that loses its link or its power closes no socket, so TCP keep-alive probes have to find that out.

    The other node's kernel answers them, however busy its rank is.
    """
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _PROBE_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _PROBE_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _LOST_PROBES)
    try:
        connection.recv(1)
    except ConnectionError:
        return  # its process has ended, which `lifeline` reports
    except OSError:
        raise TrainingError(
            f"The node of rank {rank} has not answered for {_PROBE_SECONDS * (_LOST_PROBES + 1)} s. "
            "Check it and the network, then run the same command again."
        ) from None
