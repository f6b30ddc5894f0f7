from bisect import bisect_left
from functools import partial

import pytest
import torch

from engine.kernels.dropout import Dropout, scramble
from engine.kernels.lora.dropout_matmuls import dropout_matmuls
from engine.kernels.splits import Tile
from tests.support.kernels import DTYPES, assert_accurate, every_version, inset, kernels, poisoned, random
from tests.support.reference import DEVICE

SHAPES = [
    pytest.param(37, 72, 3, 3, id="odd"),
    pytest.param(150, 320, 1, 80, id="large-rank"),
    pytest.param(128, 256, 2, 16, id="whole-tiles"),
    pytest.param(37, 72, 4, 16, id="four"),
    pytest.param(19, 40, 7, 3, id="seven"),
    pytest.param(2111, 2560, 4, 16, id="real-four", marks=pytest.mark.gpu),
    pytest.param(300, 576, 4, 64, id="four-of-a-large-rank", marks=pytest.mark.gpu),
    pytest.param(2111, 4096, 3, 16, id="real", marks=pytest.mark.gpu),
    pytest.param(300, 576, 3, 64, id="three-of-a-large-rank", marks=pytest.mark.gpu),
]


def make_dropout(rate, tokens, stream=5):
    return Dropout(rate, scramble(torch.arange(tokens, dtype=torch.int32, device=DEVICE)), stream)


@every_version
@pytest.mark.parametrize(("tokens", "width", "adapters", "rank"), SHAPES)
@pytest.mark.parametrize("rate", [0, 0.3])
def test_matmuls_on_the_input_side(kind, dtype, tokens, width, adapters, rank, rate):
    def formula(x, a, d_xa, dx):
        x = x.clone().requires_grad_()
        a = a.clone().requires_grad_()
        inputs = [x * dropout.mask(index, width) / (1 - rate) if rate else x for index in range(adapters)]
        xa = torch.cat([its_x @ its_a.T for its_x, its_a in zip(inputs, a.split(rank), strict=True)], dim=1)
        through_lora, da = torch.autograd.grad(xa, (x, a), d_xa)
        return [xa * 0.7, da + earlier.to(torch.promote_types(da.dtype, torch.float32)), dx + through_lora][: len(got)]

    lora = kernels(kind).lora
    xa_width = adapters * rank
    dropout = make_dropout(rate, tokens) if rate else None
    x = random(tokens, width, dtype=dtype)
    dx = random(tokens, width, dtype=dtype)
    a = random(xa_width, width, dtype=dtype, scale=0.1)
    d_xa = random(tokens, xa_width, dtype=dtype)
    earlier = random(xa_width, width)
    got = [poisoned(tokens, xa_width, dtype), earlier.clone()]
    lora.project(inset(x), inset(a), got[0], rank, 0.7, dropout)
    lora.a_grad(inset(x), inset(d_xa), got[1], rank, dropout)
    if dropout:
        got.append(inset(dx))
        lora.add_dropped(got[2], inset(d_xa), inset(a), rank, dropout)
    assert_accurate(got, formula, x, a, d_xa, dx)


@every_version
@pytest.mark.parametrize(
    ("tokens", "spans", "rank"),
    [
        (37, [(0, 136), (136, 176), (176, 216)], 3),
        (37, [(0, 24), (72, 144)], 8),
        (150, [(16, 336)], 80),
        (37, [(0, 136), (136, 208), (208, 211), (211, 214)], 16),
        (37, [(0, 136), (208, 211), (211, 214)], 3),
        (37, [(0, 8), (8, 16), (24, 32), (32, 104), (104, 105), (110, 180)], 3),
        pytest.param(2111, [(0, 8192), (8192, 12288), (12288, 12320), (12320, 12352)], 16, marks=pytest.mark.gpu),
        pytest.param(300, [(0, 10240), (10240, 16384), (16384, 16432), (16432, 16480)], 64, marks=pytest.mark.gpu),
        pytest.param(2111, [(0, 4096), (4096, 5120), (5120, 6144)], 16, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_matmuls_on_the_output_side(kind, dtype, tokens, spans, rank):
    def formula(dy, xa):
        parts = list(zip(spans, bs, xa.split(rank, dim=1), strict=True))
        d_xa = torch.cat([dy[:, span] @ b.to(dy.dtype) * 0.7 for span, b, _ in parts], dim=1)
        return d_xa, torch.cat([dy[:, span].T @ its_xa for span, _, its_xa in parts]) + earlier

    spans = [slice(*span) for span in spans]
    xa_width = len(spans) * rank
    dy = random(tokens, spans[-1].stop, dtype=dtype)
    xa = random(tokens, xa_width, dtype=dtype)
    bs = [random(span.stop - span.start, rank, scale=0.1) for span in spans]
    earlier = random(*torch.cat(bs).shape)
    d_xa = poisoned(tokens, xa_width, dtype)
    db = earlier.clone()
    kernels(kind).lora.output_grads(inset(dy), spans, inset(xa), torch.cat(bs), d_xa, db, 0.7)
    assert_accurate([d_xa, db], formula, dy, xa)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("over_tokens", [False, True])
def test_the_kernel_drops_exactly_what_the_pytorch_reference_does(dtype, over_tokens):
    """Sums of small integers are exact. Each program takes several tiles, and one element is at the threshold."""
    tokens = 300
    width = 200
    rank = 16
    at_rate = partial(make_dropout, tokens=tokens)
    steps = bisect_left(range(2**32), True, key=lambda step: not at_rate(step / 2**32).mask(1, 1)[0, 0])
    x = torch.randint(1, 9, (tokens, width), device=DEVICE).to(dtype)
    factor = torch.randint(1, 9, (tokens, 3 * rank) if over_tokens else (3 * rank, width), device=DEVICE).to(dtype)
    for dropout in (at_rate((steps - 1) / 2**32), at_rate(steps / 2**32)):
        partials = dropout_matmuls(
            inset(x), inset(factor), rank, dropout, Tile(32, 64, 4, 2, concurrent_programs=12), over_tokens
        )
        masked = torch.stack([x * dropout.mask(adapter, width) for adapter in range(3)]).double()
        if over_tokens:
            expected = (factor.T.double().unflatten(0, (3, rank)) @ masked).flatten(0, 1)
        else:
            expected = (factor.double().unflatten(0, (3, rank)) @ masked.mT).flatten(0, 1).T
        assert torch.equal(partials.sum(0).double(), expected)


@pytest.mark.parametrize("rate", [0.05, 0.5])
def test_masks_look_independent(rate):
    size = 1024
    first, second = (~make_dropout(rate, size).mask(adapter, size) for adapter in range(2))

    def assert_rate(events, expected, sigmas=5):
        sigma = (expected * (1 - expected) / events.numel()) ** 0.5
        assert abs(events.float().mean().item() - expected) < sigmas * sigma

    assert_rate(first, rate)
    for one, other in ((first, second), (first[::2], first[1::2]), (first[:, ::2], first[:, 1::2])):
        assert_rate(one & other, rate**2)
    assert_rate(first[::2, ::2] & first[1::2, ::2] & first[::2, 1::2] & first[1::2, 1::2], rate**4)
    for line in (*first, *first.T):
        assert_rate(line, rate, sigmas=6)
