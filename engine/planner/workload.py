"""What the planner needs to know of the rows: the worst that a micro-batch can get, and the usual."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace

# Enough to fill any token budget, for a program whose batches are not known.
_ASSUMED_TOKENS_A_RANK = 1 << 16
_ASSUMED_ROWS = 256


@dataclass(frozen=True)
class Workload:
    longest: tuple[int, ...]  # the lengths of the longest rows, as many as a step has, falling
    shortest: int
    mean: float
    attended: float  # the mean, over tokens, of their row's length
    group: int = 1  # rows that stay together, as a preference pair does; the lengths above are of such groups

    @classmethod
    def of(cls, lengths: Sequence[int], batch_size: int, group: int = 1) -> "Workload":
        total, squares = sum(lengths), sum(length * length for length in lengths)
        longest = tuple(heapq.nlargest(batch_size, lengths))
        return cls(longest, min(lengths), total / len(lengths), squares / total / group, group)

    @classmethod
    def assumed(cls, length: int, batch_size: int, group: int = 1) -> "Workload":
        """Without data, rows are taken to be full, though shorter ones may pack more tightly."""
        return cls((group * length,) * min(batch_size, 1 << 20), 1, group * length, length, group)

    @classmethod
    def unknown(cls, length: int, ranks: int) -> "Workload":
        return cls.assumed(length, max(ranks * -(-_ASSUMED_TOKENS_A_RANK // length), _ASSUMED_ROWS))

    @property
    def batch_size(self) -> int:
        return len(self.longest)

    def cut_to(self, length: int) -> "Workload":
        most = self.group * length
        longest = tuple(min(each, most) for each in self.longest)
        return Workload(longest, min(self.shortest, most), min(self.mean, most), min(self.attended, length), self.group)

    def including(self, length: int) -> "Workload":
        return replace(self, longest=(max(length, self.longest[0]), *self.longest[1:]))

    def worst(self, budget: int) -> list[int]:
        """Row lengths of a micro-batch that no real one exceeds, in its tokens or in its longest row."""
        lengths, room = [self.longest[0]], budget - self.longest[0]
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
        return [length for total in groups for row in range(self.group) if (length := (total + row) // self.group)]
