"""The self-test's operations for the sampler."""

import torch
from torch import Tensor

from engine.kernels import Kernels
from engine.kernels.attention.cached import CachedKv, CachedRows, Scoring
from engine.kernels.deltanet.delta_rule import DeltaHeads, DeltaInputs
from engine.kernels.sampling import Distribution
from engine.kernels.selftest.inputs import Random


def _cached_attention(kernels: Kernels, random: Random) -> list[Tensor]:
    longest = 160
    cache = CachedKv(random(2 * longest, 1, 128), random(2 * longest, 1, 128))
    device = cache.keys.device
    table = torch.arange(2 * longest, dtype=torch.int32, device=device).flip(0).view(2, longest)
    tokens = torch.arange(2, device=device)
    rows = CachedRows(table, 1 - tokens, 2 + 150 * tokens, longest)
    slots = table[rows.rows, rows.positions]
    kernels.cached_attention.store(random(2, 1, 128), random(2, 1, 128), cache, tokens, slots)
    results = [cached[slots] for cached in cache]
    # The first splits the keys among programs, and the second has too few for that.
    for scoring in (Scoring(0.1), Scoring(0.1, window=100, cap=2.0, sinks=random(2).float())):
        results.append(random(2, 2 * 128))
        kernels.cached_attention.attend(random(2, 2, 128), cache, rows, scoring, results[-1])
    return results


def _recurrent_delta_rule(kernels: Kernels, random: Random) -> list[Tensor]:
    heads = DeltaHeads(keys=1, values=2, key_dim=128, value_dim=128)
    qkv = random(5, heads.qkv_width) * heads.key_dim**-0.5
    device = qkv.device
    a_log, dt_bias = (random(heads.values).float() - 2 for _ in range(2))
    positions = torch.tensor([0, 1, 2, 0, 1], device=device)
    bounds = torch.tensor([0, 3, 5], dtype=torch.int32, device=device)
    inputs = DeltaInputs(heads, qkv, random(5, 2 * heads.values), a_log, dt_bias, positions, bounds)
    out, states = kernels.recurrent_delta_rule.start(inputs)
    one_each = torch.arange(3, dtype=torch.int32, device=device)
    step = inputs._replace(qkv=qkv[:2], gates=inputs.gates[:2], bounds=one_each)
    return [out, kernels.recurrent_delta_rule.step(step, states, torch.tensor([1, 0], device=device)), states]


def _sampling(kernels: Kernels, random: Random) -> list[Tensor]:
    logits = random(3, 9000)
    positions = torch.arange(3, device=logits.device)
    keys = (positions - 1) * 0x123456789ABCDEF
    results = []
    for distribution in (Distribution(0.0), Distribution(0.8, top_p=0.3, cap=3.0)):
        tokens = torch.zeros_like(keys)
        logprobs = torch.zeros_like(keys, dtype=torch.float32)
        kernels.sampling.sample(logits, keys, positions, distribution, tokens, logprobs)
        results += [tokens, logprobs]
    return results


OPERATIONS = {
    "cached_attention": _cached_attention,
    "recurrent_delta_rule": _recurrent_delta_rule,
    "sampling": _sampling,
}
