"""The gated delta rule of delta_rule.py with states that outlast the call, for sampling.

States are `[rows, value heads, key_dim, value_dim]`, in fp32 and contiguous.
"""

from itertools import pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import softplus

from engine.kernels.deltanet.delta_rule import DeltaHeads, DeltaInputs, TorchDeltaRule, run_one_row
from engine.kernels.launch import cdiv, next_power_of_2

_VALUE_COLUMNS = 32


@triton.jit
def _delta_recur(
    qkv_ptr,
    gates_ptr,
    a_log_ptr,
    dt_bias_ptr,
    bounds_ptr,
    states_ptr,
    rows_ptr,
    out_ptr,
    gates_stride,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
):
    """A program takes some columns of one head's state through one segment, a token at a time."""
    segment = tl.program_id(0) // HEADS
    head = tl.program_id(0) % HEADS
    keys = tl.arange(0, BLOCK_K)
    columns = tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)
    is_key = keys < KEY_DIM
    is_column = columns < VALUE_DIM
    state_mask = is_key[:, None] & is_column[None, :]
    row = tl.load(rows_ptr + segment)
    state_ptrs = states_ptr + ((row * HEADS + head) * KEY_DIM + keys[:, None]) * VALUE_DIM + columns[None, :]
    state = tl.load(state_ptrs, state_mask, 0.0)
    rate = tl.exp(tl.load(a_log_ptr + head))
    dt_bias = tl.load(dt_bias_ptr + head)
    q_columns = head // (HEADS // KEY_HEADS) * KEY_DIM + keys

    start = tl.load(bounds_ptr + segment)
    for offset in range(tl.load(bounds_ptr + segment + 1) - start):
        token = (start + offset).to(tl.int64)
        token_ptr = qkv_ptr + token * (2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM)
        q = tl.load(token_ptr + q_columns, is_key, 0.0).to(tl.float32)
        k = tl.load(token_ptr + KEY_HEADS * KEY_DIM + q_columns, is_key, 0.0).to(tl.float32)
        v = tl.load(token_ptr + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + columns, is_column, 0.0).to(tl.float32)
        beta = tl.sigmoid(tl.load(gates_ptr + token * gates_stride + head).to(tl.float32))
        a = tl.load(gates_ptr + token * gates_stride + HEADS + head).to(tl.float32) + dt_bias
        small = tl.exp(-tl.abs(a))
        # This is softplus. Heads that remember long have a very small one, which log(1 + small) would round away.
        step = tl.maximum(a, 0.0) + tl.where(small < 1e-3, small * (1.0 - 0.5 * small), tl.log(1.0 + small))
        state *= tl.exp(-rate * step)
        state += k[:, None] * (beta * (v - tl.sum(state * k[:, None], 0)))[None, :]
        tl.store(out_ptr + (token * HEADS + head) * VALUE_DIM + columns, tl.sum(state * q[:, None], 0), is_column)
    tl.store(state_ptrs, state, state_mask)


def state_bytes(heads: DeltaHeads) -> int:
    """Of one row."""
    return 4 * heads.values * heads.key_dim * heads.value_dim


def recurrent_scratch_bytes(in_triton: frozenset[str], heads: DeltaHeads, rows: int, tokens: int) -> int:
    """Beside the results. The fallback has a copy of the rows' states, and takes up to so many tokens in chunks."""
    if "recurrent_delta_rule" in in_triton:
        return 0
    return max(rows * state_bytes(heads), TorchDeltaRule.cost(heads, tokens, torch.float32, False).scratch)


def _zero_states(inputs: DeltaInputs) -> Tensor:
    heads = inputs.heads
    shape = (len(inputs.bounds) - 1, heads.values, heads.key_dim, heads.value_dim)
    return inputs.qkv.new_zeros(shape, dtype=torch.float32)


class TorchRecurrentDeltaRule:
    def start(self, inputs: DeltaInputs) -> tuple[Tensor, Tensor]:
        """Whole rows. Returns `[tokens, value_width]` in the type of `qkv`, and the state after each row."""
        out = inputs.qkv.new_empty(len(inputs.qkv), inputs.heads.value_width)
        states = _zero_states(inputs)
        for row, (start, stop) in enumerate(pairwise(inputs.bounds.tolist())):
            tokens = slice(start, stop)
            states[row] = run_one_row(inputs._replace(qkv=inputs.qkv[tokens], gates=inputs.gates[tokens]), out[tokens])
        return out, states

    def step(self, inputs: DeltaInputs, states: Tensor, rows: Tensor) -> Tensor:
        """Each segment is one more token of one of the `rows` of `states`, which are updated. Returns the output."""
        heads = inputs.heads
        q, k, v = inputs.qkv.float().split([heads.key_width, heads.key_width, heads.value_width], dim=1)
        group = heads.values // heads.keys
        q, k = (each.view(-1, heads.keys, 1, 1, heads.key_dim).expand(-1, -1, group, -1, -1) for each in (q, k))
        q, k = (each.flatten(1, 2) for each in (q, k))
        b, a = inputs.gates.float()[..., None, None].chunk(2, dim=1)
        state = states[rows]
        state *= torch.exp(-inputs.a_log.exp()[:, None, None] * softplus(a + inputs.dt_bias[:, None, None]))
        state.addcmul_(k.mT, b.sigmoid() * (v.view(-1, heads.values, 1, heads.value_dim) - k @ state))
        states[rows] = state
        return (q @ state).flatten(1).to(inputs.qkv.dtype)


class TritonRecurrentDeltaRule:
    def start(self, inputs: DeltaInputs) -> tuple[Tensor, Tensor]:
        states = _zero_states(inputs)
        return self.step(inputs, states, torch.arange(len(states), device=states.device)), states

    def step(self, inputs: DeltaInputs, states: Tensor, rows: Tensor) -> Tensor:
        """Here a segment may have any length."""
        heads, qkv, gates, a_log, dt_bias, _, bounds = inputs
        out = qkv.new_empty(len(qkv), heads.value_width)
        _delta_recur[((len(bounds) - 1) * heads.values, cdiv(heads.value_dim, _VALUE_COLUMNS))](
            qkv,
            gates,
            a_log,
            dt_bias,
            bounds,
            states,
            rows,
            out,
            gates.stride(0),
            *heads,
            next_power_of_2(heads.key_dim),
            _VALUE_COLUMNS,
            num_warps=2,
        )
        return out
