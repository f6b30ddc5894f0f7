import pytest
import torch

from engine.kernels.dropout import Dropout, scramble
from engine.kernels.glu_lora import Down, GateUp
from tests.support.kernels import assert_accurate, every_version, inset, kernels, poisoned, random
from tests.support.reference import DEVICE


@every_version
@pytest.mark.parametrize(
    ("tokens", "width", "rank", "rate", "gelu"),
    [
        (37, 72, 3, 0, False),
        (37, 72, 32, 0.3, True),
        *(
            pytest.param(tokens, 14336, 16, rate, False, marks=pytest.mark.gpu)
            for tokens, rate in [(2111, 0), (70, 0.05)]
        ),
    ],
)
def test_forward_and_backward(kind, dtype, tokens, width, rank, rate, gelu):
    def formula(gate_up, grad, a, down_ds, s):
        gate_up, a = gate_up.clone().requires_grad_(), a.clone().requires_grad_()
        gate, up = gate_up.chunk(2, dim=1)
        functions = torch.nn.functional
        hidden = (functions.gelu(gate, approximate="tanh") if gelu else functions.silu(gate)) * up
        down_s = (hidden * dropout.mask(0, width) / (1 - rate) if rate else hidden) @ a.T
        (da,) = torch.autograd.grad(down_s, a, down_ds, retain_graph=True)
        (dy,) = torch.autograd.grad(hidden, gate_up, grad)
        sides = list(zip(dy.chunk(2, dim=1), b.to(dy.dtype).chunk(2), s.chunk(2, dim=1), strict=True))
        ds, db = (
            torch.cat([y @ its_b for y, its_b, _ in sides], dim=1),
            torch.cat([y.T @ its_s for y, _, its_s in sides]),
        )
        return hidden, 0.7 * down_s, dy, 0.7 * ds, db + earlier_db, da + earlier_da

    dropout = Dropout(rate, scramble(torch.arange(tokens, dtype=torch.int32, device=DEVICE)), 5) if rate else None
    gate_up, grad, down_ds, s = (random(tokens, size, dtype=dtype) for size in (2 * width, width, rank, 2 * rank))
    a, b = random(rank, width, dtype=dtype, scale=0.1), random(2 * width, rank, scale=0.1)
    earlier_db, earlier_da = random(2 * width, rank), random(rank, width)
    hidden, down_s, dy, fused = (
        poisoned(tokens, width, dtype),
        poisoned(tokens, rank, dtype),
        inset(gate_up),
        kernels(kind).glu_lora,
    )
    fused.forward(dy, hidden, inset(a), down_s, 0.7, dropout, gelu)
    before = GateUp(inset(s), b, poisoned(tokens, 2 * rank, dtype), earlier_db.clone())
    fused.backward(dy, inset(grad), before, down := Down(inset(down_ds), earlier_da.clone(), dropout), 0.7, gelu)
    assert_accurate([hidden, down_s, dy, before.ds, before.db, down.da], formula, gate_up, grad, a, down_ds, s)
