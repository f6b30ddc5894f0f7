"""Where each row of a packed micro-batch starts and ends. Tokens attend only within their own segment."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

_CUDNN_LENGTH_MULTIPLE = 256
# In the workspace of torch's attention operators, a row takes up to this many tokens more than the longest one has.
ROW_PADDING = 128
_FEWEST_PADDED_TOKENS = 8192


def padded_tokens(tokens: int) -> int:
    """The most tokens that the memory-efficient operator's workspace is made for."""
    return max(tokens + ROW_PADDING, _FEWEST_PADDED_TOKENS)


class SegmentGroup(NamedTuple):
    """Consecutive segments that go to the memory-efficient operator in one call."""

    tokens: slice
    bounds: Tensor  # counted from the group's first token
    longest: int


@dataclass(frozen=True)
class Segments:
    lengths: Sequence[int]
    bounds: Tensor  # flash attention's cu_seqlens: where each segment starts, and where the last one ends
    longest: int  # no segment is longer
    is_dense: bool  # all have one length, for which cuDNN may build a kernel

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device, full_length: int | None = None) -> "Segments":
        """cuDNN builds a kernel for each new shape, so it gets only the one length that recurs: that of full rows."""
        bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        longest = max(lengths)
        is_dense = min(lengths) == longest == (full_length or longest) and longest % _CUDNN_LENGTH_MULTIPLE == 0
        return cls(lengths, bounds.to(device, non_blocking=True), longest, is_dense)

    @cached_property
    def groups(self) -> list[SegmentGroup]:
        """The memory-efficient operator's workspace pads every row of a call to the longest.

        One long row among many short ones would take gigabytes. Called a group at a time, it is linear in the tokens.
        """
        limit = padded_tokens(sum(self.lengths))
        firsts = [0]
        longest = 0
        for row, length in enumerate(self.lengths):
            longest = max(longest, length)
            if (row + 1 - firsts[-1]) * (longest + ROW_PADDING) > limit:
                firsts.append(row)
                longest = length
        starts = [0, *accumulate(self.lengths)]
        return [
            SegmentGroup(
                tokens=slice(starts[first], starts[end]),
                bounds=self.bounds[first : end + 1] - starts[first],
                longest=max(self.lengths[first:end]),
            )
            for first, end in pairwise([*firsts, len(self.lengths)])
        ]
