"""From DeltaNet's projection to q, k and v: a short causal convolution, SiLU, and an L2 norm of q and k.

The convolution is depthwise, its last tap is the token itself, and it does not reach back beyond the start of a row.
Columns are the q heads, as many k heads, and then v. q is also divided by the root of its head size.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.glu import activate
from engine.kernels.launch import cdiv, next_power_of_2

_EPS = 1e-6
_TOKENS_PER_PROGRAM = 16
_WARPS = 4


class Convolution(NamedTuple):
    weight: Tensor  # `[taps, 1, columns]`, in fp32
    key_heads: int
    key_dim: int


@triton.jit
def _locate(tokens, WIDTH: tl.constexpr, DIM: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr):
    """This program's head, its tokens and columns, and which of those exist. v too is cut into heads of DIM columns."""
    heads = (WIDTH + DIM - 1) // DIM
    head = tl.program_id(0) % heads
    rows = (tl.program_id(0) // heads).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    # As large as the tile, so that each thread reads its own weights, and none pass through shared memory.
    in_head = tl.broadcast_to(tl.arange(0, BLOCK_C)[None, :], (BLOCK_T, BLOCK_C))
    columns = head * DIM + in_head
    return head, rows, columns, rows < tokens, (in_head < DIM) & (columns < WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def _convolve(
    x_ptr,
    weight_ptr,
    positions_ptr,
    grad_ptr,
    out_ptr,
    x_stride,
    tokens,
    q_scale,
    eps,
    KEY_HEADS: tl.constexpr,
    COPIES: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
):
    """Write q, k and v. Given their gradient, write that of the convolution's output instead."""
    head, rows, columns, is_row, is_column = _locate(tokens, WIDTH, DIM, BLOCK_T, BLOCK_C)
    mask = is_row & is_column
    positions = tl.load(positions_ptr + rows, is_row, 0)
    convolved = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
    for back in tl.static_range(TAPS):
        x = tl.load(x_ptr + (rows - back) * x_stride + columns, mask & (positions >= back), 0.0)
        convolved += x.to(tl.float32) * tl.load(weight_ptr + (TAPS - 1 - back) * WIDTH + columns, is_column, 0.0)
    activated, derivative = activate(convolved, False)

    is_v = head >= 2 * KEY_HEADS
    inverse_length = tl.rsqrt(tl.sum(activated * activated, 1, keep_dims=True) + eps)
    factor = tl.where(is_v, 1.0, inverse_length * tl.where(head < KEY_HEADS, q_scale, 1.0))
    if grad_ptr is None:
        result = activated * factor
    else:
        # Each q and k head before this one has COPIES - 1 further gradients.
        grad_ptrs = grad_ptr + rows * (WIDTH + 2 * KEY_HEADS * DIM * (COPIES - 1)) + columns
        grad_ptrs += tl.minimum(head, 2 * KEY_HEADS) * (DIM * (COPIES - 1))
        grad = tl.load(grad_ptrs, mask, 0.0).to(tl.float32)
        for copy in tl.static_range(1, COPIES):
            grad += tl.load(grad_ptrs + copy * DIM, mask & (head < 2 * KEY_HEADS), 0.0).to(tl.float32)
        along = tl.sum(grad * activated, 1, keep_dims=True) * inverse_length * inverse_length
        result = (grad - activated * tl.where(is_v, 0.0, along)) * factor * derivative
    tl.store(out_ptr + rows * WIDTH + columns, result, mask)


@triton.jit(do_not_specialize=["tokens"])
def _convolve_transposed(
    grad_ptr,
    weight_ptr,
    positions_ptr,
    out_ptr,
    out_stride,
    tokens,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
):
    _, rows, columns, is_row, is_column = _locate(tokens, WIDTH, DIM, BLOCK_T, BLOCK_C)
    total = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
    for ahead in tl.static_range(TAPS):
        is_same_row = tl.load(positions_ptr + rows + ahead, rows + ahead < tokens, -1) >= ahead
        grad = tl.load(grad_ptr + (rows + ahead) * WIDTH + columns, is_same_row & is_column, 0.0)
        total += grad.to(tl.float32) * tl.load(weight_ptr + (TAPS - 1 - ahead) * WIDTH + columns, is_column, 0.0)
    tl.store(out_ptr + rows * out_stride + columns, total, is_row & is_column)


def convolution_scratch_bytes(in_triton: frozenset[str], tokens: int, width: int, dtype: torch.dtype) -> int:
    """Of backward, whose gradient is in `dtype`. The PyTorch fallback holds four fp32 copies."""
    return tokens * width * (dtype.itemsize if "convolution" in in_triton else 16)


class TorchConvolution:
    def forward(self, x: Tensor, convolution: Convolution, positions: Tensor, out: Tensor) -> None:
        """Write q, k and v side by side to `out`, which must be contiguous."""
        activated = torch.nn.functional.silu(self._convolve(x, convolution, positions), inplace=True)
        heads = self._q_and_k(activated, convolution)
        heads *= torch.rsqrt(heads.square().sum(2, keepdim=True) + _EPS)
        heads[:, : convolution.key_heads] *= convolution.key_dim**-0.5
        out.copy_(activated)

    def backward(self, x: Tensor, convolution: Convolution, positions: Tensor, grad: Tensor) -> None:
        """Overwrite x with its gradient.

        `grad` is contiguous. It may have several gradients side by side for each q and k head, which are added up.
        """
        convolved = self._convolve(x, convolution, positions)
        heads = torch.nn.functional.silu(self._q_and_k(convolved, convolution))
        d_qk, d_v = grad.tensor_split([grad.shape[1] - x.shape[1] + heads[0].numel()], dim=1)
        d_heads = d_qk.unflatten(1, (heads.shape[1], -1, convolution.key_dim)).sum(2, dtype=torch.float32)
        d_heads[:, : convolution.key_heads] *= convolution.key_dim**-0.5
        inverse_length = torch.rsqrt(heads.square().sum(2, keepdim=True) + _EPS)
        heads *= inverse_length
        d_heads.sub_(heads.mul_((d_heads * heads).sum(2, keepdim=True))).mul_(inverse_length)
        d_convolved = torch.ops.aten.silu_backward(torch.cat([d_heads.flatten(1), d_v], dim=1), convolved)

        dx = convolved.zero_()
        for ahead, weight in enumerate(convolution.weight[:, 0].flip(0)[: len(x)]):
            dx[: len(x) - ahead].addcmul_(d_convolved.masked_fill_(positions[:, None] < ahead, 0)[ahead:], weight)
        x.copy_(dx)

    def _convolve(self, x: Tensor, convolution: Convolution, positions: Tensor) -> Tensor:
        total = x.new_zeros(x.shape, dtype=torch.float32)
        for back, weight in enumerate(convolution.weight[:, 0].flip(0)[: len(x)]):
            total[back:].addcmul_(x[: len(x) - back].masked_fill(positions[back:, None] < back, 0), weight)
        return total

    def _q_and_k(self, values: Tensor, convolution: Convolution) -> Tensor:
        heads = 2 * convolution.key_heads
        return values[:, : heads * convolution.key_dim].unflatten(1, (heads, -1))


class TritonConvolution:
    def forward(self, x: Tensor, convolution: Convolution, positions: Tensor, out: Tensor) -> None:
        self._convolve(x, convolution, positions, None, out)

    def backward(self, x: Tensor, convolution: Convolution, positions: Tensor, grad: Tensor) -> None:
        # Two launches, as a token's input is read, and its gradient is summed, across its neighbours' programs.
        d_convolved = grad.new_empty(x.shape)
        self._convolve(x, convolution, positions, grad, d_convolved)
        grid, options = _launch_options(x, convolution)
        _convolve_transposed[grid](d_convolved, convolution.weight, positions, x, x.stride(0), len(x), **options)

    def _convolve(
        self, x: Tensor, convolution: Convolution, positions: Tensor, grad: Tensor | None, out: Tensor
    ) -> None:
        weight, key_heads, key_dim = convolution
        copies = 1 if grad is None else 1 + (grad.shape[1] - x.shape[1]) // (2 * key_heads * key_dim)
        grid, options = _launch_options(x, convolution)
        _convolve[grid](
            x, weight, positions, grad, out, x.stride(0), len(x), key_dim**-0.5, _EPS, key_heads, copies, **options
        )


def _launch_options(x: Tensor, convolution: Convolution) -> tuple[tuple[int], dict[str, int]]:
    tokens, width = x.shape
    grid = (cdiv(tokens, _TOKENS_PER_PROGRAM) * cdiv(width, convolution.key_dim),)
    return grid, {
        "WIDTH": width,
        "DIM": convolution.key_dim,
        "TAPS": convolution.weight.shape[0],
        "BLOCK_T": _TOKENS_PER_PROGRAM,
        "BLOCK_C": next_power_of_2(convolution.key_dim),
        "num_warps": _WARPS,
    }
