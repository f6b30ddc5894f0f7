"""This process's place among the ranks."""

import atexit
import functools
import pickle
import socket
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from engine.errors import InputError, TrainingError, first_line
from engine.parallel.launch import rendezvous
from engine.parallel.launch.launchers import find_launch

T = TypeVar("T")

# Downloads and tokenizing take as long as they take. A rank that dies closes its sockets, which ends the wait.
HOST_TIMEOUT = timedelta(days=2)


@dataclass(frozen=True)
class _Failure:
    error: Exception
    traceback: str


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    local_rank: int
    device: torch.device
    node_size: int = 1  # ranks on each node; all ranks, if the nodes are not alike
    host_group: Any = None  # gloo, for small objects and long waits
    store: Any = None  # torch's key-value store, unless the user's program has started the process group
    has_several_nodes: bool = False
    ring_sockets: rendezvous.RingSockets | None = None  # if the ranks are on several nodes

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.host_group)
        return values

    def gather_results(self, work: Callable[[], T]) -> list[T]:
        """Every rank does the work, which must have no collective. If one raises, all do, so that none waits."""
        if self.size == 1:
            return [work()]
        try:
            result = work()
        except Exception as error:
            self.gather(_Failure(_sendable(error), traceback.format_exc()))
            raise
        results = self.gather(result)
        for rank, each in enumerate(results):
            if isinstance(each, _Failure):
                raise each.error from RuntimeError(f"It was raised on rank {rank}:\n{each.traceback}")
        return results

    def on_each(self, work: Callable[[], T]) -> T:
        """As `gather_results`, but each rank gets only its own result, which need not be picklable."""
        own: list[T] = []
        self.gather_results(lambda: own.append(work()))
        return own[0]

    def on_first(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work. Every rank gets its result, or raises its error."""
        return cast(T, self.gather_results(lambda: work() if self.rank == 0 else None)[0])

    def per_node_first(self, work: Callable[[], T]) -> T:
        """As `on_each`, but one rank of each node works first, so that the others find its downloads in the cache."""
        ahead = self.on_each(lambda: work() if self.local_rank == 0 else None)
        return self.on_each(lambda: cast(T, ahead) if self.local_rank == 0 else work())

    def require_same(self, facts: Callable[[], Mapping[str, Any]], remedy: str) -> None:
        """Refuse to continue if the ranks differ in these facts: they would train different runs, or deadlock."""
        first, *others = self.gather_results(facts)
        for rank, theirs in enumerate(others, start=1):
            if different := [name for name in {**first, **theirs} if first.get(name) != theirs.get(name)]:
                raise InputError(f"Ranks 0 and {rank} differ in {', and in '.join(different)}. {remedy}")

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def wait(self) -> None:
        if self.size > 1:
            # Not torch's barrier, which makes a tensor on the GPU even for gloo, and so may wait for that.
            dist.all_reduce(torch.zeros(1, device="cpu"), group=self.host_group)

    def own_group(self, groups: Sequence[Sequence[int]]) -> Any:
        """Every rank must ask for the same groups. Returns the one that this rank is in, if any."""
        if len(groups[0]) == self.size:
            return dist.group.WORLD  # each further NCCL group costs memory, on the host too
        made = [_group_of(tuple(members)) for members in groups]
        return next((group for group, members in zip(made, groups, strict=True) if self.rank in members), None)

    def start_alone(self) -> None:
        """Sharding engines need a process group even for one rank."""
        if not dist.is_initialized():
            _start_group(dist.HashStore(), 0, 1, self.device)


def transfer(operations: list[dist.P2POp]) -> None:
    """Even one goes as a batch, because NCCL opens a further communicator for a plain send."""
    for work in dist.batch_isend_irecv(operations) if operations else ():
        work.wait()


@functools.cache
def join() -> Ranks:
    """Join the launcher's other ranks, or use the process group that the user's program has started."""
    launch = find_launch()
    local_rank = launch.local_rank if launch else 0
    device = torch.device("cpu")
    if torch.cuda.is_available():
        # Under `srun --gpus-per-task=1` each rank sees only its own GPU, as device 0.
        index = local_rank % torch.cuda.device_count() if launch else torch.cuda.current_device()
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
    store = None
    ring_sockets = None
    if launch and launch.size > 1 and not dist.is_initialized():
        store = rendezvous.meet(launch)
        gather = rendezvous.through_store(store, launch.rank, launch.size)
        ring_sockets = rendezvous.choose_interface(launch.address, launch.rank, gather)
        _start_group(store, launch.rank, launch.size, device)
    elif launch and launch.size > 1 and launch.address:
        # The user's process group may be NCCL only, so gloo's interface may not have been chosen yet.
        everyone = Ranks(dist.get_rank(), dist.get_world_size(), local_rank, device)
        rendezvous.choose_interface(launch.address, everyone.rank, everyone.gather)
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return Ranks(0, 1, 0, device)
    host_group = dist.new_group(backend="gloo", timeout=HOST_TIMEOUT)
    ranks = Ranks(dist.get_rank(), dist.get_world_size(), local_rank, device, host_group=host_group, store=store)
    local_ranks = ranks.gather(local_rank)
    node_size = max(local_ranks) + 1
    are_nodes_alike = launch is not None and local_ranks == list(range(node_size)) * (ranks.size // node_size)
    hosts = set(ranks.gather(socket.gethostname()))
    return replace(
        ranks,
        node_size=node_size if are_nodes_alike else ranks.size,
        has_several_nodes=len(hosts) > 1,
        ring_sockets=ring_sockets,
    )


@functools.cache
def _group_of(members: tuple[int, ...]) -> Any:
    """Cached, so that a mode gets the communicator which the link test has opened."""
    return dist.new_group(list(members))


def _sendable(error: Exception) -> Exception:
    """Not every exception survives pickling."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return TrainingError(f"Another rank raised {type(error).__name__}: {first_line(error)}.")


def _start_group(store: Any, rank: int, size: int, device: torch.device) -> None:
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=size)
    atexit.register(_destroy_group)


def _destroy_group() -> None:
    # After an uncaught error, the other ranks may be inside a collective, and a clean shutdown would wait for them.
    has_crashed = hasattr(sys, "last_value")
    if dist.is_initialized() and not has_crashed:
        dist.destroy_process_group()
