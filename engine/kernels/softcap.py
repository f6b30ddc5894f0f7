"""The softmax of attention scores that are first capped by `cap * tanh(score / cap)`, which torch's operators lack.

Scores are contiguous `[..., queries, keys]`. Query i sees the keys from `first_keys[i]` up to its own position. The
last query is at the position of the last key.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit
def tanh(x):
    return 2.0 * tl.sigmoid(2.0 * x) - 1.0


@triton.jit(do_not_specialize=["queries"], do_not_specialize_on_alignment=["first_keys_ptr"])
def _capped_softmax(
    scores_ptr, grad_ptr, first_keys_ptr, queries, keys, cap, BLOCK: tl.constexpr, BACKWARD: tl.constexpr
):
    """One query's row. The first pass finds its maximum and sums (an online softmax), and the second writes."""
    row = tl.program_id(0).to(tl.int64)
    first = tl.load(first_keys_ptr + row % queries)
    last = keys - queries + row % queries
    scores_ptrs = scores_ptr + row * keys
    grad_ptrs = grad_ptr + row * keys
    peak = -cap
    total = 0.0
    weighted_grad_sum = 0.0
    for start in range(0, keys, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        visible = (columns >= first) & (columns <= last)
        scores = tl.load(scores_ptrs + columns, columns < keys, 0.0).to(tl.float32)
        capped = tl.where(visible, cap * tanh(scores / cap), float("-inf"))
        new_peak = tl.maximum(peak, tl.max(capped))
        weights = tl.exp(capped - new_peak)
        rescale = tl.exp(peak - new_peak)
        total = total * rescale + tl.sum(weights)
        if BACKWARD:
            grad = tl.load(grad_ptrs + columns, columns < keys, 0.0).to(tl.float32)
            weighted_grad_sum = weighted_grad_sum * rescale + tl.sum(tl.where(visible, weights * grad, 0.0))
        peak = new_peak
    for start in range(0, keys, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        visible = (columns >= first) & (columns <= last)
        tanh_scores = tanh(tl.load(scores_ptrs + columns, columns < keys, 0.0).to(tl.float32) / cap)
        weights = tl.exp(tl.where(visible, cap * tanh_scores - peak, float("-inf"))) / total
        tl.store(scores_ptrs + columns, weights, columns < keys)
        if BACKWARD:
            grad = tl.load(grad_ptrs + columns, columns < keys, 0.0).to(tl.float32)
            grad = weights * (grad - weighted_grad_sum / total) * (1.0 - tanh_scores * tanh_scores)
            tl.store(grad_ptrs + columns, tl.where(visible, grad, 0.0), columns < keys)


class TorchSoftcap:
    def softmax(self, scores: Tensor, first_keys: Tensor, cap: float, grad: Tensor | None = None) -> None:
        """Overwrite `scores` with the attention weights, and `grad`, the weights' gradient, with that of the scores."""
        queries, keys = scores.shape[-2:]
        columns = torch.arange(keys, device=scores.device)
        hidden = (columns < first_keys[:, None]) | (columns > columns[keys - queries :, None])
        tanh_scores = (scores.float() / cap).tanh_()
        weights = (tanh_scores * cap).masked_fill_(hidden, -torch.inf).softmax(-1)
        scores.copy_(weights)
        if grad is not None:
            weighted = weights * grad.masked_fill_(hidden, 0)
            weighted -= weights.mul_(weighted.sum(-1, keepdim=True))
            grad.copy_(weighted.mul_(tanh_scores.square_().neg_().add_(1)))


class TritonSoftcap:
    def softmax(self, scores: Tensor, first_keys: Tensor, cap: float, grad: Tensor | None = None) -> None:
        queries, keys = scores.shape[-2:]
        _capped_softmax[(scores.numel() // keys,)](
            scores, scores if grad is None else grad, first_keys, queries, keys, float(cap), _BLOCK, grad is not None
        )
