"""The sampler against transformers + peft."""

import functools

import numpy as np
import torch

import engine
from tests.support import reference, tiny

STOP_IDS = [1, 3]
NEW_TOKENS = 7


def make_prompts(lengths, seed=0):
    random = np.random.default_rng(seed)
    return [random.integers(4, tiny.VOCAB, length).tolist() for length in lengths]


# The zoo's windows are 5 tokens, and its long RoPE starts after 16.
PROMPTS = make_prompts([1, 13, 3, 18])


def load(base, adapter, **settings):
    return engine.load(base, init_adapter=adapter, **{"dtype": "fp32", "max_length": 64} | settings)


def tokens_of(results):
    return [[answer.token_ids for answer in answers] for answers in results]


def as_row(prompt, token_ids):
    return engine.Example([*prompt, *token_ids], [-100] * len(prompt) + list(token_ids))


_reference = functools.cache(reference.load)


@functools.cache
@torch.no_grad()
def peft_logprobs(model, prompt, token_ids):
    """Of every token, before each of an answer's. `model` has the arguments of `reference.load`. There is no cache."""
    plain = _reference(*model)
    ids = torch.tensor([[*prompt, *token_ids[:-1]]])
    rope = getattr(plain.config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return plain(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 :].log_softmax(1)
    # Its angles depend on the row's length, so each token needs a pass of its own.
    rows = [ids[:, : len(prompt) + done] for done in range(len(token_ids))]
    return torch.stack([plain(input_ids=row, use_cache=False).logits[0, -1] for row in rows]).log_softmax(1)


def assert_greedy_as_peft(results, *model, prompts=PROMPTS, new_tokens=NEW_TOKENS):
    """Each token is the reference's likeliest after those before it, so the whole answer is the reference's."""
    for prompt, (answer,) in zip(prompts, results, strict=True):
        likeliest = peft_logprobs(model, tuple(prompt), tuple(answer.token_ids)).max(1)
        assert answer.token_ids == likeliest.indices.tolist()
        torch.testing.assert_close(answer.logprobs, likeliest.values, rtol=0, atol=1e-4)
        assert answer.stopped == (answer.token_ids[-1] in STOP_IDS)
        assert answer.stopped or len(answer.token_ids) == new_tokens
        assert set(STOP_IDS).isdisjoint(answer.token_ids[:-1])


def errors_against_logprobs(model, prompts, results):
    """How far each returned log-probability is from what `model.logprobs` gives for that token."""
    pairs = [(prompt, answer) for prompt, answers in zip(prompts, results, strict=True) for answer in answers]
    scored = model.logprobs([as_row(prompt, answer.token_ids) for prompt, answer in pairs])
    return (torch.cat([answer.logprobs for _, answer in pairs]) - torch.cat(scored)).abs()


def assert_logprobs_are_the_models(model, prompts, results):
    assert errors_against_logprobs(model, prompts, results).max() < 1e-4
