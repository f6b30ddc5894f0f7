"""One step's rows -> micro-batches for each replica. Every rank derives the same plan, with no communication."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from engine.data.example import Example
from engine.errors import InputError

# Rows that a loss function sees together, and that therefore share a micro-batch.
Group = Example | tuple[Example, ...]


@dataclass(frozen=True)
class MicroBatch:
    groups: tuple[Group, ...]
    rows: tuple[Example, ...]
    row_numbers: tuple[int, ...]  # within the step's batch

    @property
    def tokens(self) -> int:
        return sum(map(len, self.rows))


# More padded tokens than this cost more than another micro-batch does.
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

    `attention_parity` is the row length at which attention costs as much as the rest. A group that is over the
    budget gets a micro-batch of its own. Each replica gets `at_least` that many; with `equal_counts`, which
    sharded weights need, all get the same number. With `padded`, every row counts as long as its micro-batch's longest.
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

    shares = _spread(range(len(batch)), costs, speeds)

    def pack(share: list[int], count: int) -> list[list[int]]:
        return _pack_padded(share, groups, budget, count) if padded else _pack(share, tokens, budget, count)

    packed = [pack(share, at_least) for share in shares]
    while equal_counts and len(counts := {len(bins) for bins in packed}) > 1:
        packed = [pack(share, max(counts)) for share in shares]
    return [[micro_batch(members) for members in bins] for bins in packed]


def _spread(items: Sequence[int], sizes: Sequence[float], speeds: Sequence[float]) -> list[list[int]]:
    """Largest first, each into the bin that would be done soonest: the emptiest one of some speed."""
    bins: list[list[int]] = [[] for _ in speeds]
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
    count = max(at_least, -(-sum(min(tokens[item], budget) for item in items) // budget))
    while True:
        bins = _spread(items, tokens, [1.0] * count)
        if all(len(members) == 1 or sum(tokens[item] for item in members) <= budget for members in bins):
            return bins
        count += 1


def _pack_padded(
    items: Sequence[int], groups: Sequence[Sequence[Example]], budget: int, at_least: int
) -> list[list[int]]:
    """Rows of about one length go together."""
    longest = {item: max(map(len, groups[item])) for item in items}
    bins: list[list[int]] = []
    rows = padding = 0
    for item in sorted(items, key=lambda item: -longest[item]):
        length, count = longest[bins[-1][0]] if bins else budget + 1, len(groups[item])
        rows, padding = rows + count, padding + count * (length - longest[item])
        if rows * length > budget or padding > MOST_PADDING:
            bins.append([])
            rows, padding = count, 0
        bins[-1].append(item)
    return bins + [[] for _ in range(at_least - len(bins))]
