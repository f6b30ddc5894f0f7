"""What the planner needs to know of the rows: the largest that a micro-batch can get, and the usual."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from engine.data.packing import MOST_PADDING
from engine.layers.cost import BatchShape

# Enough to fill any token budget, for a program whose batches are not known.
_ASSUMED_TOKENS_A_RANK = 1 << 16
_ASSUMED_ROWS = 256
_SHORTEST_ROW_COUNTED = 32  # for attention's workspace, which grows with the number of rows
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
        )

    @classmethod
    def assumed(cls, length: int, batch_size: int, group: int = 1) -> "Workload":
        """Without data, rows are taken to be full, though shorter ones may pack more tightly."""
        full = group * length
        return cls((full,) * min(batch_size, 1 << 20), full, shortest=1, mean=full, attended=length, group=group)

    @classmethod
    def unknown(cls, length: int, ranks: int) -> "Workload":
        return cls.assumed(length, max(ranks * -(-_ASSUMED_TOKENS_A_RANK // length), _ASSUMED_ROWS))

    @property
    def batch_size(self) -> int:
        return len(self.longest)

    def cut_to(self, length: int) -> "Workload":
        most = self.group * length
        return replace(self._capped(most), mean=min(self.mean, most), attended=min(self.attended, length))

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
        rows = self.group * min(self.batch_size, tokens // max(self.shortest, _SHORTEST_ROW_COUNTED) + 1)
        if not padded:
            return BatchShape(tokens, rows, longest, self.attended)
        padding = MOST_PADDING if self.shortest < longest else 0
        return BatchShape(max(min(tokens + padding, budget), longest), rows, longest // self.group, self.attended)

    def usual_shape(self, tokens: float) -> BatchShape:
        """For the time that a micro-batch of so many tokens takes."""
        return BatchShape(round(tokens), max(round(tokens / self.mean), 1), round(self.attended), self.attended)

    def _capped(self, most: int) -> "Workload":
        return replace(
            self,
            longest=tuple(min(length, most) for length in self.longest),
            usual_longest=min(self.usual_longest, most),
            shortest=min(self.shortest, most),
        )
