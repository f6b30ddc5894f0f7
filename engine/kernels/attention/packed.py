"""Causal attention over packed rows, by the fastest of torch's operators that is right for them.

q, k and v are `[tokens, heads, head_dim]`; k and v may have fewer heads. Results are differentiable.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from engine.hardware.profile import AttentionBackend, GpuProfile
from engine.kernels.attention.segments import ROW_PADDING, Segments, padded_tokens
from engine.kernels.launch import cdiv

# The method `add` of sinks.py, with a layer's sinks filled in.
AddSinks = Callable[[Tensor, Tensor], Tensor]

NO_DROPOUT = 0.0
_CAUSAL_FROM_TOP_LEFT = 1
# The memory-efficient operator's backward splits the keys among up to this many thread blocks, so many at a time.
_EFFICIENT_BLOCKS = 200
_EFFICIENT_KEYS = 64
# How many times longer than a large matmul each back end takes for a FLOP. Measured on an H100.
_SLOWDOWN = {"cudnn": 1.6, "flash": 2.5, "efficient": 5.0, "plain": 2.0}


def takes_flash(best: AttentionBackend, dtype: torch.dtype, head_dim: int) -> bool:
    """Flash attention's backward for heads of 193 to 224 needs more shared memory than consumer GPUs have."""
    fits = head_dim % 8 == 0 and (head_dim <= 192 or 224 < head_dim <= 256)
    return best in ("cudnn", "flash") and dtype != torch.float32 and fits


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: Segments,
    window: int | None,
    best: AttentionBackend,
    scale: float | None = None,
) -> Tensor:
    """A token sees itself and, within its segment, the `window - 1` tokens before it."""
    window = window_in_effect(window, segments)
    backend = backend_for(q, segments, window, best)
    if backend == "plain":
        return _row_by_row(q, k, v, segments, window, scale)
    if backend == "efficient":
        return MemoryEfficient.apply(q, k, v, segments, window, scale, None)
    if backend == "cudnn":
        return _cudnn(q, k, v, segments.longest, scale)
    return flash_forward(q, k, v, segments, window, scale)[0]


def window_in_effect(window: int | None, segments: Segments) -> int | None:
    return window if window is not None and window < segments.longest else None


def backend_for(q: Tensor, segments: Segments, window: int | None, best: AttentionBackend) -> AttentionBackend:
    head_dim = q.shape[2]
    if best == "plain" or q.is_cpu or head_dim % 8:
        return "plain"
    if not takes_flash(best, q.dtype, head_dim):
        return "efficient"
    if best == "cudnn" and segments.is_dense and window is None and (head_dim <= 128 or head_dim == 256):
        return "cudnn"
    return "flash"


def attention_flops(gpu: GpuProfile, q_width: int, tokens: int, row_length: float, window: int | None) -> float:
    """Of forward and backward, as the FLOPs that a large matmul would do in the same time."""
    if window is not None:
        # Without a window, a token sees half of its row on average.
        row_length = min(row_length, 2 * window)
    backend = gpu.attention if gpu.has_tensor_cores else "plain"
    return 7 * q_width * tokens * row_length * _SLOWDOWN[backend]


def kept_bytes(
    gpu: GpuProfile, dtype: torch.dtype, heads: int, head_dim: int, tokens: int, longest_row: int, window: int | None
) -> int:
    """What forward keeps for backward, beside q, k, v and its result."""
    logsumexp = 4 * tokens * heads
    if gpu.attention != "plain":
        return logsumexp
    each_rows_result = tokens * heads * head_dim * dtype.itemsize
    mask = tokens * longest_row * dtype.itemsize if window is not None and window < longest_row else 0
    return logsumexp + each_rows_result + mask


