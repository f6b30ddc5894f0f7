"""Causal attention over packed rows, by the fastest of torch's operators that is right for them.

q, k and v are `[tokens, heads, head_dim]`; k and v may have fewer heads. Results are differentiable.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from engine.hardware.profile import AttentionBackend

_CUDNN_LENGTH_MULTIPLE = 256
_CAUSAL_FROM_TOP_LEFT = 1
# In the memory-efficient operator's workspace, a row takes up to this many tokens more than the longest one has.
_ROW_PADDING = 128
_FEWEST_PADDED_TOKENS = 8192


def padded_tokens(tokens: int) -> int:
    """The most tokens that the memory-efficient operator's workspace is made for."""
    return max(tokens + _ROW_PADDING, _FEWEST_PADDED_TOKENS)


@dataclass(frozen=True)
class PackedRows:
    lengths: Sequence[int]
    bounds: Tensor  # int32, on the device: where each row starts, and where the last one ends
    longest: int  # no row is longer
    is_dense: bool  # whether cuDNN may have them

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device, full_length: int | None = None) -> "PackedRows":
        """cuDNN builds a kernel for each new shape, so it gets only the one length that recurs: that of full rows."""
        bounds, longest = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), max(lengths)
        is_dense = min(lengths) == longest == (full_length or longest) and longest % _CUDNN_LENGTH_MULTIPLE == 0
        return cls(lengths, bounds.to(device, non_blocking=True), longest, is_dense)

    @cached_property
    def runs(self) -> list[tuple[slice, Tensor, int]]:
        """Runs of rows, as their tokens, their own bounds and their longest length.

        The memory-efficient operator's workspace pads every row of a call to the longest, so one long row among many
        short ones would take gigabytes. Called a run at a time, it stays linear in the tokens.
        """
        limit, starts, firsts, longest = padded_tokens(sum(self.lengths)), [0, *accumulate(self.lengths)], [0], 0
        for row, length in enumerate(self.lengths):
            longest = max(longest, length)
            if (row + 1 - firsts[-1]) * (longest + _ROW_PADDING) > limit:
                firsts.append(row)
                longest = length
        return [
            (slice(starts[a], starts[b]), self.bounds[a : b + 1] - starts[a], max(self.lengths[a:b]))
            for a, b in pairwise([*firsts, len(self.lengths)])
        ]


def takes_flash(best: AttentionBackend, dtype: torch.dtype, head_dim: int) -> bool:
    """Its backward for heads of 193 to 224 needs more shared memory than consumer GPUs have."""
    fits = head_dim % 8 == 0 and (head_dim <= 192 or 224 < head_dim <= 256)
    return best in ("cudnn", "flash") and dtype != torch.float32 and fits


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rows: PackedRows,
    window: int | None,
    best: AttentionBackend,
    scale: float | None = None,
) -> Tensor:
    """A token sees itself and, within its row, the `window - 1` tokens before it."""
    longest, head_dim = rows.longest, q.shape[2]
    if window is not None and window >= longest:
        window = None
    if best == "plain" or q.is_cpu or head_dim % 8:
        return _row_by_row(q, k, v, rows, window, scale)
    if not takes_flash(best, q.dtype, head_dim):
        return _Efficient.apply(q, k, v, rows, window, scale)
    if best == "cudnn" and rows.is_dense and window is None and head_dim <= 128:
        return _cudnn(q, k, v, longest, scale)
    sides = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    bounds = rows.bounds
    return torch.ops.aten._flash_attention_forward(
        q, k, v, bounds, bounds, longest, longest, 0.0, True, False, scale=scale, **sides
    )[0]


def _cudnn(q: Tensor, k: Tensor, v: Tensor, length: int, scale: float | None) -> Tensor:
    """Its packed form gives wrong gradients, hence the dense one. A build without cuDNN takes flash attention."""
    q, k, v = (x.unflatten(0, (-1, length)).transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        out = scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    return out.transpose(1, 2).flatten(0, 1)


def _row_by_row(q: Tensor, k: Tensor, v: Tensor, rows: PackedRows, window: int | None, scale: float | None) -> Tensor:
    outputs = []
    # Each k and v head is a batch of its own, seen by its group of q heads. With enable_gqa instead, older versions of
    # torch would fall back to quadratic memory on the CPU.
    group = q.shape[1] // k.shape[1]
    grouped = [q.unflatten(1, (-1, group)), *(x[:, :, None].expand(-1, -1, group, -1) for x in (k, v))]
    by_row = [x.permute(1, 2, 0, 3).split(list(rows.lengths), dim=2) for x in grouped]
    for length, its_q, its_k, its_v in zip(rows.lengths, *by_row, strict=True):
        mask = None
        if window is not None and window < length:
            mask = torch.ones(length, length, dtype=torch.bool, device=q.device).tril().triu(1 - window)
        out = scaled_dot_product_attention(its_q, its_k, its_v, mask, is_causal=mask is None, scale=scale)
        outputs.append(out.permute(2, 0, 1, 3))
    return torch.cat(outputs).flatten(1, 2)


class _Efficient(torch.autograd.Function):
    """The memory-efficient operator. Its own autograd formula forgets the window, so backward is called here."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, rows: PackedRows, window: int | None, scale: float | None
    ) -> Tensor:
        out = q.new_empty(q.shape)
        ctx.rows, ctx.options, ctx.states = rows, {"window_size": window, "scale": scale}, []
        for tokens, bounds, longest in rows.runs:
            out[None, tokens], *state, _, _ = torch.ops.aten._efficient_attention_forward(
                *_ungrouped(q, k, v, tokens), None, bounds, bounds, longest, longest, 0.0, _CAUSAL_FROM_TOP_LEFT, True,
                **ctx.options,
            )  # fmt: skip
            ctx.states.append(state)
        ctx.save_for_backward(q, k, v, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out = ctx.saved_tensors
        parts = []
        for (tokens, bounds, longest), (logsumexp, seed, offset) in zip(ctx.rows.runs, ctx.states, strict=True):
            dq, dk, dv, _ = torch.ops.aten._efficient_attention_backward(
                grad[None, tokens].contiguous(), *_ungrouped(q, k, v, tokens), None, out[None, tokens], bounds, bounds,
                longest, longest, logsumexp, 0.0, seed, offset, _CAUSAL_FROM_TOP_LEFT, False, **ctx.options,
            )  # fmt: skip
            if k.shape != q.shape:
                dk, dv = (d.unflatten(2, (k.shape[1], -1)).sum(3) for d in (dk, dv))
            parts.append((dq[0], dk[0], dv[0]))
        return *(parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))), None, None, None


def _ungrouped(q: Tensor, k: Tensor, v: Tensor, tokens: slice) -> list[Tensor]:
    """The operator wants a batch, and as many k and v heads as q has. The repeats are not kept for backward."""
    heads, group = [x[None, tokens] for x in (q, k, v)], q.shape[1] // k.shape[1]
    return heads if group == 1 else [heads[0], *(x.repeat_interleave(group, dim=2) for x in heads[1:])]
