"""Cross-entropy on a chunk of logits, which are overwritten with their gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.launch import next_power_of_2
from engine.kernels.softcap import tanh

# The fallback needs the logits in fp32. This many at a time keeps that copy at 64 MiB.
_FALLBACK_VALUES = 1 << 24
# A block this large leaves room for one row on each multiprocessor. Then the rows that are under way fit the cache, and
# the second pass finds them there.
_BLOCK = 65536


@triton.jit
def _exp(x, scale):
    """exp(x * scale). tl.exp takes three times the instructions, to guard against denormals."""
    return tl.exp2(x * (1.4426950408889634 * scale))


@triton.jit
def _capped(logits, CAP: tl.constexpr):
    logits = logits.to(tl.float32)
    if CAP is not None:
        logits = CAP * tanh(logits / CAP)
    return logits


@triton.jit
def _cap_derivative(capped, CAP: tl.constexpr):
    return 1.0 if CAP is None else 1.0 - capped * capped / (CAP * CAP)


@triton.jit
def _log_softmax_at_target(
    logits_ptr,
    targets_ptr,
    weights_ptr,
    logprobs_ptr,
    stride,
    temperature,
    scale,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    GRADIENT: tl.constexpr,
    CAP: tl.constexpr,
):
    """One token's log-probability, by an online softmax. With GRADIENT, a second pass writes the logits' gradient.

    `scale` is 1 / temperature. It joins the factor that `_exp` has anyway, so the loops take no more instructions.
    """
    token = tl.program_id(0).to(tl.int64)
    row = logits_ptr + token * stride
    target = tl.load(targets_ptr + token)
    target_logit = _capped(tl.load(row + target), CAP)
    # Each thread has running sums of its own, so that no warp waits for another before its next load.
    lanes = tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
    peaks = tl.zeros((BLOCK // 8,), tl.float32) + target_logit
    totals = tl.zeros((BLOCK // 8,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        mask = start + lanes < VOCAB
        logits = tl.load(row + start + lanes, mask, float("-inf")).to(tl.float32)
        if CAP is not None:
            logits = tl.where(mask, _capped(logits, CAP), float("-inf"))
        new_peaks = tl.maximum(peaks, tl.max(logits, 1))
        totals = totals * _exp(peaks - new_peaks, scale) + tl.sum(_exp(logits - new_peaks[:, None], scale), 1)
        peaks = new_peaks
    peak = tl.max(peaks)
    log_total = peak + temperature * tl.log(tl.sum(totals * _exp(peaks - peak, scale)))  # in the logits' units
    tl.store(logprobs_ptr + token, (target_logit - log_total) * scale)
    if GRADIENT:
        weight = tl.load(weights_ptr + token) * scale
        # Start at the row's end, which is likeliest to be still in the cache.
        for done in range(0, VOCAB, BLOCK):
            columns = (VOCAB - 1) // BLOCK * BLOCK - done + tl.arange(0, BLOCK)
            logits = _capped(tl.load(row + columns, columns < VOCAB, 0.0), CAP)
            gradient = _exp(logits - log_total, scale) * -weight * _cap_derivative(logits, CAP)
            tl.store(row + columns, gradient, columns < VOCAB)
        # Another thread has just written the target's column, and that write must come first.
        tl.debug_barrier()
        probability = _exp(target_logit - log_total, scale)
        tl.store(row + target, (1.0 - probability) * weight * _cap_derivative(target_logit, CAP))


def _log_softmax(logits: Tensor, temperature: float) -> Tensor:
    if temperature == 1:
        return logits.log_softmax(1, dtype=torch.float32)
    return logits.to(torch.float32, copy=True).div_(temperature).log_softmax(1)


class TorchLoss:
    def logprobs(
        self,
        logits: Tensor,
        targets: Tensor,
        weights: Tensor | None = None,
        cap: float | None = None,
        temperature: float = 1.0,
    ) -> Tensor:
        """Each target's log-probability.

        With `weights`, `logits` is overwritten with the gradient of `sum(weights * logprobs)`.
        With `cap`, the softmax is that of `cap * tanh(logits / cap)`. The temperature divides what the cap gives.
        """
        result = logits.new_empty(len(logits), dtype=torch.float32)
        rows_per_chunk = max(_FALLBACK_VALUES // logits.shape[1], 1)
        for start in range(0, len(logits), rows_per_chunk):
            rows = slice(start, start + rows_per_chunk)
            capped = logits[rows] if cap is None else (logits[rows].float() / cap).tanh_().mul_(cap)
            all_logprobs = _log_softmax(capped, temperature)
            index = targets[rows, None]
            target_logprobs = all_logprobs.gather(1, index)
            result[rows] = target_logprobs[:, 0]
            if weights is not None:
                gradient = all_logprobs.exp_().neg_().scatter_(1, index, 1 - target_logprobs.exp())
                if cap is not None:
                    gradient *= capped.div_(cap).square_().neg_().add_(1)
                logits[rows] = gradient.mul_(weights[rows, None] / temperature)
        return result


class TritonLoss:
    def logprobs(
        self,
        logits: Tensor,
        targets: Tensor,
        weights: Tensor | None = None,
        cap: float | None = None,
        temperature: float = 1.0,
    ) -> Tensor:
        tokens, vocab = logits.shape
        result = logits.new_empty(tokens, dtype=torch.float32)
        block = min(max(next_power_of_2(vocab), 8), _BLOCK)
        _log_softmax_at_target[(tokens,)](
            logits,
            targets,
            result if weights is None else weights,
            result,
            logits.stride(0),
            float(temperature),
            1 / temperature,
            vocab,
            block,
            GRADIENT=weights is not None,
            CAP=cap,
            num_warps=min(max(block // 1024, 1), 16),
        )
        return result
