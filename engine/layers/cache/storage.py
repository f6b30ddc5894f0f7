"""The cache of one call of the sampler: attention's keys and values, and DeltaNet's states.

A row of the cache is one answer that is under way. Keys and values lie in a pool of slots, one for each token, so a
prompt's answers share the prompt's. A sliding window instead has a ring of slots for each row, if that takes fewer.
"""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.weights.unit import Field


class CacheShape(NamedTuple):
    rows: int
    tokens: int  # that the pool has room for
    longest: int  # row, with its prompt

    @property
    def all_rows(self) -> int:
        """One more row, and one more slot of the pool, take what the padding of a pass writes."""
        return self.rows + 1

    def ring_for(self, window: int | None) -> int | None:
        """The slots of each row's ring, or None for the pool."""
        return window if window and window < self.longest and self.rows * window < self.tokens else None

    def slots(self, ring: int | None) -> int:
        return self.all_rows * ring if ring else self.tokens + 1

    @property
    def table_bytes(self) -> int:
        return 4 * self.all_rows * self.longest


class CacheCost(NamedTuple):
    """Of a part or a layer, in bytes."""

    own: int = 0
    shared: Mapping[str, int] = {}  # by name; a rank holds each once, however many of its layers use it
    scratch: int = 0  # the most that a pass holds because of the cache

    def plus(self, other: "CacheCost", times: int = 1) -> "CacheCost":
        shared = {**self.shared, **other.shared}
        return CacheCost(self.own + times * other.own, shared, max(self.scratch, other.scratch))

    @property
    def total(self) -> int:
        return self.own + sum(self.shared.values()) + self.scratch


class Cache:
    def __init__(self, shape: CacheShape, device: torch.device, weights_stay: bool) -> None:
        """With `weights_stay`, no layer's weights move or leave the GPU for as long as the cache is in use."""
        self.shape = shape
        self.device = device
        self.padding_row = shape.rows
        # By the layer's number: weights with the adapters beside them, which need not be copied there again.
        self.staged: dict[int, Any] | None = {} if weights_stay else None
        self._tensors: dict[Hashable, Tensor] = {}
        pool_table = torch.full((shape.all_rows, shape.longest), shape.tokens, dtype=torch.int32, device=device)
        self._tables: dict[int | None, Tensor] = {None: pool_table}

    def tensor(self, key: Hashable, field: Field) -> Tensor:
        """It is made at its first use. Zeros, since a NaN that is left over would outlast a weight of zero."""
        if key not in self._tensors:
            shape, dtype = field
            self._tensors[key] = torch.zeros(shape, dtype=dtype, device=self.device)
        return self._tensors[key]

    def table(self, ring: int | None) -> Tensor:
        """The slot of each position of each row. The sampler fills in the pool's."""
        if ring not in self._tables:
            assert ring
            rows = torch.arange(self.shape.all_rows, dtype=torch.int32, device=self.device)
            positions = torch.arange(self.shape.longest, dtype=torch.int32, device=self.device)
            self._tables[ring] = rows[:, None] * ring + positions % ring
        return self._tables[ring]
