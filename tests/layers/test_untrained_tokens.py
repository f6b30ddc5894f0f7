"""The last MLP runs only on the tokens that are scored, and the gradients are as if it had run on all."""

from collections import Counter

import numpy as np
import pytest

import engine
from engine.layers.mlp import Mlp
from tests.support.families import assert_as_peft, gradients
from tests.support.reference import assert_same, engine_gradients


def conversation(length, *answers):
    ids = np.random.default_rng(length).integers(3, 200, length)
    labels = np.full(length, -100)
    for answer in answers:
        labels[answer] = ids[answer]
    return engine.Example(ids, labels)


ROWS = [conversation(30, slice(8, 12), slice(25, 28)), conversation(11, slice(9, 11)), conversation(4)]
TOKENS = 45
SCORED = 9


@pytest.fixture
def mlp_tokens(monkeypatch):
    """How many tokens each layer's MLP has taken in forward passes."""
    counts = Counter()
    forward = Mlp.forward

    def counting(mlp, x, *others, **keywords):
        counts[mlp] += len(x)
        return forward(mlp, x, *others, **keywords)

    monkeypatch.setattr(Mlp, "forward", counting)
    return counts


@pytest.mark.parametrize("recompute", ["none", "all"])
@pytest.mark.parametrize("name", ["llama", "qwen3.5", "gemma4", "gemma4-moe", "glm4-moe", "granite"])
def test_gradients(zoo, name, recompute, monkeypatch):
    monkeypatch.setattr("engine.layers.branches.sequence.CHUNK_TOKENS", 5)
    assert_as_peft([zoo(name)], [gradients([zoo(name)], ROWS, recompute=recompute)], ROWS)


@pytest.mark.parametrize("name", ["llama", "gemma4"])
def test_which_layers_skip_tokens(zoo, name, mlp_tokens):
    """In Gemma 4, so do all from the last one that makes keys and values."""
    model = engine.load(zoo(name)[0], dtype="fp32", recompute="none", kernels="torch")
    config = model.definition.config
    skipping = 1 + getattr(config, "num_kv_shared_layers", 0)
    mlp_tokens.clear()
    model.logprobs(ROWS)
    assert list(mlp_tokens.values()) == [TOKENS] * (config.num_hidden_layers - skipping) + [SCORED] * skipping
    mlp_tokens.clear()
    model.generate([list(range(3, 23))], max_new_tokens=1)
    assert list(mlp_tokens.values())[-skipping - 1 :] == [20] + [1] * skipping


def test_dropout_keeps_its_masks(base, adapter, monkeypatch):
    def run():
        model = engine.load(base, init_adapter=adapter, lora=engine.Lora(dropout=0.3), dtype="fp32")
        model.forward_backward(ROWS)
        return engine_gradients(model)

    skipping = run()
    monkeypatch.setattr("engine.model.micro_batch.MOST_NEEDED_SHARE", 0)
    assert_same(skipping, run())
