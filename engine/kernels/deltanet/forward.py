"""The Triton kernels of the delta rule's forward. delta_rule.py has the formulas, their terms and the launches.

Only the scan has to take a row's chunks in turn. No kernel transposes a matmul's result, which Triton 3.4 to 3.7 can
compile wrongly for Hopper.
"""

import triton
import triton.language as tl

CHUNK = tl.constexpr(64)
HEAD_DIM = tl.constexpr(128)
_LOG2_CHUNK = tl.constexpr(6)


@triton.jit
def matmul(left, right):
    """The right side is rounded to the type of the left."""
    return tl.dot(left, right.to(left.dtype), input_precision="ieee")


@triton.jit
def add_matmul(left, right, total):
    return tl.dot(left, right.to(left.dtype), total, input_precision="ieee")


@triton.jit
def _tile(ptr, chunk_start, end, STRIDE: tl.constexpr, COLUMNS: tl.constexpr):
    """A chunk's pointers, and which of them lie within the row. Only the first needs 64 bits, which saves registers."""
    tokens = tl.arange(0, CHUNK)[:, None]
    offsets = tokens * STRIDE + tl.arange(0, COLUMNS)[None, :]
    return ptr + chunk_start.to(tl.int64) * STRIDE + offsets, tokens < end - chunk_start


@triton.jit
def load_tile(ptr, chunk_start, end, STRIDE: tl.constexpr, COLUMNS: tl.constexpr):
    ptrs, mask = _tile(ptr, chunk_start, end, STRIDE, COLUMNS)
    return tl.load(ptrs, mask, 0.0)


@triton.jit
def store_tile(ptr, chunk_start, end, STRIDE: tl.constexpr, tile):
    ptrs, mask = _tile(ptr, chunk_start, end, STRIDE, tile.shape[1])
    tl.store(ptrs, tile.to(ptr.dtype.element_ty), mask)


