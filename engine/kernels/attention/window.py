"""Attention with sinks within a short window. Flash attention's tiles are so large that most of their work is masked.

In these kernels a row is one head of one token, and a tile of rows has all the q heads that share a k and v head. So it
spans only a few tokens, which see nearly the same keys. The segments are read from the positions, on the device, so a
CUDA graph can record it. Scores and the log-sum-exp are to base 2.

Beyond the last token the kernels read that token again, and give it no weight.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.hardware.profile import AttentionBackend
from engine.kernels.attention.heads import Heads
from engine.kernels.attention.segments import Segments
from engine.kernels.attention.sinks import TorchAttentionSinks
from engine.kernels.attention.with_sinks import attend_with_sinks
from engine.kernels.launch import cdiv

_HEAD_DIM = 64  # which the tiles are chosen for, and the self-test checks
_LONGEST_WINDOW = 256
_ROWS_MULTIPLE = tl.constexpr(128)  # every tile's ROWS divides it
_LOG2_E = tl.constexpr(1.4426950408889634)

_FORWARD_TILE = {"ROWS": 128, "KEYS": 32, "num_warps": 4, "num_stages": 3}
_DQ_TILE = {"ROWS": 64, "KEYS": 32, "num_warps": 4, "num_stages": 3}
_DKV_TILE = {"ROWS": 64, "KEYS": 64, "num_warps": 4, "num_stages": 2}


@triton.jit
def _head_offsets(token, head, stride, DIM: tl.constexpr):
    return (token.to(tl.int64) * stride + head * DIM)[:, None] + tl.arange(0, DIM)[None, :]


@triton.jit
def _token_and_head(rows, kv_head, tokens, GROUP: tl.constexpr):
    return tl.minimum(rows // GROUP, tokens - 1), kv_head * GROUP + rows % GROUP


@triton.jit
def _first_key(token, positions_ptr, WINDOW: tl.constexpr):
    return token - tl.minimum(tl.load(positions_ptr + token).to(tl.int32), WINDOW - 1)


@triton.jit
def _row_offsets(rows, kv_head, tokens, GROUP: tl.constexpr):
    """In a tensor with one value for each row, `[KV_HEADS, padded rows]`."""
    return kv_head * tl.cdiv(tokens * GROUP, _ROWS_MULTIPLE) * _ROWS_MULTIPLE + rows


@triton.jit(do_not_specialize=["tokens"])
def _window_forward(
    q_ptr,
    k_ptr,
    v_ptr,
    positions_ptr,
    sinks_ptr,
    out_ptr,
    logsumexp_ptr,
    q_stride,
    k_stride,
    v_stride,
    tokens,
    scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):
    """An online softmax that starts with the sink."""
    kv_head = tl.program_id(0) % KV_HEADS
    first_row = tl.program_id(0) // KV_HEADS * ROWS
    rows = first_row + tl.arange(0, ROWS)
    token, head = _token_and_head(rows, kv_head, tokens, GROUP)
    first_key = _first_key(token, positions_ptr, WINDOW)
    q = tl.load(q_ptr + _head_offsets(token, head, q_stride, DIM))
    peak = tl.load(sinks_ptr + head) * _LOG2_E
    total = tl.full((ROWS,), 1.0, tl.float32)
    out = tl.zeros((ROWS, DIM), tl.float32)
    for start in range(tl.maximum(first_row // GROUP - (WINDOW - 1), 0), (first_row + ROWS - 1) // GROUP + 1, KEYS):
        keys = start + tl.arange(0, KEYS)
        k = tl.load(k_ptr + _head_offsets(tl.minimum(keys, tokens - 1), kv_head, k_stride, DIM))
        v = tl.load(v_ptr + _head_offsets(tl.minimum(keys, tokens - 1), kv_head, v_stride, DIM))
        visible = (keys[None, :] >= first_key[:, None]) & (keys[None, :] <= token[:, None])
        scores = tl.where(visible, tl.dot(q, tl.trans(k), input_precision="ieee") * (scale * _LOG2_E), float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        correction = tl.exp2(peak - new_peak)
        total = total * correction + tl.sum(weights, 1)
        out = tl.dot(weights.to(v.dtype), v, out * correction[:, None], input_precision="ieee")
        peak = new_peak
    is_row = rows < tokens * GROUP
    out_ptrs = out_ptr + _head_offsets(token, head, KV_HEADS * GROUP * DIM, DIM)
    tl.store(out_ptrs, out * (1.0 / total)[:, None], is_row[:, None])
    tl.store(logsumexp_ptr + _row_offsets(rows, kv_head, tokens, GROUP), peak + tl.log2(total))


@triton.jit(do_not_specialize=["tokens"])
def _window_dq(
    q_ptr,
    k_ptr,
    v_ptr,
    positions_ptr,
    out_ptr,
    logsumexp_ptr,
    grad_ptr,
    grad_dot_out_ptr,
    dq_ptr,
    q_stride,
    k_stride,
    v_stride,
    tokens,
    scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):
    """It also writes `grad_dot_out`, the term that the softmax's backward subtracts."""
    kv_head = tl.program_id(0) % KV_HEADS
    first_row = tl.program_id(0) // KV_HEADS * ROWS
    rows = first_row + tl.arange(0, ROWS)
    token, head = _token_and_head(rows, kv_head, tokens, GROUP)
    first_key = _first_key(token, positions_ptr, WINDOW)
    offsets = _head_offsets(token, head, KV_HEADS * GROUP * DIM, DIM)
    q = tl.load(q_ptr + _head_offsets(token, head, q_stride, DIM))
    grad = tl.load(grad_ptr + offsets)
    grad_dot_out = tl.sum(grad.to(tl.float32) * tl.load(out_ptr + offsets).to(tl.float32), 1)
    logsumexp = tl.load(logsumexp_ptr + _row_offsets(rows, kv_head, tokens, GROUP))
    dq = tl.zeros((ROWS, DIM), tl.float32)
    for start in range(tl.maximum(first_row // GROUP - (WINDOW - 1), 0), (first_row + ROWS - 1) // GROUP + 1, KEYS):
        keys = start + tl.arange(0, KEYS)
        k = tl.load(k_ptr + _head_offsets(tl.minimum(keys, tokens - 1), kv_head, k_stride, DIM))
        v = tl.load(v_ptr + _head_offsets(tl.minimum(keys, tokens - 1), kv_head, v_stride, DIM))
        visible = (keys[None, :] >= first_key[:, None]) & (keys[None, :] <= token[:, None])
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (scale * _LOG2_E)
        weights = tl.exp2(tl.where(visible, scores - logsumexp[:, None], float("-inf")))
        d_scores = weights * (tl.dot(grad, tl.trans(v), input_precision="ieee") - grad_dot_out[:, None])
        dq = tl.dot(d_scores.to(k.dtype), k, dq, input_precision="ieee")
    is_row = rows < tokens * GROUP
    tl.store(dq_ptr + offsets, dq * scale, is_row[:, None])
    tl.store(grad_dot_out_ptr + _row_offsets(rows, kv_head, tokens, GROUP), grad_dot_out)


@triton.jit(do_not_specialize=["tokens"])
def _window_dkv(
    q_ptr,
    k_ptr,
    v_ptr,
    positions_ptr,
    logsumexp_ptr,
    grad_ptr,
    grad_dot_out_ptr,
    dk_ptr,
    dv_ptr,
    q_stride,
    k_stride,
    v_stride,
    tokens,
    scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Its scores are `[KEYS, ROWS]`. ROWS divides KEYS times GROUP, so its tiles of rows are aligned."""
    kv_head = tl.program_id(0) % KV_HEADS
    start = tl.program_id(0) // KV_HEADS * KEYS
    keys = start + tl.arange(0, KEYS)
    k = tl.load(k_ptr + _head_offsets(tl.minimum(keys, tokens - 1), kv_head, k_stride, DIM))
    v = tl.load(v_ptr + _head_offsets(tl.minimum(keys, tokens - 1), kv_head, v_stride, DIM))
    # The first query that no longer sees each key.
    query_end = tl.minimum(keys + WINDOW, tokens)
    for first_query in range(start, start + KEYS + WINDOW - 1, KEYS):
        later = tl.minimum(first_query + tl.arange(0, KEYS), tokens - 1)
        is_beyond = _first_key(later, positions_ptr, WINDOW)[None, :] > keys[:, None]
        query_end = tl.minimum(query_end, tl.min(tl.where(is_beyond, later[None, :], tokens), 1))
    dk = tl.zeros((KEYS, DIM), tl.float32)
    dv = tl.zeros((KEYS, DIM), tl.float32)
    for first_row in range(start * GROUP, tl.minimum(start + KEYS + WINDOW - 1, tokens) * GROUP, ROWS):
        rows = first_row + tl.arange(0, ROWS)
        token, head = _token_and_head(rows, kv_head, tokens, GROUP)
        query = rows // GROUP
        q = tl.load(q_ptr + _head_offsets(token, head, q_stride, DIM))
        grad = tl.load(grad_ptr + _head_offsets(token, head, KV_HEADS * GROUP * DIM, DIM))
        logsumexp = tl.load(logsumexp_ptr + _row_offsets(rows, kv_head, tokens, GROUP))
        grad_dot_out = tl.load(grad_dot_out_ptr + _row_offsets(rows, kv_head, tokens, GROUP))
        visible = (query[None, :] >= keys[:, None]) & (query[None, :] < query_end[:, None])
        scores = tl.dot(k, tl.trans(q), input_precision="ieee") * (scale * _LOG2_E)
        weights = tl.exp2(tl.where(visible, scores - logsumexp[None, :], float("-inf")))
        dv = tl.dot(weights.to(v.dtype), grad, dv, input_precision="ieee")
        d_scores = weights * (tl.dot(v, tl.trans(grad), input_precision="ieee") - grad_dot_out[None, :])
        dk = tl.dot(d_scores.to(q.dtype), q, dk, input_precision="ieee")
    offsets = _head_offsets(keys, kv_head, KV_HEADS * DIM, DIM)
    tl.store(dk_ptr + offsets, dk * scale, (keys < tokens)[:, None])
    tl.store(dv_ptr + offsets, dv, (keys < tokens)[:, None])


def is_short_window(head_dim: int, window: int | None) -> bool:
    return head_dim == _HEAD_DIM and window is not None and window <= _LONGEST_WINDOW


def window_bytes(tokens: int, heads: int, kv_heads: int) -> int:
    """Of the log-sum-exp that forward keeps. Backward needs as much again beside the gradients of q, k and v."""
    return 4 * _padded_rows(tokens, heads, kv_heads)


def _padded_rows(tokens: int, heads: int, kv_heads: int) -> int:
    return kv_heads * cdiv(tokens * heads // kv_heads, _ROWS_MULTIPLE.value) * _ROWS_MULTIPLE.value


class Window(NamedTuple):
    length: int  # a token sees itself and, within its segment, one less than this many before it
    scale: float
    sinks: Tensor  # `[heads]`, fp32


class TorchWindowAttention:
    def __init__(self, best: AttentionBackend) -> None:
        self.best = best

    def attend(self, heads: Heads, segments: Segments, positions: Tensor, window: Window) -> Tensor:
        """As `attend_with_sinks`. Each token's heads are contiguous, and `positions` count from its segment's start."""
        add_sinks = partial(TorchAttentionSinks().add, sinks=window.sinks)
        return attend_with_sinks(*heads, segments, window.length, self.best, window.scale, add_sinks)


class TritonWindowAttention:
    def attend(self, heads: Heads, segments: Segments, positions: Tensor, window: Window) -> Tensor:
        return _Windowed.apply(*heads, positions, window)


class _Windowed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, positions: Tensor, window: Window) -> Tensor:
        tokens, heads, head_dim = q.shape
        kv_heads = k.shape[1]
        strides = (q.stride(0), k.stride(0), v.stride(0))
        ctx.sizes = (*strides, tokens, float(window.scale), kv_heads, heads // kv_heads, head_dim, window.length)
        out = q.new_empty(q.shape)
        logsumexp = q.new_empty(_padded_rows(tokens, heads, kv_heads), dtype=torch.float32)
        grid = _query_grid(q, k, _FORWARD_TILE)
        _window_forward[grid](q, k, v, positions, window.sinks, out, logsumexp, *ctx.sizes, **_FORWARD_TILE)
        ctx.save_for_backward(q, k, v, positions, out, logsumexp)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, positions, out, logsumexp = ctx.saved_tensors
        grad = grad.contiguous()
        dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
        grad_dot_out = torch.empty_like(logsumexp)
        grid = _query_grid(q, k, _DQ_TILE)
        _window_dq[grid](q, k, v, positions, out, logsumexp, grad, grad_dot_out, dq, *ctx.sizes, **_DQ_TILE)
        grid = (k.shape[1] * cdiv(len(k), _DKV_TILE["KEYS"]),)
        _window_dkv[grid](q, k, v, positions, logsumexp, grad, grad_dot_out, dk, dv, *ctx.sizes, **_DKV_TILE)
        return dq, dk, dv, None, None


def _query_grid(q: Tensor, k: Tensor, tile: dict[str, int]) -> tuple[int]:
    """It covers the padding too, so that no kernel reads a value that was never written."""
    return (_padded_rows(len(q), q.shape[1], k.shape[1]) // tile["ROWS"],)
