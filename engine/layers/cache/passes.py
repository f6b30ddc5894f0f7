"""The kinds of pass that have a cache. Each is the ordinary forward, on a micro-batch that carries one of these."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.kernels.attention.cached import CachedRows
from engine.layers.cache.storage import Cache


class Writes(NamedTuple):
    """Which tokens of the micro-batch go into which slots."""

    tokens: Tensor
    slots: Tensor


@dataclass(frozen=True, eq=False)
class Prefill:
    """The segments are whole prompts. Each leaves what its answers need in their rows of the cache."""

    cache: Cache
    rows: Tensor  # one for each answer
    prompts: Tensor  # the segment of each of those
    bounds: Tensor  # of the segments
    slots: Tensor  # in the pool, of every token
    _writes: dict[int | None, Writes] = field(default_factory=dict)

    def last_tokens(self, count: int) -> tuple[Tensor, Tensor]:
        """For each row, where its prompt's last tokens are in the micro-batch and in the prompt: `[rows, count]`.

        Before a shorter prompt the positions are negative, and its first token stands in.
        """
        starts = self.bounds[self.prompts, None]
        positions = self.bounds[self.prompts + 1, None] - starts + torch.arange(-count, 0, device=starts.device)
        return starts + positions.clamp(min=0), positions

    def writes(self, ring: int | None) -> Writes:
        if ring not in self._writes:
            self._writes[ring] = self._to_rings(ring) if ring else self._to_pool()
        return self._writes[ring]

    def _to_pool(self) -> Writes:
        return Writes(torch.arange(len(self.slots), device=self.slots.device), self.slots)

    def _to_rings(self, ring: int) -> Writes:
        tokens, positions = self.last_tokens(ring)
        slots = self.cache.table(ring)[self.rows[:, None], positions.clamp(min=0)]
        return Writes(tokens.flatten(), slots.flatten())


@dataclass(frozen=True, eq=False)
class Decode:
    """Each segment is the next token of one row of the cache."""

    cache: Cache
    rows: Tensor
    positions: Tensor
    tokens: Tensor  # 0, 1, 2 and so on
    longest: int  # every position is below this
    _writes: dict[int | None, Writes] = field(default_factory=dict)

    def writes(self, ring: int | None) -> Writes:
        if ring not in self._writes:
            self._writes[ring] = Writes(self.tokens, self.cache.table(ring)[self.rows, self.positions])
        return self._writes[ring]

    def reads(self, ring: int | None) -> CachedRows:
        return CachedRows(self.cache.table(ring), self.rows, self.positions, self.longest)


@dataclass(eq=False)
class Past:
    """transformers' `past_key_values`, on the generic path. The segments continue its rows, and have one length."""

    cache: dict[str, Any] = field(default_factory=dict)  # as the model's keyword; empty if it has none that works
    length: int = 0  # of each row in the cache
