"""The final norm, the LM head and the loss. Logits exist only in chunks, and only for tokens that are trained on.

The gradient is complete when forward returns, so backward never needs the head's weight.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.kernels.norm import norm_scratch_bytes
from engine.layers.batch import DeviceBatch
from engine.layers.context import LayerContext
from engine.layers.cost import Work
from engine.layers.embedding import EmbeddingWeight, concatenated
from engine.layers.linear import Linear, Operands
from engine.weights.formats import DENSE
from engine.weights.spec import LinearSpec, ModelSpec
from engine.weights.store import Weight
from engine.weights.unit import round_up

_LOGIT_CHUNK_BYTES = 512 << 20
_MOST_LOSS_FALLBACK_BYTES = 192 << 20


class FinalNorm(NamedTuple):
    weight: Tensor
    eps: float


def head_bytes(spec: ModelSpec, context: LayerContext, tokens: int, trained_rows: int) -> int:
    """The scored tokens' states before and after the norm; beside them a chunk of logits, or later the result."""
    itemsize = context.dtype.itemsize
    stream = tokens * spec.hidden * context.stream_dtype.itemsize
    rows = min(_rows_in_chunk(spec.vocab, itemsize), tokens)
    logits = itemsize * (rows * round_up(spec.vocab, 64) + max(rows, trained_rows) * spec.hidden)
    if "loss" not in context.in_triton:
        logits += min(12 * rows * spec.vocab, _MOST_LOSS_FALLBACK_BYTES)
    return 2 * stream + max(logits, stream, norm_scratch_bytes(context.in_triton, tokens, spec.hidden))


def logits_bytes(spec: ModelSpec, context: LayerContext, tokens: int) -> int:
    """Of `Head.logits`: the tokens' states before and after the norm, and the result."""
    stream = tokens * spec.hidden * context.stream_dtype.itemsize
    result = tokens * round_up(spec.vocab, 64) * context.dtype.itemsize
    return 2 * stream + max(result, norm_scratch_bytes(context.in_triton, tokens, spec.hidden))


def head_work(spec: ModelSpec, tokens: float) -> Work:
    return Work(flops=4 * spec.vocab * spec.hidden * tokens)


