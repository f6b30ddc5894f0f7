"""Loading sharded weights. Ranks take turns: each reads and quantizes one unit in N, and deals it out."""

from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor

from engine.model.frozen import Unit


def fill_shards(units: Sequence[Unit], shards: Sequence[Tensor], group: dist.ProcessGroup) -> None:
    """`shards` are this rank's equal parts of `units`. Beside them it never holds more than one whole unit."""
    members, index = dist.get_process_group_ranks(group), group.rank()
    # One buffer for every turn: the backend may still hold the last turn's tensor when the next begins.
    buffer = shards[0].new_empty(len(members) * max(map(len, shards[index :: len(members)]), default=0))
    for start in range(0, len(units), len(members)):
        parts = None
        if start + index < len(units):
            whole = buffer[: len(members) * len(shards[start + index])]
            units[start + index].read(whole)
            parts = list(whole.chunk(len(members)))
        for reader, shard in zip(members, shards[start : start + len(members)], strict=False):
            dist.scatter(shard, parts if reader == members[index] else None, src=reader, group=group)
