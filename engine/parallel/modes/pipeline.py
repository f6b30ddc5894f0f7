"""Pipeline parallelism through torch's 1F1B schedule. Only activations and their gradients cross the links.

The library wants tensors of one shape, and a receive buffer for each micro-batch. So micro-batches go in waves:
each wave gets a schedule of its own, with buffers as long as its longest micro-batch, and only real tokens are
computed on.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from engine.data.packing import Group, MicroBatch, Sharing, plan_step, tokens_in
from engine.layers.batch import DeviceBatch
from engine.layers.head import TokenLoss
from engine.model.decoder import Decoder
from engine.model.spec import DecoderSpec
from engine.parallel.buffer_sharding import BufferSharding
from engine.parallel.layout import Groups, ParallelLayout, RankPlacement, fewest_micro_batches
from engine.parallel.modes.ddp import Ddp
from engine.parallel.modes.mode import Choose, ModeCost, RankSizes, ToDevice
from engine.parallel.ranks import Ranks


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
        self.replicas = BufferSharding(ranks.own_group(groups.replicas()), replica, ranks.size // self.stages)
        self.adapter_sharding = self.replicas
        self.row_sharding = self.replicas
        # Both ends hold a tied embedding, and each has a part of its gradient.
        (ends,) = groups.ends()
        if spec.tied and (group := ranks.own_group([ends])):
            self.row_sharding = BufferSharding(group, ends.index(ranks.rank), len(ends))

    @classmethod
    def cost(cls, placement: RankPlacement, sizes: RankSizes) -> ModeCost:
        """For each neighbour, a buffer for every micro-batch of a wave and for those in flight; and a padded copy."""
        widest = max(sizes.incoming, sizes.outgoing)
        padded_copy = max(widest, sizes.hidden)
        return (
            super()
            .cost(placement, sizes)
            ._replace(
                buffers=(placement.wave + placement.in_flight) * (sizes.incoming + sizes.outgoing) + padded_copy,
                sent=2 * widest,
            )
        )

    def split_all(self, batch: Sequence[Group], budget: int, sharing: Sharing) -> list[list[MicroBatch]]:
        speeds = self.layout.speeds
        share = speeds[self.replicas.index] / sum(speeds)
        tokens = share * sum(map(tokens_in, batch))
        at_least = fewest_micro_batches(self.stages, share * len(batch), tokens, self.spec.has_experts)
        return plan_step(
            batch, speeds, budget, self.spec.attention_parity, at_least, sharing=sharing, stages=self.stages
        )

    def run(self, decoder: Decoder, micro_batches: Sequence[MicroBatch], to_device: ToDevice, loss: TokenLoss) -> None:
        # torch's pipelining is slow to import, and most runs do without.
        from engine.parallel.modes.pipeline_schedule import Stage, run_wave

        count = len(micro_batches)
        waves = min(-(-count // self.layout.wave), count // self.stages)
        for start, end in pairwise(count * wave // waves for wave in range(waves + 1)):
            wave = micro_batches[start:end]
            capacity = max(micro_batch.tokens for micro_batch in wave)
            stage = Stage(decoder, map(to_device, wave), loss, capacity, self.in_flight)
            run_wave(stage, len(wave), self.stage, self.stages, self.group)

    def run_alone(self, decoder: Decoder, largest: MicroBatch, to_device: ToDevice, loss: TokenLoss) -> None:
        """As many forward passes as 1F1B has under way on this stage, beside the schedule's buffers."""
        from engine.parallel.modes.pipeline_schedule import Stage

        def receive_buffers(boundary: int) -> list[Tensor]:
            shape = (largest.tokens, self.spec.boundary_width(boundary))
            dtype = decoder.context.stream_dtype
            return [torch.zeros(shape, dtype=dtype, device=decoder.device) for _ in range(self.layout.wave)]

        inputs = [] if decoder.is_first else [buffer.requires_grad_() for buffer in receive_buffers(self.layers.start)]
        gradients = [] if decoder.is_last else receive_buffers(self.layers.stop)
        stage = Stage(decoder, map(to_device, [largest] * self.in_flight), loss, largest.tokens, self.in_flight)
        outputs = [stage(inputs[number] if inputs else torch.zeros(1)) for number in range(self.in_flight)]
        for number, output in enumerate(outputs):
            output.backward(gradients[number] if gradients else None)

    def next_tokens(self, decoder: Decoder, batch: DeviceBatch, choose: Choose, results: Sequence[Tensor]) -> None:
        """The stages take turns. A pass reads all the weights whatever its rows, so smaller ones would gain little."""
        rank = self.ranks.rank
        received = None
        if not decoder.is_first:
            shape = (len(batch.ids), self.spec.boundary_width(self.layers.start))
            received = torch.empty(shape, dtype=decoder.context.stream_dtype, device=decoder.device)
            self._transfer(dist.irecv, received, rank - 1)
        out = decoder(batch, None, received)
        if decoder.is_last:
            choose(out)
        else:
            self._transfer(dist.isend, out, rank + 1)
        if self.stages > 1:
            for result in results:
                dist.broadcast(result, rank - self.stage + self.stages - 1, self.group)

    def _transfer(self, direction: Callable[..., Any], values: Tensor, neighbour: int) -> None:
        """As a batch of one, because NCCL opens a further communicator for a plain send."""
        for work in dist.batch_isend_irecv([dist.P2POp(direction, values, neighbour, self.group)]):
            work.wait()
