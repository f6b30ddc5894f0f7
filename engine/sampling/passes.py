"""One pass through the decoder that gives some rows their next token."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from engine.adapters.buffer import Adapters
from engine.data.example import IGNORED, Example
from engine.data.packing import MicroBatch
from engine.kernels.sampling import Distribution
from engine.layers.batch import DeviceBatch
from engine.model.decoder import Decoder
from engine.model.micro_batch import Task, needed_tokens, to_device
from engine.parallel.modes.mode import Mode
from engine.sampling.requests import Options


class NextTokens(NamedTuple):
    """With a value for each row."""

    ids: Tensor
    logprobs: Tensor

    @classmethod
    def empty(cls, rows: int, device: torch.device) -> "NextTokens":
        return cls(*(torch.empty(rows, dtype=dtype, device=device) for dtype in (torch.int64, torch.float32)))


class Passes:
    def __init__(self, decoder: Decoder, adapters: Adapters, mode: Mode, options: Options) -> None:
        self.decoder = decoder
        self.device = decoder.device
        self._task = Task(adapters)
        self._mode = mode
        cap = decoder.head.logit_cap if decoder.head else None
        self._distribution = Distribution(options.temperature, options.top_p, cap)

    def tensor(self, values: ArrayLike, dtype: Any = np.int64) -> Tensor:
        return torch.from_numpy(np.array(values, dtype=dtype)).to(self.device, non_blocking=True)

    def batch_of(self, rows: Sequence[NDArray[np.int32]], answered: ArrayLike) -> DeviceBatch:
        """Whole rows. For each answer, `answered` has the row whose last token it needs the logits of."""
        examples = tuple(Example(ids, np.full(len(ids), IGNORED)) for ids in rows)
        micro_batch = MicroBatch(examples, examples, tuple(range(len(rows))))
        layers = len(self.decoder.layers)
        batch = to_device([(self._task, micro_batch)], self.decoder, lambda _: ["recompute"] * layers)
        ends = np.cumsum([len(ids) for ids in rows])
        scored = ends[np.asarray(answered)] - 1
        return replace(batch, scored=self.tensor(scored), needed=needed_tokens(scored, len(batch.ids), self.device))

    def run(self, batch: DeviceBatch, keys: Tensor, positions: Tensor, out: NextTokens) -> None:
        """`keys` and `positions`, those of the scored tokens, decide the noise. It waits for nothing on the GPU."""

        def choose(logits: Tensor) -> None:
            self.decoder.context.kernels.sampling.sample(logits, keys, positions, self._distribution, *out)

        self._mode.next_tokens(self.decoder, batch, choose, out)

    def run_to_host(self, batch: DeviceBatch, keys: ArrayLike, positions: ArrayLike) -> list[tuple[int, float]]:
        out = NextTokens.empty(len(batch.scored), self.device)
        self.run(batch, self.tensor(keys), self.tensor(positions), out)
        return list(zip(out.ids.tolist(), out.logprobs.tolist(), strict=True))

    def run_filler(self) -> None:
        """For a rank that has no row left, but must take part in the others' gathers."""
        self.run_to_host(self.batch_of([np.zeros(1, dtype=np.int32)], [0]), [0], [0])
