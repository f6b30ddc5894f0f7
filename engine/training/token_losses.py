"""Objectives: functions of per-token log-probabilities. Each adds up its share of a step's loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from engine.data.packing import MicroBatch, rows_of
from engine.errors import InputError, memory_shortage

# Takes a row's log-probabilities and the row, or a tuple of each for a group, and returns a sum.
LossFunction = Callable[[Any, Any], Tensor]


class CrossEntropy:
    def __init__(self, device: torch.device, weight: float) -> None:
        self.uniform_weight: float | None = -weight
        self.total = torch.zeros((), dtype=torch.float64, device=device)

    def observe(self, logprobs: Tensor, micro_batch: MicroBatch) -> None:
        self.total -= logprobs.sum(dtype=torch.float64)


class CustomLoss:
    uniform_weight: float | None = None

    def __init__(self, device: torch.device, weight: float, loss_fn: LossFunction) -> None:
        self.weight = weight
        self.loss_fn = loss_fn
        self.failure: Exception | None = None
        self.total = torch.zeros((), dtype=torch.float64, device=device)

    def observe(self, logprobs: Tensor, micro_batch: MicroBatch) -> Tensor | None:
        """What `loss_fn` raises is held back until the passes end, as other ranks wait for this one inside them."""
        try:
            return None if self.failure else self._derivative(logprobs, micro_batch)
        except Exception as error:
            if memory_shortage(error):
                raise
            self.failure = error
            return None

    def raise_failure(self) -> None:
        if self.failure:
            raise self.failure

    @torch.enable_grad()
    def _derivative(self, logprobs: Tensor, micro_batch: MicroBatch) -> Tensor | None:
        logprobs = logprobs.detach().requires_grad_()
        by_row = iter(_by_row(logprobs, micro_batch))
        loss = logprobs.new_zeros(())
        for group in micro_batch.groups:
            values = tuple(next(by_row) for _ in rows_of(group))
            term = self.loss_fn(values if isinstance(group, tuple) else values[0], group)
            if not isinstance(term, Tensor) or term.numel() != 1:
                raise InputError("loss_fn must return a tensor of one element. Sum over the row's tokens.")
            loss = loss + term.reshape(())
        self.total += loss.detach()
        if not loss.requires_grad:
            return None
        (derivative,) = torch.autograd.grad(loss, logprobs, materialize_grads=True)
        return (derivative * self.weight).contiguous()


class Logprobs:
    """No loss: keeps each row's log-probabilities, by its number in the batch."""

    uniform_weight: float | None = None

    def __init__(self) -> None:
        self.rows: dict[int, Tensor] = {}

    def observe(self, logprobs: Tensor, micro_batch: MicroBatch) -> None:
        if micro_batch.groups:
            rows = _by_row(logprobs.cpu(), micro_batch)
            self.rows.update(zip(micro_batch.row_numbers, (row.clone() for row in rows), strict=True))


def _by_row(logprobs: Tensor, micro_batch: MicroBatch) -> tuple[Tensor, ...]:
    return logprobs.split([row.target_count for row in micro_batch.rows])
