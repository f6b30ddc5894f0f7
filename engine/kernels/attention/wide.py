"""Attention for heads of more than 256, which flash attention and cuDNN refuse. This file launches wide_tiles.py.

Such a head's sums do not fit a program's registers. So the softmax's weights go through memory, in 16 bits and for a
chunk of queries at a time, and each step is a plain matmul that skips the tiles which no query sees. Scores never leave
fp32. The rows' bounds are read only on the device, so a CUDA graph can record it.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.hardware.profile import AttentionBackend
from engine.kernels.attention.packed import attend
from engine.kernels.attention.segments import Segments
from engine.kernels.attention.wide_tiles import (
    _head_dots,
    _softmax_statistics,
    _sum_over_keys,
    _sum_over_queries,
    _weights,
)
from engine.kernels.launch import cdiv, next_power_of_2

_WIDEST_FOR_FLASH = 256
# The buffer of weights has room for this many keys for each token. Where queries see more, they run in several chunks.
_KEYS_PER_TOKEN = 1152


class _Tile(NamedTuple):
    size: int  # a program's result is a square of this side
    depth: int  # how much of the inner dimension it loads at a time
    warps: int
    stages: int


_LARGE = _Tile(128, 64, 8, 3)
_SMALL = _Tile(64, 32, 4, 2)
_SHARED_MEMORY_FOR_LARGE = 99 << 10


def is_wide(head_dim: int) -> bool:
    return head_dim > _WIDEST_FOR_FLASH and head_dim % _LARGE.size == 0


def wide_kept_bytes(heads: int, tokens: int) -> int:
    """Each query's first key, and its softmax's peak and total in each head."""
    return 4 * tokens * (1 + 2 * heads)


def wide_backward_bytes(dtype: torch.dtype, heads: int, kv_width: int, tokens: int) -> int:
    """Beside the gradients of q, k and v: the weights and the scores' gradient, and fp32 sums for k and v."""
    padded = cdiv(tokens, _LARGE.size) * _LARGE.size
    weights = heads * padded * min(padded, _KEYS_PER_TOKEN) * dtype.itemsize
    return 2 * weights + 8 * kv_width * tokens + 4 * heads * tokens


class TorchWideAttention:
    def __init__(self, best: AttentionBackend) -> None:
        self.best = best

    def attend(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, window: int | None, scale: float) -> Tensor:
        """As `attend`, which on a GPU gives such heads to the memory-efficient operator."""
        return attend(q, k, v, segments, window, self.best, scale)


class TritonWideAttention:
    def __init__(self, shared_memory: int) -> None:
        self.tile_for_16_bits = _LARGE if shared_memory >= _SHARED_MEMORY_FOR_LARGE else _SMALL

    def attend(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, window: int | None, scale: float) -> Tensor:
        tile = _SMALL if q.dtype == torch.float32 else self.tile_for_16_bits
        tokens = torch.arange(len(q), dtype=torch.int32, device=q.device)
        rows = torch.searchsorted(segments.bounds[1:], tokens, right=True)
        first_keys = segments.bounds[rows]
        most_keys = segments.longest
        if window is not None:
            first_keys = torch.maximum(first_keys, tokens - (window - 1))
            most_keys = min(most_keys, window)
        launcher = _Launcher(q.shape, k.shape[1], first_keys, most_keys, float(scale), tile)
        return _Wide.apply(q.contiguous(), k.contiguous(), v.contiguous(), launcher)


class _Chunk(NamedTuple):
    first_tile: int  # of queries
    tiles: int


class _Backward(NamedTuple):
    """What the weights' kernel takes to write the scores' gradient too."""

    grad: Tensor
    v: Tensor
    grad_dot_out: Tensor
    d_scores: Tensor


