"""Rotary position embedding of the query and key heads, with the RMSNorms that some families give each head before it.

Forward takes the heads from the output of the q, k and v projections, and backward writes that output's gradient.
`cos` and `sin` are `[tokens, rotated / 2]`, in `angle_dtype`. The rest of a head, if any, is not rotated.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.attention.heads import HeadLayout, HeadNorms, Heads
from engine.kernels.launch import cdiv, next_power_of_2

# The pairs and the warps of a program.
_USUAL_PROGRAM = (1024, 8)
# For norms whose sums would otherwise cross warps, at a barrier each: of heads that are very wide, or in three pieces.
_ONE_WARP_PROGRAM = (256, 1)


def angle_dtype(activations: torch.dtype) -> torch.dtype:
    """The smallest type for cos and sin that is finer than 16-bit activations. fp16 has three bits more than bf16."""
    return torch.float16 if activations == torch.bfloat16 else torch.float32


@triton.jit
def _load(head_ptrs, exists, DIM: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr, REST: tl.constexpr):
    """Heads in three pieces: the two that RoPE pairs with each other, and the rest."""
    pairs = tl.arange(0, BLOCK)[None, :]
    first = tl.load(head_ptrs + pairs, (pairs < HALF) & exists, 0.0).to(tl.float32)
    second = tl.load(head_ptrs + HALF + pairs, (pairs < HALF) & exists, 0.0).to(tl.float32)
    rest = 0.0
    if REST > 0:
        others = 2 * HALF + tl.arange(0, REST)[None, :]
        rest = tl.load(head_ptrs + others, (others < DIM) & exists, 0.0).to(tl.float32)
    return first, second, rest


@triton.jit
def _mean(in_pairs, in_rest, DIM: tl.constexpr, REST: tl.constexpr):
    total = tl.sum(in_pairs, 1)
    if REST > 0:
        total += tl.sum(in_rest, 1)
    return total[:, None] / DIM


@triton.jit
def _transform(
    projected_ptrs,
    head_ptrs,
    exists,
    cos,
    sin,
    weight_ptr,
    norm_input_ptrs,
    dv_ptrs,
    eps,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    REST: tl.constexpr,
    NORM: tl.constexpr,
    BACKWARD: tl.constexpr,
):
    """Normalize, weight and rotate some heads of one token, or go back. A step whose argument is None is left out."""
    source_ptrs = head_ptrs if BACKWARD else projected_ptrs
    target_ptrs = projected_ptrs if BACKWARD else head_ptrs
    first, second, rest = _load(source_ptrs, exists, DIM, HALF, BLOCK, REST)
    if weight_ptr is not None:
        first_weight, second_weight, rest_weight = _load(weight_ptr, True, DIM, HALF, BLOCK, REST)
    if NORM and not BACKWARD:
        rstd = tl.rsqrt(_mean(first * first + second * second, rest * rest, DIM, REST) + eps)
        first *= rstd
        second *= rstd
        rest *= rstd
        if weight_ptr is not None:
            first *= first_weight
            second *= second_weight
            rest *= rest_weight
    if cos is not None:
        rotated_first = first * cos - second * sin
        second = second * cos + first * sin
        first = rotated_first
    if NORM and BACKWARD:
        if weight_ptr is not None:
            first *= first_weight
            second *= second_weight
            rest *= rest_weight
        if dv_ptrs is not None:
            first_dv, second_dv, rest_dv = _load(dv_ptrs, exists, DIM, HALF, BLOCK, REST)
            first += first_dv
            second += second_dv
            rest += rest_dv
        first_x, second_x, rest_x = _load(norm_input_ptrs, exists, DIM, HALF, BLOCK, REST)
        rstd = tl.rsqrt(_mean(first_x * first_x + second_x * second_x, rest_x * rest_x, DIM, REST) + eps)
        projection = _mean(first * first_x + second * second_x, rest * rest_x, DIM, REST) * rstd * rstd
        first = rstd * (first - first_x * projection)
        second = rstd * (second - second_x * projection)
        rest = rstd * (rest - rest_x * projection)
    pairs = tl.arange(0, BLOCK)[None, :]
    tl.store(target_ptrs + pairs, first, (pairs < HALF) & exists)
    tl.store(target_ptrs + HALF + pairs, second, (pairs < HALF) & exists)
    if REST > 0:
        others = 2 * HALF + tl.arange(0, REST)[None, :]
        tl.store(target_ptrs + others, rest, (others < DIM) & exists)


@triton.jit
def _rotate(
    projected_ptr,
    q_ptr,
    k_ptr,
    v_ptr,
    cos_ptr,
    sin_ptr,
    q_weight_ptr,
    k_weight_ptr,
    eps,
    norm_inputs_ptr,
    projected_stride,
    norm_inputs_stride,
    q_stride,
    q_head_stride,
    k_stride,
    k_head_stride,
    v_stride,
    v_head_stride,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    Q_COLUMNS: tl.constexpr,
    K_IS_V: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    REST: tl.constexpr,
    GROUP: tl.constexpr,
    Q_GROUPS: tl.constexpr,
    K_GROUPS: tl.constexpr,
    V_GROUPS: tl.constexpr,
    NORM: tl.constexpr,
    V_NORM: tl.constexpr,
    BACKWARD: tl.constexpr,
):
    """A program takes one group of GROUP heads of one token, so that none of its reads waits for a write.

    A token has groups of q heads, then of k heads, then of v heads. A q head and any gate of it take Q_COLUMNS.
    """
    token = (tl.program_id(0) // (Q_GROUPS + K_GROUPS + V_GROUPS)).to(tl.int64)
    group = tl.program_id(0) % (Q_GROUPS + K_GROUPS + V_GROUPS)
    heads = (group * GROUP + tl.arange(0, GROUP)[:, None]).to(tl.int64)
    projected = projected_ptr + token * projected_stride
    norm_inputs = norm_inputs_ptr + token * norm_inputs_stride
    pairs = tl.arange(0, BLOCK)[None, :]
    cos = tl.load(cos_ptr + token * HALF + pairs, pairs < HALF, 0.0).to(tl.float32)
    sin = tl.load(sin_ptr + token * HALF + pairs, pairs < HALF, 0.0).to(tl.float32)
    if BACKWARD:
        sin = -sin
    if group < Q_GROUPS:
        columns = heads * Q_COLUMNS
        _transform(
            projected + columns,
            q_ptr + token * q_stride + heads * q_head_stride,
            heads < Q_HEADS,
            cos,
            sin,
            q_weight_ptr,
            norm_inputs + columns,
            None,
            eps,
            DIM,
            HALF,
            BLOCK,
            REST,
            NORM,
            BACKWARD,
        )
    elif group < Q_GROUPS + K_GROUPS:
        heads -= Q_GROUPS * GROUP
        columns = Q_HEADS * Q_COLUMNS + heads * DIM
        _transform(
            projected + columns,
            k_ptr + token * k_stride + heads * k_head_stride,
            heads < KV_HEADS,
            cos,
            sin,
            k_weight_ptr,
            norm_inputs + columns,
            v_ptr + token * v_stride + heads * v_head_stride if K_IS_V else None,
            eps,
            DIM,
            HALF,
            BLOCK,
            REST,
            NORM,
            BACKWARD,
        )
    elif V_GROUPS > 0:
        heads -= (Q_GROUPS + K_GROUPS) * GROUP
        columns = Q_HEADS * Q_COLUMNS + (heads if K_IS_V else KV_HEADS + heads) * DIM
        _transform(
            projected + columns,
            v_ptr + token * v_stride + heads * v_head_stride,
            heads < KV_HEADS,
            None,
            None,
            None,
            norm_inputs + columns,
            None,
            eps,
            DIM,
            HALF,
            BLOCK,
            REST,
            V_NORM,
            BACKWARD,
        )


def rope_scratch_bytes(in_triton: frozenset[str], tokens: int, q_width: int) -> int:
    """The PyTorch fallback's backward holds four fp32 copies of q."""
    return 0 if "rope" in in_triton else 16 * tokens * q_width


