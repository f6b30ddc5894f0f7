"""Attention of one new token for each row, over the keys and values that a cache holds of the row's tokens.

The cache has a *slot* for each token, anywhere in it. A table gives the slot of each position of each row, so rows may
share the slots of a prompt, and a sliding window may use its own again.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.launch import cdiv, next_power_of_2
from engine.kernels.softcap import tanh

# With fewer programs than this, a row's keys are split among several, and a second kernel merges their results.
_ENOUGH_PROGRAMS = 256
_MOST_SPLITS = 32
_FEWEST_KEYS_IN_SPLIT = 128
_FEWEST_DOT_ROWS = 16
_TILE_VALUES = 8192  # of the keys that a program loads at a time
_SMALL_TILE_VALUES = 2048  # without tensor cores
_STORE_BLOCK = 1024
# Stands for the largest score before any is seen. With -inf, a split without keys would give NaN.
_NO_SCORE = tl.constexpr(-1e30)


class CachedKv(NamedTuple):
    """Each is `[slots, kv_heads, head_dim]`, and contiguous."""

    keys: Tensor
    values: Tensor


class CachedRows(NamedTuple):
    """The rows that get a token."""

    table: Tensor  # int32 `[rows of the cache, positions]`, and contiguous
    rows: Tensor  # which of the table's each one is
    positions: Tensor  # of their new tokens, whose keys and values are in the cache already
    longest: int  # every position is below this


class Scoring(NamedTuple):
    scale: float
    window: int | None = None  # a token sees itself and `window - 1` tokens before it
    cap: float | None = None  # each score becomes `cap * tanh(score / cap)`
    sinks: Tensor | None = None  # for each head, one more logit of the softmax, which has no value


@triton.jit
def _store_kv(
    k_ptr,
    v_ptr,
    keys_ptr,
    values_ptr,
    tokens_ptr,
    slots_ptr,
    k_stride,
    k_head_stride,
    v_stride,
    v_head_stride,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token = tl.load(tokens_ptr + tl.program_id(0)).to(tl.int64)
    slot = tl.load(slots_ptr + tl.program_id(0)).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    k = tl.load(k_ptr + token * k_stride + columns // DIM * k_head_stride + columns % DIM, mask)
    v = tl.load(v_ptr + token * v_stride + columns // DIM * v_head_stride + columns % DIM, mask)
    tl.store(keys_ptr + slot * WIDTH + columns, k, mask)
    tl.store(values_ptr + slot * WIDTH + columns, v, mask)


@triton.jit(do_not_specialize=["table_stride", "window"])
def _attend_cached(
    q_ptr,
    keys_ptr,
    values_ptr,
    table_ptr,
    rows_ptr,
    positions_ptr,
    sinks_ptr,
    out_ptr,
    partials_ptr,
    logsumexps_ptr,
    q_stride,
    q_head_stride,
    out_stride,
    table_stride,
    window,
    scale,
    CAP: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    OWN_HEADS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """A program has OWN_HEADS q heads of one row, which share a k head, and one split of the row's keys.

    With a BLOCK_H of 1 it does without tl.dot.
    """
    row = (tl.program_id(0) // (HEADS // OWN_HEADS)).to(tl.int64)
    first_head = tl.program_id(0) % (HEADS // OWN_HEADS) * OWN_HEADS
    split = tl.program_id(1)
    heads = first_head + tl.arange(0, BLOCK_H)
    is_head = tl.arange(0, BLOCK_H) < OWN_HEADS
    columns = tl.arange(0, BLOCK_D)
    head_mask = is_head[:, None] & (columns < DIM)[None, :]
    q = tl.load(q_ptr + row * q_stride + heads[:, None] * q_head_stride + columns[None, :], head_mask, 0.0)

    length = tl.load(positions_ptr + row).to(tl.int32) + 1
    first_key = tl.maximum(length - window, 0)
    keys_per_split = tl.cdiv(length - first_key, tl.num_programs(1) * BLOCK_K) * BLOCK_K
    start = first_key + split * keys_per_split
    stop = tl.minimum(start + keys_per_split, length)
    slots_ptr = table_ptr + tl.load(rows_ptr + row).to(tl.int64) * table_stride
    in_slot = first_head // (HEADS // KV_HEADS) * DIM + columns

    # An online softmax: the largest score so far, and the sums of the weights and of the weighted values below it.
    peak = tl.full((BLOCK_H,), _NO_SCORE, tl.float32)
    total = tl.zeros((BLOCK_H,), tl.float32)
    weighted = tl.zeros((BLOCK_H, BLOCK_D), tl.float32)
    if sinks_ptr is not None:
        peak = tl.where(split == 0, tl.load(sinks_ptr + heads, is_head, 0.0), peak)
        total += tl.where(split == 0, 1.0, 0.0)
    for tile_start in range(start, stop, BLOCK_K):
        positions = tile_start + tl.arange(0, BLOCK_K)
        is_key = positions < stop
        slots = tl.load(slots_ptr + positions, is_key, 0).to(tl.int64)
        offsets = slots[:, None] * (KV_HEADS * DIM) + in_slot[None, :]
        mask = is_key[:, None] & (columns < DIM)[None, :]
        k = tl.load(keys_ptr + offsets, mask, 0.0)
        v = tl.load(values_ptr + offsets, mask, 0.0)
        if BLOCK_H == 1:
            scores = tl.sum(k.to(tl.float32) * q.to(tl.float32), 1)[None, :] * scale
        else:
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if CAP is not None:
            scores = CAP * tanh(scores / CAP)
        scores = tl.where(is_key[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        kept = tl.exp(peak - new_peak)
        weights = tl.exp(scores - new_peak[:, None])
        total = total * kept + tl.sum(weights, 1)
        weighted *= kept[:, None]
        if BLOCK_H == 1:
            weighted += tl.sum(tl.sum(weights, 0)[:, None] * v.to(tl.float32), 0)[None, :]
        else:
            weighted = tl.dot(weights.to(v.dtype), v, weighted, input_precision="ieee")
        peak = new_peak

    # The largest score has a weight of 1, so this changes only a split without keys.
    total = tl.maximum(total, 1.0)
    weighted /= total[:, None]
    if partials_ptr is None:
        tl.store(out_ptr + row * out_stride + heads[:, None] * DIM + columns[None, :], weighted, head_mask)
    else:
        places = (row * HEADS + heads) * tl.num_programs(1) + split
        tl.store(partials_ptr + places[:, None] * DIM + columns[None, :], weighted, head_mask)
        tl.store(logsumexps_ptr + places, peak + tl.log(total), is_head)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    partials_ptr,
    logsumexps_ptr,
    out_ptr,
    out_stride,
    splits,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """A program has one head of one row."""
    head = tl.program_id(0).to(tl.int64)
    places = head * splits + tl.arange(0, BLOCK_S)
    is_split = tl.arange(0, BLOCK_S) < splits
    columns = tl.arange(0, BLOCK_D)
    logsumexps = tl.load(logsumexps_ptr + places, is_split, float("-inf"))
    weights = tl.exp(logsumexps - tl.max(logsumexps, 0))
    mask = is_split[:, None] & (columns < DIM)[None, :]
    partials = tl.load(partials_ptr + places[:, None] * DIM + columns[None, :], mask, 0.0)
    merged = tl.sum(partials * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out_ptr + head // HEADS * out_stride + head % HEADS * DIM + columns, merged, columns < DIM)


def cached_scratch_bytes(
    in_triton: frozenset[str], rows: int, keys: int, heads: int, kv_heads: int, head_dim: int, dtype: torch.dtype
) -> int:
    """For rows that see up to so many keys. The fallback gathers k, and then v, beside three copies of the scores."""
    if "cached_attention" in in_triton:
        return 4 * _ENOUGH_PROGRAMS * heads // kv_heads * (head_dim + 1)
    gathered = kv_heads * head_dim * (dtype.itemsize + 4)
    return rows * keys * (gathered + 12 * heads + 32)


class TorchCachedAttention:
    def store(self, k: Tensor, v: Tensor, cache: CachedKv, tokens: Tensor, slots: Tensor) -> None:
        """Copy the k and v of each of `tokens` to its slot. They are `[tokens, kv_heads, head_dim]`."""
        cache.keys[slots] = k[tokens]
        cache.values[slots] = v[tokens]

    def attend(self, q: Tensor, cache: CachedKv, rows: CachedRows, scoring: Scoring, out: Tensor) -> None:
        """q is `[rows, heads, head_dim]`. `out` gets each row's heads side by side."""
        count = min(rows.longest, scoring.window or rows.longest)
        positions = rows.positions[:, None] - torch.arange(count, device=q.device)
        slots = rows.table[rows.rows[:, None], positions.clamp(min=0)]
        kv_heads = cache.keys.shape[1]
        # Counting the heads as slots of their own, one gather gives the order that the matmuls need.
        by_head = slots[:, None] * kv_heads + torch.arange(kv_heads, device=q.device)[:, None]

        def gathered(cached: Tensor) -> Tensor:
            return cached.flatten(0, 1).index_select(0, by_head.flatten()).unflatten(0, by_head.shape).float()

        scores = (q.unflatten(1, (kv_heads, -1)).float() @ gathered(cache.keys).mT).mul_(scoring.scale)
        if scoring.cap is not None:
            scores.div_(scoring.cap).tanh_().mul_(scoring.cap)
        scores.masked_fill_(positions[:, None, None] < 0, -torch.inf)
        if scoring.sinks is not None:
            scores = torch.cat([scores, scoring.sinks.view(kv_heads, -1, 1).expand(len(q), -1, -1, -1)], dim=3)
        out.copy_((scores.softmax(3)[..., :count] @ gathered(cache.values)).flatten(1))


