"""One wave of micro-batches through torch.distributed.pipelining."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from engine.layers.batch import DeviceBatch
from engine.layers.head import TokenLoss
from engine.model.decoder import Decoder


class Stage(nn.Module):
    """The schedule runs forward passes in order, so each call takes the next micro-batch."""

    def __init__(
        self, decoder: Decoder, batches: Iterator[DeviceBatch], loss: TokenLoss, capacity: int, most_in_flight: int
    ) -> None:
        super().__init__()
        self.decoder = decoder
        self.batches = batches
        self.loss = loss
        self.capacity = capacity  # the tokens that each buffer has room for
        self.most_in_flight = most_in_flight  # with that many, 1F1B does the oldest one's backward first
        self.in_flight: deque[tuple[Tensor, Tensor]] = deque()

    def forward(self, received: Tensor) -> Tensor:
        self._release_finished()
        decoder = self.decoder
        batch = next(self.batches)
        tokens = len(batch.ids)
        out = decoder(batch, self.loss, None if decoder.is_first else received[:tokens])
        out = out.repeat(1) if decoder.is_last else nn.functional.pad(out, (0, 0, 0, self.capacity - tokens))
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


def run_wave(module: Stage, micro_batches: int, index: int, stages: int, group: Any) -> None:
    decoder = module.decoder
    is_training = torch.is_grad_enabled()
    # The schedule counts micro-batches by splitting its input and its target, so both are placeholders.
    placeholder = torch.zeros(1)

    def crossing(boundary: int) -> Tensor:
        shape = (module.capacity, decoder.spec.boundary_width(boundary))
        return torch.empty(shape, dtype=decoder.context.stream_dtype, device="meta", requires_grad=is_training)

    stage_class = _SelfSending if decoder.device.type == "cpu" and torch.__version__ < "2.8" else PipelineStage
    stage = stage_class(
        module,
        index,
        stages,
        decoder.device,
        group=group,
        input_args=(placeholder if decoder.is_first else crossing(decoder.layers[0].number),),
        output_args=(placeholder if decoder.is_last else crossing(decoder.layers[-1].number + 1),),
    )
    # In torch 2.7, 1F1B cannot run without a backward.
    schedule = (
        Schedule1F1B(stage, micro_batches, lambda end, _: end.sum(), scale_grads=False)
        if is_training
        else ScheduleGPipe(stage, micro_batches)
    )
    placeholders = placeholder.repeat(micro_batches)
    inputs = [placeholders] if decoder.is_first else []
    schedule.step(*inputs, target=placeholders if decoder.is_last and is_training else None)
    for send in getattr(stage, "sends", ()):
        send.wait()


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
