"""torch's `fully_shard` over the frozen weights.

The adapters are not parameters of any module, so FSDP never sees them: they stay whole, and are summed as in ddp.
Each rank updates its own part of them, with only that part's optimizer state, and then the parts are gathered.
There is no mixed-precision policy, because a cast would corrupt bytes that only pose as fp32.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from engine.adapters.buffer import Adapters
from engine.model.decoder import Decoder
from engine.model.spec import DecoderSpec
from engine.parallel.layout import Groups, ParallelLayout, RankPlacement
from engine.parallel.modes import sharded_weights
from engine.parallel.modes.ddp import Ddp
from engine.parallel.modes.mode import Mesh, ModeCost, Queued, RankSizes
from engine.parallel.ranks import Ranks


class Fsdp(Ddp):
    name = "fsdp"
    allows_retry = False
    allows_cuda_graphs = False
    allows_streaming = False

    def __init__(self, ranks: Ranks, spec: DecoderSpec, layout: ParallelLayout) -> None:
        super().__init__(ranks, spec, layout)
        ranks.start_alone()
        self.adapter_sharding = replace(self.replicas, split=True)
        self.row_sharding = self.adapter_sharding

    @classmethod
    def meshes(cls, ranks: int, node_size: int) -> list[Mesh]:
        """Links between nodes are the slow ones, so each node may get a copy of its own."""
        return [Mesh(cls.name, shards=shards) for shards in sorted({node_size, ranks})]

    @classmethod
    def cost(cls, placement: RankPlacement, sizes: RankSizes) -> ModeCost:
        """Two gathers land in memory of their own stream, and the unit in use is copied out of there."""
        return ModeCost(
            adapter_state=sizes.state_per_value * sizes.adapter_values / placement.replicas,
            row_shards=placement.replicas,
            buffers=sizes.layer + max(sizes.layer, sizes.embedding) if placement.shards > 1 else 0,
            layer_copy=sizes.layer,
            embedding_copy=sizes.embedding,
            loading=sharded_weights.loading_bytes(sizes, placement.shards),
            gathered=sharded_weights.gathered_bytes(sizes, placement.shards),
            adapter_transfers=3,
        )

    def load(self, decoder: Decoder) -> None:
        # Slow to import, and most runs do without.
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        ranks = self.ranks
        units: list[Any] = decoder.units()
        group = ranks.own_group(Groups(ranks.size, shards=self.layout.shards).sharing())
        mesh = DeviceMesh.from_group(group, ranks.device.type)
        for unit in units:
            unit.allocate(ranks.device, self.layout.shards)
            fully_shard(unit, mesh=mesh, reshard_after_forward=True)
        fully_shard(decoder, mesh=mesh)
        with torch.no_grad():
            sharded_weights.fill_shards(decoder, [unit.frozen.to_local() for unit in units], group)

        layers: list[Any] = list(decoder.layers)
        for earlier, later in pairwise(layers):
            earlier.set_modules_to_forward_prefetch([later])
            later.set_modules_to_backward_prefetch([earlier])
        # Left alone, the first layer would fetch the embedding, which backward does not need.
        layers[0].set_modules_to_backward_prefetch([layers[0]])

    def run_alone(self, decoder: Decoder, largest: Queued) -> None:
        sharded_weights.run_without_gathering(decoder, largest(), self.layout.shards)

    def adopt(self, optimizer: torch.optim.Optimizer, adapters: Adapters) -> Callable[[], None]:
        sharding = self.adapter_sharding
        own = nn.Parameter(sharding.part(adapters.flat.data))
        optimizer.param_groups[0]["params"] = [own]

        def step() -> None:
            own.grad = sharding.part(adapters.gradient)
            optimizer.step()
            sharding.whole(own.data, out=adapters.flat.data)

        return step
