"""Which rows each pass through our layers takes. When answers end, waiting prompts get their rows and slots.

A request is admitted only with all the slots that its answers can come to need, so none ever has to give way.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from engine.layers.cache.passes import Prefill
from engine.layers.cache.storage import Cache
from engine.model.fused.decoder import FusedDecoder
from engine.planner.sampling import Sizes
from engine.sampling.decoding import Decoding, RowState
from engine.sampling.graph_memory import GraphMemory
from engine.sampling.passes import Passes
from engine.sampling.requests import Answer, Recorder, Request

# So many replays follow each other before the host looks for stop tokens. What comes after one is dropped.
_STEPS_AT_A_TIME = 8
# A prefill holds up all the rows that are under way, so it waits until this share of the rows is free.
_FREE_SHARE = 1 / 8

Slots = NDArray[np.int32]


@dataclass(eq=False)
class _Prompt:
    request: Request
    slots: Slots
    running: int  # of its answers


@dataclass(eq=False)
class _Row:
    number: int  # in the cache
    prompt: _Prompt
    answer: Answer
    slots: Slots
    sampled: int = 0

    @property
    def left(self) -> int:
        return 0 if self.answer.has_ended else self.prompt.request.new_tokens - self.sampled

    @property
    def position(self) -> int:
        """Of its last token."""
        return len(self.prompt.slots) + self.sampled - 1


class _FreeSlots:
    def __init__(self, count: int) -> None:
        self._stack = np.arange(count, dtype=np.int32)
        self.count = count

    def take(self, count: int) -> Slots:
        self.count -= count
        return self._stack[self.count : self.count + count].copy()

    def give_back(self, slots: Slots) -> None:
        self._stack[self.count : self.count + len(slots)] = slots
        self.count += len(slots)


class Scheduler:
    def __init__(
        self,
        passes: Passes,
        requests: Sequence[Request],
        sizes: Sizes,
        recorder: Recorder,
        weights_stay: bool,
        graph_memory: GraphMemory | None,
    ) -> None:
        """Without `graph_memory`, no CUDA graph is recorded."""
        decoder = passes.decoder
        assert isinstance(decoder, FusedDecoder)
        self._passes = passes
        self._recorder = recorder
        self._prefill_tokens = sizes.prefill.tokens
        self._cache = Cache(sizes.cache, decoder.device, weights_stay)
        self._decoding = Decoding(passes, decoder, self._cache, graph_memory)
        rows = sizes.cache.rows
        # A prompt with more answers than there are rows has a prefill for each part of them.
        self._waiting = deque(
            request._replace(answers=request.answers[start : start + rows])
            for request in requests
            for start in range(0, len(request.answers), rows)
        )
        self._running: list[_Row] = []
        self._free_rows = list(range(rows))
        self._free_slots = _FreeSlots(sizes.cache.tokens)

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._running)

    def advance(self) -> None:
        """One pass, or several replays of a CUDA graph."""
        if prompts := self._admit():
            self._prefill(prompts)
        else:
            self._decode()
        for row in self._running:
            if not row.left:
                self._release(row)
        self._running = [row for row in self._running if row.left]

    def _admit(self) -> list[list[_Row]]:
        """The rows of each prompt that starts now."""
        if len(self._free_rows) < _FREE_SHARE * self._cache.shape.rows:
            return []
        admitted = []
        tokens = 0
        while self._waiting:
            request = self._waiting[0]
            answers = len(request.answers)
            tokens += len(request.ids)
            has_room = answers <= len(self._free_rows) and request.demand.slots(answers) <= self._free_slots.count
            if not has_room or tokens > self._prefill_tokens:
                break
            self._waiting.popleft()
            prompt = _Prompt(request, self._free_slots.take(len(request.ids)), answers)
            rows = [
                _Row(self._free_rows.pop(), prompt, answer, self._free_slots.take(request.new_tokens - 1))
                for answer in request.answers
            ]
            admitted.append(rows)
        return admitted

    def _prefill(self, by_prompt: Sequence[Sequence[_Row]]) -> None:
        passes = self._passes
        prompts = [rows[0].prompt for rows in by_prompt]
        rows = [row for own in by_prompt for row in own]
        answered = np.repeat(np.arange(len(prompts)), [len(own) for own in by_prompt])
        numbers = passes.tensor([row.number for row in rows])
        table = np.zeros((len(rows), self._cache.shape.longest), dtype=np.int32)
        for line, row in zip(table, rows, strict=True):
            line[: row.prompt.request.demand.longest] = np.concatenate([row.prompt.slots, row.slots])
        self._cache.table(None)[numbers] = passes.tensor(table, np.int32)

        batch = passes.batch_of([prompt.request.ids for prompt in prompts], answered)
        slots = passes.tensor(np.concatenate([prompt.slots for prompt in prompts]), np.int32)
        prefill = Prefill(self._cache, numbers, passes.tensor(answered), batch.segments.bounds, slots)
        keys = [row.answer.key for row in rows]
        tokens = passes.run_to_host(replace(batch, sampling=prefill), keys, [row.position for row in rows])
        for row, token in zip(rows, tokens, strict=True):
            self._record(row, [token])
        self._running += rows

    def _decode(self) -> None:
        rows = self._running
        is_awaited = self._recorder.on_token is not None
        steps = _STEPS_AT_A_TIME if self._decoding.uses_graphs and not is_awaited else 1
        steps = min(steps, *(row.left for row in rows))
        states = [RowState(row.number, row.answer.token_ids[-1], row.position, row.answer.key) for row in rows]
        for row, tokens in zip(rows, self._decoding.run(states, steps), strict=True):
            self._record(row, tokens)

    def _record(self, row: _Row, tokens: Sequence[tuple[int, float]]) -> None:
        row.sampled += len(tokens)
        for token, logprob in tokens:
            self._recorder.add(row.answer, token, logprob)

    def _release(self, row: _Row) -> None:
        self._free_rows.append(row.number)
        self._free_slots.give_back(row.slots)
        row.prompt.running -= 1
        if not row.prompt.running:
            self._free_slots.give_back(row.prompt.slots)
