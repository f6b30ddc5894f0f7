"""The gated activation, with the LoRA products that read its inputs or its output: the MLP's wide tensors pass once.

`gate_up` is `[tokens, 2 * width]`. The gate, up and down projections have an adapter each, of one rank.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.dropout import PAIRED_BITS, Dropout, keep_mask, mask_arguments
from engine.kernels.glu import TorchGlu, activate
from engine.kernels.lora.matmuls import TorchLora, store_thin
from engine.kernels.splits import Sum, Tile, cdiv, finish, rank_block

LARGEST_RANK = 32  # beyond it, three sums do not fit the registers


class GateUp(NamedTuple):
    """The two adapters side by side in `s` and `ds`, and one above the other in the fp32 `b` and `db`."""

    s: Tensor
    b: Tensor
    ds: Tensor
    db: Tensor


class Down(NamedTuple):
    ds: Tensor
    da: Tensor
    dropout: Dropout | None


@triton.jit
def _once(x):
    """The compiler cannot see through this, or it would compute x anew in the layout of each product that takes it."""
    if PAIRED_BITS == x.dtype.primitive_bitwidth:  # noqa: SIM300 (Triton 3.3 needs this order)
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=False, pack=2)
    return x


@triton.jit(do_not_specialize=["tokens", "span", "stream", "threshold"])
def _glu_project(
    gate_ptr, out_ptr, a_ptr, s_ptr, parts_ptr, gate_stride, out_stride, a_stride, s_stride, tokens, span, scale,
    keys_ptr, stream, threshold,
    WIDTH: tl.constexpr, RANK: tl.constexpr, GELU: tl.constexpr, DROP: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_R: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    rows, ranks = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T), tl.arange(0, BLOCK_R)
    is_row, is_rank = rows < tokens, ranks < RANK
    if DROP:
        keys = tl.load(keys_ptr + rows, is_row, 0)
    total = tl.zeros((BLOCK_T, BLOCK_R), tl.float32)
    for tile in tl.range(span, num_stages=STAGES):
        columns = (tl.program_id(1) * span + tile) * BLOCK_C + tl.arange(0, BLOCK_C)
        gate_at = gate_ptr + rows[:, None] * gate_stride + columns[None, :]
        inside = is_row[:, None] & (columns < WIDTH)[None, :]
        a_at = a_ptr + ranks[None, :] * a_stride + columns[:, None]
        a = tl.load(a_at, is_rank[None, :] & (columns < WIDTH)[:, None], 0.0)
        activated, _ = activate(tl.load(gate_at, inside, 0.0).to(tl.float32), GELU)
        hidden = _once((activated * tl.load(gate_at + WIDTH, inside, 0.0).to(tl.float32)).to(a.dtype))
        tl.store(out_ptr + rows[:, None] * out_stride + columns[None, :], hidden, inside)
        if DROP:
            hidden = tl.where(keep_mask(keys, columns, stream, threshold), hidden, tl.zeros_like(hidden))
        total = tl.dot(hidden, a, total, input_precision="ieee")
    store_thin(total, s_ptr, parts_ptr, s_stride, tokens, rows, ranks, is_row[:, None] & is_rank[None, :], scale, RANK)


@triton.jit(do_not_specialize=["tokens", "span", "stream", "threshold"])
def _glu_grads(
    gate_ptr, grad_ptr, s_ptr, b_ptr, down_ds_ptr, ds_parts_ptr, db_parts_ptr, da_parts_ptr,
    gate_stride, grad_stride, s_stride, down_ds_stride, tokens, span, keys_ptr, stream, threshold,
    WIDTH: tl.constexpr, RANK: tl.constexpr, GELU: tl.constexpr, DROP: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_R: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    dtype = gate_ptr.dtype.element_ty
    columns, ranks = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_R)
    b_at, in_b = columns[:, None] * RANK + ranks[None, :], (columns < WIDTH)[:, None] & (ranks < RANK)[None, :]
    gate_b, up_b = tl.load(b_ptr + b_at, in_b, 0.0).to(dtype), tl.load(b_ptr + WIDTH * RANK + b_at, in_b, 0.0).to(dtype)
    gate_db = tl.zeros((BLOCK_C, BLOCK_R), tl.float32)
    up_db = tl.zeros((BLOCK_C, BLOCK_R), tl.float32)
    da = tl.zeros((BLOCK_C, BLOCK_R), tl.float32)
    start, tiles = tl.program_id(1) * span, tl.cdiv(tokens, BLOCK_T)
    for tile in tl.range(tl.minimum(span, tiles - start), num_stages=STAGES):
        rows = (start + tile).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)
        inside = (rows < tokens)[:, None] & (columns < WIDTH)[None, :]
        in_thin = (rows < tokens)[:, None] & (ranks < RANK)[None, :]
        gate_at = gate_ptr + rows[:, None] * gate_stride + columns[None, :]
        s_at = s_ptr + rows[:, None] * s_stride + ranks[None, :]
        down_ds = tl.load(down_ds_ptr + rows[:, None] * down_ds_stride + ranks[None, :], in_thin, 0.0)
        grad = tl.load(grad_ptr + rows[:, None] * grad_stride + columns[None, :], inside, 0.0).to(tl.float32)
        activated, slope = activate(tl.load(gate_at, inside, 0.0).to(tl.float32), GELU)
        up = tl.load(gate_at + WIDTH, inside, 0.0).to(tl.float32)
        hidden = (activated * up).to(dtype)
        if DROP:
            keep = keep_mask(tl.load(keys_ptr + rows, rows < tokens, 0), columns, stream, threshold)
            hidden = tl.where(keep, hidden, tl.zeros_like(hidden))
        hidden = _once(hidden)
        d_gate, d_up = _once((grad * up * slope).to(dtype)), _once((grad * activated).to(dtype))
        tl.store(gate_at, d_gate, inside)
        tl.store(gate_at + WIDTH, d_up, inside)
        da = tl.dot(tl.trans(hidden), down_ds, da, input_precision="ieee")
        gate_db = tl.dot(tl.trans(d_gate), tl.load(s_at, in_thin, 0.0), gate_db, input_precision="ieee")
        up_db = tl.dot(tl.trans(d_up), tl.load(s_at + RANK, in_thin, 0.0), up_db, input_precision="ieee")
        ds_at = ds_parts_ptr + (tl.program_id(0).to(tl.int64) * tokens + rows[:, None]) * (2 * RANK) + ranks[None, :]
        tl.store(ds_at, tl.dot(d_gate, gate_b, input_precision="ieee"), in_thin)
        tl.store(ds_at + RANK, tl.dot(d_up, up_b, input_precision="ieee"), in_thin)
    first = tl.program_id(1) * (WIDTH * RANK)
    tl.store(db_parts_ptr + 2 * first + b_at, gate_db, in_b)
    tl.store(db_parts_ptr + 2 * first + WIDTH * RANK + b_at, up_db, in_b)
    tl.store(da_parts_ptr + first + ranks[None, :] * WIDTH + columns[:, None], da, in_b)


class TorchGluLora:
    """The separate operations, one after another."""

    def forward(
        self, gate_up: Tensor, out: Tensor, a: Tensor, s: Tensor, scale: float, dropout: Dropout | None, gelu: bool
    ) -> None:
        """`out` is the activation, and s = scale * drop(out) @ a'."""
        gate, up = gate_up.chunk(2, dim=1)
        TorchGlu().forward(gate, up, out, gelu)
        TorchLora().project(out, a, s, len(a), scale, dropout)

    def backward(self, gate_up: Tensor, grad: Tensor, before: GateUp, down: Down, scale: float, gelu: bool) -> None:
        """`gate_up` becomes its gradient. `grad` is that of the activation, and may be spoilt."""
        lora, rank, (gate, up) = TorchLora(), len(down.da), gate_up.chunk(2, dim=1)
        TorchGlu().backward(gate, up, grad, gelu, remake=True)
        lora.a_grad(grad, down.ds, down.da, rank, down.dropout)
        halves = slice(0, gate.shape[1]), slice(gate.shape[1], gate_up.shape[1])
        lora.output_grads(gate_up, halves, *before, scale)


