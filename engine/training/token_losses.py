"""What the LM head hands each micro-batch's log-probabilities to. One instance serves one batch on one rank.

`weight` is the factor that the loss gets in backward. `total` is this rank's sum of the loss, without that factor.
"""

import math
from numbers import Real

import torch
from torch import Tensor

from engine.data.packing import MicroBatch, rows_of
from engine.errors import InputError, memory_shortage
from engine.objectives.interface import LossFunction

# Far below this, the logits and their gradient would overflow.
_LOWEST_TEMPERATURE = 1e-6


def checked_temperature(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not _LOWEST_TEMPERATURE <= float(value) < math.inf:
        raise InputError(
            f"temperature: got {value!r}. It divides the logits, so it should be a number from "
            f"{_LOWEST_TEMPERATURE:g} up. With 1 they are the model's own."
        )
    return float(value)


class CrossEntropy:
    """Its derivative is the same for every token, so the head needs only one pass over the logits."""

    def __init__(self, device: torch.device, weight: float, temperature: float = 1.0) -> None:
        self.temperature = temperature
        self.uniform_weight: float | None = -weight
        self.total = torch.zeros((), dtype=torch.float64, device=device)

    def observe(self, logprobs: Tensor, micro_batch: MicroBatch) -> None:
        self.total -= logprobs.sum(dtype=torch.float64)

    def reset(self) -> None:
        self.total.zero_()


class CustomLoss:
    """Any function of the rows' log-probabilities. Autograd finds its derivative by each of them."""

    uniform_weight: float | None = None

    def __init__(self, device: torch.device, weight: float, loss_fn: LossFunction, temperature: float = 1.0) -> None:
        self.temperature = temperature
        self.total = torch.zeros((), dtype=torch.float64, device=device)
        self._weight = weight
        self._loss_fn = loss_fn
        self._failure: Exception | None = None

    def observe(self, logprobs: Tensor, micro_batch: MicroBatch) -> Tensor | None:
        """What `loss_fn` raises is held back until the passes end, as other ranks wait for this one inside them."""
        if self._failure:
            return None
        try:
            return self._derivative(logprobs, micro_batch)
        except Exception as error:
            if memory_shortage(error):
                raise
            self._failure = error
            return None

    def reset(self) -> None:
        self.total.zero_()

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    @torch.enable_grad()
    def _derivative(self, logprobs: Tensor, micro_batch: MicroBatch) -> Tensor | None:
        logprobs = logprobs.detach().requires_grad_()
        rows = iter(_split_by_row(logprobs, micro_batch))
        loss = logprobs.new_zeros(())
        for group in micro_batch.groups:
            group_logprobs = tuple(next(rows) for _ in rows_of(group))
            term = self._loss_fn(group_logprobs if isinstance(group, tuple) else group_logprobs[0], group)
            if not isinstance(term, Tensor) or term.numel() != 1:
                raise InputError("loss_fn must return a tensor of one element. Sum over the row's tokens.")
            loss = loss + term.reshape(())
        self.total += loss.detach()
        if not loss.requires_grad:
            return None
        (derivative,) = torch.autograd.grad(loss, logprobs, materialize_grads=True)
        return (derivative * self._weight).contiguous()


class LogprobCollector:
    """It has no loss. It keeps each row's log-probabilities on the host, by the row's number in the batch."""

    uniform_weight: float | None = None

    def __init__(self, temperature: float = 1.0) -> None:
        self.temperature = temperature
        self.by_row_number: dict[int, Tensor] = {}

    def observe(self, logprobs: Tensor, micro_batch: MicroBatch) -> None:
        if not micro_batch.groups:  # a filler, which keeps the ranks' counts of micro-batches equal
            return
        rows = _split_by_row(logprobs.cpu(), micro_batch)
        for number, row in zip(micro_batch.row_numbers, rows, strict=True):
            # Pickling a view for the other ranks would send the whole micro-batch with it.
            self.by_row_number[number] = row.clone()

    def reset(self) -> None:
        self.by_row_number.clear()


def _split_by_row(logprobs: Tensor, micro_batch: MicroBatch) -> tuple[Tensor, ...]:
    return logprobs.split([row.target_count for row in micro_batch.rows])