def backward_bytes(
    gpu: GpuProfile,
    dtype: torch.dtype,
    heads: int,
    kv_heads: int,
    head_dim: int,
    tokens: int,
    rows: int,
    longest_row: int,
) -> int:
    """What backward needs beside the gradients of q, k and v: an fp32 workspace, and k and v for each q head."""
    q_width = heads * head_dim
    repeated_kv = 2 * tokens * q_width * dtype.itemsize if kv_heads < heads else 0
    is_plain_in_16_bits = gpu.attention == "plain" and dtype != torch.float32
    if is_plain_in_16_bits or takes_flash(gpu.attention, dtype, head_dim):
        return repeated_kv + 4 * q_width * (tokens + ROW_PADDING * rows)
    padded = min(padded_tokens(tokens), rows * (longest_row + ROW_PADDING))
    # Without a kernel for it, as on a V100, the softmax's correction takes three fp32 copies of the output.
    copies = 3 if gpu.capability == (7, 0) else 1
    workspace = 4 * q_width * max(padded, copies * tokens)
    if head_dim > 128 and dtype != torch.float32:
        # The sums for dk and dv no longer fit the registers, so each thread block has those of its keys in memory.
        heads_in_call = heads * min(rows, padded // ROW_PADDING)
        blocks = min(max(heads_in_call, _EFFICIENT_BLOCKS), heads_in_call * cdiv(longest_row, _EFFICIENT_KEYS))
        workspace += 8 * blocks * _EFFICIENT_KEYS * head_dim
    # This operator repeats both k and v and their gradients.
    return 2 * repeated_kv + workspace


def flash_window(window: int | None) -> dict[str, int]:
    return {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}


def flash_forward(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, window: int | None, scale: float | None
) -> tuple[Tensor, ...]:
    """The output, and then what backward needs."""
    return torch.ops.aten._flash_attention_forward(
        q,
        k,
        v,
        segments.bounds,
        segments.bounds,
        segments.longest,
        segments.longest,
        NO_DROPOUT,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
        **flash_window(window),
    )


def _cudnn(q: Tensor, k: Tensor, v: Tensor, length: int, scale: float | None) -> Tensor:
    """Its packed form gives wrong gradients, hence the dense one.

    torch takes flash attention instead if it lacks cuDNN, or for heads of 256 unless on Hopper with a recent cuDNN.
    """
    q, k, v = (by_row(x, length) for x in (q, k, v))
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        out = scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    return out.transpose(1, 2).flatten(0, 1)


def by_row(heads: Tensor, length: int) -> Tensor:
    """Rows of one length, as `[rows, heads, length, head_dim]`."""
    return heads.unflatten(0, (-1, length)).transpose(1, 2)


def _row_by_row(q: Tensor, k: Tensor, v: Tensor, segments: Segments, window: int | None, scale: float | None) -> Tensor:
    rows = [by_kv_head(x, k.shape[1], q.shape[1]).split(list(segments.lengths), dim=2) for x in (q, k, v)]
    outputs = []
    for length, row_q, row_k, row_v in zip(segments.lengths, *rows, strict=True):
        mask = window_mask(length, window, q.device)
        out = scaled_dot_product_attention(row_q, row_k, row_v, mask, is_causal=mask is None, scale=scale)
        outputs.append(out.permute(2, 0, 1, 3))
    return torch.cat(outputs).flatten(1, 2)


def by_kv_head(heads: Tensor, kv_heads: int, q_heads: int) -> Tensor:
    """A view in which each k and v head is a batch of its own, seen by its group of q heads.

    With enable_gqa instead, older versions of torch would fall back to quadratic memory on the CPU.
    """
    return heads.unflatten(1, (kv_heads, -1)).expand(-1, -1, q_heads // kv_heads, -1).permute(1, 2, 0, 3)


def window_mask(length: int, window: int | None, device: torch.device) -> Tensor | None:
    """The keys that each query of a row sees, unless those are all the earlier ones."""
    if window is None or window >= length:
        return None
    return torch.ones(length, length, dtype=torch.bool, device=device).tril().triu(1 - window)


class MemoryEfficient(torch.autograd.Function):
    """The operator's own autograd formula forgets the window, so its backward is called here."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        segments: Segments,
        window: int | None,
        scale: float | None,
        add_sinks: AddSinks | None,
    ) -> Tensor:
        out = q.new_empty(q.shape)
        ctx.segments = segments
        ctx.options = {"window_size": window, "scale": scale}
        ctx.states = []
        for tokens, bounds, longest in segments.groups:
            out[None, tokens], logsumexp, seed, offset, *_ = torch.ops.aten._efficient_attention_forward(
                *_with_repeated_kv(q, k, v, tokens),
                None,  # no bias
                bounds,
                bounds,
                longest,
                longest,
                NO_DROPOUT,
                _CAUSAL_FROM_TOP_LEFT,
                compute_log_sumexp=True,
                **ctx.options,
            )
            if add_sinks:
                _add_sinks_to_padded(out[tokens], logsumexp, bounds, add_sinks)
            ctx.states.append((logsumexp, seed, offset))
        ctx.save_for_backward(q, k, v, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out = ctx.saved_tensors
        by_group = []
        for (tokens, bounds, longest), (logsumexp, seed, offset) in zip(ctx.segments.groups, ctx.states, strict=True):
            dq, dk, dv, _ = torch.ops.aten._efficient_attention_backward(
                grad[None, tokens].contiguous(),
                *_with_repeated_kv(q, k, v, tokens),
                None,  # no bias
                out[None, tokens],
                bounds,
                bounds,
                longest,
                longest,
                logsumexp,
                NO_DROPOUT,
                seed,
                offset,
                _CAUSAL_FROM_TOP_LEFT,
                bias_requires_grad=False,
                **ctx.options,
            )
            if k.shape != q.shape:
                dk, dv = (repeated.unflatten(2, (k.shape[1], -1)).sum(3) for repeated in (dk, dv))
            by_group.append((dq[0], dk[0], dv[0]))
        gradients = by_group[0] if len(by_group) == 1 else map(torch.cat, zip(*by_group, strict=True))
        return *gradients, None, None, None, None


def _add_sinks_to_padded(attended: Tensor, logsumexp: Tensor, bounds: Tensor, add_sinks: AddSinks) -> None:
    """In place. This operator's log-sum-exp is `[rows, heads, padded length]`, and its padding has to stay as it is."""
    tokens = torch.arange(len(attended), dtype=bounds.dtype, device=bounds.device)
    rows = torch.searchsorted(bounds[1:], tokens, right=True)
    positions = tokens - bounds[rows]
    by_head = logsumexp.transpose(0, 1)
    by_head[:, rows, positions] = add_sinks(attended, by_head[:, rows, positions].contiguous()[None])[0]


def _with_repeated_kv(q: Tensor, k: Tensor, v: Tensor, tokens: slice) -> tuple[Tensor, Tensor, Tensor]:
    """The operator wants a batch, and as many k and v heads as q has. The repeats are not kept for backward."""
    q, k, v = (x[None, tokens] for x in (q, k, v))
    group = q.shape[2] // k.shape[2]
    if group == 1:
        return q, k, v
    return q, k.repeat_interleave(group, dim=2), v.repeat_interleave(group, dim=2)
