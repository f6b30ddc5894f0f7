"""How the ranks find each other, and the network interface on which they can."""

import json
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from ipaddress import ip_address
from typing import Any, NamedTuple

import psutil
import torch.distributed as dist

from engine.errors import InputError, TrainingError, first_line
from engine.parallel.launch.launchers import Launch

log = logging.getLogger(__name__)

Gather = Callable[[Any], list[Any]]

_TIMEOUT = timedelta(minutes=30)
_FIRST_NOTICE_SECONDS = 15
_CONNECT_SECONDS = 10
_MOST_RANKS_NAMED = 16
_GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


class Endpoint(NamedTuple):
    host: str
    interface: str
    address: str
    port: int


class RingSockets(NamedTuple):
    """Idle TCP connections to a rank's two neighbours, which show when a node drops off the network."""

    to_next: socket.socket
    from_previous: socket.socket


def meet(launch: Launch) -> Any:
    """Returns a store that all ranks share, once all have arrived."""
    if not launch.address or not launch.port:
        raise InputError("MASTER_ADDR or MASTER_PORT is not set. Set them to rank 0's address and a free port there.")
    own_address, master_address = _route_to(launch.address)
    place = f"{launch.address}:{launch.port}"
    is_host = launch.rank == 0 and not launch.has_store
    # Rank 0 connects to its own store. If MASTER_ADDR is not its address, that works only through a forwarded port,
    # and then at once. So a short timeout is enough to tell a wrong address.
    may_be_wrong = is_host and own_address != master_address and not ip_address(master_address).is_loopback
    try:
        with _reporting_wait(lambda: f"Rank {launch.rank} is waiting for rank 0 at {place}."):
            store: Any = dist.TCPStore(
                launch.address,
                launch.port,
                is_master=is_host,
                timeout=timedelta(seconds=_CONNECT_SECONDS) if may_be_wrong else _TIMEOUT,
                wait_for_workers=False,
                multi_tenant=True,
            )
        store.set_timeout(_TIMEOUT)
        # torchrun keeps its store when it restarts the ranks, with the dead ones' addresses in it.
        store = dist.PrefixStore(f"lorafleet/{launch.restarts}", store)
        _wait_for_all(store, launch)
    except dist.DistError as error:
        raise TrainingError(
            f"The ranks cannot meet at {place} ({first_line(error)}). "
            "Check that rank 0 is running, that MASTER_ADDR is its node, and that MASTER_PORT is free there."
        ) from None
    return store


def through_store(store: Any, rank: int, size: int) -> Gather:
    """An all-gather of JSON values that works before there is a process group."""
    rounds = 0

    def gather(value: Any) -> list[Any]:
        nonlocal rounds
        rounds += 1
        store.set(f"round {rounds}/{rank}", json.dumps(value))
        texts = store.multi_get([f"round {rounds}/{each}" for each in range(size)])
        # Rank 0 may host the store, and may exit because of these values. So it waits until all have read them.
        store.set(f"read {rounds}/{rank}", "")
        if rank == 0:
            store.wait([f"read {rounds}/{each}" for each in range(size)])
        return list(map(json.loads, texts))

    return gather


def choose_interface(master: str, rank: int, gather: Gather) -> RingSockets | None:
    """Make gloo use the interface that leads to the other nodes, and check that it does.

    Left alone, gloo announces what the host's name resolves to, which on Debian and Ubuntu is 127.0.1.1.
    """
    addresses = gather(_route_to(master)[0])
    address = addresses[rank]
    remote = [each for each in addresses if not ip_address(each).is_loopback]
    # On rank 0's node, MASTER_ADDR itself may resolve to loopback.
    if remote and address not in remote:
        address, _ = _route_to(remote[0])
    interfaces = {
        name: [entry.address for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)]
        for name, entries in psutil.net_if_addrs().items()
    }
    found = next((name for name, own in interfaces.items() if address in own), "lo")
    interface = os.environ.setdefault(_GLOO_INTERFACE, found).split(",")[0]
    problem = None
    if not interfaces.get(interface):
        problem = f"Rank {rank}: {_GLOO_INTERFACE} is {interface}, which has no address on its node. Unset it."
    _raise_any(gather(problem))
    return _connect_ring(rank, interface, interfaces[interface][0], gather) if remote else None


