"""Packs one step's rows into micro-batches for each replica. Every rank computes the same plan on its own."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from engine.data.example import Example
from engine.errors import InputError

# Rows that a loss function sees together, and that therefore share a micro-batch.
Group = Example | tuple[Example, ...]


@dataclass(frozen=True)
class MicroBatch:
    groups: tuple[Group, ...]
    rows: tuple[Example, ...]
    row_numbers: tuple[int, ...]  # each row's position in the step's batch
    # If it stands for several micro-batches that go through a layer for one fetch of its weights: those, in order.
    members: tuple["MicroBatch", ...] = ()

    @property
    def tokens(self) -> int:
        return sum(map(len, self.rows))

    @property
    def members_or_self(self) -> tuple["MicroBatch", ...]:
        return self.members or (self,)


# Padding a micro-batch by more tokens than this costs more time than running another micro-batch.
MOST_PADDING = 1024

# Stands in for work on a rank that has none but must take part in the others' collectives. It has no target.
FILLER = MicroBatch((), (Example([0], place="filler"),), (0,))


def rows_of(group: Group) -> tuple[Example, ...]:
    rows = group if isinstance(group, tuple) else (group,)
    if not rows or not all(isinstance(row, Example) for row in rows):
        raise InputError(f"batch: got a {type(group).__name__}. Pass a list of engine.Example, or of tuples of them.")
    return rows


def tokens_in(group: Group) -> int:
    return sum(map(len, rows_of(group)))


def plan_step(
    batch: Sequence[Group],
    speeds: Sequence[float],
    budget: int,
    attention_parity: float,
    at_least: int = 0,
    equal_counts: bool = False,
    padded: bool = False,
) -> list[list[MicroBatch]]:
    """Share the work among replicas by their speeds, then pack each share into as few micro-batches as fit.

    `budget` is the most tokens in a micro-batch. A group that is over it gets a micro-batch of its own.
    `attention_parity` is the row length at which attention costs as much as the rest of a layer.
    `at_least` is the fewest micro-batches for a replica. Missing ones are FILLER.
    `equal_counts` gives all replicas the same number of micro-batches, which sharded weights need.
    `padded` counts every row as long as the longest in its micro-batch.
    """
    groups = [rows_of(group) for group in batch]
    tokens = [sum(map(len, rows)) for rows in groups]
    costs = [sum(len(row) * (1 + len(row) / attention_parity) for row in rows) for rows in groups]
    first_row = [0, *accumulate(map(len, groups))]

    def micro_batch(members: list[int]) -> MicroBatch:
        if not members:
            return FILLER
        rows = tuple(row for index in members for row in groups[index])
        numbers = tuple(number for index in members for number in range(first_row[index], first_row[index + 1]))
        return MicroBatch(tuple(batch[index] for index in members), rows, numbers)

    def pack(share: list[int], fewest_bins: int) -> list[list[int]]:
        if padded:
            return _pack_padded(share, groups, budget, fewest_bins)
        return _pack(share, tokens, budget, fewest_bins)

    shares = _spread(range(len(batch)), costs, speeds)
    packed = [pack(share, at_least) for share in shares]
    while equal_counts and len({len(bins) for bins in packed}) > 1:
        most_bins = max(map(len, packed))
        packed = [pack(share, most_bins) for share in shares]
    return [[micro_batch(members) for members in bins] for bins in packed]


def subdivided(micro_batch: MicroBatch, budget: int) -> MicroBatch:
    """The same rows, as members of up to `budget` tokens each."""
    if micro_batch.tokens <= budget or len(micro_batch.groups) < 2:
        return micro_batch
    # Attention's cost only matters between replicas.
    (members,) = plan_step(micro_batch.groups, [1.0], budget, attention_parity=math.inf)
    members = [
        replace(member, row_numbers=tuple(micro_batch.row_numbers[row] for row in member.row_numbers))
        for member in members
    ]
    return MicroBatch(
        groups=tuple(group for member in members for group in member.groups),
        rows=tuple(row for member in members for row in member.rows),
        row_numbers=tuple(number for member in members for number in member.row_numbers),
        members=tuple(members),
    )


def _spread(items: Sequence[int], sizes: Sequence[float], speeds: Sequence[float]) -> list[list[int]]:
    """Make one bin for each speed. Put each item, the largest first, into the bin that would then finish soonest."""
    bins: list[list[int]] = [[] for _ in speeds]
    # For each speed, a heap of (load, bin). Only the emptiest bin of a speed can be the best choice.
    loads: dict[float, list[tuple[float, int]]] = {}
    for index, speed in enumerate(speeds):
        loads.setdefault(speed, []).append((0.0, index))
    for item in sorted(items, key=lambda item: -sizes[item]):
        _, speed = min(((heap[0][0] + sizes[item]) / speed, speed) for speed, heap in loads.items())
        load, index = loads[speed][0]
        bins[index].append(item)
        heapq.heapreplace(loads[speed], (load + sizes[item], index))
    return [sorted(members) for members in bins]


def _pack(items: Sequence[int], tokens: Sequence[int], budget: int, at_least: int) -> list[list[int]]:
    """Spread the items evenly over the fewest bins for which that keeps each bin within the budget."""
    total = sum(min(tokens[item], budget) for item in items)
    count = max(at_least, math.ceil(total / budget))
    while True:
        bins = _spread(items, tokens, [1.0] * count)
        if all(len(members) == 1 or sum(tokens[item] for item in members) <= budget for members in bins):
            return bins
        count += 1


def _pack_padded(
    items: Sequence[int], groups: Sequence[Sequence[Example]], budget: int, at_least: int
) -> list[list[int]]:
    """Fill the bins in order of length, so that rows of similar length go together and need little padding."""
    longest = {item: max(map(len, groups[item])) for item in items}
    bins: list[list[int]] = []
    # These describe the last bin.
    padded_length = 0
    rows = 0
    padding = 0
    for item in sorted(items, key=lambda item: -longest[item]):
        count = len(groups[item])
        rows += count
        padding += count * (padded_length - longest[item])
        if not bins or rows * padded_length > budget or padding > MOST_PADDING:
            bins.append([])
            padded_length = longest[item]
            rows = count
            padding = 0
        bins[-1].append(item)
    return bins + [[] for _ in range(at_least - len(bins))]
