import pytest
import torch
from torch.nn.functional import rms_norm
from transformers.models.phi3.modeling_phi3 import apply_rotary_pos_emb

from engine.kernels.attention.heads import HeadLayout, HeadNorms, Heads
from engine.kernels.rope import angle_dtype
from tests.support.kernels import assert_accurate, every_version, inset, kernels, poisoned, random

TOKENS = 7
EPS = 1e-2
# Each has a layout, how much of a head is rotated, and the heads that have a norm.
CASES = {
    "odd": (HeadLayout(9, 3, 24), 24, ""),
    "several-programs": (HeadLayout(32, 8, 128), 128, ""),
    "partial": (HeadLayout(9, 3, 24), 8, ""),
    "norms": (HeadLayout(9, 3, 24), 24, "qk"),
    "wide-norms": (HeadLayout(4, 1, 256), 256, "qk"),
    "partial-norms-gated": (HeadLayout(16, 4, 256, is_gated=True), 64, "qk"),
    "partial-v-norm": (HeadLayout(9, 3, 24), 12, "qkv"),
    "k-is-v": (HeadLayout(8, 5, 512, k_is_v=True), 512, "qkv"),
    "partial-k-is-v": (HeadLayout(4, 2, 24, k_is_v=True), 8, "qkv"),
    "only-q": (HeadLayout(4, 0, 24), 24, "qkv"),
}


def by_head(values, layout):
    return values.unflatten(1, (-1, layout.head_dim)).split([layout.heads, layout.kv_heads, layout.kv_heads], dim=1)


@every_version
@pytest.mark.parametrize("case", CASES)
def test_forward_and_backward_from_any_strides(kind, dtype, case):
    layout, rotated, normed = CASES[case]
    head_dim = layout.head_dim
    q_columns = layout.heads * layout.columns_per_q_head
    kv_width = layout.kv_heads * head_dim
    angles = random(TOKENS, rotated // 2, scale=5)
    weights = {name: random(head_dim, dtype=dtype) for name in "qk"}

    def formula(x, grad):
        x = x.clone().requires_grad_()
        heads = {
            "q": x[:, :q_columns].view(TOKENS, layout.heads, -1)[:, :, :head_dim],
            "k": x[:, q_columns : q_columns + kv_width].view(TOKENS, layout.kv_heads, head_dim),
            "v": x[:, x.shape[1] - kv_width :].view(TOKENS, layout.kv_heads, head_dim),
        }
        for name in normed:
            heads[name] = rms_norm(heads[name], [head_dim], eps=EPS)
            if name in weights:
                heads[name] = heads[name] * weights[name].to(x.dtype)
        cos_and_sin = (half.repeat(1, 2).to(x.dtype) for half in (angles.cos(), angles.sin()))
        out = torch.cat([*apply_rotary_pos_emb(heads["q"], heads["k"], *cos_and_sin), heads["v"]], dim=1).flatten(1)
        return out, torch.autograd.grad(out, x, grad)[0]

    x = random(TOKENS, q_columns + (kv_width if layout.k_is_v else 2 * kv_width), dtype=dtype)
    grad = random(TOKENS, layout.heads * head_dim + 2 * kv_width, dtype=dtype)
    stored = [half.to(angle_dtype(dtype)) for half in (angles.cos(), angles.sin())]
    norms = HeadNorms(weights["q"], weights["k"], EPS, includes_v="v" in normed) if normed else None
    projected = inset(x)
    out = poisoned(*grad.shape, dtype) if normed else projected
    heads = Heads(*by_head(out, layout))
    if normed == "qk":
        heads.v.copy_(layout.split(projected).v)
    kernels(kind).rope.forward(projected, layout, *stored, norms, heads)

    grads = Heads(*(each.transpose(0, 1).contiguous().transpose(0, 1) for each in by_head(grad, layout)))
    dx = poisoned(*x.shape, dtype)
    kernels(kind).rope.backward(grads, layout, *stored, norms, projected, dx)
    if layout.is_gated:
        assert layout.gates(dx).isnan().all(), "wrote over the gates' gradient"
        layout.gates(dx).zero_()
    assert_accurate([out, dx], formula, x, grad)
    if "v" not in normed:
        assert torch.equal(layout.split(dx).v, grads.v)
