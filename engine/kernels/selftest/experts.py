"""The self-test's operations for a mixture of experts."""

from torch import Tensor

from engine.kernels import Kernels
from engine.kernels.experts.activation import Activation
from engine.kernels.experts.matmul import LoraTerm, Matrices
from engine.kernels.experts.routing import Routing, Rows, TorchRouting
from engine.kernels.selftest.inputs import RANK, Random

# With these, an expert has a tile of rows and part of another, and a row more than one tile of columns.
_TOKENS = 200
_EXPERTS = 4
_ACTIVE = 3
_HIDDEN = 320


def _some_routing(random: Random) -> Routing:
    return TorchRouting().route(random(_TOKENS, _EXPERTS), _ACTIVE)


def _routing(kernels: Kernels, random: Random) -> list[Tensor]:
    routing = kernels.routing.route(random(50, 128), 8)
    return [routing.experts, routing.slots, routing.tokens, routing.bounds]


def _grouped_matmul(kernels: Kernels, random: Random) -> list[Tensor]:
    kernel = kernels.grouped_matmul
    routing = _some_routing(random)
    slots = _TOKENS * _ACTIVE
    experts = range(_EXPERTS)
    x = Rows(random(_TOKENS, _HIDDEN), by_token=True)
    matrices = random(_EXPERTS, _HIDDEN, _HIDDEN) / 16
    a = random(_EXPERTS, RANK, _HIDDEN)
    xa = random(slots, RANK)
    y = random(slots, _HIDDEN)
    dx = random(slots, _HIDDEN)
    kernel.multiply(x, Matrices(a, experts), routing, xa, scale=0.01)
    kernel.multiply(x, Matrices(matrices, experts), routing, y, bias=random(_EXPERTS, _HIDDEN).float())
    kernel.multiply(Rows(y), Matrices(matrices.mT, experts), routing, dx, LoraTerm(xa, a.mT))
    return [xa, y, dx]


def _outer_products(kernels: Kernels, random: Random) -> list[Tensor]:
    x = Rows(random(_TOKENS, _HIDDEN), by_token=True)
    d_a = random(_EXPERTS, RANK, _HIDDEN).float()
    kernels.outer_products.add(x, random(_TOKENS * _ACTIVE, RANK), _some_routing(random), d_a.mT)
    return [d_a]


def _expert_activation(kernels: Kernels, random: Random) -> list[Tensor]:
    slots = TorchRouting().route(random(2, _EXPERTS), _ACTIVE).slots
    weights = random(*slots.shape).float()
    results = []
    for activation in (Activation(), Activation(limit=1.0, slope=1.702)):
        gate_up = random(slots.numel(), 2 * 768)
        grad = random(slots.numel(), 768)
        out = kernels.expert_activation.forward(gate_up, slots, weights, activation)
        d_weights = kernels.expert_activation.backward(gate_up, slots, weights, activation, grad, remake=True)
        results += [out, d_weights, gate_up, grad]
    return results


def _combine(kernels: Kernels, random: Random) -> list[Tensor]:
    slots = TorchRouting().route(random(2, _EXPERTS), _ACTIVE).slots
    out = random(2, _HIDDEN)
    kernels.combine.add_up(random(slots.numel(), _HIDDEN), slots, out, [out, random(2, _HIDDEN)], scale=2.0)
    return [out]


OPERATIONS = {
    "routing": _routing,
    "grouped_matmul": _grouped_matmul,
    "outer_products": _outer_products,
    "expert_activation": _expert_activation,
    "combine": _combine,
}
