"""Packs one step's rows into micro-batches for each replica. Every rank computes the same plan on its own."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from engine.data.example import Example
from engine.data.prefixes import Runs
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
    # If any rows share a prefix: for each row, how many of its first tokens it takes from the row before it.
    shared: tuple[int, ...] = ()

    @property
    def tokens(self) -> int:
        """Those that go through the layers."""
        return sum(map(len, self.rows)) - self.repeated

    @property
    def repeated(self) -> int:
        """Those that sharing saves."""
        return sum(self.shared)

    @property
    def members_or_self(self) -> tuple["MicroBatch", ...]:
        return self.members or (self,)


class Sharing(NamedTuple):
    common: Sequence[int] = ()  # of prefixes.py's `common_prefixes`, for the batch's rows
    # Without it nothing is shared, but each replica gets the same rows as with it. So a rank may choose alone.
    is_on: bool = True
    # Where a micro-batch will be subdivided, its members' budget. Each member has its prefixes again.
    member_budget: float = math.inf


NO_SHARING = Sharing()

# Padding a micro-batch by more tokens than this costs more time than running another micro-batch.
MOST_PADDING = 1024

# A pipeline tries pieces of a run that are smaller by this factor each time.
_SMALLER_PIECES = 0.8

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
    sharing: Sharing = NO_SHARING,
    stages: int = 1,
) -> list[list[MicroBatch]]:
    """Share the work among replicas by their speeds, then pack each share into as few micro-batches as fit.

    `budget` is the most tokens in a micro-batch. A group that is over it gets a micro-batch of its own.
    `attention_parity` is the row length at which attention costs as much as the rest of a layer.
    `at_least` is the fewest micro-batches for a replica. Missing ones are FILLER.
    `equal_counts` gives all replicas the same number of micro-batches, which sharded weights need.
    `padded` counts every row as long as the longest in its micro-batch.
    With `sharing`, the budget counts a shared token once. Rows that share stay together, unless that is slower: by
    leaving a replica idle, or some of a pipeline's `stages`.
    """
    groups = [rows_of(group) for group in batch]
    tokens = [sum(map(len, rows)) for rows in groups]
    costs = [sum(len(row) * (1 + len(row) / attention_parity) for row in rows) for rows in groups]
    runs = Runs(groups, sharing.common)
    is_sharing = bool(sharing.common) and sharing.is_on

    def micro_batch(members: list[int]) -> MicroBatch:
        if not members:
            return FILLER
        rows = tuple(row for index in members for row in groups[index])
        shared = runs.shared(members) if is_sharing else []
        numbers = tuple(runs.row_numbers(members))
        return MicroBatch(
            tuple(batch[index] for index in members), rows, numbers, shared=tuple(shared) if any(shared) else ()
        )

    def pack(share: list[int], fewest_bins: int) -> list[list[int]]:
        if padded:
            return _pack_padded(share, groups, budget, fewest_bins)
        if is_sharing:
            return _pack_runs(share, runs, budget, sharing.member_budget, fewest_bins, stages)
        return _pack(share, tokens, budget, fewest_bins)

    if sharing.common:
        shares = _spread_runs(range(len(batch)), runs, speeds, attention_parity)
    else:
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
    (members,) = plan_step(micro_batch.groups, [1.0], budget, math.inf, sharing=Sharing(micro_batch.shared))
    return joined(
        [
            replace(member, row_numbers=tuple(micro_batch.row_numbers[row] for row in member.row_numbers))
            for member in members
        ]
    )


def joined(members: Sequence[MicroBatch]) -> MicroBatch:
    """One that stands for these, which go through a layer for one fetch of its weights."""
    shared = tuple(count for member in members for count in member.shared or [0] * len(member.rows))
    return MicroBatch(
        groups=tuple(group for member in members for group in member.groups),
        rows=tuple(row for member in members for row in member.rows),
        row_numbers=tuple(number for member in members for number in member.row_numbers),
        members=tuple(members),
        shared=shared if any(shared) else (),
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


def _spread_runs(items: Sequence[int], runs: Runs, speeds: Sequence[float], parity: float) -> list[list[int]]:
    """Smaller pieces balance better, and repeat more prefixes. Take those with which the last replica ends soonest."""
    if len(speeds) == 1:
        return [list(items)]
    fair_share = runs.cost(items) / len(speeds)
    options = []
    for most in (math.inf, fair_share, fair_share / 2, fair_share / 4):
        pieces = runs.pieces(items, most)
        costs = [runs.cost(piece, parity) for piece in pieces]
        options.append(_items_of(_spread(range(len(pieces)), costs, speeds), pieces))
    return min(
        options,
        key=lambda shares: max(runs.cost(share, parity) / speed for share, speed in zip(shares, speeds, strict=True)),
    )


def _pack_runs(
    items: Sequence[int], runs: Runs, budget: int, member_budget: float, at_least: int, stages: int
) -> list[list[int]]:
    """A pipeline may get fewer micro-batches than `at_least`, down to one per stage, if more would repeat too much."""

    def pack(most: float) -> list[list[int]]:
        pieces = runs.pieces(items, min(most, member_budget))
        tokens = [round(runs.cost(piece)) for piece in pieces]
        fewest = at_least if stages == 1 else max(min(at_least, len(pieces)), stages)
        return _items_of(_pack(range(len(pieces)), tokens, budget, fewest), pieces)

    def duration(bins: list[list[int]]) -> float:
        """The largest micro-batch sets the time to fill and drain the pipeline."""
        tokens = [runs.cost(members) for members in bins]
        return sum(tokens) + (stages - 1) * max(tokens)

    if stages == 1:
        return pack(budget)
    total = runs.cost(items)
    limits = [max(min(total, budget), 1.0)]
    while limits[-1] * at_least > max(total, at_least):
        limits.append(limits[-1] * _SMALLER_PIECES)
    return min(map(pack, limits), key=duration)


def _items_of(bins: Sequence[Sequence[int]], pieces: Sequence[Sequence[int]]) -> list[list[int]]:
    return [[item for index in members for item in pieces[index]] for members in bins]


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
