"""The Triton kernels of wide.py, which has their PyTorch reference.

q, k, v and their gradients are contiguous `[tokens, heads, DIM]`. Tokens are cut into tiles, whatever the rows' bounds.
A chunk's weights are `[query tiles, HEADS, TILE, band * TILE]`: each tile of queries has the `band` tiles of keys that
end with its own. Of those, the ones that none of its queries sees are neither written nor read.

Beyond the last token the kernels read that token again, and give it no weight.
"""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
_BELOW_ANY_SCORE = tl.constexpr(-1e30)


@triton.jit
def _head_offsets(indices, head, tokens, HEADS: tl.constexpr, DIM: tl.constexpr):
    return (tl.minimum(indices, tokens - 1).to(tl.int64) * HEADS + head) * DIM


@triton.jit
def _weight_offsets(queries, head, first_tile, query_tile, band, HEADS: tl.constexpr, TILE: tl.constexpr):
    """Of these queries of one tile, to which a key's index is added. `first_tile` is the chunk's."""
    rows = ((query_tile - first_tile).to(tl.int64) * HEADS + head) * TILE + queries % TILE
    return (rows * band - (query_tile + 1 - band)) * TILE


@triton.jit
def _dot_all_pairs(left_ptrs, right_ptrs, DIM: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr):
    inner = tl.arange(0, DEPTH)
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, DIM, DEPTH):
        left = tl.load(left_ptrs[:, None] + start + inner[None, :])
        right = tl.load(right_ptrs[None, :] + start + inner[:, None])
        total = tl.dot(left, right, total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["tokens"])
