"""x @ weight.T and dy @ weight, with both sides in FP8. The tensor cores multiply rows that are scaled into [-1, 1]."""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.fp8 import hopper
from engine.kernels.fp8.rounding import FP8_MAX, Fp8, round_in_torch, round_in_triton
from engine.kernels.fp8.terms import PEAK_BLOCK, Terms, rescale_in_torch, rescale_in_triton
from engine.kernels.launch import HAS_TENSOR_DESCRIPTORS, cdiv

# Both sides of a matrix must be multiples of this.
MULTIPLE = 16
# In longer sums, the low precision of the tensor cores' fast accumulation costs more than half a percent.
_LONGEST_FAST_SUM = 16384
_TRANSPOSE_BLOCK = 128


@triton.jit
def _transpose(source_ptr, out_ptr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr):
    rows = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]).to(tl.int64)
    columns = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]).to(tl.int64)
    mask = (rows < ROWS) & (columns < COLUMNS)
    tl.store(out_ptr + columns * ROWS + rows, tl.load(source_ptr + rows * COLUMNS + columns, mask), mask)


class TorchFp8:
    round_rows = staticmethod(round_in_torch)
    rescale = staticmethod(rescale_in_torch)

    def forward(self, x: Fp8, weight: Fp8, terms: Terms, out: Tensor, block_peaks: Tensor | None = None) -> None:
        """out = x @ weight.T + terms. The contiguous `block_peaks` gets out's peak in each PEAK_BLOCK columns."""
        # The kernels write contiguous results only.
        result = out if out.is_contiguous() else out.new_empty(out.shape)
        self._multiply(x, weight.values, weight.peaks, terms, result, block_peaks)
        if result is not out:
            out.copy_(result)

    def backward(self, dy: Fp8, weight: Fp8, terms: Terms, out: Tensor, block_peaks: Tensor | None = None) -> None:
        """out = dy @ weight + terms, where dy was multiplied by the weight's peaks before it was rounded.

        `out` is contiguous. An FP8 matmul needs the summed axis contiguous, so the weight is transposed.
        """
        self._multiply(dy, self.transpose(weight.values), None, terms, out, block_peaks)

    def transpose(self, values: Tensor) -> Tensor:
        return values.T.contiguous()

    def _multiply(
        self, x: Fp8, matrix: Tensor, peaks: Tensor | None, terms: Terms, out: Tensor, block_peaks: Tensor | None
    ) -> None:
        scale = _inverse_fp8_max(matrix.device)
        if matrix.is_cuda:
            is_short_sum = matrix.shape[1] <= _LONGEST_FAST_SUM
            torch._scaled_mm(
                x.values, matrix.T, scale, scale, out_dtype=out.dtype, use_fast_accum=is_short_sum, out=out
            )
        else:
            out.copy_((x.values.float() * scale) @ (matrix.float() * scale).T)
        self.rescale(out, x.peaks, peaks, terms)
        if block_peaks is not None:
            torch.linalg.vector_norm(out.unflatten(1, (-1, PEAK_BLOCK)), math.inf, dim=2, out=block_peaks)


class TritonFp8(TorchFp8):
    round_rows = staticmethod(round_in_triton)
    rescale = staticmethod(rescale_in_triton)

    def __init__(self, capability: tuple[int, int] | None) -> None:
        self._is_hopper = capability == (9, 0) and HAS_TENSOR_DESCRIPTORS

    def transpose(self, values: Tensor) -> Tensor:
        rows, columns = values.shape
        out = values.new_empty(columns, rows)
        grid = (cdiv(columns, _TRANSPOSE_BLOCK), cdiv(rows, _TRANSPOSE_BLOCK))
        _transpose[grid](values.view(torch.uint8), out.view(torch.uint8), rows, columns, _TRANSPOSE_BLOCK, num_warps=8)
        return out

    def _multiply(
        self, x: Fp8, matrix: Tensor, peaks: Tensor | None, terms: Terms, out: Tensor, block_peaks: Tensor | None
    ) -> None:
        # The choice depends on the number of tokens, which CUDA graphs allow for (model/fused/graphs.py).
        if not self._is_hopper or not hopper.is_faster(out):
            super()._multiply(x, matrix, peaks, terms, out, block_peaks)
            return
        # A long sum is taken in parts, each of which adds to the result of those before it.
        length = matrix.shape[1]
        step = MULTIPLE * cdiv(length // MULTIPLE, cdiv(length, _LONGEST_FAST_SUM))
        for start in range(0, length, step):
            part = slice(start, start + step)
            hopper.multiply(Fp8(x.values[:, part], x.peaks), matrix[:, part], peaks, terms, out, block_peaks)
            terms = Terms(start=out)


@functools.cache
def _inverse_fp8_max(device: torch.device) -> Tensor:
    return torch.full((), 1 / FP8_MAX.value, dtype=torch.float32, device=device)
