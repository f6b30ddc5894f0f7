import pytest
import torch
from transformers.models.phi3.modeling_phi3 import apply_rotary_pos_emb

from engine.kernels.rope import HeadNorms, angle_dtype
from tests.support.kernels import assert_accurate, every_version, inset, kernels, poisoned, random


@every_version
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "rotated", "normed"),
    [
        (9, 3, 24, 24, False),
        (32, 8, 128, 128, False),
        (9, 3, 24, 8, False),
        (9, 3, 24, 24, True),
        (4, 1, 256, 256, True),
    ],
)
def test_forward_in_place_and_backward_from_any_layout(kind, dtype, heads, kv_heads, head_dim, rotated, normed):
    def split(x):
        return x.unflatten(1, (-1, head_dim)).split([heads, kv_heads], dim=1)

    def norm(x, weight):
        return torch.nn.functional.rms_norm(x, [head_dim], eps=1e-2) * weight.to(x.dtype)

    def formula(x, grad):
        x = x.clone().requires_grad_()
        cos_and_sin = (half.repeat(1, 2).to(x.dtype) for half in (cos, sin))
        parts = [norm(part, weight) for part, weight in zip(split(x), weights, strict=True)] if normed else split(x)
        out = torch.cat(apply_rotary_pos_emb(*parts, *cos_and_sin), dim=1).flatten(1)
        return out, torch.autograd.grad(out, x, grad)[0]

    width = (heads + kv_heads) * head_dim
    angles = random(13, rotated // 2, scale=5)
    cos = angles.cos()
    sin = angles.sin()
    x = random(13, width, dtype=dtype)
    grad = random(13, width, dtype=dtype)
    out = inset(x)
    dx = poisoned(13, width + kv_heads * head_dim, dtype)
    weights = [random(head_dim, dtype=dtype) for _ in "qk"]
    norms = HeadNorms(*weights, 1e-2, inset(x)) if normed else None
    stored = cos.to(angle_dtype(dtype)), sin.to(angle_dtype(dtype))
    kernels(kind).rope.rotate(*split(out), *stored, out, norms=norms)
    dv = random(13, kv_heads, head_dim, dtype=dtype)
    dq, dk, dv = (part.transpose(0, 1).contiguous().transpose(0, 1) for part in (*split(grad), dv))
    kernels(kind).rope.rotate(dq, dk, *stored, dx, norms, dv)
    assert_accurate([out, dx[:, :width]], formula, x, grad)
    assert torch.equal(dx[:, width:], dv.flatten(1))
