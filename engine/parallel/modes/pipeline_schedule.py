"""1F1B as an endless stream: micro-batches of any lengths, adapters and steps enter one after another.

Time is counted in ticks, of one forward or one backward. With S stages, stage s takes micro-batch j forward in tick
2j + s, and backward in tick 2j + 2S - 1 - s:

    stage 0   F0  .   F1  .   F2  B0  F3  B1
    stage 1   .   F0  .   F1  B0  F2  B1  F3
    stage 2   .   .   F0  B0  F1  B1  F2  B2

There is no clock. At the end of a tick, a stage sends its result and receives its next input, in one exchange with one
neighbour. So between two ticks nothing is on the links, and all ranks may take part in a collective there, whatever is
under way. Nor does one stage wait long for it, since they all reach the end of a tick at about the same time.
"""

from collections import deque
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from engine.layers.batch import DeviceBatch
from engine.model.decoder import Decoder
from engine.parallel.modes.mode import Queued
from engine.parallel.ranks import transfer


def boundary_buffer(decoder: Decoder, layer: int, tokens: int) -> Tensor:
    """For what crosses between the stages before this layer."""
    width = decoder.spec.boundary_width(layer)
    return torch.empty(tokens, width, dtype=decoder.context.stream_dtype, device=decoder.device)


class StagePass:
    """One micro-batch on one stage. It has a backward if gradients are enabled when it is made."""

    def __init__(self, decoder: Decoder, micro_batch: Queued) -> None:
        self.trains = torch.is_grad_enabled()
        self._decoder = decoder
        self._queued = micro_batch
        self._batch: DeviceBatch | None = None
        self._tokens = 0
        self._input: Tensor | None = None
        self._end: Tensor | None = None  # the scalar to call backward on
        self._gradient: list[Tensor] = []  # of the output. Backward takes it out, so that it is freed early

    def input_buffer(self) -> Tensor:
        self._batch = self._queued()
        self._input = boundary_buffer(self._decoder, self._decoder.layers[0].number, len(self._batch.ids))
        return self._input

    def forward(self) -> Tensor | None:
        """Returns what the next stage takes."""
        batch = self._batch or self._queued()
        self._batch = None
        self._tokens = len(batch.ids)
        if self._input is not None:
            self._input.requires_grad_(self.trains)
        with torch.set_grad_enabled(self.trains), torch.autocast(self._decoder.device.type, enabled=False):
            out = self._decoder(batch, self._input)
            if self.trains:
                self._end = out if self._decoder.is_last else _AwaitGradient.apply(out, self._gradient)
            else:
                self._input = None
        return None if self._decoder.is_last else out.detach()

    def gradient_buffer(self) -> Tensor:
        self._gradient.append(boundary_buffer(self._decoder, self._decoder.layers[-1].number + 1, self._tokens))
        return self._gradient[0]

    def backward(self) -> Tensor | None:
        """Returns what the stage before takes."""
        assert self._end is not None
        with torch.autocast(self._decoder.device.type, enabled=False):
            self._end.backward()
        gradient = None if self._input is None else self._input.grad
        self._end = None
        self._input = None
        return gradient


class Schedule:
    """One stage's part. All the stages make the same calls."""

    def __init__(self, stage: int, stages: int, rank: int, group: Any) -> None:
        self._stage = stage
        self._stages = stages
        self._rank = rank
        self._group = group
        # The newest comes first. None is a gap, through which the pipeline drains.
        self._slots: deque[StagePass | None] = deque([None] * stages, maxlen=stages)

    def advance(self, entering: StagePass | None) -> None:
        """Two ticks. The oldest micro-batch is done after them."""
        self._slots.appendleft(entering)
        try:
            for tick in range(2):
                self._tick(tick)
        except BaseException:
            self._slots.extend([None] * self._stages)
            raise
        self._slots[-1] = None

    def flush(self, leaving: int) -> None:
        for _ in range(self._stages):
            if sum(slot is not None for slot in self._slots) > leaving:
                self.advance(None)

    def _tick(self, tick: int) -> None:
        """It counts from the one in which the newest micro-batch enters."""
        operations = []
        if (current := self._forward_in(tick)) and (out := current.forward()) is not None:
            operations.append(self._operation(dist.isend, out.contiguous(), 1))
        if (current := self._backward_in(tick)) and (out := current.backward()) is not None:
            operations.append(self._operation(dist.isend, out.contiguous(), -1))
        if self._stage > 0 and (following := self._forward_in(tick + 1)):
            operations.append(self._operation(dist.irecv, following.input_buffer(), -1))
        if self._stage < self._stages - 1 and (following := self._backward_in(tick + 1)):
            operations.append(self._operation(dist.irecv, following.gradient_buffer(), 1))
        transfer(operations)

    def _forward_in(self, tick: int) -> StagePass | None:
        return self._entered(self._stage - tick)

    def _backward_in(self, tick: int) -> StagePass | None:
        found = self._entered(2 * self._stages - 1 - self._stage - tick)
        return found if found and found.trains else None

    def _entered(self, ticks_before_newest: int) -> StagePass | None:
        age, is_between = divmod(ticks_before_newest, 2)
        return None if is_between else self._slots[age]

    def _operation(self, direction: Any, values: Tensor, neighbour: int) -> dist.P2POp:
        return dist.P2POp(direction, values, self._rank + neighbour, self._group)


class _AwaitGradient(torch.autograd.Function):
    """Stands for the later stages, so that a stage's output need not be held until its backward."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, gradient: list[Tensor]) -> Tensor:
        ctx.gradient = gradient
        return out.new_zeros(())

    @staticmethod
    def backward(ctx: Any, one: Tensor) -> tuple[Tensor, None]:
        return ctx.gradient.pop(), None
