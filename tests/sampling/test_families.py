"""Greedy answers of each family against transformers + peft."""

import pytest

import engine
from engine.sampling import sizing
from tests.support import sampling
from tests.support.ranks import run_ranks
from tests.support.sampling import NEW_TOKENS, PROMPTS, assert_greedy_as, peft_answers
from tests.support.zoo import FUSED, GENERIC

# A token's angles depend on the length that its row ends up with, which `logprobs` knows and the sampler cannot.
_ANGLES_GROW = ("phi4", "dynamic-relu")


def load(base, adapter, **settings):
    return engine.load(base, init_adapter=adapter, **{"dtype": "fp32", "max_length": 64} | settings)


@pytest.mark.parametrize("name", [*FUSED, *(name for name in GENERIC if name not in _ANGLES_GROW)])
def test_alone(zoo, name, monkeypatch):
    monkeypatch.setattr(sizing, "MOST_ROWS", 3)  # so that rows and slots are used again
    model = load(*zoo(name))
    assert_greedy_as(model.generate(PROMPTS, max_new_tokens=NEW_TOKENS), peft_answers(*zoo(name)))
    if name not in _ANGLES_GROW:
        results = model.generate(PROMPTS[:3], max_new_tokens=7, temperature=1.0, n=2)
        sampling.assert_logprobs_are_the_models(model, PROMPTS[:3], results)


def greedy_in_mode(models, mode):
    return [load(*model, parallel=mode).generate(PROMPTS, max_new_tokens=NEW_TOKENS) for model in models]


@pytest.mark.parametrize("mode", ["fsdp", "pipeline"])
def test_on_two_ranks(zoo, mode):
    models = list(map(zoo, FUSED))
    for by_model in run_ranks(2, greedy_in_mode, models, mode):
        for model, results in zip(models, by_model, strict=True):
            assert_greedy_as(results, peft_answers(*model))