# For forward and backward. The large ones were picked on an H100, the only GPU that uses this operation unasked.
_LARGE = Tile(64, 128, 8, 3), Tile(64, 128, 8, 3)
_SMALL = Tile(32, 64, 4, 2), Tile(32, 64, 4, 2)


class TritonGluLora:
    def __init__(self, shared_memory: int) -> None:
        self.half_tiles = _LARGE if shared_memory >= 200 << 10 else _SMALL

    def forward(
        self, gate_up: Tensor, out: Tensor, a: Tensor, s: Tensor, scale: float, dropout: Dropout | None, gelu: bool
    ) -> None:
        (tokens, width), rank, tile = out.shape, len(a), self._tiles(out)[0]
        programs, scale = cdiv(tokens, tile.tokens), scale * (dropout.gain if dropout else 1.0)
        span, splits = tile.split(cdiv(width, tile.columns), programs)
        parts = out.new_empty(splits, tokens, rank, dtype=torch.float32)
        _glu_project[(programs, splits)](
            gate_up, out, a, s, parts, gate_up.stride(0), out.stride(0), a.stride(0), s.stride(0), tokens, span, scale,
            *mask_arguments(dropout), width, rank, gelu, dropout is not None,
            BLOCK_R=rank_block(rank), STAGES=tile.stages, **tile.options(),
        )  # fmt: skip
        finish(write=Sum(parts, s, scale), is_needed=splits > 1)

    def backward(self, gate_up: Tensor, grad: Tensor, before: GateUp, down: Down, scale: float, gelu: bool) -> None:
        (tokens, width), rank, tile = grad.shape, len(down.da), self._tiles(grad)[1]
        programs, gain = cdiv(width, tile.columns), down.dropout.gain if down.dropout else 1.0
        span, splits = tile.split_unevenly(cdiv(tokens, tile.tokens), programs)
        ds_parts = grad.new_empty(programs, tokens, 2 * rank)
        db_parts, da_parts = before.db.new_empty(splits, 2 * width, rank), down.da.new_empty(splits, rank, width)
        _glu_grads[(programs, splits)](
            gate_up, grad, before.s, before.b, down.ds, ds_parts, db_parts, da_parts,
            gate_up.stride(0), grad.stride(0), before.s.stride(0), down.ds.stride(0), tokens, span,
            *mask_arguments(down.dropout), width, rank, gelu, down.dropout is not None,
            BLOCK_R=rank_block(rank), STAGES=tile.stages, **tile.options(),
        )  # fmt: skip
        finish(write=Sum(ds_parts, before.ds, scale), add=Sum(db_parts, before.db))
        finish(add=Sum(da_parts, down.da, gain))

    def _tiles(self, activations: Tensor) -> tuple[Tile, Tile]:
        return _SMALL if activations.dtype == torch.float32 else self.half_tiles
