"""Which rows each pass through transformers' layers takes.

Not every architecture can mask padding before a row, or drop a row from its cache. So prompts of one length start
together, and stay until the last of their answers has ended.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from engine.layers.cache.passes import Past
from engine.planner.sampling import Sizes
from engine.sampling.passes import Passes
from engine.sampling.requests import Answer, Recorder, Request


class GenericScheduler:
    def __init__(self, passes: Passes, requests: Sequence[Request], sizes: Sizes, recorder: Recorder) -> None:
        self._passes = passes
        self._sizes = sizes
        self._recorder = recorder
        self._waiting = deque((request, answer) for request in requests for answer in request.answers)
        self._answers: list[Answer] = []
        self._ids = np.empty((0, 0), dtype=np.int32)  # of their rows so far
        self._left = 0  # tokens
        self._past = Past()

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._answers)

    def advance(self) -> None:
        """One pass."""
        if not self._answers:
            self._admit()
        rows, length = self._ids.shape
        batch = self._passes.batch_of(list(self._ids[:, self._past.length :]), range(rows))
        keys = [answer.key for answer in self._answers]
        tokens = self._passes.run_to_host(replace(batch, past=self._past), keys, [length - 1] * rows)
        for answer, (token, logprob) in zip(self._answers, tokens, strict=True):
            self._recorder.add(answer, token, logprob)
        self._ids = np.column_stack([self._ids, [token for token, _ in tokens]])
        self._left -= 1
        if not self._left or all(answer.has_ended for answer in self._answers):
            self._answers = []
            self._past = Past()

    def _admit(self) -> None:
        first, _ = self._waiting[0]
        most = min(self._sizes.cache.rows, self._sizes.prefill.tokens // first.demand.longest)
        prompts: list[np.ndarray] = []
        while self._waiting and len(prompts) < most:
            request, answer = self._waiting[0]
            if (len(request.ids), request.new_tokens) != (len(first.ids), first.new_tokens):
                break
            self._waiting.popleft()
            self._answers.append(answer)
            prompts.append(request.ids)
        self._ids = np.stack(prompts)
        self._left = first.new_tokens
