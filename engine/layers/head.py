"""The final norm, the head and the loss. Logits exist only in bounded chunks, and only for labelled tokens.

The gradient is complete when forward returns, so backward never needs the head's weight.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from engine.data.packing import MicroBatch
from engine.layers.batch import DeviceBatch
from engine.layers.embedding import Table
from engine.layers.linear import Operands, Projection
from engine.weights.unit import Weight, round_up

_LOGIT_CHUNK_BYTES = 512 << 20


def logit_chunk_rows(vocab: int, itemsize: int) -> int:
    return max(_LOGIT_CHUNK_BYTES // (vocab * itemsize) // 128 * 128, 128)


class Objective(Protocol):
    """A function of per-token log-probabilities."""

    # The derivative by every log-probability, if it is known ahead. Then one pass over the logits is enough.
    uniform_weight: float | None

    def observe(self, logprobs: Tensor, micro_batch: MicroBatch) -> Tensor | None:
        """Take a micro-batch's log-probabilities. Return the derivative by each to ask for a second pass."""


@dataclass
class Head:
    table: Table
    projection: Projection
    norm: Tensor | None = None  # None if the model's own modules have applied it
    eps: float = 0.0
    bias: Tensor | None = None
    cap: float | None = None

    def __post_init__(self) -> None:
        self.kernels = self.projection.kernels
        self.chunk_rows = logit_chunk_rows(self.projection.outputs, self.projection.dtype.itemsize)

    def score(self, hidden: Tensor, tokens: DeviceBatch, objective: Objective) -> Tensor:
        """Return a scalar whose backward sends the objective's gradient into `hidden`."""
        with torch.no_grad():
            grad = self.table(lambda weight: self._score(hidden, weight, tokens, objective))
        return _SendGradient.apply(hidden, grad)

    def _score(self, hidden: Tensor, weight: Tensor, tokens: DeviceBatch, objective: Objective) -> Tensor | None:
        count = len(tokens.targets)
        if count == 0:
            objective.observe(hidden.new_empty(0, dtype=torch.float32), tokens.micro_batch)
            return None
        picked, w = hidden[tokens.labelled], self.projection.stage(Weight(weight, self.bias))
        if self.norm is None:
            normed = picked.to(weight.dtype)
        else:
            normed = torch.empty_like(picked, dtype=weight.dtype)
            rstd = self.kernels.norm.forward(picked, self.norm, self.eps, normed)
        if objective.uniform_weight is not None:
            uniform = picked.new_full((count,), objective.uniform_weight, dtype=torch.float32)
            objective.observe(self._sweep(normed, w, tokens, uniform), tokens.micro_batch)
        elif (weights := objective.observe(self._sweep(normed, w, tokens, None), tokens.micro_batch)) is not None:
            self._sweep(normed, w, tokens, weights)
        else:
            return None
        if self.norm is None:
            picked.copy_(normed)
        else:
            self.kernels.norm.backward(normed, picked, self.norm, rstd, out=picked)
        return torch.zeros_like(hidden).index_copy_(0, tokens.labelled, picked)

    def _sweep(self, normed: Tensor, w: Operands, tokens: DeviceBatch, weights: Tensor | None) -> Tensor:
        """Return the targets' log-probabilities. With `weights`, `normed` is replaced by its gradient."""
        vocab, results = self.projection.outputs, []
        # An odd row stride would send cuBLAS to its slow kernels.
        buffer = normed.new_empty(min(self.chunk_rows, len(normed)), round_up(vocab, 64))
        all_keys = None if tokens.dropout_keys is None else tokens.dropout_keys[tokens.labelled]
        for start in range(0, len(normed), self.chunk_rows):
            rows = slice(start, start + self.chunk_rows)
            x, keys = normed[rows], None if all_keys is None else all_keys[rows]
            logits, s = self.projection.forward(x, w, keys, out=buffer[: len(x), :vocab])
            its_weights = None if weights is None else weights[rows]
            results.append(self.kernels.loss.logprobs(logits, tokens.targets[rows], its_weights, self.cap))
            if weights is not None:
                self.table.add_product_gradient(logits, x)
                x.copy_(self.projection.backward(logits, x, s, w, keys))
        return torch.cat(results)


class _SendGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, grad: Tensor | None) -> Tensor:
        ctx.grad, ctx.shape, ctx.dtype = grad, hidden.shape, hidden.dtype
        return hidden.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, one: Tensor) -> tuple[Tensor, None]:
        grad, ctx.grad = ctx.grad, None
        return one.new_zeros(ctx.shape, dtype=ctx.dtype) if grad is None else grad, None
