"""The gated delta rule. Each value head has a state S, which is zero at the start of a row. For each token:

    S = exp(g) S          g = -exp(a_log) * softplus(a + dt_bias)
    u = beta (v - S'k)    beta = sigmoid(b)
    S = S + k u'
    out = S'q

Both versions take CHUNK tokens at a time, so that all the work is matmuls. With a chunk's tokens as the rows of Q, K, V
and U, S the state before it, and D[i, j] the decay from token j to a token i that is not before it:

    U   = solver (V - from_start K S)      solver = (I + beta (K K' * D), below the diagonal)^-1 beta
    out = from_start Q S + scores U        scores = Q K' * D
    S   = whole S + K' (to_end U)

`from_start` is the decay from before the chunk to a token, `to_end` from there to the chunk's end, and `whole` both.
This file has the PyTorch version, which runs as batched cuBLAS in fp32, and the launches of the Triton version.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from engine.kernels.deltanet.backward import _delta_key_grads, _delta_pair_grads, _delta_scan_back
from engine.kernels.deltanet.forward import CHUNK, HEAD_DIM, _delta_prepare, _delta_scan
from engine.kernels.launch import cdiv

# The PyTorch version's backward runs autograd on this many tokens at a time, which bounds its memory.
_SPAN = 8 * CHUNK.value
# How many times longer than a large 16-bit matmul each version takes for a FLOP. The second, by whether the GPU has
# tensor cores, is an estimate.
_TRITON_SLOWDOWN = 4
_FP32_SLOWDOWN = {True: 16, False: 2}


class DeltaHeads(NamedTuple):
    """Consecutive value heads share a head of q and k."""

    keys: int
    values: int
    key_dim: int
    value_dim: int

    @property
    def key_width(self) -> int:
        return self.keys * self.key_dim

    @property
    def value_width(self) -> int:
        return self.values * self.value_dim

    @property
    def qkv_width(self) -> int:
        return 2 * self.key_width + self.value_width

    @property
    def fits_triton(self) -> bool:
        """Some versions of Triton compile such kernels wrongly at some sizes, so only the self-test's size runs."""
        return self.key_dim == self.value_dim == HEAD_DIM.value


class DeltaInputs(NamedTuple):
    heads: DeltaHeads
    qkv: Tensor  # side by side, and contiguous
    gates: Tensor  # b of each value head, and then a
    a_log: Tensor
    dt_bias: Tensor
    positions: Tensor  # of each token within its row
    bounds: Tensor  # where each row starts, and where the last one ends


class DeltaCost(NamedTuple):
    kept: int  # bytes, beside the output
    gradient: int  # bytes of backward's result
    scratch: int  # further bytes in backward
    flops: float  # of forward and backward, as a large 16-bit matmul would do in the same time


def _matmul_flops(heads: DeltaHeads, tokens: int) -> int:
    """Of forward. Backward takes about three times as many, with what it computes again."""
    within_chunk = 2 * CHUNK.value * (heads.key_dim + heads.value_dim)
    return 2 * tokens * heads.values * (within_chunk + 3 * heads.key_dim * heads.value_dim)


class TorchDeltaRule:
    """Its chunks cut the packed tokens evenly, whatever the rows. The start of a row is a decay to exactly zero."""

    def forward(self, inputs: DeltaInputs) -> tuple[Tensor, list[Tensor]]:
        """Returns `[tokens, value_width]` in the type of `qkv`, and what backward needs."""
        heads = inputs.heads
        out = inputs.qkv.new_empty(len(inputs.qkv), heads.value_width)
        state = out.new_zeros(heads.values, heads.key_dim, heads.value_dim, dtype=torch.float32)
        states = []
        for tokens, span in _spans(inputs):
            states.append(state)
            out[tokens], state = _run_span(span, state)
        return out, states

    def backward(self, inputs: DeltaInputs, grad: Tensor, saved: list[Tensor]) -> Tensor:
        """Overwrite the gates with their gradient, and return that of `qkv` in the form that the convolution takes."""
        d_qkv = torch.empty_like(inputs.qkv)
        d_state = torch.zeros_like(saved[0])
        for (tokens, span), state in reversed(list(zip(_spans(inputs), saved, strict=True))):
            qkv, gates, state = (values.detach().requires_grad_() for values in (span.qkv, span.gates, state))
            with torch.enable_grad():
                results = _run_span(span._replace(qkv=qkv, gates=gates), state)
            gradients = torch.autograd.grad(results, (qkv, gates, state), (grad[tokens].float(), d_state))
            d_qkv[tokens], inputs.gates[tokens], d_state = gradients
        return d_qkv

    @staticmethod
    def cost(heads: DeltaHeads, tokens: int, dtype: torch.dtype, has_tensor_cores: bool) -> DeltaCost:
        state = heads.values * heads.key_dim * heads.value_dim
        chunks = cdiv(min(tokens, _SPAN), CHUNK.value)
        # Autograd's fp32 tensors, counted by their shapes.
        for_each_token = heads.values * (11 * CHUNK.value + 8 * heads.key_dim + 8 * heads.value_dim) + heads.qkv_width
        return DeltaCost(
            kept=4 * state * cdiv(tokens, _SPAN),
            gradient=tokens * heads.qkv_width * dtype.itemsize,
            scratch=4 * (chunks * CHUNK.value * for_each_token + (chunks + 4) * state),
            flops=4 * _matmul_flops(heads, tokens) * _FP32_SLOWDOWN[has_tensor_cores],
        )