def _softmax_statistics(
    q_ptr,
    k_ptr,
    first_keys_ptr,
    statistics_ptr,
    tokens,
    scale,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """For each query and head: its peak score, and 1 / the total of exp(score - peak). An online softmax."""
    head = tl.program_id(0)
    # Later queries see more keys, so they start first.
    first_query = (tl.num_programs(1) - 1 - tl.program_id(1)) * TILE
    queries = first_query + tl.arange(0, TILE)
    first_keys = tl.load(first_keys_ptr + queries, queries < tokens, 0)
    q_ptrs = q_ptr + _head_offsets(queries, head, tokens, HEADS, DIM)
    peak = tl.full((TILE,), _BELOW_ANY_SCORE, tl.float32)
    total = tl.zeros((TILE,), tl.float32)
    for start in range(tl.load(first_keys_ptr + first_query) // TILE * TILE, first_query + TILE, TILE):
        keys = start + tl.arange(0, TILE)
        k_ptrs = k_ptr + _head_offsets(keys, head // (HEADS // KV_HEADS), tokens, KV_HEADS, DIM)
        visible = (keys[None, :] >= first_keys[:, None]) & (keys[None, :] <= queries[:, None])
        scores = tl.where(visible, _dot_all_pairs(q_ptrs, k_ptrs, DIM, TILE, DEPTH) * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        total *= tl.exp2((peak - new_peak) * _LOG2_E)
        total += tl.sum(tl.exp2((scores - new_peak[:, None]) * _LOG2_E), 1)
        peak = new_peak
    statistics_ptrs = statistics_ptr + _head_offsets(queries, head, tokens, HEADS, 2)
    tl.store(statistics_ptrs, peak, queries < tokens)
    tl.store(statistics_ptrs + 1, 1.0 / total, queries < tokens)


@triton.jit
def _head_dots(left_ptr, right_ptr, dots_ptr, DIM: tl.constexpr, BLOCK: tl.constexpr):
    head = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    left = tl.load(left_ptr + head * DIM + columns, columns < DIM, 0.0).to(tl.float32)
    right = tl.load(right_ptr + head * DIM + columns, columns < DIM, 0.0).to(tl.float32)
    tl.store(dots_ptr + head, tl.sum(left * right))


@triton.jit(do_not_specialize=["tokens", "first_tile", "band"])
def _weights(
    q_ptr,
    k_ptr,
    first_keys_ptr,
    statistics_ptr,
    weights_ptr,
    grad_ptr,
    v_ptr,
    grad_dot_out_ptr,
    d_scores_ptr,
    tokens,
    first_tile,
    band,
    scale,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """One tile of the softmax's weights, and with `grad_ptr` of the gradient of q k'.

    Forward's weights are not yet divided by their total. So the largest is exactly 1, and has no rounding error.
    """
    head = tl.program_id(1)
    query_tile = first_tile + tl.program_id(2)
    key_tile = query_tile - tl.program_id(0)
    if key_tile >= tl.load(first_keys_ptr + query_tile * TILE) // TILE:
        queries = query_tile * TILE + tl.arange(0, TILE)
        keys = key_tile * TILE + tl.arange(0, TILE)
        q_offsets = _head_offsets(queries, head, tokens, HEADS, DIM)
        k_offsets = _head_offsets(keys, head // (HEADS // KV_HEADS), tokens, KV_HEADS, DIM)
        scores = _dot_all_pairs(q_ptr + q_offsets, k_ptr + k_offsets, DIM, TILE, DEPTH) * scale
        first_keys = tl.load(first_keys_ptr + queries, queries < tokens, 1 << 30)
        visible = (keys[None, :] >= first_keys[:, None]) & (keys[None, :] <= queries[:, None])
        statistics_ptrs = statistics_ptr + _head_offsets(queries, head, tokens, HEADS, 2)
        weights = tl.exp2(tl.where(visible, (scores - tl.load(statistics_ptrs)[:, None]) * _LOG2_E, float("-inf")))
        if grad_ptr is not None:
            weights *= tl.load(statistics_ptrs + 1)[:, None]
        offsets = _weight_offsets(queries, head, first_tile, query_tile, band, HEADS, TILE)
        tl.store(weights_ptr + offsets[:, None] + keys[None, :], weights)
        if grad_ptr is not None:
            d_weights = _dot_all_pairs(grad_ptr + q_offsets, v_ptr + k_offsets, DIM, TILE, DEPTH)
            d_weights -= tl.load(grad_dot_out_ptr + _head_offsets(queries, head, tokens, HEADS, 1))[:, None]
            tl.store(d_scores_ptr + offsets[:, None] + keys[None, :], weights * d_weights * scale)


@triton.jit(do_not_specialize=["tokens", "first_tile", "band"])
def _sum_over_keys(
    weights_ptr,
    values_ptr,
    first_keys_ptr,
    statistics_ptr,
    out_ptr,
    tokens,
    first_tile,
    band,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """out = weights @ values, for some columns of one tile of queries. With `statistics_ptr`, divided by the totals."""
    columns = tl.program_id(0) * TILE + tl.arange(0, TILE)
    head = tl.program_id(1)
    query_tile = first_tile + tl.num_programs(2) - 1 - tl.program_id(2)
    queries = query_tile * TILE + tl.arange(0, TILE)
    weights_ptrs = weights_ptr + _weight_offsets(queries, head, first_tile, query_tile, band, HEADS, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    first_step = tl.load(first_keys_ptr + query_tile * TILE) // DEPTH
    for step in range(first_step, (query_tile + 1) * (TILE // DEPTH)):
        keys = step * DEPTH + tl.arange(0, DEPTH)
        weights = tl.load(weights_ptrs[:, None] + keys[None, :])
        values_ptrs = values_ptr + _head_offsets(keys, head // (HEADS // KV_HEADS), tokens, KV_HEADS, DIM)
        total = tl.dot(weights, tl.load(values_ptrs[:, None] + columns[None, :]), total, input_precision="ieee")
    if statistics_ptr is not None:
        total *= tl.load(statistics_ptr + _head_offsets(queries, head, tokens, HEADS, 2) + 1)[:, None]
    out_ptrs = out_ptr + _head_offsets(queries, head, tokens, HEADS, DIM)
    tl.store(out_ptrs[:, None] + columns[None, :], total, (queries < tokens)[:, None])


@triton.jit(do_not_specialize=["tokens", "first_tile", "end_tile", "band"])
def _sum_over_queries(
    weights_ptr,
    values_ptr,
    ends_ptr,
    sums_ptr,
    tokens,
    first_tile,
    end_tile,
    band,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """sums += weights' @ values, for some columns of one tile of keys, over the chunk's queries in all its q heads."""
    columns = tl.program_id(0) * TILE + tl.arange(0, TILE)
    kv_head = tl.program_id(1)
    key_tile = end_tile - tl.num_programs(2) + tl.program_id(2)
    keys = key_tile * TILE + tl.arange(0, TILE)
    group = HEADS // KV_HEADS
    steps_per_tile = group * (TILE // DEPTH)
    first_step = tl.maximum(key_tile, first_tile) * steps_per_tile
    end_step = tl.minimum(tl.load(ends_ptr + key_tile), end_tile) * steps_per_tile
    if first_step < end_step:
        total = tl.zeros((TILE, TILE), tl.float32)
        for step in range(first_step, end_step):
            head = kv_head * group + step % group
            queries = step // group * DEPTH + tl.arange(0, DEPTH)
            offsets = _weight_offsets(queries, head, first_tile, step // steps_per_tile, band, HEADS, TILE)
            weights = tl.load(weights_ptr + offsets[None, :] + keys[:, None])
            values_ptrs = values_ptr + _head_offsets(queries, head, tokens, HEADS, DIM)
            total = tl.dot(weights, tl.load(values_ptrs[:, None] + columns[None, :]), total, input_precision="ieee")
        sums_ptrs = sums_ptr + _head_offsets(keys, kv_head, tokens, KV_HEADS, DIM)[:, None] + columns[None, :]
        exists = (keys < tokens)[:, None]
        tl.store(sums_ptrs, tl.load(sums_ptrs, exists) + total, exists)
