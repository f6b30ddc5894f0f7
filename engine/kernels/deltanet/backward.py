"""The Triton kernels of the delta rule's backward. delta_rule.py has the forward's formulas and the launches.

With dO the output's gradient, and dS that of the state after a chunk, the scan goes back through a row's chunks:

    dV = solver' (scores' dO + to_end K dS)
    dS = whole dS + Q' (from_start dO) - K' (from_start dV)

Given those, a chunk's other gradients depend on no other chunk. That of the solver is never needed: through the
inverse, K K' * D gets -dV U', below the diagonal.
"""

import triton
import triton.language as tl

from engine.kernels.deltanet.forward import (
    CHUNK,
    HEAD_DIM,
    add_matmul,
    decay_between,
    load_log_decay,
    load_tile,
    locate_chunk,
    locate_scan,
    matmul,
    state_offset,
    store_state,
    store_tile,
)

_LARGEST_EXPONENT = tl.constexpr(80.0)


@triton.jit(do_not_specialize=["tokens"])
def _delta_scan_back(
    qkv_ptr,
    d_out_ptr,
    log_decay_ptr,
    solver_ptr,
    scores_ptr,
    d_qkv_ptr,
    d_states_ptr,
    bounds_ptr,
    tokens,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Write dV and each dS of one row, for some columns of one value head."""
    QKV: tl.constexpr = (2 * KEY_HEADS + HEADS) * HEAD_DIM
    head, first_column, start, end = locate_scan(bounds_ptr, HEADS, BLOCK_V)
    q_ptr = qkv_ptr + head // (HEADS // KEY_HEADS) * HEAD_DIM
    d_out_ptr += head * HEAD_DIM + first_column
    dv_ptr = d_qkv_ptr + (2 * HEADS + head) * HEAD_DIM + first_column
    chunks = tl.cdiv(end - start, CHUNK)
    d_state = tl.zeros((HEAD_DIM, BLOCK_V), tl.float32)
    for step in tl.range(chunks, num_stages=STAGES):
        chunk_start = start + (chunks - 1 - step) * CHUNK
        q = load_tile(q_ptr, chunk_start, end, QKV, HEAD_DIM)
        k = load_tile(q_ptr + KEY_HEADS * HEAD_DIM, chunk_start, end, QKV, HEAD_DIM)
        d_out = load_tile(d_out_ptr, chunk_start, end, HEADS * HEAD_DIM, BLOCK_V)
        solver = load_tile(solver_ptr + head * CHUNK, chunk_start, end, HEADS * CHUNK, CHUNK)
        scores = load_tile(scores_ptr + head * CHUNK, chunk_start, end, HEADS * CHUNK, CHUNK)
        log_decay, log_whole = load_log_decay(log_decay_ptr + head * tokens, chunk_start, end)
        from_start = tl.exp(log_decay)[:, None]

        store_state(d_states_ptr + state_offset(chunk_start, head, HEADS) + first_column, d_state, step > 0)
        du = add_matmul(tl.trans(scores), d_out, matmul(k, d_state) * tl.exp(log_whole - log_decay)[:, None])
        dv = matmul(tl.trans(solver), du)
        d_state = add_matmul(tl.trans(q), d_out * from_start, d_state * tl.exp(log_whole))
        d_state = add_matmul(tl.trans(k), -dv * from_start, d_state)
        store_tile(dv_ptr, chunk_start, end, 3 * HEADS * HEAD_DIM, dv)


@triton.jit(do_not_specialize=["tokens", "row_count"])
def _delta_pair_grads(
    u_ptr,
    d_out_ptr,
    d_qkv_ptr,
    log_decay_ptr,
    d_kk_ptr,
    d_qk_ptr,
    b_ptr,
    bounds_ptr,
    b_stride,
    tokens,
    row_count,
    HEADS: tl.constexpr,
):
    """Write the gradients of K K' and Q K' of one chunk and value head, and overwrite b with its gradient."""
    VALUES: tl.constexpr = HEADS * HEAD_DIM
    head, chunk_start, _start, end = locate_chunk(bounds_ptr, row_count, HEADS)
    if chunk_start >= end:
        return
    index = tl.arange(0, CHUNK)
    distance = index[:, None] - index[None, :]
    b_ptrs = b_ptr + (chunk_start + index).to(tl.int64) * b_stride + head
    b = tl.load(b_ptrs, chunk_start + index < end, 0.0).to(tl.float32)
    log_decay, _ = load_log_decay(log_decay_ptr + head * tokens, chunk_start, end)
    u = load_tile(u_ptr + head * HEAD_DIM, chunk_start, end, VALUES, HEAD_DIM)
    d_out = load_tile(d_out_ptr + head * HEAD_DIM, chunk_start, end, VALUES, HEAD_DIM)
    dv = load_tile(d_qkv_ptr + 2 * VALUES + head * HEAD_DIM, chunk_start, end, 3 * VALUES, HEAD_DIM)

    decay = decay_between(log_decay)
    store_tile(d_qk_ptr + head * CHUNK, chunk_start, end, HEADS * CHUNK, matmul(d_out, tl.trans(u)) * decay)
    dv_u = matmul(dv, tl.trans(u))
    store_tile(d_kk_ptr + head * CHUNK, chunk_start, end, HEADS * CHUNK, tl.where(distance > 0, -dv_u * decay, 0.0))
    # dV . U is beta squared times the gradient of beta, and (1 - beta) / beta is exp(-b).
    d_b = tl.sum(tl.where(distance == 0, dv_u, 0.0), 1) * tl.exp(tl.minimum(-b, _LARGEST_EXPONENT))
    # Several threads read the same b, and none may find it overwritten.
    tl.debug_barrier()
    tl.store(b_ptrs, d_b, chunk_start + index < end)


@triton.jit(do_not_specialize=["tokens", "row_count"])
def _delta_key_grads(
    qkv_ptr,
    u_ptr,
    d_out_ptr,
    states_ptr,
    d_states_ptr,
    log_decay_ptr,
    d_kk_ptr,
    d_qk_ptr,
    a_ptr,
    a_log_ptr,
    dt_bias_ptr,
    d_qkv_ptr,
    d_a_ptr,
    bounds_ptr,
    a_stride,
    tokens,
    row_count,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Write some columns of dQ and dK of one chunk and value head, and those columns' share of the gradient of a."""
    QKV: tl.constexpr = (2 * KEY_HEADS + HEADS) * HEAD_DIM
    VALUES: tl.constexpr = HEADS * HEAD_DIM
    BLOCKS: tl.constexpr = HEAD_DIM // BLOCK_K
    block, chunk_start, start, end = locate_chunk(bounds_ptr, row_count, HEADS * BLOCKS)
    if chunk_start >= end:
        return
    head = block // BLOCKS
    first_column = block % BLOCKS * BLOCK_K
    states_ptr += state_offset(chunk_start - CHUNK, head, HEADS) + first_column * HEAD_DIM
    d_states_ptr += state_offset(chunk_start, head, HEADS) + first_column * HEAD_DIM

    # The states are taken whole, and transposed. In a pipelined loop over their columns, Triton 3.6 gives a dK that
    # differs from run to run on Hopper, since they are operands of both matmuls and an element-wise product.
    offsets = tl.arange(0, HEAD_DIM)[:, None] + tl.arange(0, BLOCK_K)[None, :] * HEAD_DIM
    state = tl.load(states_ptr + offsets, chunk_start > start, 0.0)
    d_state = tl.load(d_states_ptr + offsets, chunk_start + CHUNK < end, 0.0)
    value = head * HEAD_DIM
    dq = matmul(load_tile(d_out_ptr + value, chunk_start, end, VALUES, HEAD_DIM), state)
    # k enters both where a token reads the state, and where it writes to it.
    dk_reading = matmul(load_tile(d_qkv_ptr + 2 * VALUES + value, chunk_start, end, 3 * VALUES, HEAD_DIM), state)
    dk_writing = matmul(load_tile(u_ptr + value, chunk_start, end, VALUES, HEAD_DIM), d_state)
    state_products = state.to(tl.float32) * d_state

    q_ptr = qkv_ptr + head // (HEADS // KEY_HEADS) * HEAD_DIM + first_column
    q = load_tile(q_ptr, chunk_start, end, QKV, BLOCK_K)
    k = load_tile(q_ptr + KEY_HEADS * HEAD_DIM, chunk_start, end, QKV, BLOCK_K)
    d_qk = load_tile(d_qk_ptr + head * CHUNK, chunk_start, end, HEADS * CHUNK, CHUNK)
    d_kk = load_tile(d_kk_ptr + head * CHUNK, chunk_start, end, HEADS * CHUNK, CHUNK)
    log_decay, log_whole = load_log_decay(log_decay_ptr + head * tokens, chunk_start, end)
    dk_writing *= tl.exp(log_whole - log_decay)[:, None]
    d_log_whole = tl.sum(dk_writing * k) + tl.sum(state_products) * tl.exp(log_whole)
    dq = add_matmul(d_qk, k, dq * tl.exp(log_decay)[:, None])
    dk_reading = add_matmul(d_kk, k, dk_reading * -tl.exp(log_decay)[:, None])
    dk_writing = add_matmul(tl.trans(d_kk), k, add_matmul(tl.trans(d_qk), q, dk_writing))
    store_tile(d_qkv_ptr + block * BLOCK_K, chunk_start, end, 3 * VALUES, dq)
    store_tile(d_qkv_ptr + VALUES + block * BLOCK_K, chunk_start, end, 3 * VALUES, dk_reading + dk_writing)

    # A token's decay multiplies what it reads, and divides what it writes. Its g is in all later tokens' decay too.
    d_log_decay = tl.sum(dq * q + (dk_reading - dk_writing) * k, 1)
    d_g = tl.cumsum(d_log_decay, 0, reverse=True) + d_log_whole
    rows = (chunk_start + tl.arange(0, CHUNK)).to(tl.int64)
    a = tl.load(a_ptr + rows * a_stride + head, rows < end, 0.0).to(tl.float32) + tl.load(dt_bias_ptr + head)
    d_a = d_g * -tl.exp(tl.load(a_log_ptr + head)) * tl.sigmoid(a)
    tl.store(d_a_ptr + rows * (HEADS * BLOCKS) + block, d_a, rows < end)
