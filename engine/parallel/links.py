"""Testing and timing the ranks' links. A copy between GPUs can be corrupt, or hang, with no error from the driver."""

import functools
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from engine.errors import TrainingError
from engine.parallel import nccl
from engine.parallel.buffer_sharding import BufferSharding
from engine.parallel.layout import Groups
from engine.parallel.ranks import Ranks, transfer

Pair = tuple[int, int]
Transfer = Callable[[Sequence[int], Tensor], object]  # from the first of these ranks to the others

_VALUES = 1 << 18  # a megabyte from each rank, so that NCCL takes the paths that real tensors do
# How long to wait for one transfer. NCCL's first one takes longer with more ranks.
_SECONDS = 40
_SECONDS_PER_RANK = 0.25
# A timed transfer grows until it takes this long, or has this many bytes.
_TARGET_SECONDS = 0.15
_FIRST_BYTES = 1 << 18
_MOST_BYTES = {"cuda": 64 << 20, "cpu": 8 << 20}


@dataclass(frozen=True)
class LinkSpeeds:
    """In bytes per second."""

    collective: float  # of a broadcast to all ranks, which uses the same rings as all-gather and all-reduce
    neighbours: tuple[float, ...]  # between each rank and the next, the slower way; empty if they were not timed


class _Outcome(NamedTuple):
    result: Any = None
    problem: str | None = None
    is_done: bool = False


