"""The MLP's gated activation, fused with the LoRA matmuls next to it, so that its wide tensors are read only once.

`gate_up` is `[tokens, 2 * width]`. The gate, up and down projections each have an adapter, and all of one rank.
As in lora/matmuls.py, `xa` is an adapter's input times A.T, and `d_xa` is its gradient.

For an FP8 matmul after them, the kernels round their wide results at once, and never store them in 16 bits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.dropout import PAIRED_BITS, Dropout, keep_mask, mask_arguments
from engine.kernels.fp8.rounding import Fp8, round_into, scale_of
from engine.kernels.glu import TorchGlu, activate
from engine.kernels.launch import cdiv
from engine.kernels.lora.matmuls import TorchLora, store_xa
from engine.kernels.splits import SplitSum, Tile, finish_sums, rank_block

# Beyond this rank, the backward kernel's three running sums do not fit the registers.
LARGEST_RANK = 32


class GateUp(NamedTuple):
    """The gate and up adapters: side by side in `xa` and `d_xa`, and one above the other in the fp32 `b` and `db`.

    Backward reads `xa` and `b`, writes `d_xa`, and adds to `db`.
    """

    xa: Tensor
    b: Tensor
    d_xa: Tensor
    db: Tensor


class Down(NamedTuple):
    """The down adapter. Backward reads `d_xa`, and adds to `da`."""

    d_xa: Tensor
    da: Tensor
    dropout: Dropout | None


class RoundedGradient(NamedTuple):
    """Where backward writes the gradient of `gate_up`, times the peaks of their weight. `out` has its own peaks."""

    out: Fp8
    weight_peaks: Tensor


@triton.jit
def _compute_once(x):
    """Hide x's origin from the compiler, which would compute x again in the layout of each matmul that takes it."""
    if PAIRED_BITS == x.dtype.primitive_bitwidth:  # noqa: SIM300 (Triton 3.3 needs this order)
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=False, pack=2)
    return x


