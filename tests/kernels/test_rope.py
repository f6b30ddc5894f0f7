import pytest
import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from tests.support.kernels import assert_accurate, every_version, inset, kernels, poisoned, random


@every_version
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(9, 3, 24), (32, 8, 128)])
def test_forward_in_place_and_backward_from_any_layout(kind, dtype, heads, kv_heads, head_dim):
    def split(x):
        return x.unflatten(1, (-1, head_dim)).split([heads, kv_heads], dim=1)

    def formula(x, grad):
        x = x.clone().requires_grad_()
        tables = (table.repeat(1, 2).to(x.dtype) for table in (cos, sin))
        out = torch.cat(apply_rotary_pos_emb(*split(x), *tables), dim=1).flatten(1)
        return out, torch.autograd.grad(out, x, grad)[0]

    width, angles = (heads + kv_heads) * head_dim, random(13, head_dim // 2, scale=5)
    cos, sin = angles.cos(), angles.sin()
    x, grad = random(13, width, dtype=dtype), random(13, width, dtype=dtype)
    out, dx = inset(x), poisoned(13, width, dtype)
    kernels(kind).rope.rotate(*split(out), cos, sin, out)
    head_major = (part.transpose(0, 1).contiguous().transpose(0, 1) for part in split(grad))
    kernels(kind).rope.rotate(*head_major, cos, sin, dx, backward=True)
    assert_accurate([out, dx], formula, x, grad)
