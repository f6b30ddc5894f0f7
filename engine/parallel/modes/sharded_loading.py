"""Loading sharded weights. Ranks take turns: each reads and quantizes one unit in N, and passes it on."""

from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor

from engine.weights.unit import FrozenUnit


def fill_shards(units: Sequence[FrozenUnit], shards: Sequence[Tensor], group: dist.ProcessGroup) -> None:
    """`shards` are this rank's equal parts of `units`. Beside them it holds one whole unit, and one part of another.

    Each part is broadcast, along the ring that gathers use too. A scatter would send less, but NCCL would then keep
    buffers for every pair of ranks: 3.3 GB on each of eight H100s.
    """
    members = dist.get_process_group_ranks(group)
    index = group.rank()
    # One buffer for every turn: the backend may still hold the last turn's tensor when the next begins.
    buffer = shards[0].new_empty(len(members) * max(map(len, shards[index :: len(members)]), default=0))
    passing = shards[0].new_empty(max(map(len, shards)))
    for start in range(0, len(units), len(members)):
        parts: Sequence[Tensor] = ()
        if start + index < len(units):
            whole = buffer[: len(members) * len(shards[start + index])]
            units[start + index].read(whole)
            parts = whole.chunk(len(members))
            shards[start + index].copy_(parts[index])
        for reader, shard in enumerate(shards[start : start + len(members)]):
            for owner in range(len(members)):
                if owner != reader:
                    part = parts[owner] if index == reader else shard if index == owner else passing[: len(shard)]
                    dist.broadcast(part, members[reader], group)
