"""Repeats tokens, and adds up their copies' gradients. A token gathers its own, so the sum always has one order."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import embedding_bag

from engine.kernels.launch import cdiv

_BLOCK = 1024


@triton.jit
def _take(values_ptr, indices_ptr, out_ptr, stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    blocks = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    source = tl.load(indices_ptr + token)
    values = tl.load(values_ptr + source * stride + columns, columns < WIDTH)
    tl.store(out_ptr + token * WIDTH + columns, values, columns < WIDTH)


@triton.jit
def _add_copies(values_ptr, copies_ptr, bounds_ptr, out_ptr, stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    blocks = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    at = tl.load(bounds_ptr + token)
    end = tl.load(bounds_ptr + token + 1)
    total = tl.zeros((BLOCK,), tl.float32)
    while at < end:
        copy = tl.load(copies_ptr + at)
        total += tl.load(values_ptr + copy * stride + columns, columns < WIDTH, 0.0).to(tl.float32)
        at += 1
    tl.store(out_ptr + token * WIDTH + columns, total, columns < WIDTH)


class TorchRepeats:
    """`values` has tokens first, and any shape after that. Indices are int64."""

    def take(self, values: Tensor, indices: Tensor) -> Tensor:
        return values.index_select(0, indices)

    def add_copies(self, values: Tensor, copies: Tensor, bounds: Tensor) -> Tensor:
        """Token i of the result is the sum of the tokens `copies[bounds[i] : bounds[i + 1]]`."""
        # The operator makes one more sum, of whatever follows the last bound.
        sums = embedding_bag(copies, values.flatten(1), bounds, mode="sum")
        return sums[:-1].unflatten(1, values.shape[1:])


class TritonRepeats:
    def take(self, values: Tensor, indices: Tensor) -> Tensor:
        flat = _with_contiguous_rows(values)
        width = flat.shape[1]
        out = values.new_empty(len(indices), *values.shape[1:])
        _take[(len(out) * cdiv(width, _BLOCK),)](flat, indices, out, flat.stride(0), width, _BLOCK)
        return out

    def add_copies(self, values: Tensor, copies: Tensor, bounds: Tensor) -> Tensor:
        flat = _with_contiguous_rows(values)
        width = flat.shape[1]
        out = values.new_empty(len(bounds) - 1, *values.shape[1:])
        _add_copies[(len(out) * cdiv(width, _BLOCK),)](flat, copies, bounds, out, flat.stride(0), width, _BLOCK)
        return out


def _with_contiguous_rows(values: Tensor) -> Tensor:
    flat = values.flatten(1)
    return flat if flat.stride(1) == 1 else flat.clone(memory_format=torch.contiguous_format)
