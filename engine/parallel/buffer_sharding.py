"""How a set of ranks holds one flat fp32 buffer: each of them whole, or each an equal part."""

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor

# torch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@dataclass(frozen=True)
class BufferSharding:
    group: Any  # the ranks' process group, or None for all ranks
    index: int  # this rank's place in the group
    size: int  # how many ranks the group has
    split: bool = False  # whether each holds only its own part

    @property
    def copies(self) -> int:
        """How many ranks hold each value."""
        return 1 if self.split else self.size

    def start(self, length: int) -> int:
        """Where this rank's part begins in a buffer of this length."""
        return self.index * length // self.size if self.split else 0

    def part(self, whole: Tensor) -> Tensor:
        """A view of what this rank holds."""
        return whole.chunk(self.size)[self.index] if self.split else whole

    def whole(self, part: Tensor, out: Tensor | None = None) -> Tensor:
        """Gather the whole buffer from the ranks' parts. Every rank of the group calls it."""
        if not self.split or self.size == 1:
            return part if out is None else out.copy_(part)
        if out is None:
            out = part.new_empty(self.size * len(part))
        _all_gather(out, part, group=self.group)
        return out

    def sum(self, whole: Tensor) -> Tensor:
        """Add up the ranks' buffers, in place, and return this rank's part of the sum."""
        part = self.part(whole)
        if self.size == 1:
            return part
        if self.split:
            _reduce_scatter(part, whole, group=self.group)
        else:
            dist.all_reduce(whole, group=self.group)
        return part
