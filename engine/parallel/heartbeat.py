"""A few numbers that the ranks' watching threads swap several times a second. Silence, or no progress, names a rank."""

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
from engine.parallel.ranks import HOST_TIMEOUT, Ranks

log = logging.getLogger(__name__)

SILENT_SECONDS = 30
# A slow GPU may take minutes over its queue, so the first limit only warns. The second is just short of NCCL's.
STALLED_SECONDS, HOPELESS_SECONDS = 60, 540
_TICK = 0.25


class Heartbeat:
    def __init__(self, ranks: Ranks) -> None:
        self.main, self.main_thread = ranks, threading.get_ident()
        group = dist.new_group(backend="gloo", timeout=HOST_TIMEOUT) if ranks.size > 1 else None
        self.ranks = replace(ranks, host_group=group)  # the watching threads' own
        self._awaited: int | None = None
        self._silence = self._stall = 0.0
        self._progress: Sequence[int] = ()
        self._warned = False

    def swap(self, *numbers: int) -> list[list[int]]:
        """For each number, every rank's. They go through rank 0 one by one, so that it is known who is late."""
        rank, size, group = self.ranks.rank, self.ranks.size, self.ranks.host_group
        table = torch.tensor([numbers] * size, device="cpu")
        others = [0] if rank else range(1, size)
        first, second = (dist.send, dist.recv) if rank else (dist.recv, dist.send)
        for self._awaited in others:
            first(table[rank or self._awaited], self._awaited, group)
        for self._awaited in others:
            second(table, self._awaited, group)
        self._awaited, self._silence = None, 0.0
        return table.T.tolist()

    def listen(self, ended: threading.Event) -> None:
        """For a thread of its own. It counts its own ticks, so that suspending the whole job is no silence."""
        # Rank 0 knows best, so it speaks first.
        limit = SILENT_SECONDS * (1.25 if self.ranks.rank else 1)
        while not ended.wait(_TICK):
            self._silence += _TICK * (self._awaited is not None)
            self._stall += _TICK
            if self._silence > limit:
                raise TrainingError(
                    f"Rank {self._awaited} has not answered for {SILENT_SECONDS} s. Check its node and the network, "
                    "then run the same command again."
                )

    def check_progress(self, progress: Sequence[int]) -> None:
        """Every rank calls it after each swap, with every rank's count of the layers that it has run."""
        if progress != self._progress:
            self._progress, self._stall, self._warned = progress, 0.0, False
        stalled = self.swap(int(self._stall))[0][0]
        if stalled >= HOPELESS_SECONDS:
            raise TrainingError(f"{self._describe(stalled)} Check that rank's GPU, then run the same command again.")
        if stalled >= STALLED_SECONDS and not self._warned:
            self._warned = True
            log.warning("%s The run ends if that lasts for %d s.", self._describe(stalled), HOPELESS_SECONDS)

    def close(self) -> None:
        if self.ranks.host_group is not None:
            dist.destroy_process_group(self.ranks.host_group)

    def _describe(self, seconds: int) -> str:
        place = traceback.extract_stack(sys._current_frames()[self.main_thread], limit=1)[0]
        # With gloo, a rank waits inside the collective. With NCCL it runs on, but has issued more of them.
        waits = "/torch/distributed/" in place.filename
        groups: list[Any] = [dist.group.WORLD, self.main.host_group]
        issued = sum(group._get_sequence_number_for_group() for group in groups)
        found = self.ranks.gather(((waits, issued), f"{place.name} ({place.filename}, line {place.lineno})"))
        least = min(standing for standing, _ in found)
        missing = [f"rank {rank} is in {where}" for rank, (standing, where) in enumerate(found) if standing == least]
        return f"No rank has made progress for {seconds} s. Missing: {'; '.join(missing[:4])}."