class _Launcher:
    """The sizes of one call, and the kernels' launches for them. All tensors are contiguous."""

    def __init__(
        self, shape: torch.Size, kv_heads: int, first_keys: Tensor, most_keys: int, scale: float, tile: _Tile
    ) -> None:
        self.tokens, self.heads, self.head_dim = shape
        self.kv_heads = kv_heads
        self.first_keys = first_keys  # for each query, the first key that it sees
        self.scale = scale
        self.tile = tile
        self.tiles = cdiv(self.tokens, tile.size)
        # A tile of queries sees at most this many tiles of keys.
        self.band = min(cdiv(most_keys - 1, tile.size) + 1, self.tiles)
        self._tiles_in_buffer = self.tiles * min(self.tiles, _KEYS_PER_TOKEN // tile.size)
        self._options = {
            "HEADS": self.heads,
            "KV_HEADS": kv_heads,
            "DIM": self.head_dim,
            "TILE": tile.size,
            "DEPTH": tile.depth,
            "num_warps": tile.warps,
            "num_stages": tile.stages,
        }

    def buffer(self, like: Tensor) -> Tensor:
        """For one chunk's weights. Its size does not depend on the rows' lengths."""
        return like.new_empty(self.heads * self._tiles_in_buffer * self.tile.size**2)

    def chunks(self) -> Iterator[_Chunk]:
        count = cdiv(self.tiles, self._tiles_in_buffer // self.band)
        size = cdiv(self.tiles, count)
        for first in range(0, self.tiles, size):
            yield _Chunk(first, min(size, self.tiles - first))

    def softmax_statistics(self, q: Tensor, k: Tensor) -> Tensor:
        statistics = q.new_empty(self.tokens, self.heads, 2, dtype=torch.float32)
        _softmax_statistics[(self.heads, self.tiles)](
            q, k, self.first_keys, statistics, self.tokens, self.scale, **self._options
        )
        return statistics

    def head_dots(self, left: Tensor, right: Tensor) -> Tensor:
        dots = left.new_empty(self.tokens, self.heads, dtype=torch.float32)
        _head_dots[(dots.numel(),)](left, right, dots, self.head_dim, next_power_of_2(self.head_dim), num_warps=1)
        return dots

    def weights(
        self, chunk: _Chunk, q: Tensor, k: Tensor, statistics: Tensor, out: Tensor, backward: _Backward | None = None
    ) -> None:
        _weights[(self.band, self.heads, chunk.tiles)](
            q,
            k,
            self.first_keys,
            statistics,
            out,
            *(backward or (None, None, None, None)),
            self.tokens,
            chunk.first_tile,
            self.band,
            self.scale,
            **self._options,
        )

    def sum_over_keys(
        self, chunk: _Chunk, weights: Tensor, values: Tensor, out: Tensor, statistics: Tensor | None = None
    ) -> None:
        _sum_over_keys[(self.head_dim // self.tile.size, self.heads, chunk.tiles)](
            weights, values, self.first_keys, statistics, out, self.tokens, chunk.first_tile, self.band, **self._options
        )

    def query_tile_ends(self) -> Tensor:
        """For each tile of keys, the first tile of queries that is past all who see it."""
        first_tiles = self.first_keys[:: self.tile.size] // self.tile.size
        tiles = torch.arange(self.tiles, dtype=torch.int32, device=first_tiles.device)
        return torch.searchsorted(first_tiles, tiles, right=True, out_int32=True)

    def sum_over_queries(self, chunk: _Chunk, weights: Tensor, values: Tensor, ends: Tensor, sums: Tensor) -> None:
        end_tile = chunk.first_tile + chunk.tiles
        key_tiles = min(chunk.tiles + self.band - 1, end_tile)
        _sum_over_queries[(self.head_dim // self.tile.size, self.kv_heads, key_tiles)](
            weights, values, ends, sums, self.tokens, chunk.first_tile, end_tile, self.band, **self._options
        )


class _Wide(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, launcher: _Launcher) -> Tensor:
        statistics = launcher.softmax_statistics(q, k)
        weights = launcher.buffer(q)
        out = torch.empty_like(q)
        for chunk in launcher.chunks():
            launcher.weights(chunk, q, k, statistics, weights)
            launcher.sum_over_keys(chunk, weights, v, out, statistics)
        ctx.save_for_backward(q, k, v, out, statistics)
        ctx.launcher = launcher
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, statistics = ctx.saved_tensors
        launcher = ctx.launcher
        grad = grad.contiguous()
        weights = launcher.buffer(q)
        d_scores = launcher.buffer(q)
        backward = _Backward(grad, v, launcher.head_dots(grad, out), d_scores)
        ends = launcher.query_tile_ends()
        dq = torch.empty_like(q)
        dk = torch.zeros_like(k, dtype=torch.float32)
        dv = torch.zeros_like(v, dtype=torch.float32)
        for chunk in launcher.chunks():
            launcher.weights(chunk, q, k, statistics, weights, backward)
            launcher.sum_over_keys(chunk, d_scores, k, dq)
            launcher.sum_over_queries(chunk, d_scores, q, ends, dk)
            launcher.sum_over_queries(chunk, weights, grad, ends, dv)
        return dq, dk.to(k.dtype), dv.to(v.dtype), None
