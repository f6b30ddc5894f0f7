"""Neighbouring experts as the batches of a batched matmul, for GPUs on which Triton cannot use the tensor cores.

All experts of a batch are padded to as many rows as its busiest one has. So the host has to know the counts.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# Rows, on average over a batch's experts. By a T4's data sheet, this balances the wasted arithmetic with the launches.
_MOST_PADDING = 64


class Batch(NamedTuple):
    experts: range
    slots: slice  # theirs
    padded_slots: Tensor  # `[experts, rows]`; the padding has slots of later experts
    padded_tokens: Tensor  # the tokens in those slots
    places: Tensor  # where each of `slots` is in these two, when they are flattened


class ExpertBatches:
    def __init__(self, bounds: Tensor, tokens: Tensor, most_rows: int) -> None:
        """No batch has more than `most_rows` rows with its padding, which must be enough for any one expert."""
        self._bounds = bounds.cpu().numpy()
        counts = np.diff(self._bounds)
        groups = list(_neighbours(counts.tolist(), most_rows))
        padded = [self._bounds[group, None] + np.arange(counts[group].max()) for group in groups]
        places = [
            np.flatnonzero(slots < self._bounds[1:][group, None]) for group, slots in zip(groups, padded, strict=True)
        ]

        # One copy to the GPU for all batches.
        all_slots = np.concatenate([slots.ravel() for slots in padded]).clip(max=len(tokens) - 1)
        padded_slots = torch.from_numpy(all_slots).to(tokens)
        sizes = [slots.size for slots in padded]
        all_places = torch.from_numpy(np.concatenate(places)).to(tokens)
        self._batches = []
        for group, its_slots, its_tokens in zip(
            groups, padded_slots.split(sizes), tokens.index_select(0, padded_slots).split(sizes), strict=True
        ):
            slots = self._slots_of(group)
            shape = (len(group), -1)
            self._batches.append(Batch(group, slots, its_slots.view(shape), its_tokens.view(shape), all_places[slots]))

    def __iter__(self) -> Iterator[Batch]:
        return iter(self._batches)

    def within(self, experts: range) -> Iterator[Batch]:
        """The batches, cut to these experts."""
        for batch in self._batches:
            common = range(max(batch.experts.start, experts.start), min(batch.experts.stop, experts.stop))
            if common == batch.experts:
                yield batch
            elif common:
                rows = slice(common.start - batch.experts.start, common.stop - batch.experts.start)
                slots = self._slots_of(common)
                places = batch.places[slots.start - batch.slots.start : slots.stop - batch.slots.start]
                skipped = rows.start * batch.padded_slots.shape[1]
                yield Batch(common, slots, batch.padded_slots[rows], batch.padded_tokens[rows], places - skipped)

    def _slots_of(self, experts: range) -> slice:
        return slice(int(self._bounds[experts.start]), int(self._bounds[experts.stop]))


def batches_bytes(tokens: int, active: int, experts: int) -> int:
    slots = tokens * active
    padded = min(slots + _MOST_PADDING * experts, tokens * experts)
    return 4 * (2 * padded + slots)


def _neighbours(counts: list[int], most_rows: int) -> Iterator[range]:
    """An expert without a token is in no batch, so its matrix is not read."""
    start = 0
    while start < len(counts):
        stop = start
        total = 0
        longest = 0
        while stop < len(counts) and counts[stop]:
            total += counts[stop]
            longest = max(longest, counts[stop])
            size = stop + 1 - start
            if size * longest > min(total + size * _MOST_PADDING, most_rows):
                break
            stop += 1
        if stop > start:
            yield range(start, stop)
        start = max(stop, start + 1)