def _connect_ring(rank: int, interface: str, address: str, gather: Gather) -> RingSockets:
    """Each rank connects to the next. Behind a firewall, gloo and NCCL would keep trying for half an hour."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.create_server((address, 0), family=family) as listener:
        own = Endpoint(socket.gethostname(), interface, address, listener.getsockname()[1])
        endpoints = [Endpoint(*each) for each in gather(own)]
        following = (rank + 1) % len(endpoints)
        theirs = endpoints[following]
        problem = None
        try:
            outgoing = socket.create_connection((theirs.address, theirs.port), _CONNECT_SECONDS)
        except OSError as error:
            problem = (
                f"Rank {rank} on {own.host} cannot reach rank {following} on {theirs.host} at {theirs.address} "
                f"({theirs.interface}): {error.strerror or error}. The ranks need all TCP ports between the nodes, so "
                f"check the firewall; or set {_GLOO_INTERFACE} on each node to an interface that they share."
            )
        _raise_any(gather(problem))
        return RingSockets(outgoing, listener.accept()[0])


def _raise_any(problems: list[str | None]) -> None:
    for problem in filter(None, problems):
        raise TrainingError(problem)


def _route_to(host: str) -> tuple[str, str]:
    """This node's address and the host's. Connecting a UDP socket looks up the route, and sends nothing."""
    try:
        found = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)
        family, kind, _, _, target = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return probe.getsockname()[0], probe.getpeername()[0]
    except OSError as error:
        raise InputError(
            f"{socket.gethostname()} cannot reach {host} ({error.strerror}). "
            "Set MASTER_ADDR to an IP address of rank 0's node that every node can reach."
        ) from None


def _wait_for_all(store: Any, launch: Launch) -> None:
    def missing() -> str:
        absent = [rank for rank in range(launch.size) if not store.check([f"rank {rank}"])]
        return f"{_name_ranks(absent)} of {launch.size}"

    first_size = int(store.compare_set("size", "", str(launch.size)))
    if first_size != launch.size:
        store.set("problem", f"Some ranks count {first_size} ranks, and some {launch.size}. Give all one WORLD_SIZE.")
    elif store.add(f"rank {launch.rank}", 1) > 1:
        store.set("problem", f"Two processes have rank {launch.rank}. Give each node its own NODE_RANK.")
    else:
        store.add("arrived", 1)
    deadline = time.monotonic() + _TIMEOUT.total_seconds()
    with _reporting_wait(lambda: f"Rank {launch.rank} is waiting for {missing()}."):
        while not store.check(["problem"]):
            if store.add("arrived", 0) >= launch.size:
                return
            if time.monotonic() > deadline:
                raise TrainingError(f"There is no sign of {missing()}. Check that every rank runs the same command.")
            time.sleep(0.02)
    problem = store.get("problem").decode()
    if launch.rank == 0:
        time.sleep(1)  # it may host the store, from which the others have yet to read this
    raise InputError(problem)


def _name_ranks(numbers: Sequence[int]) -> str:
    more = f" and {len(numbers) - _MOST_RANKS_NAMED} more" if len(numbers) > _MOST_RANKS_NAMED else ""
    noun = "rank" if len(numbers) == 1 else "ranks"
    return f"{noun} {', '.join(map(str, numbers[:_MOST_RANKS_NAMED]))}{more}"


@contextmanager
def _reporting_wait(text: Callable[[], str]) -> Iterator[None]:
    """Log `text()` at growing intervals, for as long as the `with` block lasts."""
    ended = threading.Event()

    def report() -> None:
        seconds = _FIRST_NOTICE_SECONDS
        while not ended.wait(seconds):
            log.error("%s", text())  # as an error, because only rank 0 shows warnings
            seconds *= 2

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