class TorchRope:
    def forward(
        self, projected: Tensor, layout: HeadLayout, cos: Tensor, sin: Tensor, norms: HeadNorms | None, out: Heads
    ) -> None:
        """Write the finished heads to `out`. Without norms it may be views of `projected`.

        v is written only if it has a norm.
        """
        inputs = layout.split(projected)
        weights = (norms.q_weight, norms.k_weight) if norms else (None, None)
        for x, weight, target in zip(inputs[:2], weights, out[:2], strict=True):
            if norms and weight is not None:
                x = _normalized(x, norms.eps)[0].mul_(weight)
            target.copy_(_rotated(x, cos, sin))
        if norms and norms.includes_v:
            out.v.copy_(_normalized(inputs.v, norms.eps)[0])

    def backward(
        self,
        grads: Heads,
        layout: HeadLayout,
        cos: Tensor,
        sin: Tensor,
        norms: HeadNorms | None,
        projected: Tensor,
        out: Tensor,
    ) -> None:
        """Write the gradient of `projected` to `out`, but for that of any gates. Only norms read `projected`."""
        targets = layout.split(out)
        if norms is None:
            targets.q.copy_(_rotated(grads.q, cos, -sin))
            targets.k.copy_(_rotated(grads.k, cos, -sin))
            targets.v.copy_(grads.v)
            return
        inputs = layout.split(projected)
        targets.q.copy_(_through_norm(_rotated(grads.q, cos, -sin).float().mul_(norms.q_weight), inputs.q, norms.eps))
        dk = _rotated(grads.k, cos, -sin).float().mul_(norms.k_weight)
        if layout.k_is_v:
            # Up to k's weight, k and v are the same normalized heads.
            dk += grads.v
        elif norms.includes_v:
            targets.v.copy_(_through_norm(grads.v.to(torch.float32, copy=True), inputs.v, norms.eps))
        else:
            targets.v.copy_(grads.v)
        targets.k.copy_(_through_norm(dk, inputs.k, norms.eps))


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[1]
    cos = cos[:, None]
    sin = sin[:, None]
    first, second, rest = heads.tensor_split([half, 2 * half], dim=2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=2)


