"""Attention with soft-capped scores: cuBLAS's matmuls around our softmax, a chunk of queries at a time.

Memory is linear in the tokens, since backward computes each chunk's scores again.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.kernels.attention.segments import Segments
from engine.kernels.softcap import TorchSoftcap, TritonSoftcap

Softcap = TorchSoftcap | TritonSoftcap
Chunk = tuple[slice, slice]  # its queries, and the keys that they may see

_MOST_QUERIES = 1024
_MOST_SCORES = 1 << 25
_ALIGNMENT = 16  # of a chunk's ends, for cuBLAS's fast kernels


def attend_capped(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, window: int | None, scale: float, cap: float, kernel: Softcap
) -> Tensor:
    """As `attend`, with each score replaced by `cap * tanh(score / cap)`."""
    # For each query, the first key that it sees.
    first_keys = np.repeat([0, *accumulate(segments.lengths[:-1])], segments.lengths)
    if window is not None:
        first_keys = np.maximum(first_keys, np.arange(len(q)) - window + 1)
    size = _queries_in_chunk(q.shape[1], min(segments.longest, window or len(q)))
    key_starts = first_keys[::size] // _ALIGNMENT * _ALIGNMENT
    chunks = [
        (slice(start, start + size), slice(key_start, start + size))
        for start, key_start in zip(range(0, len(q), size), key_starts.tolist(), strict=True)
    ]
    within_chunk = torch.from_numpy((first_keys - key_starts.repeat(size)[: len(q)]).astype(np.int32))
    return _Capped.apply(q, k, v, chunks, within_chunk.to(q.device, non_blocking=True), scale, cap, kernel)


def capped_backward_bytes(
    dtype: torch.dtype, heads: int, kv_width: int, tokens: int, longest_row: int, in_triton: bool
) -> int:
    """What backward needs beside the gradients of q, k and v: fp32 sums for k and v, and the scores."""
    queries = _queries_in_chunk(heads, longest_row)
    keys = queries + longest_row + _ALIGNMENT
    # Two chunks' scores and their gradients overlap, and the PyTorch fallback adds three fp32 copies.
    bytes_per_score = 4 * dtype.itemsize + (0 if in_triton else 12)
    return 8 * kv_width * tokens + heads * min(queries, tokens) * min(keys, tokens) * bytes_per_score


def _queries_in_chunk(heads: int, most_keys_seen: int) -> int:
    fitting = _MOST_SCORES // (heads * most_keys_seen)
    return min(max(fitting // _ALIGNMENT, 1) * _ALIGNMENT, _MOST_QUERIES)


class _Capped(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        chunks: list[Chunk],
        first_keys: Tensor,
        scale: float,
        cap: float,
        kernel: Softcap,
    ) -> Tensor:
        out = q.new_empty(q.shape)
        for queries, keys, _, scores in _scores(q, k, chunks, scale):
            kernel.softmax(scores.view(q.shape[1], -1, scores.shape[2]), first_keys[queries], cap)
            out[queries] = _by_token(scores @ v[keys].transpose(0, 1), q.shape[1])
        ctx.save_for_backward(q, k, v, first_keys)
        ctx.options = (chunks, scale, cap, kernel)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, first_keys = ctx.saved_tensors
        chunks, scale, cap, kernel = ctx.options
        dq = q.new_empty(q.shape)
        dk = k.new_zeros(k.shape, dtype=torch.float32)
        dv = v.new_zeros(v.shape, dtype=torch.float32)
        for queries, keys, chunk_q, scores in _scores(q, k, chunks, scale):
            d_out = _by_kv_head(grad[queries], k.shape[1])
            d_scores = d_out @ v[keys].permute(1, 2, 0)
            by_head = (q.shape[1], -1, scores.shape[2])
            kernel.softmax(scores.view(by_head), first_keys[queries], cap, d_scores.view(by_head))
            dv[keys] += (scores.mT @ d_out).transpose(0, 1)
            dk[keys] += _scaled_matmul(d_scores.mT, chunk_q, scale).transpose(0, 1)
            dq[queries] = _by_token(_scaled_matmul(d_scores, k[keys].transpose(0, 1), scale), q.shape[1])
        return dq, dk.to(k.dtype), dv.to(v.dtype), None, None, None, None, None


def _scores(q: Tensor, k: Tensor, chunks: list[Chunk], scale: float) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
    for queries, keys in chunks:
        chunk_q = _by_kv_head(q[queries], k.shape[1])
        yield queries, keys, chunk_q, _scaled_matmul(chunk_q, k[keys].permute(1, 2, 0), scale)


def _scaled_matmul(a: Tensor, b: Tensor, scale: float) -> Tensor:
    """Scaled before it is rounded, or it might overflow fp16."""
    return a.new_empty(*a.shape[:2], b.shape[2]).baddbmm_(a, b, beta=0, alpha=scale)


def _by_kv_head(heads: Tensor, kv_heads: int) -> Tensor:
    """`[tokens, heads, head_dim]` as one matrix for each k and v head."""
    return heads.transpose(0, 1).reshape(kv_heads, -1, heads.shape[2])


def _by_token(grouped: Tensor, heads: int) -> Tensor:
    return grouped.view(heads, -1, grouped.shape[2]).transpose(0, 1)
