"""torch's `fully_shard` over the frozen weights.

The adapters are not parameters of any module, so FSDP never sees them: they stay whole, and are summed as in ddp.
There is no mixed-precision policy, because a cast would corrupt bytes that only pose as fp32.
"""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from engine.model.decoder import Decoder
from engine.parallel.layout import Groups, ParallelLayout
from engine.parallel.modes.ddp import Ddp
from engine.parallel.modes.sharded_loading import fill_shards
from engine.parallel.ranks import Ranks
from engine.weights.spec import ModelSpec


class Fsdp(Ddp):
    def __init__(self, ranks: Ranks, spec: ModelSpec, layout: ParallelLayout) -> None:
        super().__init__(ranks, spec, layout)
        ranks.start_alone()
        self.row_sharding = replace(self.replicas, split=True)

    def load(self, decoder: Decoder) -> None:
        ranks = self.ranks
        units: list[Any] = decoder.units()
        group = ranks.own_group(Groups(ranks.size, shards=self.shards).sharing())
        mesh = DeviceMesh.from_group(group, ranks.device.type)
        for unit in units:
            unit.allocate(ranks.device, self.shards)
            fully_shard(unit, mesh=mesh, reshard_after_forward=True)
        fully_shard(decoder, mesh=mesh)
        with torch.no_grad():
            fill_shards(units, [unit.frozen.to_local() for unit in units], group)

        blocks: list[Any] = list(decoder.blocks)
        for earlier, later in pairwise(blocks):
            earlier.set_modules_to_forward_prefetch([later])
            later.set_modules_to_backward_prefetch([earlier])
        # Left alone, the first block would fetch the embedding, which backward does not need.
        blocks[0].set_modules_to_backward_prefetch([blocks[0]])