class TritonCachedAttention:
    def __init__(self, capability: tuple[int, int] | None, shared_memory: int) -> None:
        self._has_fast_dot = capability is not None and capability >= (8, 0)
        self._stages = 3 if shared_memory >= 160 << 10 else 2

    def store(self, k: Tensor, v: Tensor, cache: CachedKv, tokens: Tensor, slots: Tensor) -> None:
        _, kv_heads, head_dim = k.shape
        width = kv_heads * head_dim
        _store_kv[(len(slots), cdiv(width, _STORE_BLOCK))](
            k, v, *cache, tokens, slots, *k.stride()[:2], *v.stride()[:2], width, head_dim, _STORE_BLOCK
        )

    def attend(self, q: Tensor, cache: CachedKv, rows: CachedRows, scoring: Scoring, out: Tensor) -> None:
        count, heads, head_dim = q.shape
        kv_heads = cache.keys.shape[1]
        block_d = max(next_power_of_2(head_dim), _FEWEST_DOT_ROWS)
        if self._has_fast_dot and q.dtype != torch.float32:
            own_heads = heads // kv_heads
            block_h = max(next_power_of_2(own_heads), _FEWEST_DOT_ROWS)
            block_k = min(max(_TILE_VALUES // block_d, _FEWEST_DOT_ROWS), 64)
        else:
            own_heads = block_h = 1
            block_k = max(_SMALL_TILE_VALUES // block_d, 4)
        window = scoring.window or rows.longest
        programs = count * heads // own_heads
        most_splits = min(cdiv(min(window, rows.longest), _FEWEST_KEYS_IN_SPLIT), _MOST_SPLITS)
        splits = max(min(_ENOUGH_PROGRAMS // programs, most_splits), 1)
        partials = logsumexps = None
        if splits > 1:
            partials = q.new_empty(count, heads, splits, head_dim, dtype=torch.float32)
            logsumexps = q.new_empty(count, heads, splits, dtype=torch.float32)
        _attend_cached[(programs, splits)](
            q,
            *cache,
            rows.table,
            rows.rows,
            rows.positions,
            scoring.sinks,
            out,
            partials,
            logsumexps,
            *q.stride()[:2],
            out.stride(0),
            rows.table.stride(0),
            window,
            scoring.scale,
            scoring.cap,
            heads,
            kv_heads,
            head_dim,
            own_heads,
            block_h,
            block_k,
            block_d,
            num_stages=self._stages,
        )
        if splits > 1:
            _merge_splits[(count * heads,)](
                partials, logsumexps, out, out.stride(0), splits, heads, head_dim, _MOST_SPLITS, block_d
            )
