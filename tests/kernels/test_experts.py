import pytest
import torch

from engine.kernels.experts.activation import Activation
from engine.kernels.experts.matmul import LoraTerm, Matrices
from engine.kernels.experts.routing import Rows
from tests.support.kernels import assert_accurate, every_version, inset, kernels, poisoned, random
from tests.support.reference import DEVICE

EXPERTS = 6
ACTIVE = 2


def uneven_routing(tokens):
    """Expert 1 gets every token, and experts 2 and 5 get none."""
    scores = random(tokens, EXPERTS) + torch.tensor([0, 99, -99, 1, -1, -99], device=DEVICE)
    return kernels("torch").routing.route(scores, ACTIVE)


def expert_of_each_slot(routing):
    return torch.repeat_interleave(routing.bounds.diff())


def assert_sorted_by_expert(routing, experts):
    tokens, active = routing.experts.shape
    assert routing.slots.flatten().sort().values.tolist() == list(range(tokens * active))
    assert routing.bounds[0] == 0
    assert routing.bounds.diff().tolist() == routing.experts.flatten().bincount(minlength=experts).tolist()
    assert torch.equal(expert_of_each_slot(routing)[routing.slots].long(), routing.experts)
    assert routing.tokens[routing.slots].tolist() == [[token] * active for token in range(tokens)]
    assert ((expert_of_each_slot(routing) * tokens + routing.tokens).diff() > 0).all()


@every_version
@pytest.mark.parametrize(("tokens", "experts", "active"), [(1, 4, 4), (70, 6, 3), (33, 160, 8)])
def test_routing(kind, dtype, tokens, experts, active):
    scores = inset(random(tokens, experts, dtype=dtype).mul(4).round())  # with many ties
    routing = kernels(kind).routing.route(scores, active)
    best_first = [sorted(range(experts), key=lambda expert: -row[expert]) for row in scores.tolist()]
    assert routing.experts.tolist() == [row[:active] for row in best_first]
    assert_sorted_by_expert(routing, experts)


@pytest.mark.parametrize("kind", ["triton", "torch"])
def test_scores_that_have_overflowed_still_give_slots_that_exist(kind):
    scores = random(4, EXPERTS)
    scores[0] = torch.nan
    scores[1] = -torch.inf
    scores[2, 1:] = torch.inf
    assert_sorted_by_expert(kernels(kind).routing.route(scores, 3), EXPERTS)


@every_version
@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs", "rank", "is_transposed"),
    [
        (1, 64, 64, 16, False),
        (150, 80, 72, 4, True),
        pytest.param(700, 600, 320, 80, False, marks=pytest.mark.gpu),
        pytest.param(700, 600, 320, 16, True, marks=pytest.mark.gpu),
    ],
)
def test_grouped_matmul_in_chunks_with_lora_and_a_bias(kind, dtype, tokens, outputs, inputs, rank, is_transposed):
    routing = uneven_routing(tokens)
    x = inset(random(tokens, inputs, dtype=dtype))
    matrices = random(EXPERTS, outputs, inputs, dtype=dtype, scale=0.1)
    if is_transposed:
        matrices = matrices.mT.contiguous().mT
    xa = random(tokens * ACTIVE, rank, dtype=dtype)
    b = random(EXPERTS, rank, outputs, dtype=dtype, scale=0.1).mT
    bias = random(EXPERTS, outputs, dtype=dtype)
    out = x.new_full((tokens * ACTIVE, outputs), torch.nan)
    for chunk in (range(4, 6), range(1), range(1, 4)):
        some = Matrices(matrices[chunk.start : chunk.stop], chunk)
        kernels(kind).grouped_matmul.multiply(Rows(x, True), some, routing, out, LoraTerm(xa, b), bias.float(), 0.5)

    def formula(x, matrices, xa, b, bias):
        counts = routing.bounds.diff().tolist()
        by_expert = zip(x[routing.tokens].split(counts), matrices, xa.split(counts), b, bias, strict=True)
        return [0.5 * torch.cat([x @ matrix.T + xa @ b.T + bias for x, matrix, xa, b, bias in by_expert])]

    assert_accurate([out], formula, x, matrices, xa, b, bias)


