"""Rotary position embedding of the query and key heads, with the RMSNorm that some families give each head before it.

`cos` and `sin` are `[tokens, rotated / 2]`, in `angle_dtype`. The rest of a head, if any, is passed on as it is.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.splits import cdiv, next_power_of_2

_PAIRS_PER_PROGRAM = 1024
_WARPS = 8


class HeadNorms(NamedTuple):
    """The RMSNorms of the query and key heads. They work only for heads that are rotated whole."""

    q_weight: Tensor
    k_weight: Tensor
    eps: float
    inputs: Tensor  # for backward: the q and k heads before the norm, side by side


def angle_dtype(activations: torch.dtype) -> torch.dtype:
    """The smallest type for cos and sin that is finer than 16-bit activations. fp16 has three bits more than bf16."""
    return torch.float16 if activations == torch.bfloat16 else torch.float32


@triton.jit
def _rotate_heads(
    source_ptr,
    target_ptr,
    norm_input,
    weight_ptr,
    head_stride,
    token_cos_ptr,
    token_sin_ptr,
    eps,
    heads,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    NORM: tl.constexpr,
    BACKWARD: tl.constexpr,
):
    """Rotate some heads of one token. A head's value i is paired with its value HALF + i."""
    pairs = tl.arange(0, BLOCK)[None, :]
    mask = (heads < HEADS) & (pairs < HALF)
    read_ptrs = source_ptr + heads * head_stride + pairs
    write_ptrs = target_ptr + heads * DIM + pairs
    first = tl.load(read_ptrs, mask, 0.0).to(tl.float32)
    second = tl.load(read_ptrs + HALF, mask, 0.0).to(tl.float32)
    cos = tl.load(token_cos_ptr + pairs, pairs < HALF, 0.0).to(tl.float32)
    sin = tl.load(token_sin_ptr + pairs, pairs < HALF, 0.0).to(tl.float32)
    if BACKWARD:
        sin = -sin
    if NORM:
        first_weight = tl.load(weight_ptr + pairs, pairs < HALF, 0.0).to(tl.float32)
        second_weight = tl.load(weight_ptr + HALF + pairs, pairs < HALF, 0.0).to(tl.float32)
    if NORM and not BACKWARD:
        rstd = tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / DIM + eps)
        first = first * rstd * first_weight
        second = second * rstd * second_weight
    rotated_first = first * cos - second * sin
    second = second * cos + first * sin
    first = rotated_first
    if NORM and BACKWARD:
        first_x = tl.load(norm_input + heads * DIM + pairs, mask, 0.0).to(tl.float32)
        second_x = tl.load(norm_input + heads * DIM + HALF + pairs, mask, 0.0).to(tl.float32)
        rstd = tl.rsqrt(tl.sum(first_x * first_x + second_x * second_x, 1)[:, None] / DIM + eps)
        first = first * first_weight
        second = second * second_weight
        projection = tl.sum(first * first_x + second * second_x, 1)[:, None] * rstd * rstd / DIM
        first = rstd * (first - first_x * projection)
        second = rstd * (second - second_x * projection)
    tl.store(write_ptrs, first, mask)
    tl.store(write_ptrs + HALF, second, mask)
    # Copy the part of each head that is not rotated.
    for rest in tl.static_range(2 * HALF, DIM, BLOCK):
        in_rest = (heads < HEADS) & (rest + pairs < DIM)
        tl.store(write_ptrs + rest, tl.load(read_ptrs + rest, in_rest, 0.0), in_rest)


