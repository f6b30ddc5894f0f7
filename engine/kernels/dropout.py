"""Dropout masks that are computed, never stored.

Each token and each column gets a hashed odd 32-bit *key*. An element is kept when its two keys, multiplied with
wrap-around, reach a threshold. That costs one multiplication per element, and gives the same mask under recompute and
however the rows are packed or spread over ranks.

Every adapter of the model has a number, its *stream*, which goes into the keys so that adapters get independent masks.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.launch import IS_INTERPRETED


class Dropout(NamedTuple):
    rate: float
    token_keys: Tensor  # int32: a hash of the seed, the step, the row and the position in it
    first_stream: int  # the first adapter's; those that share its input take the next numbers

    @property
    def threshold(self) -> int:
        """The int32 below which a share `rate` of all int32 values lie."""
        return min(round(self.rate * 2**32), 2**32 - 1) - 2**31

    @property
    def gain(self) -> float:
        """The factor for kept elements that leaves the mean unchanged."""
        return 1 / (1 - self.rate)

    def mask(self, adapter: int, columns: int) -> Tensor:
        """Which elements of a `[tokens, columns]` input this adapter keeps."""
        device = self.token_keys.device
        salt = scramble(torch.full((1,), self.first_stream + adapter + 1, dtype=torch.int32, device=device))
        token_keys = scramble(self.token_keys ^ salt) | 1
        column_keys = scramble(torch.arange(columns, dtype=torch.int32, device=device) + salt) | 1
        return token_keys[:, None] * column_keys >= self.threshold


def scramble(x: Tensor) -> Tensor:
    """A one-to-one hash of int32 values. The `&` after each shift clears the sign bits that it brings in."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * 0x21F0AAAD
    x = (x ^ ((x >> 15) & 0x1FFFF)) * 0x735A2D97
    return x ^ ((x >> 15) & 0x1FFFF)


@triton.jit
def _scramble(x):
    x = x.to(tl.int32)
    x = (x ^ ((x >> 16) & 0xFFFF)) * 0x21F0AAAD
    x = (x ^ ((x >> 15) & 0x1FFFF)) * 0x735A2D97
    return x ^ ((x >> 15) & 0x1FFFF)


# Our inline assembly takes pairs of values of this many bits. Triton's interpreter runs no assembly, so there it is 0.
PAIRED_BITS = tl.constexpr(0 if IS_INTERPRETED else 16)
_DROP_PAIR = tl.constexpr("""{
    .reg .pred drop_low, drop_high;
    .reg .b32 high, pair;
    setp.lt.s32 drop_low, $2, $4;
    setp.lt.s32 drop_high, $3, $4;
    and.b32 high, $1, 0xFFFF0000;
    selp.b32 pair, high, $1, drop_low;
    @drop_high sub.s32 pair, pair, high;
    mov.b32 $0, pair;
}""")


@triton.jit
def token_key(unsalted, stream):
    return _scramble(unsalted ^ _scramble(stream + 1)) | 1


@triton.jit
def column_key(column, stream):
    return _scramble(column + _scramble(stream + 1)) | 1


@triton.jit
def keep_mask(token_keys, columns, stream, threshold):
    """`Dropout.mask` for one tile."""
    return token_key(token_keys, stream)[:, None] * column_key(columns, stream)[None, :] >= threshold


@triton.jit
def drop(x, multiplied_keys, THRESHOLD: tl.constexpr):
    """Zero x where its multiplied keys are below the threshold.

    16-bit values go through assembly, because the compiler would unpack each pair of them and pack it again.
    """
    threshold = tl.full(x.shape, THRESHOLD, tl.int32)
    if PAIRED_BITS == x.dtype.primitive_bitwidth:  # noqa: SIM300 (Triton 3.3 needs this order)
        x = tl.inline_asm_elementwise(
            _DROP_PAIR, "=r,r,r,r,r,r", [x, multiplied_keys, threshold], x.dtype, True, pack=2
        )
    else:
        x = tl.where(multiplied_keys >= threshold, x, tl.zeros_like(x))
    return x


def mask_arguments(dropout: Dropout | None) -> tuple[Tensor | None, int, int]:
    """The token keys, stream and threshold, which a kernel passes on to `keep_mask`."""
    if dropout is None:
        return None, 0, 0
    return dropout.token_keys, dropout.first_stream, dropout.threshold
