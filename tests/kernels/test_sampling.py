"""The sampler's kernels: attention over a cache, the delta rule with lasting states, and the choice of a token."""

import pytest
import torch

from engine.kernels.attention.cached import CachedKv, CachedRows, Scoring, TritonCachedAttention
from engine.kernels.deltanet.delta_rule import DeltaHeads, DeltaInputs
from engine.kernels.sampling import Distribution, gumbel_noise
from tests.support.kernels import DTYPES, assert_accurate, every_version, inset, kernels, poisoned, random
from tests.support.reference import DEVICE, error

POSITIONS = [0, 40, 150]
LONGEST = 160
CASES = [
    pytest.param(4, 2, 128, Scoring(0.1), id="split"),
    pytest.param(3, 1, 24, Scoring(0.3, window=33, cap=2.0), id="window-and-cap"),
    pytest.param(2, 2, 64, Scoring(0.1, sinks=True), id="sinks"),
    pytest.param(8, 1, 512, Scoring(0.05), id="wide", marks=pytest.mark.gpu),
]


def assert_attends_to_its_cache(kernel, dtype, heads, kv_heads, head_dim, scoring):
    rows = len(POSITIONS)
    q = inset(random(rows, heads * head_dim, dtype=dtype)).unflatten(1, (heads, -1))
    k, v = (random(rows, LONGEST, kv_heads, head_dim, dtype=dtype) for _ in range(2))
    sinks = random(heads) + 2 if scoring.sinks else None
    table = torch.randperm(rows * LONGEST, device=DEVICE).int().view(rows, LONGEST)
    cache = CachedKv(*(torch.zeros_like(each).flatten(0, 1) for each in (k, v)))
    order = torch.tensor([2, 0, 1], device=DEVICE)
    cache.keys[table[order]] = k
    cache.values[table[order]] = v
    tokens = torch.arange(rows, device=DEVICE)
    positions = torch.tensor(POSITIONS, device=DEVICE)
    slots = table[order, positions]
    for cached in cache:
        cached[slots] = torch.nan
    kernel.store(k[tokens, positions], v[tokens, positions], cache, tokens, slots)
    out = poisoned(rows, heads * head_dim, dtype)
    kernel.attend(q, cache, CachedRows(table, order, positions, LONGEST), scoring._replace(sinks=sinks), out)

    def formula(q, k, v):
        results = []
        for row, position in enumerate(POSITIONS):
            seen = slice(max(position + 1 - (scoring.window or LONGEST), 0), position + 1)
            keys, values = (each[row, seen].repeat_interleave(heads // kv_heads, 1) for each in (k, v))
            scores = torch.einsum("hd,khd->hk", q[row], keys) * scoring.scale
            if scoring.cap:
                scores = scoring.cap * torch.tanh(scores / scoring.cap)
            if sinks is not None:
                scores = torch.cat([scores, sinks[:, None].to(scores.dtype)], 1)
            results.append(torch.einsum("hk,khd->hd", scores.softmax(1)[:, : len(keys)], values).flatten())
        return [torch.stack(results)]

    assert_accurate([out], formula, q, k, v)


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim", "scoring"), CASES)
@every_version
def test_attention_over_a_cache(kind, dtype, heads, kv_heads, head_dim, scoring):
    assert_attends_to_its_cache(kernels(kind).cached_attention, dtype, heads, kv_heads, head_dim, scoring)


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim", "scoring"), CASES[:3])
def test_attention_over_a_cache_with_the_other_kind_of_matmul(heads, kv_heads, head_dim, scoring):
    """The interpreter takes tl.dot only here, and a new GPU does without it in 16 bits only here."""
    capability = (9, 0) if DEVICE.type == "cpu" else (6, 1)
    kernel = TritonCachedAttention(capability, 48 << 10)
    assert_attends_to_its_cache(kernel, torch.float16, heads, kv_heads, head_dim, scoring)


@pytest.mark.parametrize("kind", ["triton", "torch"])
@pytest.mark.parametrize("size", [12, pytest.param(128, marks=pytest.mark.gpu)])
def test_the_delta_rule_goes_on_from_its_states(kind, size):
    heads = DeltaHeads(keys=1, values=2, key_dim=size, value_dim=max(size, 40))
    qkv = random(9, heads.qkv_width, scale=size**-0.5)
    gates = inset(random(9, 2 * heads.values))
    positions = torch.tensor([0, 1, 2, 3, 4, 5, 0, 1, 2], device=DEVICE)

    def inputs(tokens, bounds):
        bounds = torch.tensor(bounds, dtype=torch.int32, device=DEVICE)
        dt_bias = torch.tensor([-9.0, 0.5], device=DEVICE)
        return DeltaInputs(heads, qkv[tokens], gates[tokens], dt_bias * 0, dt_bias, positions[tokens], bounds)

    expected, _ = kernels("torch").delta_rule.forward(inputs(slice(None), [0, 6, 9]))
    kernel = kernels(kind).recurrent_delta_rule
    prompts = [0, 1, 2, 3, 6]
    out, states = kernel.start(inputs(prompts, [0, 4, 5]))
    assert error(out, expected[prompts]) < 1e-5
    for tokens in ([7, 4], [8, 5]):
        out = kernel.step(inputs(tokens, [0, 1, 2]), states, torch.tensor([1, 0], device=DEVICE))
        assert error(out, expected[tokens]) < 1e-5


@pytest.mark.parametrize(
    "distribution", [Distribution(0.0), Distribution(0.7), Distribution(1.5, top_p=0.2, cap=4.0)], ids=str
)
@pytest.mark.parametrize("dtype", DTYPES[::2])
@pytest.mark.parametrize("kind", ["triton", "torch"])
def test_the_token_is_the_best_in_the_nucleus_after_the_noise(kind, dtype, distribution):
    rows, vocab = (3, 9000) if DEVICE.type == "cpu" else (64, 151936)
    logits = inset(random(rows, vocab, dtype=dtype, scale=2.0))
    keys = torch.randint(-(2**63), 2**63 - 1, (rows,), device=DEVICE)
    positions = torch.arange(rows, device=DEVICE)
    tokens = torch.full_like(keys, -1)
    logprobs = torch.full((rows,), torch.nan, device=DEVICE)
    kernels(kind).sampling.sample(logits, keys, positions, distribution, tokens, logprobs)

    temperature, top_p, cap = distribution
    exact = logits.double() if cap is None else cap * torch.tanh(logits.double() / cap)
    scores = exact
    if temperature:
        rising = exact.sort(1).values
        at_most = (
            (rising / temperature).softmax(1).cumsum(1).gather(1, torch.searchsorted(rising, exact, right=True) - 1)
        )
        scores = (exact / temperature + gumbel_noise(keys, positions, vocab)).masked_fill(
            1 - at_most >= top_p, -torch.inf
        )
    assert tokens.tolist() == scores.argmax(1).tolist()
    assert error(logprobs, exact.log_softmax(1).gather(1, tokens[:, None])[:, 0]) < 1e-5


@pytest.mark.filterwarnings("ignore:.*(invalid value|All-NaN)")
@pytest.mark.parametrize("kind", ["triton", "torch"])
def test_logits_that_are_not_finite_give_a_token_that_exists_and_no_number(kind):
    logits = random(3, 50)
    logits[0] = torch.nan
    logits[1, 7] = torch.nan
    logits[2, 7] = torch.inf
    keys = torch.arange(3, device=DEVICE)
    tokens = torch.full_like(keys, -1)
    logprobs = torch.zeros(3, device=DEVICE)
    kernels(kind).sampling.sample(logits, keys, keys, Distribution(1.0, top_p=0.5), tokens, logprobs)
    assert ((tokens >= 0) & (tokens < 50)).all()
    assert not logprobs.isfinite().any()
