"""Context parallelism: each rank has some of a micro-batch's tokens, and trades them for some heads of all the tokens.

A trade is an all-to-all. Between the two a rank runs the usual kernels on whole rows. So windows, sinks and the delta
rule need nothing of their own, and causal attention gives every rank the same work.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class ContextRanks:
    """The ranks that share each micro-batch."""

    index: int = 0  # this rank's place among them
    size: int = 1
    group: Any = None  # without one, nothing is sent and zeros arrive, which is enough for a memory check

    def splits(self, tokens: int) -> bool:
        """If not, the first rank takes the whole micro-batch."""
        return 1 < self.size <= tokens

    def token_counts(self, tokens: int) -> list[int]:
        if not self.splits(tokens):
            return [tokens] + [0] * (self.size - 1)
        return [(tokens + index) // self.size for index in reversed(range(self.size))]

    def own_tokens(self, tokens: int) -> slice:
        counts = self.token_counts(tokens)
        start = sum(counts[: self.index])
        return slice(start, start + counts[self.index])


@dataclass(frozen=True, eq=False)
class SplitRows:
    """Of one micro-batch. Tensors have tokens first, and then heads or their columns. The trades are differentiable."""

    ranks: ContextRanks
    positions: Tensor  # of all the tokens

    def own_heads(self, values: Tensor, dim: int = 0) -> Tensor:
        """Of a weight that has values for each head."""
        return values.chunk(self.ranks.size, dim)[self.ranks.index]

    def to_heads(self, values: Tensor) -> Tensor:
        """From all heads of this rank's tokens to this rank's heads of all tokens."""
        return Rearrange.apply(values, self._to_heads, self._to_tokens)

    def to_tokens(self, values: Tensor) -> Tensor:
        """The way back."""
        return Rearrange.apply(values, self._to_tokens, self._to_heads)

    def _to_heads(self, values: Tensor) -> Tensor:
        size = self.ranks.size
        by_rank = values.unflatten(1, (size, -1)).transpose(0, 1).flatten(0, 1)
        return self._all_to_all(by_rank, [len(values)] * size, self.ranks.token_counts(len(self.positions)))

    def _to_tokens(self, values: Tensor) -> Tensor:
        size = self.ranks.size
        counts = self.ranks.token_counts(len(self.positions))
        by_rank = self._all_to_all(values, counts, [counts[self.ranks.index]] * size)
        return by_rank.unflatten(0, (size, -1)).transpose(0, 1).flatten(1, 2).contiguous()

    def _all_to_all(self, values: Tensor, sent_counts: list[int], received_counts: list[int]) -> Tensor:
        values = values.contiguous()
        received = values.new_empty(sum(received_counts), *values.shape[1:])
        if self.ranks.group is None:
            return received.zero_()
        dist.all_to_all_single(received, values, received_counts, sent_counts, self.ranks.group)
        return received


class Rearrange(torch.autograd.Function):
    """Moves values with `there`, and their gradient with `back`."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, there: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.back = back
        return there(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(grad), None, None
