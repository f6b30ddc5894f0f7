"""Cross-entropy on a chunk of logits, which become their own gradient in place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.softcap import tanh
from engine.kernels.splits import next_power_of_2

# The twin needs the logits in fp32; this many at a time keeps that copy at 64 MiB.
_TWIN_ELEMENTS = 1 << 24
# So large that a multiprocessor holds one row at a time. Then the rows under way fit the cache for the second pass.
_BLOCK = 65536


@triton.jit
def _exp(x):
    """tl.exp takes three times the instructions, to guard denormals."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def _capped(logits, CAP: tl.constexpr):
    logits = logits.to(tl.float32)
    if CAP is not None:
        logits = CAP * tanh(logits / CAP)
    return logits


@triton.jit
def _slope(capped, CAP: tl.constexpr):
    return 1.0 if CAP is None else 1.0 - capped * capped / (CAP * CAP)


@triton.jit
def _log_softmax_at_target(
    logits_ptr, targets_ptr, weights_ptr, logprobs_ptr, stride,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, GRADIENT: tl.constexpr, CAP: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    row = logits_ptr + token * stride
    target = tl.load(targets_ptr + token)
    target_logit = _capped(tl.load(row + target), CAP)
    # Each thread has running sums of its own, so that no warp waits for another before its next load.
    lanes = tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
    peaks = tl.zeros((BLOCK // 8,), tl.float32) + target_logit
    totals = tl.zeros((BLOCK // 8,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        inside = start + lanes < VOCAB
        logits = tl.load(row + start + lanes, inside, float("-inf")).to(tl.float32)
        if CAP is not None:
            logits = tl.where(inside, _capped(logits, CAP), float("-inf"))
        new_peaks = tl.maximum(peaks, tl.max(logits, 1))
        totals = totals * _exp(peaks - new_peaks) + tl.sum(_exp(logits - new_peaks[:, None]), 1)
        peaks = new_peaks
    peak = tl.max(peaks)
    log_total = peak + tl.log(tl.sum(totals * _exp(peaks - peak)))
    tl.store(logprobs_ptr + token, target_logit - log_total)
    if GRADIENT:
        weight = tl.load(weights_ptr + token)
        # From the end, which is likeliest to be in the cache still.
        for done in range(0, VOCAB, BLOCK):
            columns = (VOCAB - 1) // BLOCK * BLOCK - done + tl.arange(0, BLOCK)
            logits = _capped(tl.load(row + columns, columns < VOCAB, 0.0), CAP)
            tl.store(row + columns, _exp(logits - log_total) * -weight * _slope(logits, CAP), columns < VOCAB)
        tl.debug_barrier()  # another thread has just written there
        tl.store(row + target, (1.0 - _exp(target_logit - log_total)) * weight * _slope(target_logit, CAP))


class TorchLoss:
    def logprobs(
        self, logits: Tensor, targets: Tensor, weights: Tensor | None = None, cap: float | None = None
    ) -> Tensor:
        """Each target's log-probability. With `weights`, `logits` becomes the gradient of sum(weights * that).

        With `cap`, the softmax is that of `cap * tanh(logits / cap)`.
        """
        result = logits.new_empty(len(logits), dtype=torch.float32)
        step = max(_TWIN_ELEMENTS // logits.shape[1], 1)
        for start in range(0, len(logits), step):
            rows = slice(start, start + step)
            capped = logits[rows] if cap is None else (logits[rows].float() / cap).tanh_().mul_(cap)
            everything, index = capped.log_softmax(1, dtype=torch.float32), targets[rows, None]
            picked = everything.gather(1, index)
            result[rows] = picked[:, 0]
            if weights is not None:
                gradient = everything.exp_().neg_().scatter_(1, index, 1 - picked.exp())
                if cap is not None:
                    gradient *= capped.div_(cap).square_().neg_().add_(1)
                logits[rows] = gradient.mul_(weights[rows, None])
        return result


class TritonLoss:
    def logprobs(
        self, logits: Tensor, targets: Tensor, weights: Tensor | None = None, cap: float | None = None
    ) -> Tensor:
        tokens, vocab = logits.shape
        result = logits.new_empty(tokens, dtype=torch.float32)
        block = min(max(next_power_of_2(vocab), 8), _BLOCK)
        _log_softmax_at_target[(tokens,)](
            logits, targets, result if weights is None else weights, result, logits.stride(0),
            vocab, block, weights is not None, cap, num_warps=min(max(block // 1024, 1), 16),
        )  # fmt: skip
        return result