class LinkTest:
    """Every rank makes the same calls, and each raises the same TrainingError if any link fails."""

    def __init__(self, ranks: Ranks, gpu_names: Sequence[str]) -> None:
        self.ranks = ranks
        self.names = [f"rank {rank} ({name})" for rank, name in enumerate(gpu_names)]
        self._name = self.names[ranks.rank]
        self._awaited = "the others"

    def measure(self, with_neighbours: bool) -> LinkSpeeds:
        """Sends between neighbours take memory in NCCL, so they are left out where no plan could need them."""
        everyone = range(self.ranks.size)
        self._on_all(lambda: self._try_collectives(everyone, None))
        (collective,) = self._time_both_ways([everyone], lambda members, values: dist.broadcast(values, members[0]))
        if not with_neighbours:
            return LinkSpeeds(collective, ())
        pairs = list(pairwise(everyone))
        self.try_pairs(pairs)
        rates = [0.0] * len(pairs)
        # In two turns, so that no rank has two partners at once.
        for first in (0, 1):
            rates[first::2] = self._time_both_ways(pairs[first::2], self._send)
        return LinkSpeeds(collective, tuple(rates))

    def try_pairs(self, pairs: Sequence[Pair]) -> None:
        self._on_all(lambda: self._try_sends(pairs, None))

    def open(self, groups: Groups) -> None:
        """Use every communicator of a layout once, in each way that a run does. NCCL allocates its buffers then."""
        for partition in groups.partitions():
            group = self.ranks.own_group(partition)
            members = next((members for members in partition if self.ranks.rank in members), ())
            self._on_all(functools.partial(self._try_collectives, members, group))
        if groups.context > 1:
            members = groups.contexts()[self.ranks.rank // groups.context]
            self._on_all(functools.partial(self._try_trade, members, self.ranks.own_group(groups.contexts())))
        pairs = [pair for pipeline in groups.pipelines() for pair in pairwise(pipeline)]
        if pairs:
            group = self.ranks.own_group(groups.pipelines())
            self._on_all(lambda: self._try_sends(pairs, group))

    def _try_collectives(self, members: Sequence[int], group: Any) -> None:
        if not members:
            return
        share = BufferSharding(group, members.index(self.ranks.rank), len(members), split=True)
        gathered = share.whole(self._pattern(self.ranks.rank))
        # NCCL sets up another algorithm for small sums than for large ones.
        sums = [self._pattern(self.ranks.rank)[:count].clone() for count in (1, _VALUES)]
        for total in sums:
            dist.all_reduce(total, group=group)
        for sender, values in zip(members, gathered.chunk(len(members)), strict=True):
            self._check(values, sender)
        expected = functools.reduce(torch.add, map(self._pattern, members))
        if not all(torch.equal(total, expected[: len(total)]) for total in sums):
            raise TrainingError(f"A sum over the ranks is wrong on {self._name}. {nccl.DIRECT_COPIES_REMEDY}")

    def _try_trade(self, members: Sequence[int], group: Any) -> None:
        mine = self._pattern(self.ranks.rank).repeat(len(members))
        received = torch.zeros_like(mine)
        dist.all_to_all_single(received, mine, group=group)
        for sender, values in zip(members, received.chunk(len(members)), strict=True):
            self._check(values, sender)

    def _try_sends(self, pairs: Sequence[Pair], group: Any) -> None:
        """All ranks take the pairs in one order, so none waits for a partner that waits for it."""
        received = {}
        mine = self._pattern(self.ranks.rank)
        for pair in pairs:
            if self.ranks.rank in pair:
                partner = sum(pair) - self.ranks.rank
                received[partner] = torch.zeros_like(mine)
                self._swap(mine, received[partner], partner, group)
        for sender, values in received.items():
            self._check(values, sender)

    def _swap(self, mine: Tensor, theirs: Tensor, partner: int, group: Any) -> None:
        self._awaited = self.names[partner]
        operations = [dist.P2POp(dist.isend, mine, partner, group), dist.P2POp(dist.irecv, theirs, partner, group)]
        transfer(operations)
        self._synchronize()
        self._awaited = "the others"

    def _send(self, pair: Sequence[int], values: Tensor) -> None:
        partner = sum(pair) - self.ranks.rank
        self._awaited = self.names[partner]
        direction = dist.isend if self.ranks.rank == pair[0] else dist.irecv
        transfer([dist.P2POp(direction, values, partner)])

    def _time_both_ways(self, groups: Sequence[Sequence[int]], send: Transfer) -> list[float]:
        """One way at a time, since each would hold up the other's acknowledgements. Returns the slower."""
        back = [members[::-1] for members in groups]
        return list(map(min, self._time(groups, send), self._time(back, send)))

    def _time(self, groups: Sequence[Sequence[int]], send: Transfer) -> list[float]:
        """Each group's rate, while all groups send."""
        most = _MOST_BYTES[self.ranks.device.type]
        sizes = dict.fromkeys(groups, _FIRST_BYTES)
        rates = {}

        def timed_transfer() -> float | None:
            members = next((members for members in sizes if self.ranks.rank in members), None)
            if members is None:
                return None
            values = torch.empty(sizes[members], dtype=torch.uint8, device=self.ranks.device)
            send(members[::-1], values[:1])  # so that the sender does not start before the receiver
            self._synchronize()
            start = time.perf_counter()
            send(members, values)
            self._synchronize()
            return time.perf_counter() - start

        while sizes:
            results = self._on_all(timed_transfer)
            for members in list(sizes):
                seconds = max(results[rank] for rank in members)
                rates[members] = sizes[members] / seconds
                if seconds >= _TARGET_SECONDS or sizes[members] >= most:
                    del sizes[members]
                else:
                    growth = min(2 * _TARGET_SECONDS / seconds, 16)
                    sizes[members] = min(int(sizes[members] * growth), most)
        return [rates[members] for members in groups]

    def _on_all(self, work: Callable[[], Any]) -> list[Any]:
        """Every rank's result. The work gets a thread, because on a dead link it never returns."""
        ranks = self.ranks
        outcomes = [_Outcome()]
        self._awaited = "the others"

        def attempt() -> None:
            try:
                if ranks.device.type == "cuda":
                    torch.cuda.set_device(ranks.device)
                outcomes.append(_Outcome(work(), is_done=True))
            except TrainingError as error:
                outcomes.append(_Outcome(problem=str(error)))
            except Exception as error:
                failure = f"The link of {self._name} to {self._awaited} failed: {nccl.explain(error)}"
                outcomes.append(_Outcome(problem=failure))

        ranks.wait()
        thread = threading.Thread(target=attempt, daemon=True)
        thread.start()
        limit = _SECONDS + _SECONDS_PER_RANK * ranks.size
        deadline = time.monotonic() + limit
        while True:
            thread.join(1)
            states = ranks.gather((outcomes[-1], self._awaited, time.monotonic() > deadline))
            for outcome, _, _ in states:
                if outcome.problem:
                    raise TrainingError(outcome.problem)
            waiting = [(rank, awaited) for rank, (outcome, awaited, _) in enumerate(states) if not outcome.is_done]
            if not waiting:
                return [outcome.result for outcome, _, _ in states]
            if any(is_late for _, _, is_late in states):
                silent = "; ".join(f"{self.names[rank]} got no answer from {awaited}" for rank, awaited in waiting[:4])
                raise TrainingError(f"For {limit:.0f} s, {silent}. {nccl.silence_remedy(ranks.has_several_nodes)}")

    def _check(self, values: Tensor, sender: int) -> None:
        if not torch.equal(values, self._pattern(sender)):
            raise TrainingError(
                f"What {self.names[sender]} sends to {self._name} arrives corrupted. {nccl.DIRECT_COPIES_REMEDY}"
            )

    def _pattern(self, sender: int) -> Tensor:
        """Never zero, different for each sender, and with every bit in use. Integers add up exactly in any order."""
        return (torch.arange(_VALUES, dtype=torch.int32, device=self.ranks.device) + sender * _VALUES + 1) * 0x21F0AAAD

    def _synchronize(self) -> None:
        if self.ranks.device.type == "cuda":
            torch.cuda.synchronize()