def run_one_row(inputs: DeltaInputs, out: Tensor) -> Tensor:
    """In PyTorch. Write the output, and return the state after the last token. `positions` are not read."""
    heads = inputs.heads
    state = out.new_zeros(heads.values, heads.key_dim, heads.value_dim, dtype=torch.float32)
    # Padding at a chunk's end would erase the state. So the row's odd tokens come first, with the padding before them.
    odd = len(out) % CHUNK.value
    positions = torch.arange(len(out), device=out.device)
    if odd:
        padding = CHUNK.value - odd
        qkv, gates = (pad(values[:odd], (0, 0, padding, 0)) for values in (inputs.qkv, inputs.gates))
        first = inputs._replace(qkv=qkv, gates=gates, positions=pad(positions[:odd], (padding, 0)))
        padded_out, state = _run_span(first, state)
        out[:odd] = padded_out[padding:]
    rest = inputs._replace(qkv=inputs.qkv[odd:], gates=inputs.gates[odd:], positions=positions[odd:])
    for tokens, span in _spans(rest):
        out[odd:][tokens], state = _run_span(span, state)
    return state


def _spans(inputs: DeltaInputs) -> Iterator[tuple[slice, DeltaInputs]]:
    for start in range(0, len(inputs.qkv), _SPAN):
        span = slice(start, start + _SPAN)
        yield span, inputs._replace(qkv=inputs.qkv[span], gates=inputs.gates[span], positions=inputs.positions[span])