@triton.jit
def state_offset(chunk_start, head, HEADS: tl.constexpr):
    """Of the state after a chunk that is not the last of its row.

    Those chunks are full, so no two start in the same run of CHUNK tokens.
    """
    return ((chunk_start // CHUNK).to(tl.int64) * HEADS + head) * (HEAD_DIM * HEAD_DIM)


@triton.jit
def store_state(ptr, tile, is_wanted):
    offsets = tl.arange(0, HEAD_DIM)[:, None] * HEAD_DIM + tl.arange(0, tile.shape[1])[None, :]
    tl.store(ptr + offsets, tile.to(ptr.dtype.element_ty), is_wanted)


@triton.jit
def locate_chunk(bounds_ptr, row_count, PER_CHUNK: tl.constexpr):
    """This program's place among those of its chunk, the start of that chunk, and the start and end of its row.

    A row's chunks are numbered from `start // CHUNK + row` on. A number left over gets a chunk beyond its row's end.
    """
    number = tl.program_id(0) // PER_CHUNK
    row = 0
    beyond = row_count
    while beyond - row > 1:
        middle = (row + beyond) // 2
        is_reached = tl.load(bounds_ptr + middle) // CHUNK + middle <= number
        row = tl.where(is_reached, middle, row)
        beyond = tl.where(is_reached, beyond, middle)
    start = tl.load(bounds_ptr + row)
    end = tl.load(bounds_ptr + row + 1)
    return tl.program_id(0) % PER_CHUNK, start + (number - start // CHUNK - row) * CHUNK, start, end


@triton.jit
def locate_scan(bounds_ptr, HEADS: tl.constexpr, BLOCK_V: tl.constexpr):
    """This program's value head, its first column in that head, and the start and end of its row."""
    blocks: tl.constexpr = HEAD_DIM // BLOCK_V
    row = tl.program_id(0) // (HEADS * blocks)
    head = tl.program_id(0) // blocks % HEADS
    return head, tl.program_id(0) % blocks * BLOCK_V, tl.load(bounds_ptr + row), tl.load(bounds_ptr + row + 1)


@triton.jit
def load_log_decay(ptr, chunk_start, end):
    """The logarithms of `from_start` and `whole`. Nothing decays beyond the row's end."""
    last = tl.minimum(chunk_start + CHUNK, end) - 1
    return tl.load(ptr + tl.minimum(chunk_start + tl.arange(0, CHUNK), last)), tl.load(ptr + last)


@triton.jit
def decay_between(log_decay):
    """D, which is zero above the diagonal."""
    index = tl.arange(0, CHUNK)
    return tl.exp(tl.where(index[:, None] >= index[None, :], log_decay[:, None] - log_decay[None, :], float("-inf")))


@triton.jit
def _softplus(x):
    """Without adding a small number to one, which would round it away."""
    small = tl.exp(-tl.abs(x))
    series = small * (1.0 - small * (0.5 - small * (1.0 / 3.0 - small * 0.25)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.03, series, tl.log(1.0 + small))


@triton.jit
def _invert(below, OPERANDS: tl.constexpr):
    """(I + below)^-1, from the inverses of ever larger blocks on the diagonal.

    Each round joins pairs of blocks: [[A, 0], [C, B]]^-1 = [[A^-1, 0], [-B^-1 C A^-1, B^-1]].
    """
    index = tl.arange(0, CHUNK)
    differing = index[:, None] ^ index[None, :]
    inverse = tl.where(differing == 0, 1.0, tl.where(differing == 1, -below, 0.0))
    for level in tl.static_range(1, _LOG2_CHUNK):
        corners = tl.where(differing >> level == 1, -below, 0.0)
        inverse = add_matmul(inverse.to(OPERANDS), matmul(corners.to(OPERANDS), inverse), inverse)
    return inverse


@triton.jit(do_not_specialize=["tokens", "row_count"])
def _delta_prepare(
    qkv_ptr,
    gates_ptr,
    a_log_ptr,
    dt_bias_ptr,
    log_decay_ptr,
    solver_ptr,
    scores_ptr,
    bounds_ptr,
    gates_stride,
    tokens,
    row_count,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
):
    """All that does not depend on the state, for one chunk and value head."""
    QKV: tl.constexpr = (2 * KEY_HEADS + HEADS) * HEAD_DIM
    head, chunk_start, _, end = locate_chunk(bounds_ptr, row_count, HEADS)
    if chunk_start >= end:
        return
    index = tl.arange(0, CHUNK)
    rows = (chunk_start + index).to(tl.int64)
    q_ptr = qkv_ptr + head // (HEADS // KEY_HEADS) * HEAD_DIM
    q = load_tile(q_ptr, chunk_start, end, QKV, HEAD_DIM)
    k = load_tile(q_ptr + KEY_HEADS * HEAD_DIM, chunk_start, end, QKV, HEAD_DIM)

    b_ptrs = gates_ptr + rows * gates_stride + head
    beta = tl.sigmoid(tl.load(b_ptrs, rows < end, 0.0).to(tl.float32))
    a = tl.load(b_ptrs + HEADS, rows < end, 0.0).to(tl.float32) + tl.load(dt_bias_ptr + head)
    log_decay = tl.cumsum(-tl.exp(tl.load(a_log_ptr + head)) * _softplus(a), 0)
    tl.store(log_decay_ptr + head * tokens + rows, log_decay, rows < end)
    decay = decay_between(log_decay)
    store_tile(scores_ptr + head * CHUNK, chunk_start, end, HEADS * CHUNK, matmul(q, tl.trans(k)) * decay)

    overlaps = tl.where(index[:, None] > index[None, :], matmul(k, tl.trans(k)) * decay * beta[:, None], 0.0)
    # These numbers are at most about one, so fp16's three further bits come for free.
    inverse = _invert(overlaps, tl.float32 if k.dtype == tl.float32 else tl.float16)
    store_tile(solver_ptr + head * CHUNK, chunk_start, end, HEADS * CHUNK, inverse * beta[None, :])


@triton.jit(do_not_specialize=["tokens"])
def _delta_scan(
    qkv_ptr,
    log_decay_ptr,
    solver_ptr,
    scores_ptr,
    out_ptr,
    u_ptr,
    states_ptr,
    bounds_ptr,
    tokens,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Take some columns of one value head through one row. Write the output, or U and the states, or both."""
    QKV: tl.constexpr = (2 * KEY_HEADS + HEADS) * HEAD_DIM
    head, first_column, start, end = locate_scan(bounds_ptr, HEADS, BLOCK_V)
    q_ptr = qkv_ptr + head // (HEADS // KEY_HEADS) * HEAD_DIM
    v_ptr = qkv_ptr + (2 * KEY_HEADS + head) * HEAD_DIM + first_column
    column = head * HEAD_DIM + first_column
    state = tl.zeros((HEAD_DIM, BLOCK_V), tl.float32)
    for step in tl.range(tl.cdiv(end - start, CHUNK), num_stages=STAGES):
        chunk_start = start + step * CHUNK
        k = load_tile(q_ptr + KEY_HEADS * HEAD_DIM, chunk_start, end, QKV, HEAD_DIM)
        v = load_tile(v_ptr, chunk_start, end, QKV, BLOCK_V)
        solver = load_tile(solver_ptr + head * CHUNK, chunk_start, end, HEADS * CHUNK, CHUNK)
        log_decay, log_whole = load_log_decay(log_decay_ptr + head * tokens, chunk_start, end)
        from_start = tl.exp(log_decay)[:, None]

        u = matmul(solver, v - matmul(k, state) * from_start)
        if out_ptr is not None:
            q = load_tile(q_ptr, chunk_start, end, QKV, HEAD_DIM)
            scores = load_tile(scores_ptr + head * CHUNK, chunk_start, end, HEADS * CHUNK, CHUNK)
            out = add_matmul(scores, u, matmul(q, state) * from_start)
            store_tile(out_ptr + column, chunk_start, end, HEADS * HEAD_DIM, out)
        state = add_matmul(tl.trans(k), u * tl.exp(log_whole - log_decay)[:, None], state * tl.exp(log_whole))
        if states_ptr is not None:
            store_tile(u_ptr + column, chunk_start, end, HEADS * HEAD_DIM, u)
            is_followed = chunk_start + CHUNK < end
            store_state(states_ptr + state_offset(chunk_start, head, HEADS) + first_column, state, is_followed)