@triton.jit
def _rotate(
    q_ptr,
    k_ptr,
    dv_ptr,
    out_ptr,
    cos_ptr,
    sin_ptr,
    q_weight_ptr,
    k_weight_ptr,
    eps,
    norm_inputs_ptr,
    q_stride,
    q_head_stride,
    k_stride,
    k_head_stride,
    dv_stride,
    dv_head_stride,
    out_stride,
    norm_inputs_stride,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    Q_GROUPS: tl.constexpr,
    K_GROUPS: tl.constexpr,
    NORM: tl.constexpr,
    BACKWARD: tl.constexpr,
):
    """A program takes one group of GROUP heads of one token, so that none of its reads waits for a write.

    A token has groups of q heads, then of k heads, and in backward also of dv heads, which are only copied.
    """
    groups = Q_GROUPS + K_GROUPS * (2 if BACKWARD else 1)
    token = (tl.program_id(0) // groups).to(tl.int64)
    group = tl.program_id(0) % groups
    heads = (group * GROUP + tl.arange(0, GROUP)[:, None]).to(tl.int64)
    out = out_ptr + token * out_stride
    norm_input = norm_inputs_ptr + token * norm_inputs_stride
    token_cos_ptr = cos_ptr + token * HALF
    token_sin_ptr = sin_ptr + token * HALF
    if group < Q_GROUPS:
        _rotate_heads(
            q_ptr + token * q_stride,
            out,
            norm_input,
            q_weight_ptr,
            q_head_stride,
            token_cos_ptr,
            token_sin_ptr,
            eps,
            heads,
            Q_HEADS,
            DIM,
            HALF,
            BLOCK,
            NORM,
            BACKWARD,
        )
    elif group < Q_GROUPS + K_GROUPS:
        _rotate_heads(
            k_ptr + token * k_stride,
            out + Q_HEADS * DIM,
            norm_input + Q_HEADS * DIM,
            k_weight_ptr,
            k_head_stride,
            token_cos_ptr,
            token_sin_ptr,
            eps,
            heads - Q_GROUPS * GROUP,
            K_HEADS,
            DIM,
            HALF,
            BLOCK,
            NORM,
            BACKWARD,
        )
    elif BACKWARD:
        v_heads = heads - (Q_GROUPS + K_GROUPS) * GROUP
        for start in tl.static_range(0, DIM, 2 * BLOCK):
            index = start + tl.arange(0, 2 * BLOCK)[None, :]
            mask = (v_heads < K_HEADS) & (index < DIM)
            dv = tl.load(dv_ptr + token * dv_stride + v_heads * dv_head_stride + index, mask)
            tl.store(out + (Q_HEADS + K_HEADS + v_heads) * DIM + index, dv, mask)


class TorchRope:
    def rotate(
        self,
        q: Tensor,
        k: Tensor,
        cos: Tensor,
        sin: Tensor,
        out: Tensor,
        norms: HeadNorms | None = None,
        dv: Tensor | None = None,
    ) -> None:
        """Write `[tokens, heads, head_dim]` q and k, rotated, side by side to `out`, which they may be views of.

        With `dv` this is the backward pass: q and k are gradients, which are rotated by the opposite angle, and dv is
        written beside them.
        """
        heads = torch.cat([q, k], dim=1)
        half = cos.shape[1]
        backward = dv is not None
        if norms:
            weight = torch.cat([norms.q_weight.expand(q.shape[1:]), norms.k_weight.expand(k.shape[1:])])
            normalized = (norms.inputs.view_as(heads) if backward else heads).to(torch.float32, copy=True)
            rstd = torch.rsqrt(normalized.square().mean(2, keepdim=True) + norms.eps)
            normalized *= rstd
            if not backward:
                heads = normalized.mul_(weight)
        cos = cos[:, None]
        sin = -sin[:, None] if backward else sin[:, None]
        first, second, rest = heads.tensor_split([half, 2 * half], dim=2)
        heads = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=2)
        if norms and backward:
            heads *= weight
            heads.sub_(normalized * (heads * normalized).mean(2, keepdim=True)).mul_(rstd)
        width = heads[0].numel()
        out[:, :width] = heads.flatten(1)
        if dv is not None:
            out[:, width : width + dv[0].numel()] = dv.flatten(1)


class TritonRope:
    def rotate(
        self,
        q: Tensor,
        k: Tensor,
        cos: Tensor,
        sin: Tensor,
        out: Tensor,
        norms: HeadNorms | None = None,
        dv: Tensor | None = None,
    ) -> None:
        tokens, half = cos.shape
        backward = dv is not None
        # The kernel takes every pointer even if it reads nothing from it, so other tensors stand in for missing ones.
        q_weight, k_weight, eps, norm_inputs = norms or (out, out, 0.0, out)
        if dv is None:
            dv = k
        block = next_power_of_2(half)
        heads_per_group = cdiv(_PAIRS_PER_PROGRAM, block)
        q_groups = cdiv(q.shape[1], heads_per_group)
        k_groups = cdiv(k.shape[1], heads_per_group)
        dv_groups = k_groups if backward else 0
        _rotate[(tokens * (q_groups + k_groups + dv_groups),)](
            q,
            k,
            dv,
            out,
            cos,
            sin,
            q_weight,
            k_weight,
            eps,
            norm_inputs,
            *q.stride()[:2],
            *k.stride()[:2],
            *dv.stride()[:2],
            out.stride(0),
            norm_inputs.stride(0),
            q.shape[1],
            k.shape[1],
            q.shape[2],
            half,
            block,
            heads_per_group,
            q_groups,
            k_groups,
            NORM=norms is not None,
            BACKWARD=backward,
            num_warps=_WARPS,
        )
