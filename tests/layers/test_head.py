"""The LM head's temperature, and a token with several targets, against transformers + peft."""

import math

import pytest
import torch

import engine
from engine.data.prefixes import SHORTEST_PREFIX
from tests.support import reference, tiny
from tests.support.ranks import run_ranks
from tests.support.reference import assert_same, engine_gradients, error

ROWS = tiny.make_rows([3, 9])
TEMPERATURE = 0.6
PROMPT = list(range(100, 100 + SHORTEST_PREFIX))
ANSWERS = tuple(engine.Example([*PROMPT, first, 5], [-100] * len(PROMPT) + [first, 5]) for first in range(10, 50))


def squared(logprobs, row):
    return logprobs.square().sum()


def expected_at(base, adapter, loss_fn):
    model = reference.load(base, adapter)
    model.register_forward_hook(lambda _, __, output: setattr(output, "logits", output.logits / TEMPERATURE))
    logprobs = [reference.logprobs(model, row) for row in ROWS]
    loss = sum(loss_fn(each, None) for each in logprobs) / sum(map(len, logprobs))
    loss.backward()
    return torch.cat(logprobs), loss, {name: each.grad for name, each in reference.parameters(model).items()}


def computed_at(base, adapter, loss_fn, keys):
    model = engine.load(base, init_adapter=adapter, dtype="fp32", **keys)
    logprobs = torch.cat(model.logprobs(ROWS, temperature=TEMPERATURE))
    return logprobs, model.forward_backward(ROWS, loss_fn, temperature=TEMPERATURE).cpu(), engine_gradients(model)


def assert_as_expected(actual, expected):
    assert error(actual[0], expected[0]) <= 1e-5
    assert error(actual[1], expected[1]) <= 1e-5
    assert_same(actual[2], expected[2])


@pytest.mark.parametrize(("family", "loss_fn"), [("gemma2", squared), ("granite", None), ("capped-relu", squared)])
def test_the_temperature_divides_the_logits_after_their_cap_and_scale(zoo, family, loss_fn):
    expected = expected_at(*zoo(family), loss_fn or (lambda logprobs, _: -logprobs.sum()))
    assert_as_expected(computed_at(*zoo(family), loss_fn, {}), expected)


def test_the_temperature_holds_for_rows_that_ranks_share(short_base, short_adapter):
    expected = expected_at(short_base, short_adapter, squared)
    for actual in run_ranks(2, computed_at, short_base, short_adapter, squared, {"context_parallel": 2}):
        assert_as_expected(actual, expected)


def test_a_temperature_that_cannot_divide_is_refused(short_base):
    model = engine.load(short_base)
    for value in (0, -1.0, 1e-40, math.inf, math.nan, True, "1", None):
        for call in (model.logprobs, model.forward_backward):
            with pytest.raises(engine.InputError, match="temperature: got"):
                call(ROWS, temperature=value)


@pytest.mark.parametrize("kernels", ["torch", pytest.param("triton", marks=pytest.mark.gpu)])
def test_a_prompts_last_token_gets_the_gradient_of_every_answer(short_base, short_adapter, kernels):
    model = engine.load(short_base, init_adapter=short_adapter, dtype="fp32", kernels=kernels)
    model.forward_backward([ANSWERS], lambda logprobs, _: -torch.cat(logprobs).sum())
    assert_same(engine_gradients(model), reference.gradients(reference.load(short_base, short_adapter), ANSWERS)[1])
