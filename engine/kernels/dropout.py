"""Dropout masks that are computed, never stored.

Each token and each column gets a scrambled odd 32-bit key. An element is kept when the product of its two keys,
which wraps around, reaches a threshold: one multiplication an element, and the same mask on any layout.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Dropout(NamedTuple):
    rate: float
    token_keys: Tensor  # int32: a hash of the seed, the step, the row and the position in it
    first_stream: int  # of the first adapter; those that share its input take the next ones

    @property
    def threshold(self) -> int:
        return min(round(self.rate * 2**32), 2**32 - 1) - 2**31

    @property
    def gain(self) -> float:
        return 1 / (1 - self.rate)

    def mask(self, adapter: int, columns: int) -> Tensor:
        """Which elements of a `[tokens, columns]` input this adapter keeps."""
        device = self.token_keys.device
        salt = scramble(torch.full((1,), self.first_stream + adapter + 1, dtype=torch.int32, device=device))
        token_keys = scramble(self.token_keys ^ salt) | 1
        column_keys = scramble(torch.arange(columns, dtype=torch.int32, device=device) + salt) | 1
        return token_keys[:, None] * column_keys >= self.threshold


def scramble(x: Tensor) -> Tensor:
    """A one-to-one mix of int32 values. The masks make the shifts logical."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * 0x21F0AAAD
    x = (x ^ ((x >> 15) & 0x1FFFF)) * 0x735A2D97
    return x ^ ((x >> 15) & 0x1FFFF)


@triton.jit
def _scramble(x):
    x = x.to(tl.int32)
    x = (x ^ ((x >> 16) & 0xFFFF)) * 0x21F0AAAD
    x = (x ^ ((x >> 15) & 0x1FFFF)) * 0x735A2D97
    return x ^ ((x >> 15) & 0x1FFFF)


@triton.jit
def keep_mask(token_keys, columns, stream, threshold):
    """`Dropout.mask` for one tile."""
    salt = _scramble(stream + 1)
    return (_scramble(token_keys ^ salt) | 1)[:, None] * (_scramble(columns + salt) | 1)[None, :] >= threshold


def mask_arguments(dropout: Dropout | None) -> tuple[Tensor | None, int, int]:
    """What a kernel passes on to `keep_mask`."""
    return (dropout.token_keys, dropout.first_stream, dropout.threshold) if dropout else (None, 0, 0)
