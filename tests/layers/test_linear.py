"""One matmul for four modules of unequal widths, with adapters on any subset of them."""

from itertools import combinations

import pytest
import torch

from engine.adapters.buffer import Adapters, FlatLayout
from engine.adapters.lora import Lora, a_name, b_name
from engine.adapters.patterns import with_patterns
from engine.hardware.profile import GpuProfile
from engine.kernels.dropout import Dropout, scramble
from engine.layers.context import LayerContext
from engine.layers.linear import Linear
from engine.weights.formats import DENSE
from engine.weights.spec import LinearSpec
from engine.weights.store import Storage, Weight
from tests.support.kernels import random
from tests.support.reference import DEVICE, error

SPEC = LinearSpec(40, {"qkv": 80, "z": 48, "b": 3, "a": 3})
SUBSETS = [subset for count in range(1, 5) for subset in combinations(SPEC.outputs, count)]
TOKENS = 21
FIRST_STREAM = 7


def make_adapters(lora, adapted):
    shapes = {a_name(module): (lora.rank_of(module), SPEC.inputs) for module in adapted}
    shapes |= {b_name(module): (SPEC.outputs[module], lora.rank_of(module)) for module in adapted}
    adapters = Adapters(lora, FlatLayout(shapes, parts=1), DEVICE)
    adapters.flat.data.normal_(std=0.2)
    return adapters


def plain_forward(x, matrix, adapters, adapted, keys):
    """The adapted modules take consecutive dropout streams, whichever they are. Checkpoints depend on that."""
    lora = adapters.lora
    y = x @ matrix.T
    for index, module in enumerate(adapted):
        dropped = x
        if lora.dropout:
            dropped = x * Dropout(lora.dropout, keys, FIRST_STREAM + index).mask(0, SPEC.inputs) / (1 - lora.dropout)
        a = adapters.parameters[a_name(module)]
        b = adapters.parameters[b_name(module)]
        y[:, SPEC.row_ranges()[module]] += lora.scale_of(module) * dropped @ a.T @ b.T
    return y


@pytest.mark.parametrize("dropout", [0, 0.3])
@pytest.mark.parametrize("adapted", SUBSETS, ids="+".join)
def test_any_subset_of_adapters_gives_plain_loras_results(adapted, dropout):
    assert_equals_plain_lora(Lora(r=16 if len(adapted) == 4 else 3, alpha=5, dropout=dropout), adapted)


@pytest.mark.parametrize("dropout", [0, 0.3])
def test_the_adapters_may_differ_in_rank_and_scale(dropout):
    lora = Lora(r=3, alpha=5, dropout=dropout)
    names = {module: module for module in SPEC.outputs}
    assert_equals_plain_lora(with_patterns(lora, {"qkv": 17}, {"a": 9}, names), tuple(names))


def assert_equals_plain_lora(lora, adapted):
    torch.manual_seed(0)
    storage = Storage(DENSE, lambda *_: DENSE, torch.float32)
    context = LayerContext(GpuProfile.detect(DEVICE), "triton", storage, torch.float32, lora, frozenset(adapted))
    linear = Linear("", SPEC, DENSE, FIRST_STREAM, context)
    adapters = make_adapters(lora, adapted)
    keys = scramble(torch.arange(TOKENS, dtype=torch.int32, device=DEVICE)) if lora.dropout else None
    stored = random(SPEC.rows + linear.spare_columns, SPEC.inputs + linear.spare_columns)
    matrix = stored[: SPEC.rows, : SPEC.inputs]
    x = random(TOKENS, SPEC.inputs)
    dy = random(TOKENS, SPEC.rows)

    x_buffer = linear.input_buffer(x).fill_(torch.nan)
    x_buffer[:, : SPEC.inputs] = x
    dy_buffer = linear.output_buffer(x).fill_(torch.nan)
    dy_buffer[:, : SPEC.rows] = dy
    operands = linear.stage(Weight(stored), adapters)
    y, xa = linear.forward(x_buffer, operands, keys)
    dx = linear.backward(dy_buffer, x_buffer, xa, operands, keys)

    expected_y = plain_forward(x.requires_grad_(), matrix, adapters, adapted, keys)
    expected_gradients = torch.autograd.grad(expected_y, [x, *adapters.parameters.values()], dy)
    for result, expected in zip([y, dx, *adapters.gradients.values()], [expected_y, *expected_gradients], strict=True):
        assert error(result, expected) < 1e-5
