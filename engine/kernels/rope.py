"""Rotary position embedding of the query and key heads. `cos` and `sin` are fp32 `[tokens, head_dim / 2]`."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _turn_heads(source, target, head_stride, cos, sin, HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr):
    """Rotate one token's heads, eight at a time."""
    pairs = tl.arange(0, BLOCK)[None, :]
    for start in tl.static_range(0, HEADS, 8):
        heads = (start + tl.arange(0, 8)[:, None]).to(tl.int64)
        inside = (heads < HEADS) & (pairs < HALF)
        read_at, write_at = source + heads * head_stride + pairs, target + heads * (2 * HALF) + pairs
        first = tl.load(read_at, inside, 0.0).to(tl.float32)
        second = tl.load(read_at + HALF, inside, 0.0).to(tl.float32)
        tl.store(write_at, first * cos - second * sin, inside)
        tl.store(write_at + HALF, second * cos + first * sin, inside)


@triton.jit
def _rotate(
    q_ptr, k_ptr, out_ptr, cos_ptr, sin_ptr, q_stride, q_head_stride, k_stride, k_head_stride, out_stride, sign,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    pairs = tl.arange(0, BLOCK)[None, :]
    cos = tl.load(cos_ptr + token * HALF + pairs, pairs < HALF, 0.0)
    sin = tl.load(sin_ptr + token * HALF + pairs, pairs < HALF, 0.0) * sign
    out = out_ptr + token * out_stride
    _turn_heads(q_ptr + token * q_stride, out, q_head_stride, cos, sin, Q_HEADS, HALF, BLOCK)
    _turn_heads(k_ptr + token * k_stride, out + Q_HEADS * 2 * HALF, k_head_stride, cos, sin, K_HEADS, HALF, BLOCK)


class TorchRope:
    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, out: Tensor, backward: bool = False) -> None:
        """Write `[tokens, heads, head_dim]` q and k, rotated, side by side to `out`, which they may be views of.

        The gradient of a rotation is the rotation by the opposite angle.
        """
        cos, sin = cos[:, None], -sin[:, None] if backward else sin[:, None]
        first, second = torch.cat([q, k], dim=1).chunk(2, dim=2)
        out.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2).flatten(1))


class TritonRope:
    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, out: Tensor, backward: bool = False) -> None:
        tokens, half = cos.shape
        block = triton.next_power_of_2(half)
        _rotate[(tokens,)](
            q, k, out, cos, sin, q.stride(0), q.stride(1), k.stride(0), k.stride(1), out.stride(0),
            -1.0 if backward else 1.0, q.shape[1], k.shape[1], half, block, num_warps=max(block // 32, 1),
        )  # fmt: skip
