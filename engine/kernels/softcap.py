"""The softmax of attention scores that are first capped by `cap * tanh(score / cap)`, which torch's operators lack.

Scores are contiguous `[..., queries, keys]`. Query i sees the keys from `firsts[i]` up to itself, and the last query is
the last key.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit
def tanh(x):
    return 2.0 * tl.sigmoid(2.0 * x) - 1.0


@triton.jit(do_not_specialize=["queries"], do_not_specialize_on_alignment=["firsts_ptr"])
def _capped_softmax(scores_ptr, grad_ptr, firsts_ptr, queries, keys, cap, BLOCK: tl.constexpr, BACKWARD: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    first, last = tl.load(firsts_ptr + row % queries), keys - queries + row % queries
    scores_at, grad_at = scores_ptr + row * keys, grad_ptr + row * keys
    peak = -cap
    total = 0.0
    along = 0.0
    for start in range(0, keys, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        seen = (columns >= first) & (columns <= last)
        scores = tl.load(scores_at + columns, columns < keys, 0.0).to(tl.float32)
        capped = tl.where(seen, cap * tanh(scores / cap), float("-inf"))
        new_peak = tl.maximum(peak, tl.max(capped))
        weights, fade = tl.exp(capped - new_peak), tl.exp(peak - new_peak)
        total = total * fade + tl.sum(weights)
        if BACKWARD:
            grad = tl.load(grad_at + columns, columns < keys, 0.0).to(tl.float32)
            along = along * fade + tl.sum(tl.where(seen, weights * grad, 0.0))
        peak = new_peak
    for start in range(0, keys, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        seen = (columns >= first) & (columns <= last)
        squeezed = tanh(tl.load(scores_at + columns, columns < keys, 0.0).to(tl.float32) / cap)
        weights = tl.exp(tl.where(seen, cap * squeezed - peak, float("-inf"))) / total
        tl.store(scores_at + columns, weights, columns < keys)
        if BACKWARD:
            grad = tl.load(grad_at + columns, columns < keys, 0.0).to(tl.float32)
            grad = weights * (grad - along / total) * (1.0 - squeezed * squeezed)
            tl.store(grad_at + columns, tl.where(seen, grad, 0.0), columns < keys)


class TorchSoftcap:
    def softmax(self, scores: Tensor, firsts: Tensor, cap: float, grad: Tensor | None = None) -> None:
        """`scores` become the weights. `grad`, the weights' gradient, becomes that of the scores."""
        queries, keys = scores.shape[-2:]
        columns = torch.arange(keys, device=scores.device)
        unseen = (columns < firsts[:, None]) | (columns > columns[keys - queries :, None])
        squeezed = (scores.float() / cap).tanh_()
        weights = (squeezed * cap).masked_fill_(unseen, -torch.inf).softmax(-1)
        scores.copy_(weights)
        if grad is not None:
            weighted = weights * grad.masked_fill_(unseen, 0)
            weighted -= weights.mul_(weighted.sum(-1, keepdim=True))
            grad.copy_(weighted.mul_(squeezed.square_().neg_().add_(1)))


class TritonSoftcap:
    def softmax(self, scores: Tensor, firsts: Tensor, cap: float, grad: Tensor | None = None) -> None:
        queries, keys = scores.shape[-2:]
        _capped_softmax[(scores.numel() // keys,)](
            scores, scores if grad is None else grad, firsts, queries, keys, float(cap), _BLOCK, grad is not None
        )
