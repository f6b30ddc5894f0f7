"""Tensors of more than 2^31 elements. Their last rows are right only if offsets are 64-bit."""

import pytest
import torch

from engine.kernels.dropout import Dropout
from engine.weights.store import to_nf4
from tests.support.kernels import kernels, random
from tests.support.reference import error

pytestmark = pytest.mark.gpu

WIDTH, TAIL = 4096, 64
TOKENS = 2**31 // WIDTH + TAIL


def norm(k, x, thin):
    weight = x[-1].clone()
    rstd = k.norm.forward(x, weight, 1e-5, out=x)
    k.norm.backward(x, x, weight, rstd, out=x, skip=x)
    return x[-TAIL:]


def glu(k, x, thin):
    out = x.new_empty(len(x), WIDTH // 2)
    k.glu.forward(*x.chunk(2, dim=1), out)
    k.glu.backward(*x.chunk(2, dim=1), out, remake=True)
    return x[-TAIL:]


def rope(k, x, thin):
    angles = thin.float().repeat(1, 4)
    k.rope.rotate(*x.unflatten(1, (-1, 128)).split([24, 8], dim=1), angles.cos(), angles.sin(), x)
    return x[-TAIL:]


def loss(k, x, thin):
    k.loss.logprobs(x, (thin[:, 0].abs() * 100).long(), thin[:, 1].float())
    return x[-TAIL:]


def lora(k, x, thin):
    a, dropout = x[-16:] / 64, Dropout(0.1, thin[:, 0].float().view(torch.int32), 1)
    s, ds = torch.empty_like(thin), torch.empty_like(thin)
    da, db = torch.zeros_like(a, dtype=torch.float32), x.new_zeros(WIDTH, 16, dtype=torch.float32)
    k.lora.project(x, a, s, 16, 1.0, dropout)
    k.lora.output_grads(x, [slice(0, WIDTH)], thin, a.T.float().contiguous(), ds, db, 1.0)
    k.lora.a_grad(x, thin, da, 16, dropout)
    k.lora.add_dropped(x, thin * 16, a, 16, dropout)
    return torch.cat([(part / part.float().norm()).flatten() for part in (s[-TAIL:], ds[-TAIL:], da, db, x[-TAIL:])])


@pytest.fixture(autouse=True)
def _room():
    if torch.cuda.mem_get_info()[0] < 8 << 30:
        pytest.skip("needs 8 GiB free on the GPU")
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize("operation", [norm, glu, rope, loss, lora])
def test_last_rows(operation):
    tails = random(TAIL, WIDTH, dtype=torch.float16), random(TAIL, 16, dtype=torch.float16)
    wholes = [tail.new_zeros(TOKENS, tail.shape[1]) for tail in tails]
    for whole, tail in zip(wholes, tails, strict=True):
        whole[-TAIL:] = tail
    assert error(operation(kernels("triton"), *wholes), operation(kernels("torch"), *tails)) < 5e-3


def test_nf4_into_a_large_buffer():
    weight = to_nf4(random(3, WIDTH, dtype=torch.float16))
    out = torch.zeros(3, 2**30 + 64, dtype=torch.float16, device="cuda")[:, :WIDTH]
    expected = torch.empty(3, WIDTH, dtype=torch.float16, device="cuda")
    kernels("triton").quant.decode(weight, out)
    kernels("torch").quant.decode(weight, expected)
    assert error(out, expected) < 1e-3
