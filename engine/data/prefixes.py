"""Which tokens the rows of a batch can share, and where to cut a run of such rows so that the fewest are repeated."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from engine.data.example import IGNORED, Example

# Sharing takes extra passes over attention's keys and rules out cuDNN, so it must save this fraction of the tokens.
LEAST_SAVING = 0.15
SHORTEST_PREFIX = 32
# Places to cut count as equally good if they repeat no more than this many times as many tokens as the best.
_ALMOST_AS_GOOD = 1.25


def common_prefix(before: Example, row: Example) -> int:
    """How many of its first tokens `row` can take from the row before it.

    The prefix ends before the first token that is trained on, so the LM head never scores more tokens than are run.
    """
    most = min(len(before), len(row) - 1)
    first = slice(SHORTEST_PREFIX)
    if most < SHORTEST_PREFIX or before.input_ids[first].tobytes() != row.input_ids[first].tobytes():
        return 0
    ends = before.input_ids[:most] != row.input_ids[:most]
    ends[1:] |= row.labels[1:most] != IGNORED
    count = int(np.argmax(ends)) if ends.any() else most
    return count if count >= SHORTEST_PREFIX else 0


def common_prefixes(rows: Sequence[Example], longest_row: float = math.inf) -> list[int]:
    """That of each row with the one before it, or nothing if sharing would not pay. Longer rows share nothing."""
    common = [0]
    for before, row in pairwise(rows):
        common.append(common_prefix(before, row) if max(len(before), len(row)) <= longest_row else 0)
    return common if rows and sum(common) >= LEAST_SAVING * sum(map(len, rows)) else []


class Runs:
    """In a *run* of groups, each shares a prefix with the one before. `items` are ascending group indices."""

    def __init__(self, groups: Sequence[Sequence[Example]], common: Sequence[int]) -> None:
        self._lengths = [len(row) for rows in groups for row in rows]
        self._first_row = [0, *accumulate(map(len, groups))]
        self._common = common

    def row_numbers(self, items: Sequence[int]) -> list[int]:
        return [number for item in items for number in range(self._first_row[item], self._first_row[item + 1])]

    def shared(self, items: Sequence[int]) -> list[int]:
        """For each of their rows, the tokens that it takes from the one before, if they are packed together."""
        numbers = self.row_numbers(items)
        return [0, *(self._between(*pair) for pair in pairwise(numbers))] if numbers else []

    def cost(self, items: Sequence[int], attention_parity: float = math.inf) -> float:
        """Their tokens if they are packed together. `attention_parity` adds attention's work, in tokens."""
        lengths = (self._lengths[number] for number in self.row_numbers(items))
        return sum(
            (length - count) * (1 + (length + count) / attention_parity)
            for length, count in zip(lengths, self.shared(items), strict=True)
        )

    def pieces(self, items: Sequence[int], most: float) -> list[list[int]]:
        """The runs among the items, cut into pieces of up to `most` tokens. A longer group is a piece of its own."""
        if not items:
            return []
        first_row = self._first_row
        links = [0, *(self._between(first_row[item + 1] - 1, first_row[later]) for item, later in pairwise(items))]
        # Up to each item, if all were packed together.
        totals = [0, *accumulate(self._tokens[item] - link for item, link in zip(items, links, strict=True))]

        def cut(start: int, stop: int) -> Iterator[list[int]]:
            """Split where the rows share least: between two prompts rather than between two answers to one."""
            before = totals[start] - links[start]
            tokens = totals[stop] - before
            if tokens <= most or stop - start == 1:
                yield list(items[start:stop])
                return
            weakest = min(links[start + 1 : stop])
            # Each piece has those tokens again.
            count = max(min(math.ceil((tokens - weakest) / max(most - weakest, 1)), stop - start), 2)
            wanted = before + weakest + (tokens - weakest) * (count // 2) / count
            places = [place for place in range(start + 1, stop) if links[place] <= _ALMOST_AS_GOOD * weakest]
            middle = min(places, key=lambda place: abs(totals[place] - wanted))
            yield from cut(start, middle)
            yield from cut(middle, stop)

        starts = [place for place, link in enumerate(links) if not link]
        return [piece for run in pairwise([*starts, len(items)]) for piece in cut(*run)]

    @cached_property
    def _tokens(self) -> list[int]:
        """The tokens of each group if it is packed alone."""
        spans = pairwise(self._first_row)
        return [sum(self._lengths[first:end]) - sum(self._common[first + 1 : end]) for first, end in spans]

    def _between(self, row: int, later: int) -> int:
        """Two rows have in common what all the rows between them have."""
        return min(self._common[row + 1 : later + 1])
