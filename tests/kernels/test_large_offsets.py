"""Tensors of more than 2^31 elements. Their last rows are right only if offsets are 64-bit."""

import pytest
import torch

from engine.kernels.attention.heads import HeadLayout
from engine.kernels.dropout import Dropout
from engine.kernels.quant import BlockFp8, Int8, Mxfp4, Nf4
from engine.weights.quantizing import to_nf4
from tests.support.kernels import kernels, random
from tests.support.reference import error

pytestmark = pytest.mark.gpu

WIDTH = 4096
TAIL = 64
TOKENS = 2**31 // WIDTH + TAIL


def norm(operations, x, narrow):
    weight = x[-1].clone()
    rstd = operations.norm.forward(x, weight, 1e-5, out=x)
    operations.norm.backward(x, x, weight, rstd, out=x, skip=x)
    return x[-TAIL:]


def glu(operations, x, narrow):
    out = x.new_empty(len(x), WIDTH // 2)
    operations.glu.forward(*x.chunk(2, dim=1), out)
    operations.glu.backward(*x.chunk(2, dim=1), out, remake=True)
    return x[-TAIL:]


def rope(operations, x, narrow):
    angles = narrow.float().repeat(1, 4)
    layout = HeadLayout(16, 8, 128)
    operations.rope.forward(x, layout, angles.cos(), angles.sin(), None, layout.split(x))
    return x[-TAIL:]


def attention_gate(operations, x, narrow):
    layout = HeadLayout(16, 0, 128, is_gated=True)
    gated = x.new_empty(len(x), WIDTH // 2)
    operations.attention_gate.forward(layout.split(x).q, layout.gates(x), gated)
    return gated[-TAIL:]


def loss(operations, x, narrow):
    operations.loss.logprobs(x, (narrow[:, 0].abs() * 100).long(), narrow[:, 1].float())
    return x[-TAIL:]


def lora(operations, x, narrow):
    a = x[-16:] / 64
    dropout = Dropout(0.1, narrow[:, 0].float().view(torch.int32), 1)
    xa = torch.empty_like(narrow)
    d_xa = torch.empty_like(narrow)
    da = torch.zeros_like(a, dtype=torch.float32)
    db = x.new_zeros(WIDTH, 16, dtype=torch.float32)
    operations.lora.project(x, a, xa, 16, 1.0, dropout)
    operations.lora.output_grads(x, [slice(0, WIDTH)], narrow, a.T.float().contiguous(), d_xa, db, 1.0)
    operations.lora.a_grad(x, narrow, da, 16, dropout)
    operations.lora.add_dropped(x, narrow * 16, a, 16, dropout)
    return torch.cat([(part / part.float().norm()).flatten() for part in (xa[-TAIL:], d_xa[-TAIL:], da, db, x[-TAIL:])])


@pytest.fixture(autouse=True)
def _room():
    if torch.cuda.mem_get_info()[0] < 8 << 30:
        pytest.skip("needs 8 GiB free on the GPU")
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize("operation", [norm, glu, rope, attention_gate, loss, lora])
def test_last_rows(operation):
    tails = [random(TAIL, WIDTH, dtype=torch.float16), random(TAIL, 16, dtype=torch.float16)]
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


def quantized(name, data, small):
    """`data` has a byte for each weight, and `small` one for every 32."""
    packed = data[:, : WIDTH // 2].flatten()
    floats = small.float()
    weights = {
        "nf4": lambda: Nf4(packed, torch.arange(16.0, device="cuda"), floats[:, : WIDTH // 64].flatten()),
        "int8": lambda: Int8(data.view(torch.int8), floats[:, 0].contiguous()),
        "fp8": lambda: BlockFp8(data, floats[:, : WIDTH // 128].contiguous(), (1, 128)),
        "mxfp4": lambda: Mxfp4(packed, small),
    }
    return weights[name]()


@pytest.mark.parametrize("name", ["nf4", "int8", "fp8", "mxfp4"])
def test_the_last_experts_of_a_large_stack(name):
    tails = [torch.randint(100, 127, (TAIL, width), dtype=torch.uint8, device="cuda") for width in (WIDTH, WIDTH // 32)]
    wholes = [tail.new_zeros(TOKENS, tail.shape[1]) for tail in tails]
    for whole, tail in zip(wholes, tails, strict=True):
        whole[-TAIL:] = tail
    out = torch.empty(TAIL, WIDTH, device="cuda")
    expected = torch.empty_like(out)
    kernels("triton").quant.decode(quantized(name, *wholes), out, TOKENS - TAIL)
    kernels("torch").quant.decode(quantized(name, *tails), expected)
    assert error(out, expected) < 1e-6
