"""Pipeline parallelism through torch's 1F1B schedule. Only hidden states and their gradients cross the links.

The library wants tensors of one shape, and a receive buffer for each micro-batch. So micro-batches go in waves:
each wave gets a schedule of its own, with buffers as long as its longest micro-batch, and only real tokens are
computed on.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from engine.data.packing import Group, MicroBatch, plan_step, tokens_in
from engine.layers.batch import DeviceBatch
from engine.layers.head import Objective
from engine.model.decoder import Decoder
from engine.parallel.buffer_sharding import BufferSharding
from engine.parallel.layout import Groups, ParallelLayout, fewest_micro_batches
from engine.parallel.modes.ddp import Ddp, Place
from engine.parallel.ranks import Ranks
from engine.weights.spec import ModelSpec


class Pipeline(Ddp):
    """Consecutive ranks form one pipeline. With fewer stages than ranks, the pipelines share the rows as in ddp."""

    def __init__(self, ranks: Ranks, spec: ModelSpec, layout: ParallelLayout) -> None:
        super().__init__(ranks, spec, layout)
        ranks.start_alone()
        stages, self.wave = len(layout.stages), layout.wave
        self.stages, (replica, self.stage) = stages, divmod(ranks.rank, stages)
        groups = Groups(ranks.size, stages)
        self.group = ranks.own_group(groups.pipelines())
        # NCCL needs all of a group in its first call, and the schedule's first calls involve only neighbours.
        dist.all_reduce(torch.zeros(1, device=ranks.device), group=self.group)
        self.replicas = BufferSharding(ranks.own_group(groups.replicas()), replica, ranks.size // stages)
        self.adapter_sharding = self.row_sharding = self.replicas
        # Both ends hold a tied table, and each has a part of its gradient.
        (ends,) = groups.ends()
        if spec.tied and (group := ranks.own_group([ends])):
            self.row_sharding = BufferSharding(group, ends.index(ranks.rank), len(ends))

    def split(self, batch: Sequence[Group], budget: int) -> list[MicroBatch]:
        share = self.speeds[self.replicas.index] / sum(self.speeds)
        tokens = sum(map(tokens_in, batch))
        at_least = fewest_micro_batches(self.stages, share * len(batch), share * tokens)
        return plan_step(batch, self.speeds, budget, self.spec.attention_parity, at_least)[self.replicas.index]

    def run_alone(self, decoder: Decoder, worst: MicroBatch, place: Place, objective: Objective) -> None:
        """As many forward passes as 1F1B has under way on this stage, beside the schedule's buffers."""
        dtype = self.spec.stream_dtype(decoder.dtype)

        def hidden() -> Tensor:
            return torch.zeros(worst.tokens, self.spec.hidden, dtype=dtype, device=self.ranks.device)

        inputs = [] if decoder.is_first else [hidden().requires_grad_() for _ in range(self.wave)]
        gradients = [] if decoder.is_last else [hidden() for _ in range(self.wave)]
        in_flight = self.stages - self.stage
        stage = _Stage(decoder, map(place, [worst] * in_flight), objective, worst.tokens, in_flight)
        outputs = [stage(inputs[number] if inputs else torch.zeros(1)) for number in range(in_flight)]
        for number, output in enumerate(outputs):
            output.backward(gradients[number] if gradients else None)

    def run(self, decoder: Decoder, micro_batches: Sequence[MicroBatch], place: Place, objective: Objective) -> None:
        count = len(micro_batches)
        waves = min(-(-count // self.wave), count // self.stages)
        for start, end in pairwise(count * wave // waves for wave in range(waves + 1)):
            wave = micro_batches[start:end]
            capacity = max(micro_batch.tokens for micro_batch in wave)
            self._run_wave(_Stage(decoder, map(place, wave), objective, capacity, self.stages - self.stage), len(wave))

    def _run_wave(self, module: "_Stage", count: int) -> None:
        decoder, training = module.decoder, torch.is_grad_enabled()
        # The schedule counts micro-batches by splitting its input and its target, so both are stand-ins.
        ticket = torch.zeros(1)
        dtype = self.spec.stream_dtype(decoder.dtype)
        hidden = torch.empty(module.capacity, self.spec.hidden, dtype=dtype, device="meta", requires_grad=training)
        stage_class = _SelfSending if self.ranks.device.type == "cpu" and torch.__version__ < "2.8" else PipelineStage
        stage = stage_class(
            module, self.stage, self.stages, self.ranks.device, group=self.group,
            input_args=(ticket if decoder.is_first else hidden,), output_args=(ticket if decoder.is_last else hidden,),
        )  # fmt: skip
        # In torch 2.7, 1F1B cannot run without a backward.
        schedule = (
            Schedule1F1B(stage, count, lambda end, _: end.sum(), scale_grads=False)
            if training
            else ScheduleGPipe(stage, count)
        )
        tickets = ticket.repeat(count)
        schedule.step(*[tickets] * decoder.is_first, target=tickets if decoder.is_last and training else None)
        for send in getattr(stage, "sends", ()):
            send.wait()


class _Stage(nn.Module):
    """The schedule runs forward passes in order, so each call takes the next micro-batch."""

    def __init__(
        self, decoder: Decoder, work: Iterator[DeviceBatch], objective: Objective, capacity: int, most_in_flight: int
    ) -> None:
        super().__init__()
        self.decoder, self.work, self.objective, self.capacity = decoder, work, objective, capacity
        self.most_in_flight = most_in_flight  # with that many, 1F1B does the oldest one's backward first
        self.in_flight: deque[tuple[Tensor, Tensor]] = deque()

    def forward(self, received: Tensor) -> Tensor:
        self._release_finished()
        tokens = next(self.work)
        count, decoder = len(tokens.ids), self.decoder
        out = decoder(tokens, self.objective, None if decoder.is_first else received[:count])
        out = out.repeat(1) if decoder.is_last else nn.functional.pad(out, (0, 0, 0, self.capacity - count))
        if out.requires_grad:
            self.in_flight.append((received, out))
        return out

    def _release_finished(self) -> None:
        """Older versions of torch hold every output and input gradient until the wave ends: twice the buffers."""
        if len(self.in_flight) == self.most_in_flight:
            received, out = self.in_flight.popleft()
            received.grad = None
            if not self.decoder.is_last:
                out.data = out.new_empty(0)


class _SelfSending(PipelineStage):
    """torch 2.7 keeps only the last handle of a batch of transfers. NCCL makes just one, but gloo would hang."""

    sends: tuple[dist.Work, ...] = ()

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        return self._send(super().get_fwd_send_ops(fwd_chunk_id))

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        return self._send(super().get_bwd_send_ops(bwd_chunk_id))

    def _send(self, operations: list[dist.P2POp]) -> list[dist.P2POp]:
        self.sends += tuple(dist.batch_isend_irecv(operations) if operations else ())
        return []
