"""The terms in which a layer and its parts declare what they cost. The planner adds these up.

A cost is written beside the code that allocates, from shapes alone. tests/planner/test_costs.py holds it to that code.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# How often the kernels between the matmuls read or write an activation, in forward and backward. Measured on an H100.
PASSES_OVER_ACTIVATIONS = 7


class BatchShape(NamedTuple):
    """A micro-batch, as far as costs depend on it."""

    tokens: int  # on this rank
    rows: int
    longest_row: int
    attended: float  # the mean, over tokens, of their row's length
    other_tokens: int = 0  # of the micro-batches that share each fetch of the weights with it; none is larger
    context: int = 1  # the context-parallel ranks that share its rows
    repeated: int = 0  # the tokens that its rows would have beside those of all these ranks, if they shared no prefixes

    @classmethod
    def of(cls, lengths: Sequence[int], padded: bool = False, repeated: int = 0) -> "BatchShape":
        longest = max(lengths)
        if padded:
            return cls(len(lengths) * longest, len(lengths), longest, longest)
        tokens = sum(lengths)
        attended = sum(length * length for length in lengths) / tokens
        return cls(tokens - repeated, len(lengths), longest, attended, repeated=repeated)

    @classmethod
    def covering(cls, shapes: Sequence["BatchShape"]) -> "BatchShape":
        """None of them exceeds it in any respect."""
        return cls(*map(max, zip(*shapes, strict=True)))

    @property
    def group_tokens(self) -> int:
        return self.tokens + self.other_tokens

    def in_group_of(self, tokens: int) -> "BatchShape":
        return self._replace(other_tokens=max(tokens - self.tokens, 0))

    def split_over(self, ranks: int) -> "BatchShape":
        tokens = math.ceil(self.tokens / ranks)
        return self._replace(tokens=tokens, other_tokens=math.ceil(self.other_tokens / ranks), context=ranks)

    def of_whole_rows(self) -> "BatchShape":
        """As a rank sees it while it has some heads of all the tokens."""
        return self._replace(tokens=self.tokens * self.context, context=1)

    def without_sharing(self) -> "BatchShape":
        """As a rank sees it while it has all the tokens, with each row's prefix repeated."""
        return self._replace(tokens=self.tokens * self.context + self.repeated, context=1, repeated=0)


HasRoom = Callable[[BatchShape], bool]


@dataclass(frozen=True)
class Work:
    """What takes time on the GPU."""

    flops: float = 0.0  # as a large 16-bit matmul does them
    traffic: float = 0.0  # bytes that memory-bound kernels move
    traded: float = 0.0  # bytes of context parallelism's all-to-alls

    def __add__(self, other: "Work") -> "Work":
        return Work(self.flops + other.flops, self.traffic + other.traffic, self.traded + other.traded)

    def __mul__(self, factor: float) -> "Work":
        return Work(self.flops * factor, self.traffic * factor, self.traded * factor)


class PartCost(NamedTuple):
    """Of one part of a layer for one micro-batch. Memory is in bytes."""

    kept: int  # from forward to backward, unless the layer recomputes
    always_kept: int  # even if it does
    scratch: int  # the most that backward holds beside those, its result included
    work: Work  # of forward and backward
    recompute_work: Work  # of computing `kept` again
    output_work: Work  # of computing the part's output again too


NO_COST = PartCost(0, 0, 0, Work(), Work(), Work())


class LayerCost(NamedTuple):
    """Of one layer for a micro-batch and the rest of its group. Memory is in bytes, without the layer's input."""

    kept: int  # from forward to backward, under the policy "keep"
    always_kept: int  # under any policy
    backward: int  # the most that backward holds beside those
    recomputed_backward: int  # the same, if it has to recompute
    held_weights: int  # decoded weights that take the place of `kept` from backward to the next forward
    work: Work
    recompute_work: Work

    @classmethod
    def covering(cls, costs: Sequence["LayerCost"]) -> "LayerCost":
        """The most memory of any, in each respect, and the work of the one with the most."""
        if len(costs) == 1:
            return costs[0]
        return max(costs, key=lambda cost: cost.work.flops)._replace(
            kept=max(cost.kept for cost in costs),
            always_kept=max(cost.always_kept for cost in costs),
            backward=max(cost.backward for cost in costs),
            recomputed_backward=max(cost.recomputed_backward for cost in costs),
        )
