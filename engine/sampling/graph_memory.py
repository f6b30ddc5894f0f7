"""The memory of decoding's CUDA graphs.

Each call records its own graphs, since its cache has new addresses. A pool whose graphs are gone is of no further use,
and only emptying the allocator's cache frees it. That would make the next training step map all its memory again. So
where there is room, the last graph is kept, never to be replayed, and the next call records into its pool.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from engine.model.fused.graphs import capture
from engine.planner.job import Job
from engine.planner.memory import decoding_graph_bytes
from engine.planner.rank_plan import RankPlan

_kept_graphs: dict[torch.device, Any] = {}


class GraphMemory:
    """For one call, whose graphs have up to `rows` rows."""

    def __init__(self, job: Job, plan: RankPlan, rows: int, device: torch.device) -> None:
        self._stream = _recording_stream(device)
        self._device = device
        self._size = decoding_graph_bytes(job, plan.placement, rows)
        self._limit = plan.placement.gpu.memory
        self._outlasts_call = job.sampling is not None or plan.memory.peak + self._size <= self._limit
        if not self._outlasts_call:
            _kept_graphs.pop(device, None)
        # A pool lasts only as long as one of its graphs does.
        self._earlier = _kept_graphs.get(device)

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """For the step before a recording. Before a pool's first, it gives the recording stream cuBLAS's workspace."""
        if self._earlier is not None:
            # Memory is cached for each stream, and this one has training's.
            yield
            return
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            yield
        current.wait_stream(self._stream)

    @contextmanager
    def capture(self) -> Iterator[Any]:
        """Gives the graph that records what is launched inside."""
        # While it records, the allocator cannot free what it has cached: a training step's memory, or an old pool.
        if self._earlier is None or self._unreserved() < self._size:
            torch.cuda.empty_cache()
        pool = torch.cuda.graph_pool_handle() if self._earlier is None else self._earlier.pool()
        # After a recording that has failed, no later call uses its pool.
        _kept_graphs.pop(self._device, None)
        with capture(self._stream, pool) as graph:
            yield graph
        self._earlier = graph
        if self._outlasts_call:
            _kept_graphs[self._device] = graph

    def _unreserved(self) -> int:
        return min(torch.cuda.mem_get_info(self._device)[0], self._limit - torch.cuda.memory_reserved(self._device))


@functools.cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, since cuBLAS keeps a workspace for every stream that it has run on."""
    return torch.cuda.Stream(device)
