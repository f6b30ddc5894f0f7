"""Attention with capped scores: cuBLAS's products around our softmax, a run of queries at a time.

Memory is linear in the tokens, since backward makes each run's scores again.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.kernels.attention import PackedRows
from engine.kernels.softcap import TorchSoftcap, TritonSoftcap

Softcap = TorchSoftcap | TritonSoftcap

_MOST_QUERIES, _SCORES = 1024, 1 << 25
_ALIGNMENT = 16  # of a run's ends, for cuBLAS's fast kernels


def run_shape(heads: int, reach: int) -> tuple[int, int]:
    """A run's queries and its most keys, if no query sees more than `reach` keys."""
    queries = min(max(_SCORES // (heads * reach) // _ALIGNMENT, 1) * _ALIGNMENT, _MOST_QUERIES)
    return queries, queries + reach + _ALIGNMENT


def attend_capped(
    q: Tensor, k: Tensor, v: Tensor, rows: PackedRows, window: int | None, scale: float, cap: float, kernel: Softcap
) -> Tensor:
    """As `attend`."""
    firsts = np.repeat([0, *accumulate(rows.lengths[:-1])], rows.lengths)
    if window is not None:
        firsts = np.maximum(firsts, np.arange(len(q)) - window + 1)
    size, _ = run_shape(q.shape[1], min(max(rows.lengths), window or len(q)))
    starts = range(0, len(q), size)
    first_keys = firsts[::size] // _ALIGNMENT * _ALIGNMENT
    within = torch.from_numpy((firsts - first_keys.repeat(size)[: len(q)]).astype(np.int32))
    runs = [
        (slice(start, start + size), slice(first, start + size))
        for start, first in zip(starts, first_keys.tolist(), strict=True)
    ]
    return _Capped.apply(q, k, v, runs, within.to(q.device, non_blocking=True), scale, cap, kernel)


class _Capped(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, runs: list, firsts: Tensor, scale: float, cap: float, kernel: Softcap
    ) -> Tensor:
        out = q.new_empty(q.shape)
        for queries, keys, _, scores in _scores(q, k, runs, scale):
            kernel.softmax(scores.view(q.shape[1], -1, scores.shape[2]), firsts[queries], cap)
            out[queries] = _by_token(scores @ v[keys].transpose(0, 1), q.shape[1])
        ctx.save_for_backward(q, k, v, firsts)
        ctx.rest = runs, scale, cap, kernel
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, firsts), (runs, scale, cap, kernel) = ctx.saved_tensors, ctx.rest
        dq, dk, dv = q.new_empty(q.shape), *(x.new_zeros(x.shape, dtype=torch.float32) for x in (k, v))
        for queries, keys, its_q, scores in _scores(q, k, runs, scale):
            d_out, shape = _by_group(grad[queries], k.shape[1]), (q.shape[1], -1, scores.shape[2])
            d_scores = d_out @ v[keys].permute(1, 2, 0)
            kernel.softmax(scores.view(shape), firsts[queries], cap, d_scores.view(shape))
            dv[keys] += (scores.mT @ d_out).transpose(0, 1)
            dk[keys] += _scaled_product(d_scores.mT, its_q, scale).transpose(0, 1)
            dq[queries] = _by_token(_scaled_product(d_scores, k[keys].transpose(0, 1), scale), q.shape[1])
        return dq, dk.to(k.dtype), dv.to(v.dtype), None, None, None, None, None


def _scores(q: Tensor, k: Tensor, runs: list, scale: float) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
    for queries, keys in runs:
        its_q = _by_group(q[queries], k.shape[1])
        yield queries, keys, its_q, _scaled_product(its_q, k[keys].permute(1, 2, 0), scale)


def _scaled_product(a: Tensor, b: Tensor, scale: float) -> Tensor:
    """Scaled before it is rounded, which fp16 might not survive otherwise."""
    return a.new_empty(*a.shape[:2], b.shape[2]).baddbmm_(a, b, beta=0, alpha=scale)


def _by_group(heads: Tensor, groups: int) -> Tensor:
    """`[tokens, heads, d]` as one matrix for each k and v head."""
    return heads.transpose(0, 1).reshape(groups, -1, heads.shape[2])


def _by_token(grouped: Tensor, heads: int) -> Tensor:
    return grouped.view(heads, -1, grouped.shape[2]).transpose(0, 1)
