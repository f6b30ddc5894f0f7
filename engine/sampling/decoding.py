"""The passes that add one token to each row of the cache. Where they can, they are replayed from a CUDA graph.

A pass leaves its tokens on the GPU as the next one's input, so several run before the host looks at any.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from engine.errors import first_line, memory_shortage
from engine.kernels.attention.segments import Segments
from engine.kernels.launch import next_power_of_2
from engine.layers.cache.passes import Decode
from engine.layers.cache.storage import Cache
from engine.layers.rotary import Angles
from engine.model.fused.decoder import FusedDecoder
from engine.sampling.graph_memory import GraphMemory
from engine.sampling.passes import NextTokens, Passes
from engine.weights.unit import round_up

log = logging.getLogger(__name__)

# A pass of so few rows only waits for the weights, so a smaller graph would not be faster. By whether the GPU has
# tensor cores.
_SMALLEST_GRAPH = {True: 64, False: 8}


class RowState(NamedTuple):
    row: int  # of the cache
    token: int  # its newest, which has not been through the model
    position: int  # of that token
    key: int  # of its noise


class Decoding:
    def __init__(self, passes: Passes, decoder: FusedDecoder, cache: Cache, graph_memory: GraphMemory | None) -> None:
        self._passes = passes
        self._decoder = decoder
        self._cache = cache
        self.uses_graphs = graph_memory is not None
        self._graphs: dict[int, Any] = {}  # by their rows
        self._graph_memory = graph_memory
        device = decoder.device
        rows = cache.shape.rows
        # RowState's fields, one above the other. Each is aligned to 16 bytes, or Triton would compile again.
        self._state = torch.zeros(len(RowState._fields), round_up(rows, 2), dtype=torch.int64, device=device)
        self._logprobs = torch.zeros(rows, dtype=torch.float32, device=device)
        self._tokens = torch.arange(rows, device=device)
        self._bounds = torch.arange(rows + 1, dtype=torch.int32, device=device)
        self._angles = decoder.rotary.for_new_tokens(cache.shape.longest, device)
        # It has the fields that no pass changes.
        self._blank = passes.batch_of([np.zeros(1, dtype=np.int32)], [0])

    def run(self, rows: Sequence[RowState], steps: int) -> list[list[tuple[int, float]]]:
        """For each row, its next `steps` tokens with their log-probabilities. Its slots must have room for them."""
        count = self._graph_rows(len(rows)) if self.uses_graphs else len(rows)
        padding = [RowState(self._cache.padding_row, 0, 0, 0)] * (self._state.shape[1] - len(rows))
        self._state.copy_(self._passes.tensor(list(zip(*rows, *padding, strict=True))))
        longest = max(row.position for row in rows) + steps
        ids = self._state.new_empty(len(rows), steps)
        logprobs = self._logprobs.new_empty(len(rows), steps)
        for step in range(steps):
            if count in self._graphs:
                self._graphs[count].replay()
            elif self.uses_graphs:
                self._step_and_record(count)
            else:
                self._step(count, longest)
            ids[:, step] = self._state[1, : len(rows)]
            logprobs[:, step] = self._logprobs[: len(rows)]
        return [list(zip(*pair, strict=True)) for pair in zip(ids.tolist(), logprobs.tolist(), strict=True)]

    def _graph_rows(self, rows: int) -> int:
        smallest = _SMALLEST_GRAPH[self._decoder.context.gpu.has_tensor_cores]
        return min(max(next_power_of_2(rows), smallest), self._cache.shape.rows)

    def _step(self, count: int, longest: int) -> None:
        """For the first `count` rows of the state, whose positions are below `longest`."""
        rows, ids, positions, keys = self._state[:, :count]
        tokens = self._tokens[:count]
        spec = self._decoder.spec
        if spec.padding_id is not None:
            for placeholder in spec.ids_read_as_padding:
                ids.masked_fill_(ids == placeholder, spec.padding_id)
        batch = replace(
            self._blank,
            ids=ids,
            positions=positions,
            segments=Segments([1] * count, self._bounds[: count + 1], longest, is_dense=False),
            angles={rope: Angles(cos[positions], sin[positions]) for rope, (cos, sin) in self._angles.items()},
            scored=tokens,
            sampling=Decode(self._cache, rows, positions, tokens, longest),
        )
        self._passes.run(batch, keys, positions, NextTokens(ids, self._logprobs[:count]))
        positions += 1

    def _step_and_record(self, count: int) -> None:
        """The step compiles the kernels, which no recording may. The recording then runs nothing."""
        assert self._graph_memory
        longest = self._cache.shape.longest
        with self._graph_memory.warming_up():
            self._step(count, longest)
        try:
            with self._graph_memory.capture() as graph:
                self._step(count, longest)
        except RuntimeError as error:
            if memory_shortage(error):
                raise
            log.warning("A CUDA graph cannot be recorded (%s), so sampling is slower.", first_line(error))
            self.uses_graphs = False
            self._graphs = {}
            return
        self._graphs[count] = graph
