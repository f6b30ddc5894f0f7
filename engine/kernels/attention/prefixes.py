"""Shared prefixes: a micro-batch has the tokens that its rows begin with only once, and repeats them to mix tokens.

A row's *own* tokens are those after what it shares with the row before it. Activations have only own tokens.
*Whole* rows are the rows as they would be packed without sharing.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.kernels.attention.packed import NO_DROPOUT, AddSinks, flash_window, window_in_effect
from engine.kernels.attention.repeats import TorchRepeats, TritonRepeats
from engine.kernels.attention.segments import Segments

# Of `SharedPrefixes`, for each token of the whole rows.
PREFIX_INDEX_BYTES = 40

Repeats = TorchRepeats | TritonRepeats


def token_sources(lengths: Sequence[int], shared: Sequence[int]) -> NDArray[np.int64]:
    """For each token of the whole rows, its index among the own tokens."""
    rows = [np.empty(0, dtype=np.int64)]
    start = 0
    for length, count in zip(lengths, shared, strict=True):
        end = start + length - count
        rows.append(np.concatenate([rows[-1][:count], np.arange(start, end)]))
        start = end
    return np.concatenate(rows)


@dataclass(frozen=True, eq=False)
class SharedPrefixes:
    sources: Tensor  # for each token of the whole rows, its index among the own tokens
    positions: Tensor  # and its position in its row
    own: Tensor  # for each own token, its index among the whole rows' tokens
    copies: Tensor  # the indices of the whole rows' tokens, sorted by their sources
    copy_bounds: Tensor  # where each own token's copies start among those, and where the last one's end
    segments: Segments  # of each row's own tokens. Its `longest` holds for those rows whole too

    @classmethod
    def of(cls, lengths: Sequence[int], shared: Sequence[int], device: torch.device) -> "SharedPrefixes":
        sources = token_sources(lengths, shared)
        positions = np.concatenate([np.arange(length) for length in lengths])
        copies = np.argsort(sources, kind="stable")
        copy_bounds = np.append(0, np.bincount(sources).cumsum())
        arrays = {
            "sources": sources,
            "positions": positions,
            "own": copies[copy_bounds[:-1]],
            "copies": copies,
            "copy_bounds": copy_bounds,
        }
        tensors = {name: torch.from_numpy(each).to(device, non_blocking=True) for name, each in arrays.items()}
        own_lengths = [length - count for length, count in zip(lengths, shared, strict=True)]
        return cls(**tensors, segments=replace(Segments.of(own_lengths, device), longest=max(lengths)))

    @property
    def repeated(self) -> int:
        """How many more tokens the whole rows have."""
        return len(self.sources) - len(self.own)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.sources, self.positions, self.own, self.copies, self.copy_bounds, self.segments.bounds

    def expand(self, values: Tensor, kernel: Repeats) -> Tensor:
        """From own tokens to whole rows."""
        return kernel.take(values, self.sources)

    def expand_backward(self, grad: Tensor, kernel: Repeats) -> Tensor:
        return kernel.add_copies(grad, self.copies, self.copy_bounds)

    def select(self, values: Tensor, kernel: Repeats) -> Tensor:
        """From whole rows to own tokens."""
        return kernel.take(values, self.own)

    def select_backward(self, grad: Tensor) -> Tensor:
        return grad.new_zeros(len(self.sources), *grad.shape[1:]).index_copy_(0, self.own, grad)


class FlashOverPrefixes(torch.autograd.Function):
    """Own tokens' queries attend to whole rows' keys. Flash attention aligns its mask with the ends of both.

    The repeats of k and v are not kept for backward.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        prefixes: SharedPrefixes,
        whole: Segments,
        kernel: Repeats,
        window: int | None,
        scale: float,
        add_sinks: AddSinks | None,
    ) -> Tensor:
        own = prefixes.segments
        is_causal = True
        ctx.arguments = (own.bounds, whole.bounds, own.longest, own.longest, NO_DROPOUT, is_causal)
        ctx.options = {"scale": scale, **flash_window(window_in_effect(window, own))}
        out, logsumexp, *ctx.random_state, _ = torch.ops.aten._flash_attention_forward(
            q,
            prefixes.expand(k, kernel),
            prefixes.expand(v, kernel),
            *ctx.arguments,
            return_debug_mask=False,
            **ctx.options,
        )
        out = out.contiguous()
        ctx.logsumexp = add_sinks(out, logsumexp[None])[0] if add_sinks else logsumexp
        ctx.prefixes = prefixes
        ctx.kernel = kernel
        ctx.save_for_backward(q, k, v, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out = ctx.saved_tensors
        prefixes = ctx.prefixes
        dq, dk, dv = torch.ops.aten._flash_attention_backward(
            grad,
            q,
            prefixes.expand(k, ctx.kernel),
            prefixes.expand(v, ctx.kernel),
            out,
            ctx.logsumexp,
            *ctx.arguments,
            *ctx.random_state,
            **ctx.options,
        )
        return dq, prefixes.expand_backward(dk, ctx.kernel), prefixes.expand_backward(dv, ctx.kernel), *[None] * 6