@triton.jit(do_not_specialize=["tokens", "tiles_per_split", "stream", "threshold"])
def _glu_project(
    gate_up_ptr,
    out_ptr,
    peaks_ptr,
    a_ptr,
    xa_ptr,
    partials_ptr,
    gate_up_stride,
    out_stride,
    a_stride,
    xa_stride,
    tokens,
    tiles_per_split,
    scale,
    keys_ptr,
    stream,
    threshold,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    GELU: tl.constexpr,
    DROPOUT: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_R: tl.constexpr,
    STAGES: tl.constexpr,
):
    """The activation, and the down adapter's xa. A program has one block of tokens, and one split of the columns."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)
    ranks = tl.arange(0, BLOCK_R)
    is_row = rows < tokens
    is_rank = ranks < RANK
    if DROPOUT:
        keys = tl.load(keys_ptr + rows, is_row, 0)
    if peaks_ptr is not None:
        row_scales = scale_of(tl.load(peaks_ptr + rows, is_row, 1.0))[:, None]
    total = tl.zeros((BLOCK_T, BLOCK_R), tl.float32)
    for tile in tl.range(tiles_per_split, num_stages=STAGES):
        columns = (tl.program_id(1) * tiles_per_split + tile) * BLOCK_C + tl.arange(0, BLOCK_C)
        gate_ptrs = gate_up_ptr + rows[:, None] * gate_up_stride + columns[None, :]
        mask = is_row[:, None] & (columns < WIDTH)[None, :]
        a_ptrs = a_ptr + ranks[None, :] * a_stride + columns[:, None]
        a = tl.load(a_ptrs, is_rank[None, :] & (columns < WIDTH)[:, None], 0.0)
        activated, _ = activate(tl.load(gate_ptrs, mask, 0.0).to(tl.float32), GELU)
        up = tl.load(gate_ptrs + WIDTH, mask, 0.0).to(tl.float32)
        hidden = _compute_once((activated * up).to(a.dtype))
        out_ptrs = out_ptr + rows[:, None] * out_stride + columns[None, :]
        if peaks_ptr is None:
            tl.store(out_ptrs, hidden, mask)
        else:
            tl.store(out_ptrs, hidden.to(tl.float32) * row_scales, mask)
        if DROPOUT:
            hidden = tl.where(keep_mask(keys, columns, stream, threshold), hidden, tl.zeros_like(hidden))
        total = tl.dot(hidden, a, total, input_precision="ieee")
    xa_mask = is_row[:, None] & is_rank[None, :]
    store_xa(total, xa_ptr, partials_ptr, xa_stride, tokens, rows, ranks, xa_mask, scale, RANK)


@triton.jit(do_not_specialize=["tokens", "tiles_per_split", "stream", "threshold"])
def _glu_grads(
    gate_up_ptr,
    grad_ptr,
    xa_ptr,
    b_ptr,
    down_d_xa_ptr,
    d_xa_partials_ptr,
    db_partials_ptr,
    da_partials_ptr,
    rounded_ptr,
    peaks_ptr,
    weight_peaks_ptr,
    gate_up_stride,
    grad_stride,
    xa_stride,
    down_d_xa_stride,
    tokens,
    tiles_per_split,
    keys_ptr,
    stream,
    threshold,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    GELU: tl.constexpr,
    DROPOUT: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_R: tl.constexpr,
    STAGES: tl.constexpr,
):
    """The gradient of `gate_up`, and partial sums of d_xa and dB of gate and up, and of dA of down.

    A program has one block of columns, and one split of the tokens.
    """
    dtype = gate_up_ptr.dtype.element_ty
    columns = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)
    ranks = tl.arange(0, BLOCK_R)
    b_offsets = columns[:, None] * RANK + ranks[None, :]
    b_mask = (columns < WIDTH)[:, None] & (ranks < RANK)[None, :]
    gate_b = tl.load(b_ptr + b_offsets, b_mask, 0.0).to(dtype)
    up_b = tl.load(b_ptr + WIDTH * RANK + b_offsets, b_mask, 0.0).to(dtype)
    gate_db = tl.zeros((BLOCK_C, BLOCK_R), tl.float32)
    up_db = tl.zeros((BLOCK_C, BLOCK_R), tl.float32)
    da = tl.zeros((BLOCK_C, BLOCK_R), tl.float32)
    if rounded_ptr is not None:
        gate_peaks = tl.load(weight_peaks_ptr + columns, columns < WIDTH, 0.0)[None, :]
        up_peaks = tl.load(weight_peaks_ptr + WIDTH + columns, columns < WIDTH, 0.0)[None, :]
    first_tile = tl.program_id(1) * tiles_per_split
    tiles = tl.cdiv(tokens, BLOCK_T)
    for tile in tl.range(tl.minimum(tiles_per_split, tiles - first_tile), num_stages=STAGES):
        rows = (first_tile + tile).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)
        mask = (rows < tokens)[:, None] & (columns < WIDTH)[None, :]
        xa_mask = (rows < tokens)[:, None] & (ranks < RANK)[None, :]
        gate_ptrs = gate_up_ptr + rows[:, None] * gate_up_stride + columns[None, :]
        xa_ptrs = xa_ptr + rows[:, None] * xa_stride + ranks[None, :]
        down_d_xa = tl.load(down_d_xa_ptr + rows[:, None] * down_d_xa_stride + ranks[None, :], xa_mask, 0.0)
        grad = tl.load(grad_ptr + rows[:, None] * grad_stride + columns[None, :], mask, 0.0).to(tl.float32)
        activated, derivative = activate(tl.load(gate_ptrs, mask, 0.0).to(tl.float32), GELU)
        up = tl.load(gate_ptrs + WIDTH, mask, 0.0).to(tl.float32)
        hidden = (activated * up).to(dtype)
        if DROPOUT:
            keep = keep_mask(tl.load(keys_ptr + rows, rows < tokens, 0), columns, stream, threshold)
            hidden = tl.where(keep, hidden, tl.zeros_like(hidden))
        hidden = _compute_once(hidden)
        d_gate = _compute_once((grad * up * derivative).to(dtype))
        d_up = _compute_once((grad * activated).to(dtype))
        if rounded_ptr is None:
            tl.store(gate_ptrs, d_gate, mask)
            tl.store(gate_ptrs + WIDTH, d_up, mask)
        else:
            row_scales = scale_of(tl.load(peaks_ptr + rows, rows < tokens, 1.0))[:, None]
            rounded_ptrs = rounded_ptr + rows[:, None] * (2 * WIDTH) + columns[None, :]
            tl.store(rounded_ptrs, d_gate.to(tl.float32) * gate_peaks * row_scales, mask)
            tl.store(rounded_ptrs + WIDTH, d_up.to(tl.float32) * up_peaks * row_scales, mask)
        da = tl.dot(tl.trans(hidden), down_d_xa, da, input_precision="ieee")
        gate_db = tl.dot(tl.trans(d_gate), tl.load(xa_ptrs, xa_mask, 0.0), gate_db, input_precision="ieee")
        up_db = tl.dot(tl.trans(d_up), tl.load(xa_ptrs + RANK, xa_mask, 0.0), up_db, input_precision="ieee")
        partial_rows = tl.program_id(0).to(tl.int64) * tokens + rows[:, None]
        d_xa_ptrs = d_xa_partials_ptr + partial_rows * (2 * RANK) + ranks[None, :]
        tl.store(d_xa_ptrs, tl.dot(d_gate, gate_b, input_precision="ieee"), xa_mask)
        tl.store(d_xa_ptrs + RANK, tl.dot(d_up, up_b, input_precision="ieee"), xa_mask)
    split_offset = tl.program_id(1) * (WIDTH * RANK)
    tl.store(db_partials_ptr + 2 * split_offset + b_offsets, gate_db, b_mask)
    tl.store(db_partials_ptr + 2 * split_offset + WIDTH * RANK + b_offsets, up_db, b_mask)
    tl.store(da_partials_ptr + split_offset + ranks[None, :] * WIDTH + columns[:, None], da, b_mask)


class TorchGluLora:
    """The separate operations, one after another."""

    def forward(
        self,
        gate_up: Tensor,
        out: Tensor | Fp8,
        a: Tensor,
        xa: Tensor,
        scale: float,
        dropout: Dropout | None,
        gelu: bool,
    ) -> None:
        """Write the activation to `out`, and the down adapter's xa = scale * dropout(activation) @ a.T.

        In FP8, `out` has its peaks already.
        """
        gate, up = gate_up.chunk(2, dim=1)
        activation = gate.new_empty(gate.shape) if isinstance(out, Fp8) else out
        TorchGlu().forward(gate, up, activation, gelu)
        TorchLora().project(activation, a, xa, len(a), scale, dropout)
        if isinstance(out, Fp8):
            round_into(out, activation)

    def backward(
        self,
        gate_up: Tensor,
        grad: Tensor,
        adapters: GateUp,
        down: Down,
        scale: float,
        gelu: bool,
        rounded: RoundedGradient | None = None,
    ) -> None:
        """Write the gradient of `gate_up` to `rounded`, or else in its place. `grad` is the activation's gradient.

        Both of those tensors may be overwritten.
        """
        lora = TorchLora()
        gate, up = gate_up.chunk(2, dim=1)
        TorchGlu().backward(gate, up, grad, gelu, remake=True)
        activation = grad
        lora.a_grad(activation, down.d_xa, down.da, len(down.da), down.dropout)
        width = gate.shape[1]
        spans = [slice(0, width), slice(width, 2 * width)]
        lora.output_grads(gate_up, spans, adapters.xa, adapters.b, adapters.d_xa, adapters.db, scale)
        if rounded:
            round_into(rounded.out, gate_up, rounded.weight_peaks)


# The large tile was picked on an H100, the only GPU on which `kernels: auto` uses these kernels.
_LARGE = Tile(tokens=64, columns=128, warps=8, stages=3)
_SMALL = Tile(tokens=32, columns=64, warps=4, stages=2)


class TritonGluLora:
    def __init__(self, shared_memory: int) -> None:
        self.tile_for_16_bits = _LARGE if shared_memory >= 200 << 10 else _SMALL

    def forward(
        self,
        gate_up: Tensor,
        out: Tensor | Fp8,
        a: Tensor,
        xa: Tensor,
        scale: float,
        dropout: Dropout | None,
        gelu: bool,
    ) -> None:
        values, peaks = out if isinstance(out, Fp8) else (out, None)
        tokens, width = values.shape
        rank = len(a)
        tile = self._tile(gate_up)
        scale *= dropout.gain if dropout else 1.0
        programs = cdiv(tokens, tile.tokens)
        tiles_per_split, splits = tile.split(cdiv(width, tile.columns), programs)
        partials = xa.new_empty(splits, tokens, rank, dtype=torch.float32)
        _glu_project[(programs, splits)](
            gate_up,
            values,
            peaks,
            a,
            xa,
            partials,
            gate_up.stride(0),
            values.stride(0),
            a.stride(0),
            xa.stride(0),
            tokens,
            tiles_per_split,
            scale,
            *mask_arguments(dropout),
            width,
            rank,
            gelu,
            dropout is not None,
            BLOCK_R=rank_block(rank),
            STAGES=tile.stages,
            **tile.options(),
        )
        finish_sums(write=SplitSum(partials, xa, scale), compile_only=splits == 1)

    def backward(
        self,
        gate_up: Tensor,
        grad: Tensor,
        adapters: GateUp,
        down: Down,
        scale: float,
        gelu: bool,
        rounded: RoundedGradient | None = None,
    ) -> None:
        tokens, width = grad.shape
        rank = len(down.da)
        tile = self._tile(grad)
        gain = down.dropout.gain if down.dropout else 1.0
        programs = cdiv(width, tile.columns)
        tiles_per_split, splits = tile.split_unevenly(cdiv(tokens, tile.tokens), programs)
        d_xa_partials = grad.new_empty(programs, tokens, 2 * rank)
        db_partials = adapters.db.new_empty(splits, 2 * width, rank)
        da_partials = down.da.new_empty(splits, rank, width)
        rounding = (*rounded.out, rounded.weight_peaks) if rounded else (None, None, None)
        _glu_grads[(programs, splits)](
            gate_up,
            grad,
            adapters.xa,
            adapters.b,
            down.d_xa,
            d_xa_partials,
            db_partials,
            da_partials,
            *rounding,
            gate_up.stride(0),
            grad.stride(0),
            adapters.xa.stride(0),
            down.d_xa.stride(0),
            tokens,
            tiles_per_split,
            *mask_arguments(down.dropout),
            width,
            rank,
            gelu,
            down.dropout is not None,
            BLOCK_R=rank_block(rank),
            STAGES=tile.stages,
            **tile.options(),
        )
        finish_sums(write=SplitSum(d_xa_partials, adapters.d_xa, scale), add=SplitSum(db_partials, adapters.db))
        finish_sums(add=SplitSum(da_partials, down.da, gain))

    def _tile(self, activations: Tensor) -> Tile:
        return _SMALL if activations.dtype == torch.float32 else self.tile_for_16_bits
