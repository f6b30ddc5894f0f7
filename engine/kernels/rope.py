"""Rotary position embedding of the query and key heads, with the RMSNorm that some families give each head before it.

`cos` and `sin` are `[tokens, rotated / 2]`, in `angle_dtype`. The rest of a head, if any, is passed on as it is.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.splits import cdiv, next_power_of_2

_PAIRS, _WARPS = 1024, 8  # of a program


class HeadNorms(NamedTuple):
    """Only for heads that are rotated whole."""

    q_weight: Tensor
    k_weight: Tensor
    eps: float
    inputs: Tensor  # for backward: the q and k heads before the norm, side by side


def angle_dtype(activations: torch.dtype) -> torch.dtype:
    """The smallest type that is finer than 16-bit activations. fp16 has three bits more than bf16."""
    return torch.float16 if activations == torch.bfloat16 else torch.float32


@triton.jit
def _turn_heads(
    source, target, unnormed, weight_ptr, head_stride, cos_at, sin_at, eps, heads,
    HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr, NORM: tl.constexpr,
    BACKWARD: tl.constexpr,
):  # fmt: skip
    pairs = tl.arange(0, BLOCK)[None, :]
    inside = (heads < HEADS) & (pairs < HALF)
    read_at, write_at = source + heads * head_stride + pairs, target + heads * DIM + pairs
    first = tl.load(read_at, inside, 0.0).to(tl.float32)
    second = tl.load(read_at + HALF, inside, 0.0).to(tl.float32)
    cos = tl.load(cos_at + pairs, pairs < HALF, 0.0).to(tl.float32)
    sin = tl.load(sin_at + pairs, pairs < HALF, 0.0).to(tl.float32)
    if BACKWARD:
        sin = -sin
    if NORM:
        first_weight = tl.load(weight_ptr + pairs, pairs < HALF, 0.0).to(tl.float32)
        second_weight = tl.load(weight_ptr + HALF + pairs, pairs < HALF, 0.0).to(tl.float32)
    if NORM and not BACKWARD:
        rstd = tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / DIM + eps)
        first, second = first * rstd * first_weight, second * rstd * second_weight
    first, second = first * cos - second * sin, second * cos + first * sin
    if NORM and BACKWARD:
        first_x = tl.load(unnormed + heads * DIM + pairs, inside, 0.0).to(tl.float32)
        second_x = tl.load(unnormed + heads * DIM + HALF + pairs, inside, 0.0).to(tl.float32)
        rstd = tl.rsqrt(tl.sum(first_x * first_x + second_x * second_x, 1)[:, None] / DIM + eps)
        first, second = first * first_weight, second * second_weight
        along = tl.sum(first * first_x + second * second_x, 1)[:, None] * rstd * rstd / DIM
        first, second = rstd * (first - first_x * along), rstd * (second - second_x * along)
    tl.store(write_at, first, inside)
    tl.store(write_at + HALF, second, inside)
    for rest in tl.static_range(2 * HALF, DIM, BLOCK):
        in_rest = (heads < HEADS) & (rest + pairs < DIM)
        tl.store(write_at + rest, tl.load(read_at + rest, in_rest, 0.0), in_rest)


@triton.jit
def _rotate(
    q_ptr, k_ptr, dv_ptr, out_ptr, cos_ptr, sin_ptr, q_weight_ptr, k_weight_ptr, eps, unnormed_ptr,
    q_stride, q_head_stride, k_stride, k_head_stride, dv_stride, dv_head_stride, out_stride, unnormed_stride,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr,
    GROUP: tl.constexpr, Q_GROUPS: tl.constexpr, K_GROUPS: tl.constexpr, NORM: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """A program takes one group of a token's heads, so that no read waits for a write."""
    groups = Q_GROUPS + K_GROUPS * (2 if BACKWARD else 1)
    token, group = (tl.program_id(0) // groups).to(tl.int64), tl.program_id(0) % groups
    heads = (group * GROUP + tl.arange(0, GROUP)[:, None]).to(tl.int64)
    out, unnormed = out_ptr + token * out_stride, unnormed_ptr + token * unnormed_stride
    cos_at, sin_at = cos_ptr + token * HALF, sin_ptr + token * HALF
    if group < Q_GROUPS:
        _turn_heads(
            q_ptr + token * q_stride, out, unnormed, q_weight_ptr, q_head_stride, cos_at, sin_at, eps,
            heads, Q_HEADS, DIM, HALF, BLOCK, NORM, BACKWARD,
        )  # fmt: skip
    elif group < Q_GROUPS + K_GROUPS:
        _turn_heads(
            k_ptr + token * k_stride, out + Q_HEADS * DIM, unnormed + Q_HEADS * DIM, k_weight_ptr, k_head_stride,
            cos_at, sin_at, eps, heads - Q_GROUPS * GROUP, K_HEADS, DIM, HALF, BLOCK, NORM, BACKWARD,
        )  # fmt: skip
    elif BACKWARD:
        v_heads = heads - (Q_GROUPS + K_GROUPS) * GROUP
        for start in tl.static_range(0, DIM, 2 * BLOCK):
            index = start + tl.arange(0, 2 * BLOCK)[None, :]
            inside = (v_heads < K_HEADS) & (index < DIM)
            dv = tl.load(dv_ptr + token * dv_stride + v_heads * dv_head_stride + index, inside)
            tl.store(out + (Q_HEADS + K_HEADS + v_heads) * DIM + index, dv, inside)


class TorchRope:
    def rotate(
        self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, out: Tensor, norms: HeadNorms | None = None,
        dv: Tensor | None = None,
    ) -> None:  # fmt: skip
        """Write `[tokens, heads, head_dim]` q and k, rotated, side by side to `out`, which they may be views of.

        With `dv` this is backward: q and k are gradients, which turn by the opposite angle, and dv is put beside them.
        """
        heads, half, backward = torch.cat([q, k], dim=1), cos.shape[1], dv is not None
        if norms:
            weight = torch.cat([norms.q_weight.expand(q.shape[1:]), norms.k_weight.expand(k.shape[1:])])
            unit = (norms.inputs.view_as(heads) if backward else heads).to(torch.float32, copy=True)
            rstd = torch.rsqrt(unit.square().mean(2, keepdim=True) + norms.eps)
            unit *= rstd
            heads = heads if backward else unit.mul_(weight)
        cos, sin = cos[:, None], -sin[:, None] if backward else sin[:, None]
        first, second, rest = heads.tensor_split([half, 2 * half], dim=2)
        heads = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=2)
        if norms and backward:
            heads *= weight
            heads.sub_(unit * (heads * unit).mean(2, keepdim=True)).mul_(rstd)
        out[:, : (width := heads[0].numel())] = heads.flatten(1)
        if dv is not None:
            out[:, width : width + dv[0].numel()] = dv.flatten(1)


class TritonRope:
    def rotate(
        self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, out: Tensor, norms: HeadNorms | None = None,
        dv: Tensor | None = None,
    ) -> None:  # fmt: skip
        (tokens, half), given = cos.shape, norms or HeadNorms(out, out, 0.0, out)
        block, third = next_power_of_2(half), k if dv is None else dv
        group = cdiv(_PAIRS, block)
        q_groups, k_groups = cdiv(q.shape[1], group), cdiv(k.shape[1], group)
        _rotate[(tokens * (q_groups + k_groups * (1 if dv is None else 2)),)](
            q, k, third, out, cos, sin, *given, *q.stride()[:2], *k.stride()[:2], *third.stride()[:2], out.stride(0),
            given.inputs.stride(0), q.shape[1], k.shape[1], q.shape[2], half, block, group, q_groups, k_groups,
            norms is not None, dv is not None, num_warps=_WARPS,
        )  # fmt: skip