def _normalized(heads: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """In fp32, with each head's 1 / RMS."""
    heads = heads.to(torch.float32, copy=True)
    rstd = torch.rsqrt(heads.square().mean(2, keepdim=True) + eps)
    return heads.mul_(rstd), rstd


def _through_norm(grad: Tensor, x: Tensor, eps: float) -> Tensor:
    """Turn the fp32 gradient of the normalized heads into that of `x`, in place."""
    normalized, rstd = _normalized(x, eps)
    return grad.sub_(normalized * (grad * normalized).mean(2, keepdim=True)).mul_(rstd)


class TritonRope:
    def forward(
        self, projected: Tensor, layout: HeadLayout, cos: Tensor, sin: Tensor, norms: HeadNorms | None, out: Heads
    ) -> None:
        _launch(projected, out, layout, cos, sin, norms, projected, backward=False)

    def backward(
        self,
        grads: Heads,
        layout: HeadLayout,
        cos: Tensor,
        sin: Tensor,
        norms: HeadNorms | None,
        projected: Tensor,
        out: Tensor,
    ) -> None:
        _launch(out, grads, layout, cos, sin, norms, projected, backward=True)


def _launch(
    projected: Tensor,
    heads: Heads,
    layout: HeadLayout,
    cos: Tensor,
    sin: Tensor,
    norms: HeadNorms | None,
    norm_inputs: Tensor,
    backward: bool,
) -> None:
    """In backward, `projected` and `heads` are gradients."""
    tokens, half = cos.shape
    q_weight, k_weight, eps, normalizes_v = norms or (None, None, 0.0, False)
    block = next_power_of_2(half)
    unrotated = layout.head_dim - 2 * half
    rest = next_power_of_2(unrotated) if unrotated else 0
    takes_one_warp = norms is not None and (unrotated > 0 or layout.head_dim > 256)
    pairs_per_program, warps = _ONE_WARP_PROGRAM if takes_one_warp else _USUAL_PROGRAM
    heads_per_group = cdiv(pairs_per_program, max(block, rest // 2))
    q_groups = cdiv(layout.heads, heads_per_group)
    k_groups = cdiv(layout.kv_heads, heads_per_group)
    # Backward copies v's gradient even if v has no norm, unless it goes into that of k.
    takes_v = not layout.k_is_v if backward else normalizes_v
    v_groups = k_groups if takes_v else 0
    _rotate[(tokens * (q_groups + k_groups + v_groups),)](
        projected,
        *heads,
        cos,
        sin,
        q_weight,
        k_weight,
        eps,
        norm_inputs,
        projected.stride(0),
        norm_inputs.stride(0),
        *heads.q.stride()[:2],
        *heads.k.stride()[:2],
        *heads.v.stride()[:2],
        layout.heads,
        layout.kv_heads,
        layout.head_dim,
        layout.columns_per_q_head,
        layout.k_is_v,
        half,
        block,
        rest,
        heads_per_group,
        q_groups,
        k_groups,
        v_groups,
        NORM=norms is not None,
        V_NORM=normalizes_v,
        BACKWARD=backward,
        num_warps=warps,
    )
