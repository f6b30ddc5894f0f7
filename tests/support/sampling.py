"""The sampler against transformers + peft."""

import functools

import numpy as np
import pytest
import torch

import engine
from tests.support import reference, tiny

STOP_IDS = [1, 3]
NEW_TOKENS = 9


def make_prompts(lengths, seed=0):
    random = np.random.default_rng(seed)
    return [random.integers(4, tiny.VOCAB, length).tolist() for length in lengths]


# The zoo's windows are 5 tokens, and its long RoPE starts after 16.
PROMPTS = make_prompts([1, 11, 3, 18, 6])


def plain(results):
    """Picklable, and comparable with ==."""
    return [[answer.token_ids for answer in answers] for answers in results]


def as_row(prompt, token_ids):
    return engine.Example([*prompt, *token_ids], [-100] * len(prompt) + token_ids)


@torch.no_grad()
def peft_greedy(model, prompt, new_tokens=NEW_TOKENS):
    """Every token comes from a pass over the whole row. Returns the tokens and their log-probabilities."""
    ids = []
    logprobs = []
    while len(ids) < new_tokens and not (ids and ids[-1] in STOP_IDS):
        best = model(input_ids=torch.tensor([prompt + ids]), use_cache=False).logits[0, -1].log_softmax(0).max(0)
        ids.append(best.indices.item())
        logprobs.append(best.values.item())
    return ids, logprobs


@functools.cache
def peft_answers(base, adapter, quantize="none"):
    model = reference.load(base, adapter, quantize)
    return [peft_greedy(model, prompt) for prompt in PROMPTS]


def assert_greedy_as(results, expected):
    assert plain(results) == [[ids] for ids, _ in expected]
    for (answer,), (_, logprobs) in zip(results, expected, strict=True):
        assert answer.logprobs.tolist() == pytest.approx(logprobs, abs=2e-4)


def assert_logprobs_are_the_models(model, prompts, results, tolerance=1e-4):
    pairs = [(prompt, answer) for prompt, answers in zip(prompts, results, strict=True) for answer in answers]
    scored = model.logprobs([as_row(prompt, answer.token_ids) for prompt, answer in pairs])
    for (_, answer), expected in zip(pairs, scored, strict=True):
        torch.testing.assert_close(answer.logprobs, expected, rtol=0, atol=tolerance)
