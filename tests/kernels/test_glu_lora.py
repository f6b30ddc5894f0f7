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
        pytest.param(2111, 14336, 16, 0, False, marks=pytest.mark.gpu),
        pytest.param(70, 14336, 16, 0.05, False, marks=pytest.mark.gpu),
    ],
)
def test_forward_and_backward(kind, dtype, tokens, width, rank, rate, gelu):
    def formula(gate_up, grad, a, down_d_xa, xa):
        gate_up = gate_up.clone().requires_grad_()
        a = a.clone().requires_grad_()
        gate, up = gate_up.chunk(2, dim=1)
        functions = torch.nn.functional
        hidden = (functions.gelu(gate, approximate="tanh") if gelu else functions.silu(gate)) * up
        down_xa = (hidden * dropout.mask(0, width) / (1 - rate) if rate else hidden) @ a.T
        (da,) = torch.autograd.grad(down_xa, a, down_d_xa, retain_graph=True)
        (dy,) = torch.autograd.grad(hidden, gate_up, grad)
        sides = list(zip(dy.chunk(2, dim=1), b.to(dy.dtype).chunk(2), xa.chunk(2, dim=1), strict=True))
        d_xa = torch.cat([y @ its_b for y, its_b, _ in sides], dim=1)
        db = torch.cat([y.T @ its_xa for y, _, its_xa in sides])
        return hidden, 0.7 * down_xa, dy, 0.7 * d_xa, db + earlier_db, da + earlier_da

    dropout = Dropout(rate, scramble(torch.arange(tokens, dtype=torch.int32, device=DEVICE)), 5) if rate else None
    gate_up, grad, down_d_xa, xa = (random(tokens, size, dtype=dtype) for size in (2 * width, width, rank, 2 * rank))
    a = random(rank, width, dtype=dtype, scale=0.1)
    b = random(2 * width, rank, scale=0.1)
    earlier_db = random(2 * width, rank)
    earlier_da = random(rank, width)
    hidden = poisoned(tokens, width, dtype)
    down_xa = poisoned(tokens, rank, dtype)
    dy = inset(gate_up)
    fused = kernels(kind).glu_lora
    fused.forward(dy, hidden, inset(a), down_xa, 0.7, dropout, gelu)
    adapters = GateUp(inset(xa), b, poisoned(tokens, 2 * rank, dtype), earlier_db.clone())
    down = Down(inset(down_d_xa), earlier_da.clone(), dropout)
    fused.backward(dy, inset(grad), adapters, down, 0.7, gelu)
    assert_accurate(
        [hidden, down_xa, dy, adapters.d_xa, adapters.db, down.da], formula, gate_up, grad, a, down_d_xa, xa
    )
