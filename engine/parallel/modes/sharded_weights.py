"""What the modes that shard the frozen weights have in common: loading them, and what that and gathering them cost."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from engine.layers.batch import DeviceBatch
from engine.model.decoder import Decoder
from engine.parallel.modes.mode import RankSizes


def gathered_bytes(sizes: RankSizes, shards: int) -> float:
    """A layer is gathered for its forward and again for its backward."""
    return 2 * sizes.all_layers * (shards - 1) / shards


def loading_bytes(sizes: RankSizes, shards: int) -> int:
    """Of `fill_shards`: one whole unit, and one shard of another."""
    unit = max(sizes.layer, sizes.embedding)
    return unit + unit // shards


def fill_shards(decoder: Decoder, shards: Sequence[Tensor], group: dist.ProcessGroup) -> None:
    """`shards` are this rank's equal parts of the decoder's units. Ranks take turns to read a unit and pass it on.

    Each part is broadcast, along the ring that gathers use too. A scatter would send less, but NCCL would then keep
    buffers for every pair of ranks: 3.3 GB on each of eight H100s.
    """
    units = decoder.units()
    members = dist.get_process_group_ranks(group)
    me = group.rank()
    # One buffer for every turn: the backend may still hold the last turn's tensor when the next begins.
    buffer = shards[0].new_empty(len(members) * max(map(len, shards[me :: len(members)]), default=0))
    for start in range(0, len(units), len(members)):
        parts: Sequence[Tensor] = ()
        if start + me < len(units):
            whole = buffer[: len(members) * len(shards[start + me])]
            decoder.read_weights(units[start + me], whole)
            parts = whole.chunk(len(members))
            shards[start + me].copy_(parts[me])
        _pass_on(parts, shards[start : start + len(members)], group)
    decoder.read_table(shards, me)


def run_without_gathering(decoder: Decoder, batch: DeviceBatch, shards: int) -> None:
    """Zeros stand in for the unit in use, and for the next two, which may be on their way."""
    sizes = []
    if shards > 1:
        sizes = [
            max(layer.layout.bytes for layer in decoder.layers),
            max(unit.layout.bytes for unit in decoder.units()),
        ]
    on_their_way = [torch.empty(size, dtype=torch.uint8, device=decoder.device) for size in sizes]
    with decoder.without_weights():
        decoder.forward(batch).backward()
    del on_their_way


def _pass_on(parts: Sequence[Tensor], shards: Sequence[Tensor], group: dist.ProcessGroup) -> None:
    """One turn. Each rank has read the unit of one of the `shards`, and `parts` are those of this rank's."""
    members = dist.get_process_group_ranks(group)
    me = group.rank()
    # Made for each turn, so that it is gone while the next unit is read.
    discarded = shards[0].new_empty(max(map(len, shards)))
    for reader, shard in enumerate(shards):
        for owner in range(len(members)):
            if owner == reader:
                continue
            received = shard if me == owner else discarded[: len(shard)]
            part = parts[owner] if me == reader else received
            dist.broadcast(part, members[reader], group)
    # gloo's thread may still refer to it while the next unit is read.
    if discarded.is_cpu:
        discarded.untyped_storage().resize_(0)
