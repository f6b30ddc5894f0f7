"""Batches whose rows share prefixes, and what it takes to check them against transformers + peft."""

import functools
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import pytest
import torch

import engine
from engine.data.packing import rows_of
from tests.support import reference, tiny
from tests.support.layouts import merged
from tests.support.reference import assert_same, engine_gradients, error


def answers_to(prompt, lengths, seed=0):
    """A row for each length of an answer. `prompt` is its tokens, or their count."""
    random = np.random.default_rng(seed)
    prompt = random.integers(0, tiny.VOCAB, prompt) if isinstance(prompt, int) else prompt
    answers = [random.integers(0, tiny.VOCAB, length) for length in lengths]
    return [engine.Example([*prompt, *answer], [-100] * len(prompt) + [*answer]) for answer in answers]


_FIRST = answers_to(40, [7, 1, 12])
# A prompt's answers, one of a prompt that begins like it, a row that shares nothing, and a pair.
BATCH = (
    *_FIRST,
    *answers_to([*_FIRST[0].input_ids[:33], 9, 9, 9], [4], seed=1),
    *tiny.make_rows([5], longest_prompt=1),
    tuple(answers_to(35, [9, 2], seed=2)),
)
WHOLE_TOKENS = 47 + 41 + 52 + 40 + 6 + 44 + 37
OWN_TOKENS = WHOLE_TOKENS - 40 - 40 - 33 - 35


def loss_fn(logprobs, group):
    if isinstance(group, tuple):
        return -torch.nn.functional.logsigmoid(0.02 * (logprobs[0].sum() - logprobs[1].sum()))
    return logprobs.square().sum() / len(group)


def run(model, batch=BATCH):
    """The loss, gradients and log-probabilities, and the tokens of each of this rank's micro-batches in training."""
    tokens = []
    hook = model.decoder.register_forward_pre_hook(lambda _, inputs: tokens.append(len(inputs[0].ids)))
    loss = model.forward_backward(batch, loss_fn, divisor=1).item()
    hook.remove()
    logprobs = [each for group in model.logprobs(batch) for each in (group if isinstance(group, tuple) else [group])]
    return {"loss": loss, "gradients": engine_gradients(model), "logprobs": logprobs, "tokens": tokens}


@functools.cache
def _of_peft(base, adapter, batch):
    model = reference.load(base, adapter)
    logprobs = {row: reference.logprobs(model, row) for group in batch for row in rows_of(group)}
    loss = sum(
        loss_fn(tuple(map(logprobs.get, group)) if isinstance(group, tuple) else logprobs[group], group)
        for group in batch
    )
    loss.backward()
    return loss.item(), {name: each.grad for name, each in reference.parameters(model).items()}, logprobs.values()


def assert_as_peft(results, base, adapter, batch=BATCH):
    """`results` are the ranks' from `run`. The reference takes each row alone."""
    loss, gradients, logprobs = _of_peft(base, adapter, batch)
    assert_same(merged(result["gradients"] for result in results), gradients)
    for result in results:
        assert result["loss"] == pytest.approx(loss, rel=1e-5)
        assert all(error(*pair) < 1e-5 for pair in zip(result["logprobs"], logprobs, strict=True))


def _scores(q, k, v, q_bounds, k_bounds, longest_q, longest_k, scale, window_size_left):
    """Of flash attention's packed, causal form, whose mask ends with the last key. Also k and v for each q head."""
    assert (q_bounds[-1], k_bounds[-1]) == (len(q), len(k))
    assert q_bounds.diff().max() <= longest_q
    assert k_bounds.diff()[q_bounds.diff() > 0].max() <= longest_k
    visible = torch.zeros(len(q), len(k), dtype=torch.bool)
    for queries, keys in zip(pairwise(q_bounds.tolist()), pairwise(k_bounds.tolist()), strict=True):
        row = visible[slice(*queries), slice(*keys)]
        shift = row.shape[1] - row.shape[0]
        row.fill_(True).tril_(shift).triu_(shift - (len(k) if window_size_left is None else window_size_left))
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for each in (k, v))
    scores = (torch.einsum("qhd,khd->hqk", q, k) * scale).masked_fill(~visible, -torch.inf)
    return scores, k, v


def _flash_forward(q, k, v, *arguments, scale, window_size_left=None, window_size_right=None):
    *sizes, dropout, is_causal, _ = arguments
    assert (dropout, is_causal, window_size_right or 0) == (0, True, 0)
    scores, _, v = _scores(q, k, v, *sizes, scale, window_size_left)
    unused = [q.new_empty(0) for _ in range(3)]
    return torch.einsum("hqk,khd->qhd", scores.softmax(2), v), scores.logsumexp(2), *unused


def _flash_backward(grad, q, k, v, out, logsumexp, *arguments, scale, window_size_left=None, window_size_right=None):
    scores, each_k, each_v = _scores(q, k, v, *arguments[:4], scale, window_size_left)
    weights = (scores - logsumexp[..., None]).exp()
    d_scores = scale * weights * (torch.einsum("qhd,khd->hqk", grad, each_v) - (grad * out).sum(2).T[..., None])
    dk = torch.einsum("hqk,qhd->khd", d_scores, q)
    dv = torch.einsum("hqk,qhd->khd", weights, grad)
    by_kv_head = (each.unflatten(1, (k.shape[1], -1)).sum(2) for each in (dk, dv))
    return torch.einsum("hqk,khd->qhd", d_scores, each_k), *by_kv_head


@contextmanager
def flash_on_the_cpu():
    """Gives torch's operator, which only GPUs have, a plain version for the CPU."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _flash_forward, "CPU")
    library.impl("_flash_attention_backward", _flash_backward, "CPU")
    try:
        yield
    finally:
        library._destroy()
