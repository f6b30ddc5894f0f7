"""Pipeline parallelism through torch's 1F1B schedule. Only hidden states and their gradients cross the links.

The library wants tensors of one shape, and a receive buffer for each micro-batch. So micro-batches go in waves:
each wave gets a schedule of its own, with buffers as long as its longest micro-batch, and only real tokens are
computed on.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from engine.data.packing import Group, MicroBatch, plan_step, rows_of
from engine.errors import InputError
from engine.model.decoder import Decoder
from engine.model.head import Objective
from engine.model.spec import ModelSpec
from engine.model.tokens import Tokens
from engine.parallel.ddp import Ddp, Place
from engine.parallel.ranks import Ranks
from engine.parallel.share import Share

# Per stage. Stages idle for (stages - 1) micro-batches of each wave, so more are better, until they get too small
# to fill a card or their buffers too large.
_WANTED_MICRO_BATCHES, _LARGEST_WAVE = 4, 8
_FEWEST_TOKENS = 512


class Pipeline(Ddp):
    """Consecutive ranks form one pipeline. With fewer stages than ranks, the pipelines share the rows as in ddp."""

    name = "pipeline"

    def __init__(self, ranks: Ranks, spec: ModelSpec, stages: int) -> None:
        super().__init__(ranks, spec)
        if stages > spec.layers or ranks.size % stages:
            possible = [str(count) for count in range(1, spec.layers + 1) if ranks.size % count == 0]
            cause = (
                f"the model has only {spec.layers} layers"
                if stages > spec.layers
                else f"the rank count is {ranks.size}"
            )
            raise InputError(
                f"pipeline_stages: {stages} stages are impossible, as {cause}. "
                f"Set pipeline_stages to {' or '.join(possible)}, or change the rank count."
            )
        if stages > 1 and ranks.device.type == "cpu" and torch.__version__ < "2.8":
            # It waits for only the last of a batch of transfers. NCCL makes one of them, but gloo would hang.
            raise InputError("parallel: a pipeline of CPU ranks needs torch 2.8 or newer. Upgrade it, or use fsdp.")
        ranks.start_alone()
        self.stages, (replica, self.stage) = stages, divmod(ranks.rank, stages)
        self.layers = split_layers(spec, stages)[self.stage]
        self.in_flight = stages - self.stage
        self.link_buffers = _LARGEST_WAVE * stages * ((self.stage > 0) + (self.stage < stages - 1))

        self.group = ranks.own_group([range(first, first + stages) for first in range(0, ranks.size, stages)])
        # NCCL needs all of a group in its first call, and the schedule's first calls involve only neighbours.
        dist.all_reduce(torch.zeros(1, device=ranks.device), group=self.group)
        by_stage = [range(stage, ranks.size, stages) for stage in range(stages)]
        self.replicas = Share(ranks.own_group(by_stage), replica, ranks.size // stages)
        self.adapter_share = self.row_share = self.replicas
        # Both ends hold a tied table, and each has a part of its gradient.
        ends = sorted({*by_stage[0], *by_stage[-1]})
        if spec.tied and (group := ranks.own_group([ends])):
            self.row_share = Share(group, ends.index(ranks.rank), len(ends))

    def split(self, batch: Sequence[Group], budget: int) -> list[MicroBatch]:
        tokens = sum(len(row) for group in batch for row in rows_of(group))
        worthwhile = min(len(batch), tokens // _FEWEST_TOKENS) // self.replicas.size
        wanted = min(_WANTED_MICRO_BATCHES * self.stages, worthwhile) if self.stages > 1 else 1
        # 1F1B needs as many micro-batches as stages; those that no row is left for are fillers.
        plan = plan_step(batch, self.replicas.size, budget, self.spec.attention_parity, max(wanted, self.stages))
        return plan[self.replicas.index]

    def run(self, decoder: Decoder, micro_batches: Sequence[MicroBatch], place: Place, objective: Objective) -> None:
        count = len(micro_batches)
        waves = -(-count // (_LARGEST_WAVE * self.stages))
        for start, end in pairwise(count * wave // waves for wave in range(waves + 1)):
            wave = micro_batches[start:end]
            capacity = max(micro_batch.tokens for micro_batch in wave)
            self._run_wave(_Stage(decoder, map(place, wave), objective, capacity), len(wave))

    def _run_wave(self, module: "_Stage", count: int) -> None:
        decoder, training = module.decoder, torch.is_grad_enabled()
        # The schedule counts micro-batches by splitting its input and its target, so both are stand-ins.
        ticket = torch.zeros(1)
        hidden = torch.empty(
            module.capacity, self.spec.hidden, dtype=decoder.dtype, device="meta", requires_grad=training
        )
        stage = PipelineStage(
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


class _Stage(nn.Module):
    """The schedule runs forward passes in order, so each call takes the next micro-batch."""

    def __init__(self, decoder: Decoder, work: Iterator[Tokens], objective: Objective, capacity: int) -> None:
        super().__init__()
        self.decoder, self.work, self.objective, self.capacity = decoder, work, objective, capacity

    def forward(self, received: Tensor) -> Tensor:
        tokens = next(self.work)
        count = len(tokens.ids)
        out = self.decoder(tokens, self.objective, None if self.decoder.is_first else received[:count])
        return out.repeat(1) if self.decoder.is_last else nn.functional.pad(out, (0, 0, 0, self.capacity - count))


def split_layers(spec: ModelSpec, stages: int) -> list[range]:
    """Equal work for each stage, so the last one, which also runs the head, gets fewer layers."""
    work = spec.layers + spec.vocab * spec.hidden / spec.layer_size
    bounds = [0]
    for stage in range(1, stages):
        bounds.append(min(max(round(work * stage / stages), bounds[-1] + 1), spec.layers - (stages - stage)))
    return [range(start, end) for start, end in pairwise([*bounds, spec.layers])]