def _rows_in_chunk(vocab: int, itemsize: int) -> int:
    return max(_LOGIT_CHUNK_BYTES // (vocab * itemsize) // 128 * 128, 128)


class Head:
    def __init__(
        self,
        weight: EmbeddingWeight,
        spec: ModelSpec,
        context: LayerContext,
        norm: FinalNorm | None,
        bias: Tensor | None = None,
        logit_cap: float | None = None,
    ) -> None:
        """`norm` is None if the model's own modules have applied it."""
        self.weight = weight
        self.norm = norm
        self.bias = bias
        self.logit_cap = logit_cap
        self.kernels = context.kernels
        linear = LinearSpec(spec.hidden, {spec.head: spec.vocab})
        self._vocab = spec.vocab
        stream = spec.dropout_streams[spec.head]
        self._linears = [Linear("", linear, DENSE, stream, own) for own in context.of_each_kind]
        self.chunk_rows = _rows_in_chunk(spec.vocab, context.dtype.itemsize)

    def score(self, hidden: Tensor, batch: DeviceBatch) -> Tensor:
        """Returns a scalar whose backward sends the loss's gradient into `hidden`."""
        with torch.no_grad():
            grads = self.weight(lambda matrix, tokens, part: self._hidden_gradient(hidden[tokens], matrix, part), batch)
        if all(grad is None for grad in grads):
            return _SendGradient.apply(hidden, None)
        filled = [
            torch.zeros_like(hidden[tokens]) if grad is None else grad
            for grad, (tokens, _) in zip(grads, batch.each_adapter(), strict=True)
        ]
        return _SendGradient.apply(hidden, concatenated(filled))

    def logits(self, hidden: Tensor, batch: DeviceBatch) -> Tensor:
        """Of the scored tokens, before any soft cap. They have no gradient."""

        def multiply(matrix: Tensor, tokens: slice, part: DeviceBatch) -> Tensor:
            linear = self._linears[part.adapters.kind]
            w = linear.stage(Weight(matrix, self.bias), part.adapters)
            normed, _ = self._normalize(hidden[tokens][part.scored], matrix.dtype)
            out = self._logits_buffer(normed, len(normed))[:, : self._vocab]
            return linear.forward(normed, w, None, out=out)[0]

        return concatenated(self.weight(multiply, batch))

    def _normalize(self, scored: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """Also returns the norm's 1 / RMS."""
        if self.norm is None:
            return scored.to(dtype), None
        normed = torch.empty_like(scored, dtype=dtype)
        return normed, self.kernels.norm.forward(scored, self.norm.weight, self.norm.eps, normed)

    def _logits_buffer(self, like: Tensor, rows: int) -> Tensor:
        """An odd row stride would send cuBLAS to its slow kernels."""
        return like.new_empty(rows, round_up(self._vocab, 64))

    def _hidden_gradient(self, hidden: Tensor, matrix: Tensor, batch: DeviceBatch) -> Tensor | None:
        loss = batch.loss
        assert loss
        count = len(batch.targets)
        if count == 0:
            loss.observe(hidden.new_empty(0, dtype=torch.float32), batch.micro_batch)
            return None
        w = self._linears[batch.adapters.kind].stage(Weight(matrix, self.bias), batch.adapters)
        scored = hidden[batch.scored]
        normed, rstd = self._normalize(scored, matrix.dtype)

        if loss.uniform_weight is not None:
            uniform = scored.new_full((count,), loss.uniform_weight, dtype=torch.float32)
            loss.observe(self._logprobs(normed, w, batch, loss.temperature, uniform), batch.micro_batch)
        else:
            derivatives = loss.observe(self._logprobs(normed, w, batch, loss.temperature, None), batch.micro_batch)
            if derivatives is None:
                return None
            self._logprobs(normed, w, batch, loss.temperature, derivatives)

        # `normed` now holds its own gradient, and `scored` gets its own.
        if self.norm is None or rstd is None:
            scored.copy_(normed)
        else:
            self.kernels.norm.backward(normed, scored, self.norm.weight, rstd, scored)
        del normed  # makes room for sorting the indices
        return _by_token(scored, hidden, batch)

    def _logprobs(
        self, normed: Tensor, w: Operands, batch: DeviceBatch, temperature: float, derivatives: Tensor | None
    ) -> Tensor:
        """Of the targets. Given the loss's derivatives by them, `normed` is replaced by its gradient."""
        linear = self._linears[batch.adapters.kind]
        buffer = self._logits_buffer(normed, min(self.chunk_rows, len(normed)))
        all_keys = None if batch.dropout_keys is None else batch.dropout_keys[batch.scored]
        logprobs = []
        for start in range(0, len(normed), self.chunk_rows):
            rows = slice(start, start + self.chunk_rows)
            x = normed[rows]
            keys = None if all_keys is None else all_keys[rows]
            logits, xa = linear.forward(x, w, keys, out=buffer[: len(x), : self._vocab])
            weights = None if derivatives is None else derivatives[rows]
            targets = batch.targets[rows]
            logprobs.append(self.kernels.loss.logprobs(logits, targets, weights, self.logit_cap, temperature))
            if weights is None:
                continue
            # The kernel has turned the logits into their gradient.
            self.weight.add_matmul_gradient(batch.adapters, logits, x)
            x.copy_(linear.backward(logits, x, xa, w, keys))
        return torch.cat(logprobs)


def _by_token(gradients: Tensor, hidden: Tensor, batch: DeviceBatch) -> Tensor:
    """Add up the targets' gradients for each token. One that rows share has a target in each of them."""
    result = torch.zeros_like(hidden)
    if not batch.micro_batch.repeated:
        return result.index_copy_(0, batch.scored, gradients)
    # Each of these two adds in a fixed order only on its own kind of device.
    if result.is_cuda:
        return result.index_put_((batch.scored,), gradients, accumulate=True)
    return result.index_add_(0, batch.scored, gradients)


class _SendGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, grad: Tensor | None) -> Tensor:
        ctx.grad = grad
        ctx.shape = hidden.shape
        ctx.dtype = hidden.dtype
        return hidden.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, one: Tensor) -> tuple[Tensor, None]:
        grad = one.new_zeros(ctx.shape, dtype=ctx.dtype) if ctx.grad is None else ctx.grad
        ctx.grad = None
        return grad, None
