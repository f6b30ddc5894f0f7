"""Pipeline parallelism. Only activations and their gradients cross the links."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from engine.data.packing import Group, MicroBatch, Sharing, plan_step, tokens_in
from engine.layers.batch import DeviceBatch
from engine.model.decoder import Decoder
from engine.model.spec import DecoderSpec
from engine.parallel.buffer_sharding import BufferSharding
from engine.parallel.layout import Groups, ParallelLayout, RankPlacement, fewest_micro_batches
from engine.parallel.modes.ddp import Ddp
from engine.parallel.modes.mode import Choose, ModeCost, Queued, RankSizes
from engine.parallel.modes.pipeline_schedule import Schedule, StagePass, boundary_buffer
from engine.parallel.ranks import Ranks, transfer


class Pipeline(Ddp):
    """Consecutive ranks form one pipeline. With fewer stages than ranks, the pipelines share the rows as in ddp."""

    name = "pipeline"
    allows_retry = False
    allows_cuda_graphs = False

    def __init__(self, ranks: Ranks, spec: DecoderSpec, layout: ParallelLayout) -> None:
        super().__init__(ranks, spec, layout)
        ranks.start_alone()
        self.stages = len(layout.stages)
        replica, self.stage = divmod(ranks.rank, self.stages)
        self.in_flight = self.stages - self.stage
        groups = Groups(ranks.size, self.stages)
        self.group = ranks.own_group(groups.pipelines())
        # NCCL needs all of a group in its first call, and the schedule's first calls involve only neighbours.
        dist.all_reduce(torch.zeros(1, device=ranks.device), group=self.group)
        self._schedule = Schedule(self.stage, self.stages, ranks.rank, self.group)
        self.replicas = BufferSharding(ranks.own_group(groups.replicas()), replica, ranks.size // self.stages)
        self.adapter_sharding = self.replicas
        self.row_sharding = self.replicas
        # Both ends hold a tied embedding, and each has a part of its gradient.
        (ends,) = groups.ends()
        if spec.tied and (group := ranks.own_group([ends])):
            self.row_sharding = BufferSharding(group, ends.index(ranks.rank), len(ends))

    @classmethod
    def cost(cls, placement: RankPlacement, sizes: RankSizes) -> ModeCost:
        """What is sent and what is received at once. With shared tensors, the first layer's input is a copy."""
        received = placement.in_flight * sizes.incoming if sizes.incoming > sizes.hidden else 0
        widest = max(sizes.incoming, sizes.outgoing)
        return super().cost(placement, sizes)._replace(buffers=received + 2 * widest, sent=2 * widest)

    def split(self, batch: Sequence[Group], budget: int, sharing: Sharing) -> list[list[MicroBatch]]:
        speeds = self.layout.speeds
        share = speeds[self.replicas.index] / sum(speeds)
        tokens = share * sum(map(tokens_in, batch))
        at_least = fewest_micro_batches(self.stages, share * len(batch), tokens, self.spec.has_experts)
        by_replica = plan_step(
            batch, speeds, budget, self.spec.attention_parity, at_least, sharing=sharing, stages=self.stages
        )
        return [[micro_batch for micro_batch in own if micro_batch.groups] for own in by_replica]

    def run(self, decoder: Decoder, micro_batch: Queued) -> None:
        self._schedule.advance(StagePass(decoder, micro_batch))

    def flush(self, leaving: int = 0) -> None:
        self._schedule.flush(leaving)

    def run_alone(self, decoder: Decoder, largest: Queued) -> None:
        """As many forward passes as 1F1B has under way on this stage."""
        passes = [StagePass(decoder, largest) for _ in range(self.in_flight)]
        for each in passes:
            if not decoder.is_first:
                each.input_buffer().zero_()
            each.forward()
        for each in passes:
            if not decoder.is_last:
                each.gradient_buffer().zero_()
            each.backward()

    def next_tokens(self, decoder: Decoder, batch: DeviceBatch, choose: Choose, results: Sequence[Tensor]) -> None:
        """The stages take turns. A pass reads all the weights whatever its rows, so smaller ones would gain little."""
        rank = self.ranks.rank
        received = None
        if not decoder.is_first:
            received = boundary_buffer(decoder, self.layers.start, len(batch.ids))
            transfer([dist.P2POp(dist.irecv, received, rank - 1, self.group)])
        out = decoder(batch, received)
        if decoder.is_last:
            choose(out)
        else:
            transfer([dist.P2POp(dist.isend, out, rank + 1, self.group)])
        if self.stages > 1:
            for result in results:
                dist.broadcast(result, rank - self.stage + self.stages - 1, self.group)