@every_version
@pytest.mark.parametrize(("by_token", "rank"), [(True, 4), (False, 72)])
def test_the_matmuls_of_the_adapters(kind, dtype, by_token, rank):
    tokens = 70
    width = 136
    routing = uneven_routing(tokens)
    x = random(tokens if by_token else tokens * ACTIVE, width, dtype=dtype)
    a = random(EXPERTS, rank, width, dtype=dtype)
    narrow = random(tokens * ACTIVE, rank, dtype=dtype)
    earlier = random(width, rank, EXPERTS, dtype=dtype).permute(2, 0, 1)
    gradient = earlier.to(torch.float32, copy=True)
    xa = torch.full_like(narrow, torch.nan)
    kernels(kind).grouped_matmul.multiply(Rows(x, by_token), Matrices(a, range(EXPERTS)), routing, xa)
    kernels(kind).outer_products.add(Rows(x, by_token), narrow, routing, gradient)

    def formula(x, a, narrow, earlier):
        counts = routing.bounds.diff().tolist()
        by_expert = (x[routing.tokens] if by_token else x).split(counts)
        xa = torch.cat([rows @ its_a.T for rows, its_a in zip(by_expert, a, strict=True)])
        sums = [rows.T @ its_narrow for rows, its_narrow in zip(by_expert, narrow.split(counts), strict=True)]
        return [xa, earlier + torch.stack(sums)]

    assert_accurate([xa, gradient], formula, x, a, narrow, earlier)


def test_the_fallback_batches_experts_with_like_counts_and_pads_little():
    counts = torch.tensor([10, 12, 9, 0, 11, 400, 8, 7, 300, 290], device=DEVICE)
    scores = torch.nn.functional.one_hot(torch.repeat_interleave(counts)).float()
    routing = kernels("torch").routing.route(scores, 1)
    assert [list(batch.experts) for batch in routing.batches] == [[0, 1, 2], [4], [5], [6, 7], [8, 9]]


@every_version
@pytest.mark.parametrize(
    ("activation", "width"), [(Activation(), 1100), (Activation(gelu=True), 48), (Activation(False, 1.5, 1.702), 1040)]
)
def test_weighted_activation(kind, dtype, activation, width):
    routing = uneven_routing(3)
    gate_up = random(3 * ACTIVE, 2 * width, dtype=dtype, scale=2)
    weights = random(3, ACTIVE, dtype=dtype)
    grad = random(3 * ACTIVE, width, dtype=dtype)
    kernel = kernels(kind).expert_activation
    out = kernel.forward(gate_up, routing.slots, weights.float(), activation)
    d_gate_up = gate_up.clone()
    remade = grad.clone()
    d_weights = kernel.backward(d_gate_up, routing.slots, weights.float(), activation, remade, remake=True)

    def formula(gate_up, weights, grad):
        gate_up = gate_up.detach().requires_grad_()
        weights = weights.detach().requires_grad_()
        gate, up = gate_up.chunk(2, dim=1)
        if activation.limit:
            gate = gate_up[:, 0::2].clamp(max=1.5)
            product = gate * torch.sigmoid(1.702 * gate) * (gate_up[:, 1::2].clamp(-1.5, 1.5) + 1)
        elif activation.gelu:
            product = torch.nn.functional.gelu(gate, approximate="tanh") * up
        else:
            product = torch.nn.functional.silu(gate) * up
        y = product * weights.flatten()[routing.slots.flatten().argsort(), None]
        return [y, y, *torch.autograd.grad(y, (gate_up, weights), grad)]

    assert_accurate([out, remade, d_gate_up, d_weights], formula, gate_up, weights, grad)


@every_version
@pytest.mark.parametrize("addends", [0, 2])
def test_combine(kind, dtype, addends):
    routing = uneven_routing(5)
    values = random(5 * ACTIVE, 1100, dtype=dtype)
    others = [inset(random(5, 1100, dtype=dtype)) for _ in range(addends)]
    out = poisoned(5, 1100, dtype)
    kernels(kind).combine.add_up(values, routing.slots, out, others, scale=3.0)

    def formula(values, *others):
        return [sum(others, 3 * values[routing.slots].sum(1))]

    assert_accurate([out], formula, values, *others)
