"""What the planner needs to know of the rows: the largest that a micro-batch can get, and the usual."""

import heapq
import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import numpy as np

from engine.data.packing import MOST_PADDING
from engine.data.prefixes import LEAST_SAVING, SHORTEST_PREFIX
from engine.layers.cost import BatchShape

# Enough to fill any token budget, for a program whose batches are not known.
_ASSUMED_TOKENS_PER_RANK = 1 << 16
_ASSUMED_ROWS = 256
# Attention's workspace grows with the number of rows. Whatever the data, a plan has room for rows this short.
_SHORTEST_ROW_COUNTED = 32
# A row is an outlier if it is more than twice as long as nine rows in ten.
_USUAL_SHARE = 0.9
_OUTLIER_FACTOR = 2
# The rarest outliers are left out of the means, so that they do not change the plan for all the other steps.
_SHARE_IN_MEANS = 0.99


@dataclass(frozen=True)
class Workload:
    longest: tuple[int, ...]  # the lengths of the longest rows, as many as a step has, falling
    usual_longest: int  # without the outliers
    shortest: int
    mean: float
    attended: float  # the mean, over tokens, of their row's length
    group: int = 1  # rows that stay together, as a preference pair does; the lengths above are of such groups
    shortest_rows: tuple[int, ...] = ()  # if the rows are known: as `longest`, but the shortest, rising
    # The lengths above are of whole rows, since any batch may have to run without sharing.
    prefix: float = 0.0  # the mean tokens that a pair's rows share, or a prompt's answers
    answers: int = 1  # rows in a run that share one, and that may be cut over micro-batches

    @classmethod
    def of(cls, lengths: Sequence[int], batch_size: int, group: int = 1) -> "Workload":
        limit = _OUTLIER_FACTOR * float(np.quantile(lengths, _USUAL_SHARE, method="lower"))
        usual_longest = max(length for length in lengths if length <= limit)
        longest_counted = max(usual_longest, float(np.quantile(lengths, _SHARE_IN_MEANS, method="lower")))
        counted = [length for length in lengths if length <= longest_counted]
        return cls(
            longest=tuple(heapq.nlargest(batch_size, lengths)),
            usual_longest=usual_longest,
            shortest=min(lengths),
            mean=sum(counted) / len(counted),
            attended=sum(length * length for length in counted) / sum(counted) / group,
            group=group,
            shortest_rows=tuple(heapq.nsmallest(batch_size, lengths)),
        )

    @classmethod
    def assumed(cls, length: int, batch_size: int, group: int = 1) -> "Workload":
        """Without data, rows are taken to be full, though shorter ones may pack more tightly."""
        full = group * length
        return cls((full,) * min(batch_size, 1 << 20), full, shortest=1, mean=full, attended=length, group=group)

    @classmethod
    def unknown(cls, length: int, ranks: int) -> "Workload":
        return cls.assumed(length, max(ranks * -(-_ASSUMED_TOKENS_PER_RANK // length), _ASSUMED_ROWS))

    def sharing(self, prefix: float, answers: int = 1) -> "Workload":
        """With so many shared tokens in each pair, or in each run of `answers` rows. Too few are not shared."""
        saved = prefix if self.group > 1 else prefix * (answers - 1) / answers
        if prefix < SHORTEST_PREFIX or saved < LEAST_SAVING * self.mean:
            return self
        return replace(self, prefix=prefix, answers=answers)

    @property
    def batch_size(self) -> int:
        return len(self.longest)

    def cut_to(self, length: int) -> "Workload":
        most = self.group * length
        mean = min(self.mean, most)
        prefix = self.prefix * mean / self.mean
        return replace(self._capped(most), mean=mean, attended=min(self.attended, length), prefix=prefix)

    def including(self, length: int) -> "Workload":
        return replace(self, longest=(max(length, self.longest[0]), *self.longest[1:]))

    def without_outliers(self, budget: int) -> "Workload":
        """Without those that are over the budget, each of which gets a micro-batch of its own."""
        most = max(budget, self.usual_longest)
        return self if self.longest[0] <= most else self._capped(most)

    def worst(self, budget: int) -> list[int]:
        """Group lengths of a micro-batch that no real one exceeds, in its tokens or in its longest row."""
        lengths = [self.longest[0]]
        room = budget - self.longest[0]
        for length in self.longest[1 : budget // self.shortest]:
            if room <= 0:
                break
            lengths.append(min(length, room))
            room -= length
        return lengths

    def worst_rows(self, budget: int, padded: bool) -> list[int]:
        """The same as rows that a model can be given."""
        groups = self.worst(budget)
        if padded:
            groups = groups[:1] * (sum(groups) // groups[0])
        lengths = [(total + row) // self.group for total in groups for row in range(self.group)]
        return [length for length in lengths if length]

    def worst_shape(self, budget: int, padded: bool) -> BatchShape:
        tokens = sum(self.worst(budget))
        longest = self.longest[0]
        rows = self._most_rows(tokens)
        if not padded:
            return BatchShape(tokens, rows, longest, self.attended)
        padding = MOST_PADDING if self.shortest < longest else 0
        return BatchShape(max(min(tokens + padding, budget), longest), rows, longest // self.group, self.attended)

    def worst_sharing(self, tokens: int) -> tuple[list[int], list[int]]:
        """The micro-batch of so many tokens that repeats the most: its rows' lengths, and what each of them shares.

        Real rows may repeat more, if their answers are short. They then get smaller micro-batches.
        """
        # The leanest plan has room for the longest row or pair alone, and needs none for sharing.
        if not self.prefix or tokens <= self.longest[0]:
            return [], []
        rows = self.group * self.answers
        answer = max(round((self.mean - self.group * self.prefix) / self.group), 1)
        longest_prefix = max(self.usual_longest // self.group - answer, 1)
        options = [
            _sharing_rows(prefix, answer, rows, self.group * self.batch_size, tokens)
            for prefix in (math.ceil(self.prefix), longest_prefix)
        ]
        return max(options, key=lambda option: sum(option[1]))

    def with_sharing(self, shape: BatchShape, budget: int) -> BatchShape:
        """One that also covers the micro-batches that share prefixes."""
        lengths, shared = self.worst_sharing(budget)
        return BatchShape.covering([shape, BatchShape.of(lengths, repeated=sum(shared))]) if any(shared) else shape

    def tokens_of(self, rows: float) -> float:
        """Of a micro-batch of so many usual rows or pairs."""
        return rows * (self.mean - self.prefix) + math.ceil(rows / self.answers) * self._prompt

    def rows_in(self, tokens: float) -> float:
        """The inverse of `tokens_of`."""
        runs, rest = divmod(tokens, self.tokens_of(self.answers))
        return runs * self.answers + max(rest - self._prompt, 0) / (self.mean - self.prefix)

    def rows_within(self, budget: int) -> int:
        """The usual rows or pairs of a full micro-batch. A prompt's answers stay together if they fit."""
        rows = int(self.rows_in(budget))
        return max(rows // self.answers * self.answers or rows, 1)

    def known_rows_within(self, tokens: int) -> int:
        """The most of the data's rows that a micro-batch of so many tokens can have."""
        return self.group * bisect_right(self._tokens_of_shortest, tokens)

    def budget_for(self, lengths: Sequence[int], group: int, budget: int) -> int:
        """A program's own batch may have more short rows than were planned for. They then get a smaller budget.

        `lengths` are those of its groups, which have up to `group` rows.
        """
        too_many = self._most_rows(sum(self.worst(budget))) // group + 1
        if len(lengths) < too_many:
            return budget
        return min(budget, max(sum(heapq.nsmallest(too_many, lengths)) - 1, 1))

    def usual_shape(self, tokens: float) -> BatchShape:
        """For the time that a micro-batch of so many tokens takes."""
        rows = self.rows_in(tokens)
        repeated = max(round(rows * self.mean - tokens), 0) if self.prefix else 0
        return BatchShape(round(tokens), max(round(rows), 1), round(self.attended), self.attended, repeated=repeated)

    @property
    def _prompt(self) -> float:
        """The tokens that a run has once, however few of its rows a micro-batch has."""
        return self.prefix if self.answers > 1 else 0.0

    def _most_rows(self, tokens: int) -> int:
        assumed = min(self.batch_size, tokens // max(self.shortest, _SHORTEST_ROW_COUNTED) + 1)
        return max(self.group * assumed, self.known_rows_within(tokens))

    @cached_property
    def _tokens_of_shortest(self) -> list[int]:
        return list(accumulate(self.shortest_rows))

    def _capped(self, most: int) -> "Workload":
        return replace(
            self,
            longest=tuple(min(length, most) for length in self.longest),
            usual_longest=min(self.usual_longest, most),
            shortest=min(self.shortest, most),
            shortest_rows=tuple(min(length, most) for length in self.shortest_rows),
        )


def _sharing_rows(prefix: int, answer: int, in_run: int, most_rows: int, tokens: int) -> tuple[list[int], list[int]]:
    """Runs of rows up to so many tokens. The last row may be cut."""
    lengths: list[int] = []
    shared: list[int] = []
    while tokens > 0 and len(lengths) < most_rows:
        count = prefix if len(lengths) % in_run else 0
        own = min(prefix + answer - count, tokens)
        lengths.append(count + own)
        shared.append(count)
        tokens -= own
    return lengths, shared