def _run_span(inputs: DeltaInputs, state: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the output, and the state after the last token. Tensors are `[chunks, value heads, CHUNK, columns]`."""
    heads = inputs.heads
    size = CHUNK.value

    def by_chunk(values: Tensor, count: int) -> Tensor:
        padded = pad(values.float(), (0, 0, 0, -len(values) % size))
        return padded.unflatten(1, (count, -1)).unflatten(0, (-1, size)).transpose(1, 2).contiguous()

    def for_each_value_head(values: Tensor) -> Tensor:
        return values.repeat_interleave(heads.values // heads.keys, dim=1)

    q, k, v = inputs.qkv.split([heads.key_width, heads.key_width, heads.value_width], dim=1)
    q, k = (by_chunk(values, heads.keys) for values in (q, k))
    v = by_chunk(v, heads.values)
    b, a = inputs.gates.float().chunk(2, dim=1)
    beta = by_chunk(b.sigmoid(), heads.values)
    g = by_chunk(-inputs.a_log.exp() * softplus(a + inputs.dt_bias), heads.values)
    decay, from_start = _decays(g, pad(inputs.positions, (0, -len(a) % size)).view(-1, 1, size, 1))

    scores = for_each_value_head(q @ k.mT) * decay
    overlaps = for_each_value_head(k @ k.mT) * decay * beta
    identity = torch.eye(size, device=v.device).expand_as(overlaps)
    solver = torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True) * beta.mT
    q, k = map(for_each_value_head, (q, k))

    # U is `from_values - from_state @ S`. So only three calls for each chunk have to wait for the one before.
    from_values = solver @ v
    from_state = (solver * from_start.mT) @ k
    k_to_end = k * decay[:, :, -1, :, None]
    states = []
    updates = []
    for values, recall, keys, whole in zip(from_values, from_state, k_to_end.mT, from_start[:, :, -1:], strict=True):
        states.append(state)
        updates.append(values.baddbmm(recall, state, alpha=-1))
        state = (state * whole).baddbmm_(keys, updates[-1])
    out = (q * from_start) @ torch.stack(states) + scores @ torch.stack(updates)
    return out.transpose(1, 2).flatten(2).flatten(0, 1)[: len(a)], state


def _decays(g: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """D and `from_start`. Each entry is a sum of its own, so that not even rounding depends on another row."""
    index = torch.arange(g.shape[2], device=g.device)
    distance = index[:, None] - index
    between = torch.where(distance > 0, g, 0).cumsum(2)
    decay = torch.where((distance >= 0) & (distance <= positions), between.exp(), 0)
    return decay, torch.where(index[:, None] < positions, g.cumsum(2).exp(), 0)


# Fixed, so that no run waits for tuning, and picked on an H200. The small scan is for GPUs with less shared memory.
_LARGE_SCAN = {"BLOCK_V": 64, "STAGES": 3}
_SMALL_SCAN = {"BLOCK_V": 32, "STAGES": 2}
_KEY_COLUMNS = 64


class TritonDeltaRule:
    """Each row has chunks of its own, so rows run side by side. The states are computed again in backward."""

    def __init__(self, shared_memory: int) -> None:
        self._scan_tile = _LARGE_SCAN if shared_memory >= 200 << 10 else _SMALL_SCAN

    def forward(self, inputs: DeltaInputs) -> tuple[Tensor, list[Tensor]]:
        heads, qkv, gates, a_log, dt_bias, _, bounds = inputs
        tokens = len(qkv)
        log_decay = qkv.new_empty(heads.values, tokens, dtype=torch.float32)
        solver, scores = (qkv.new_empty(tokens, heads.values, CHUNK.value) for _ in range(2))
        _delta_prepare[(self._chunk_programs(inputs),)](
            qkv,
            gates,
            a_log,
            dt_bias,
            log_decay,
            solver,
            scores,
            bounds,
            gates.stride(0),
            tokens,
            len(bounds) - 1,
            heads.keys,
            heads.values,
        )
        saved = [log_decay, solver, scores]
        out = qkv.new_empty(tokens, heads.value_width)
        grid, options = self._scan_options(inputs)
        _delta_scan[grid](qkv, *saved, out, None, None, bounds, tokens, **options)
        return out, saved

    def backward(self, inputs: DeltaInputs, grad: Tensor, saved: list[Tensor]) -> Tensor:
        heads, qkv, gates, a_log, dt_bias, _, bounds = inputs
        tokens = len(qkv)
        shape = (cdiv(tokens, CHUNK.value), heads.values, heads.key_dim, heads.value_dim)
        states, d_states = (qkv.new_empty(shape) for _ in range(2))
        u = torch.empty_like(grad)
        grid, options = self._scan_options(inputs)
        _delta_scan[grid](qkv, *saved, None, u, states, bounds, tokens, **options)
        # Each value head gives a gradient of its q and its k.
        d_qkv = qkv.new_empty(tokens, 3 * heads.value_width)
        _delta_scan_back[grid](qkv, grad, *saved, d_qkv, d_states, bounds, tokens, **options)

        # The solver and the scores now give way to the gradients of K K' and Q K'.
        b, a = gates.chunk(2, dim=1)
        sizes = (gates.stride(0), tokens, len(bounds) - 1)
        programs = self._chunk_programs(inputs)
        _delta_pair_grads[(programs,)](u, grad, d_qkv, *saved, b, bounds, *sizes, heads.values)
        blocks = heads.key_dim // _KEY_COLUMNS
        d_a = qkv.new_empty(tokens, heads.values, blocks, dtype=torch.float32)
        _delta_key_grads[(programs * blocks,)](
            qkv,
            u,
            grad,
            states,
            d_states,
            *saved,
            a,
            a_log,
            dt_bias,
            d_qkv,
            d_a,
            bounds,
            *sizes,
            heads.keys,
            heads.values,
            _KEY_COLUMNS,
        )
        a.copy_(d_a.sum(2))
        return d_qkv

    @staticmethod
    def cost(heads: DeltaHeads, tokens: int, dtype: torch.dtype, has_tensor_cores: bool) -> DeltaCost:
        values = tokens * heads.value_width * dtype.itemsize
        states = cdiv(tokens, CHUNK.value) * heads.value_width * heads.key_dim * dtype.itemsize
        return DeltaCost(
            kept=tokens * heads.values * (4 + 2 * CHUNK.value * dtype.itemsize),
            gradient=3 * values,
            scratch=values + 2 * states + 12 * tokens * heads.values,
            flops=4 * _matmul_flops(heads, tokens) * _TRITON_SLOWDOWN,
        )

    def _scan_options(self, inputs: DeltaInputs) -> tuple[tuple[int], dict[str, int]]:
        heads = inputs.heads
        grid = ((len(inputs.bounds) - 1) * heads.value_width // self._scan_tile["BLOCK_V"],)
        return grid, {"KEY_HEADS": heads.keys, "HEADS": heads.values, **self._scan_tile}

    def _chunk_programs(self, inputs: DeltaInputs) -> int:
        """The rows' lengths are known only on the device, so this has room for a short chunk at the end of each."""
        return (len(inputs.qkv) // CHUNK.value + len(inputs.bounds) - 1) * inputs.heads.values
