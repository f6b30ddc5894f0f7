"""packed.py's operators with attention sinks. Each one's backward is called by hand, with what sinks.py has changed."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention

from engine.hardware.profile import AttentionBackend
from engine.kernels.attention.packed import (
    NO_DROPOUT,
    AddSinks,
    MemoryEfficient,
    backend_for,
    by_kv_head,
    by_row,
    flash_forward,
    flash_window,
    window_in_effect,
    window_mask,
)
from engine.kernels.attention.segments import Segments


def attend_with_sinks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: Segments,
    window: int | None,
    best: AttentionBackend,
    scale: float,
    add_sinks: AddSinks,
) -> Tensor:
    """As `attend`, for heads whose size is a multiple of 8. The sinks are frozen, and get no gradient."""
    window = window_in_effect(window, segments)
    backend = backend_for(q, segments, window, best)
    if backend == "cudnn" and _has_cudnn(q, k, v, segments.longest):
        return _Cudnn.apply(q, k, v, segments.longest, scale, add_sinks)
    if backend in ("cudnn", "flash"):
        return _Flash.apply(q, k, v, segments, window, scale, add_sinks)
    if q.is_cpu:
        return _RowByRow.apply(q, k, v, segments, window, scale, add_sinks)
    return MemoryEfficient.apply(q, k, v, segments, window, scale, add_sinks)


def _has_cudnn(q: Tensor, k: Tensor, v: Tensor, length: int) -> bool:
    mask = None
    is_causal = True
    enable_gqa = True
    q, k, v = (by_row(x, length) for x in (q, k, v))
    return can_use_cudnn_attention(SDPAParams(q, k, v, mask, NO_DROPOUT, is_causal, enable_gqa))


def _packed(rows: Tensor) -> Tensor:
    """The inverse of `by_row`."""
    return rows.transpose(1, 2).flatten(0, 1)


class _Cudnn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, length: int, scale: float, add_sinks: AddSinks) -> Tensor:
        rows, logsumexp, *bounds_and_lengths, seed, offset, _ = torch.ops.aten._scaled_dot_product_cudnn_attention(
            *(by_row(x, length) for x in (q, k, v)),
            None,  # no bias
            compute_log_sumexp=True,
            is_causal=True,
            scale=scale,
        )
        out = _packed(rows).contiguous()
        # Newer versions of torch give the log-sum-exp a last axis of one.
        widened = add_sinks(out, logsumexp.view(rows.shape[:3])).view(logsumexp.shape)
        ctx.save_for_backward(q, k, v, out)
        ctx.state = (widened, seed, offset, None, *bounds_and_lengths)  # None is the bias
        ctx.length = length
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
            *(by_row(x, ctx.length) for x in (grad.contiguous(), *ctx.saved_tensors)),
            *ctx.state,
            NO_DROPOUT,
            is_causal=True,
            scale=ctx.scale,
        )
        return *map(_packed, gradients), None, None, None


class _Flash(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        segments: Segments,
        window: int | None,
        scale: float,
        add_sinks: AddSinks,
    ) -> Tensor:
        out, logsumexp, *ctx.random_state, _ = flash_forward(q, k, v, segments, window, scale)
        out = out.contiguous()
        ctx.logsumexp = add_sinks(out, logsumexp[None])[0]  # for packed rows it is `[heads, tokens]`
        ctx.save_for_backward(q, k, v, out)
        ctx.segments = segments
        ctx.options = {"scale": scale, **flash_window(window)}
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        segments = ctx.segments
        is_causal = True
        gradients = torch.ops.aten._flash_attention_backward(
            grad,
            *ctx.saved_tensors,
            ctx.logsumexp,
            segments.bounds,
            segments.bounds,
            segments.longest,
            segments.longest,
            NO_DROPOUT,
            is_causal,
            *ctx.random_state,
            **ctx.options,
        )
        return *gradients, None, None, None, None


class _RowByRow(torch.autograd.Function):
    """On the CPU."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        segments: Segments,
        window: int | None,
        scale: float,
        add_sinks: AddSinks,
    ) -> Tensor:
        out = q.new_empty(q.shape)
        ctx.logsumexps = []
        for tokens, options in _rows(segments, window, scale, q.dtype):
            heads = (by_kv_head(x[tokens], k.shape[1], q.shape[1]) for x in (q, k, v))
            row, logsumexp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*heads, **options)
            out[tokens] = row.flatten(0, 1).transpose(0, 1)
            widened = add_sinks(out[tokens], logsumexp.flatten(0, 1).contiguous()[None])
            ctx.logsumexps.append(logsumexp.copy_(widened.view(logsumexp.shape)))
        ctx.save_for_backward(q, k, v, out)
        ctx.rows = (segments, window, scale, q.dtype)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out = ctx.saved_tensors
        dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
        for (tokens, options), logsumexp in zip(_rows(*ctx.rows), ctx.logsumexps, strict=True):
            heads = (by_kv_head(x[tokens], k.shape[1], q.shape[1]) for x in (grad, q, k, v, out))
            row_dq, row_dk, row_dv = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *heads, logsumexp, **options
            )
            dq[tokens] = row_dq.flatten(0, 1).transpose(0, 1)
            dk[tokens] = row_dk.sum(1).transpose(0, 1)
            dv[tokens] = row_dv.sum(1).transpose(0, 1)
        return dq, dk, dv, None, None, None, None


def _rows(
    segments: Segments, window: int | None, scale: float, dtype: torch.dtype
) -> Iterator[tuple[slice, dict[str, Any]]]:
    """Each row's tokens, and the options of the CPU's operator for it."""
    for start, end in pairwise([0, *accumulate(segments.lengths)]):
        visible = window_mask(end - start, window, torch.device("cpu"))
        mask = None if visible is None else visible.to(dtype).log_()  # it is added to the scores
        yield slice(start, end), {"dropout_p": NO_DROPOUT, "is_causal": mask is None, "attn_mask": mask, "scale": scale}
