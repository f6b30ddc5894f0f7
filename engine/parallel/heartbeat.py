"""Finding a rank that hangs. A thread on each rank exchanges a few numbers with the others several times per second."""

import logging
import sys
import threading
import traceback
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from engine.errors import TrainingError
from engine.parallel.ranks import HOST_TIMEOUT, Ranks, transfer

log = logging.getLogger(__name__)

SILENT_SECONDS = 30
STALL_WARNING_SECONDS = 60  # only a warning, since a slow GPU may need minutes for the work in its queue
STALL_LIMIT_SECONDS = 540  # just short of NCCL's own timeout
_TICK_SECONDS = 0.25


class Heartbeat:
    def __init__(self, ranks: Ranks) -> None:
        self._main_ranks = ranks
        self._main_thread = threading.get_ident()
        # The heartbeat has its own group, because the main thread may be inside a collective.
        group = dist.new_group(backend="gloo", timeout=HOST_TIMEOUT) if ranks.size > 1 else None
        self.ranks = replace(ranks, host_group=group)
        self._awaited: int | None = None  # the rank that `swap` is waiting for
        self._silence = 0.0  # seconds that the current `swap` has waited
        self._stall = 0.0  # seconds since any rank made progress
        self._progress: Sequence[int] = ()
        self._warned = False

    def swap(self, *numbers: int) -> list[list[int]]:
        """Returns, for each of the numbers, its value on every rank.

        They pass through rank 0 one rank at a time, and not through a collective, so that a late rank can be named.
        """
        rank = self.ranks.rank
        group = self.ranks.host_group
        by_rank = torch.tensor([numbers] * self.ranks.size, device="cpu")
        if rank == 0:
            for other in range(1, self.ranks.size):
                self._awaited = other
                dist.recv(by_rank[other], other, group)
            for other in range(1, self.ranks.size):
                self._awaited = other
                dist.send(by_rank, other, group)
        else:
            self._awaited = 0
            dist.send(by_rank[rank], 0, group)
            dist.recv(by_rank, 0, group)
        self._awaited = None
        self._silence = 0.0
        return by_rank.T.tolist()

    def listen(self, ended: threading.Event) -> None:
        """Raise if a rank stops answering. Run this in a thread of its own.

        It counts ticks and does not read the clock, so that suspending the whole job does not count as silence.
        """
        # Only rank 0 knows which rank is late, so the others wait longer and let it report first.
        limit = SILENT_SECONDS * (1.25 if self.ranks.rank else 1)
        while not ended.wait(_TICK_SECONDS):
            if self._awaited is not None:
                self._silence += _TICK_SECONDS
            self._stall += _TICK_SECONDS
            if self._silence > limit:
                raise TrainingError(
                    f"Rank {self._awaited} has not answered for {SILENT_SECONDS} s. Check its node and the network, "
                    "then run the same command again."
                )

    def check_progress(self, progress: Sequence[int]) -> None:
        """Every rank calls it after each swap, with every rank's count of the layers that it has run."""
        if progress != self._progress:
            self._progress = progress
            self._stall = 0.0
            self._warned = False
        stalled = self.swap(int(self._stall))[0][0]  # rank 0's count, so that all ranks act together
        if stalled >= STALL_LIMIT_SECONDS:
            raise TrainingError(f"{self._describe(stalled)} Check that rank's GPU, then run the same command again.")
        if stalled >= STALL_WARNING_SECONDS and not self._warned:
            self._warned = True
            log.warning("%s The run ends if that lasts for %d s.", self._describe(stalled), STALL_LIMIT_SECONDS)

    def close(self) -> None:
        if self.ranks.host_group is not None:
            dist.destroy_process_group(self.ranks.host_group)

    def _describe(self, seconds: int) -> str:
        """Name the ranks that have not reached the collective at which the others wait."""
        place = traceback.extract_stack(sys._current_frames()[self._main_thread], limit=1)[0]
        # With gloo, a rank waits inside the collective. With NCCL it runs on, but has issued more of them.
        waits = "/torch/distributed/" in place.filename or place.name == transfer.__name__
        groups: list[Any] = [dist.group.WORLD, self._main_ranks.host_group]
        issued = sum(group._get_sequence_number_for_group() for group in groups)
        found = self.ranks.gather(((waits, issued), f"{place.name} ({place.filename}, line {place.lineno})"))
        least = min(position for position, _ in found)
        missing = [f"rank {rank} is in {where}" for rank, (position, where) in enumerate(found) if position == least]
        return f"No rank has made progress for {seconds} s. Missing: {'; '.join(missing[:4])}."
