"""Choosing each row's next token from its logits, with noise that is computed and never drawn.

The token is the one whose `logit / temperature`, plus Gumbel noise, is largest, which is a draw from the softmax. The
noise is a hash of the row's key, the position and the token. So it depends on no other row and on no generator's state,
and rounding changes the choice only between two tokens that are all but tied.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.dropout import _scramble, scramble
from engine.kernels.launch import next_power_of_2
from engine.kernels.loss import _capped

_BLOCK = 8192
# The fallback takes this many logits at a time, each with so many bytes of temporaries.
_FALLBACK_VALUES = 1 << 21
_FALLBACK_BYTES_PER_VALUE = 40
_VALUES_IN_CPU_CACHE = 1 << 17
_BELOW_ONE = tl.constexpr(1 - 2.0**-24)
_PER_HASH = tl.constexpr(2.0**-31)


class Distribution(NamedTuple):
    temperature: float  # 0 takes the likeliest token
    top_p: float = 1.0  # a token stays if the likelier ones, at that temperature, have less than this share
    cap: float | None = None  # each logit first becomes `cap * tanh(logit / cap)`


@triton.jit
def _gumbel(columns, first_key, second_key):
    """`gumbel_noise`, for one row."""
    bits = _scramble(_scramble(columns + first_key) ^ second_key) & 0x7FFFFFFF
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * _PER_HASH, _BELOW_ONE)
    # log(1 - u) would lose a small u, and those are the ones that let an unlikely token win.
    series = uniform * (1.0 + uniform * (0.5 + uniform * (1.0 / 3.0 + uniform * 0.25)))
    return -tl.log(tl.where(uniform < 0.03, series, -tl.log(1.0 - uniform)))


@triton.jit
def _load_logits(row_ptr, columns, VOCAB: tl.constexpr, CAP: tl.constexpr):
    logits = _capped(tl.load(row_ptr + columns, columns < VOCAB, 0.0), CAP)
    return tl.where(columns < VOCAB, logits, float("-inf"))


@triton.jit
def _mass_above(row_ptr, floor, peak, sharpness, VOCAB: tl.constexpr, BLOCK: tl.constexpr, CAP: tl.constexpr):
    """The sum of `exp(sharpness * (logit - peak))` over the logits above `floor`."""
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        logits = _load_logits(row_ptr, start + tl.arange(0, BLOCK), VOCAB, CAP)
        sums += tl.where(logits > floor, tl.exp((logits - peak) * sharpness), 0.0)
    return tl.sum(sums, 0)


@triton.jit
def _best_above(
    row_ptr,
    floor,
    peak,
    sharpness,
    first_key,
    second_key,
    NOISY: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    CAP: tl.constexpr,
):
    """The first token with the highest score among those whose logit is above `floor`, and its logit."""
    best = tl.full((BLOCK,), float("-inf"), tl.float32)
    tokens = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, VOCAB, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logits = _load_logits(row_ptr, columns, VOCAB, CAP)
        scores = logits
        if NOISY:
            scores = (logits - peak) * sharpness + _gumbel(columns, first_key, second_key)
        is_better = (logits > floor) & (scores > best)
        best = tl.where(is_better, scores, best)
        tokens = tl.where(is_better, columns, tokens)
    token = tl.min(tl.where(best == tl.max(best, 0), tokens, VOCAB - 1), 0)
    return token, _capped(tl.load(row_ptr + token), CAP)


@triton.jit
def _sample(
    logits_ptr,
    keys_ptr,
    positions_ptr,
    tokens_ptr,
    logprobs_ptr,
    stride,
    sharpness,
    top_p,
    NOISY: tl.constexpr,
    NUCLEUS: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    CAP: tl.constexpr,
):
    """A program has one row. `sharpness` is 1 / temperature."""
    row = tl.program_id(0).to(tl.int64)
    row_ptr = logits_ptr + row * stride
    key = tl.load(keys_ptr + row)
    position = _scramble(tl.load(positions_ptr + row))
    first_key = _scramble(key.to(tl.int32) ^ position)
    second_key = _scramble((key >> 32).to(tl.int32) + position)

    lowest = float("-inf")
    token, peak = _best_above(row_ptr, lowest, 0.0, 1.0, first_key, second_key, False, VOCAB, BLOCK, CAP)
    logit = peak
    if NOISY:
        token, logit = _best_above(row_ptr, lowest, peak, sharpness, first_key, second_key, True, VOCAB, BLOCK, CAP)
    if NUCLEUS:
        # This needs no sort. If the winner is outside the nucleus, so is every less likely token. Among the likelier
        # ones the same noise picks the next, which leaves about half of their mass each time.
        limit = top_p * _mass_above(row_ptr, lowest, peak, sharpness, VOCAB, BLOCK, CAP)
        above = _mass_above(row_ptr, logit, peak, sharpness, VOCAB, BLOCK, CAP)
        while (above >= limit) & (above > 0):
            token, logit = _best_above(row_ptr, logit, peak, sharpness, first_key, second_key, True, VOCAB, BLOCK, CAP)
            above = _mass_above(row_ptr, logit, peak, sharpness, VOCAB, BLOCK, CAP)

    # Not `_mass_above`, which would hide a NaN.
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        sums += tl.exp(_load_logits(row_ptr, start + tl.arange(0, BLOCK), VOCAB, CAP) - peak)
    tl.store(tokens_ptr + row, token)
    tl.store(logprobs_ptr + row, logit - peak - tl.log(tl.sum(sums, 0)))


def gumbel_noise(keys: Tensor, positions: Tensor, vocab: int) -> Tensor:
    """`[rows, vocab]`, in fp32."""
    position = scramble(positions.int())
    first_key = scramble(keys.int() ^ position)[:, None]
    second_key = scramble((keys >> 32).int() + position)[:, None]
    columns = torch.arange(vocab, dtype=torch.int32, device=keys.device)
    bits = scramble(scramble(columns + first_key) ^ second_key) & 0x7FFFFFFF
    uniform = bits.float().add_(0.5).mul_(_PER_HASH.value).clamp_(max=_BELOW_ONE.value)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def sampling_scratch_bytes(in_triton: frozenset[str], rows: int, vocab: int) -> int:
    return 0 if "sampling" in in_triton else _FALLBACK_BYTES_PER_VALUE * min(rows * vocab, max(_FALLBACK_VALUES, vocab))


class TorchSampling:
    def sample(
        self,
        logits: Tensor,
        keys: Tensor,
        positions: Tensor,
        distribution: Distribution,
        tokens: Tensor,
        logprobs: Tensor,
    ) -> None:
        """Write each row's token, and its log-probability without temperature or top_p. `keys` are int64."""
        temperature, top_p, cap = distribution
        size = max((_VALUES_IN_CPU_CACHE if logits.is_cpu else _FALLBACK_VALUES) // logits.shape[1], 1)
        for start in range(0, len(logits), size):
            rows = slice(start, start + size)
            capped = logits[rows].float() if cap is None else (logits[rows].float() / cap).tanh_().mul_(cap)
            scores = capped
            if temperature:
                scores = (capped - capped.amax(1, keepdim=True)).mul_(1 / temperature)
                if top_p < 1:
                    scores.masked_fill_(scores < _lowest_in_nucleus(scores, top_p), -torch.inf)
                scores += gumbel_noise(keys[rows], positions[rows], logits.shape[1])
            tokens[rows] = scores.argmax(1)
            logprobs[rows] = capped.log_softmax(1).gather(1, tokens[rows, None])[:, 0]


def _lowest_in_nucleus(scores: Tensor, top_p: float) -> Tensor:
    falling = scores.sort(1, descending=True).values
    later_ones = (falling.softmax(1).cumsum_(1)[:, :-1] < top_p).sum(1, keepdim=True)
    return falling.gather(1, later_ones)


class TritonSampling:
    def sample(
        self,
        logits: Tensor,
        keys: Tensor,
        positions: Tensor,
        distribution: Distribution,
        tokens: Tensor,
        logprobs: Tensor,
    ) -> None:
        rows, vocab = logits.shape
        temperature, top_p, cap = distribution
        block = min(next_power_of_2(vocab), _BLOCK)
        _sample[(rows,)](
            logits,
            keys,
            positions,
            tokens,
            logprobs,
            logits.stride(0),
            1 / temperature if temperature else 1.0,
            float(top_p),
            NOISY=temperature > 0,
            NUCLEUS=temperature > 0 and top_p < 1,
            VOCAB=vocab,
            BLOCK=block,
            CAP=cap,
            num_warps=max(block // 512, 1),
        )
