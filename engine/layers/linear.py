"""Frozen matrices that share an input, with their adapters: one product forward and one backward.

The folded path needs a margin around W and spare columns beside the activations. With B in W's spare columns and
A in its spare rows, LoRA rides inside the base products, exactly:

    y  = [x, s]   @ [W, B]'
    dx = [dy, ds] @ [W; A]

The plain path takes any weight and any activation: it writes LoRA's term first and lets the base product add to it.
An FP8 weight has no margin, and its product adds LoRA's term afterwards.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from engine.adapters.buffer import Adapters
from engine.adapters.lora import a_name, b_name
from engine.kernels import Kernels
from engine.kernels.dropout import Dropout
from engine.kernels.fp8 import Fp8, Terms
from engine.weights.spec import LinearSpec
from engine.weights.unit import Weight, round_up

# Rows stay aligned to 128 bytes, and inner dimensions to what tensor cores take.
_MARGIN_MULTIPLE, _WIDTH_MULTIPLE = 64, 16
# Beyond this, the margins would cost more memory than folding is worth.
_MAX_MARGIN = 192


def margin_for(stack: int) -> int:
    """The spare rows and columns that adapters of this total rank need beside their weight."""
    return round_up(stack, _MARGIN_MULTIPLE) if stack <= _MAX_MARGIN else 0


class Operands(NamedTuple):
    """One pass's weights in the compute type. `a` is the stacked As, `b` the Bs as a block diagonal."""

    matrix: Tensor
    bias: Tensor | None
    a: Tensor
    b: Tensor
    fp8: Fp8 | None = None


class Projection:
    def __init__(
        self, prefix: str, joined: LinearSpec, adapters: Adapters, kernels: Kernels, dtype: torch.dtype, stream: int,
        folds: bool = True,
    ) -> None:  # fmt: skip
        self.adapters, self.kernels, self.lora, self.stream = adapters, kernels, adapters.lora, stream
        self.inputs, self.outputs, self.dtype = joined.inputs, joined.rows, dtype
        ranges = {prefix + name: rows for name, rows in joined.row_ranges().items()}
        self.adapted = {module: rows for module, rows in ranges.items() if module in adapters}
        self.a_names, self.b_names = list(map(a_name, self.adapted)), list(map(b_name, self.adapted))
        self.spans = list(self.adapted.values())
        self.stack = len(self.adapted) * self.lora.r
        self.width = round_up(self.stack, _WIDTH_MULTIPLE)
        self.margin = margin_for(self.stack) * folds

    def input_buffer(self, like: Tensor) -> Tensor:
        return like.new_empty(len(like), self.inputs + self.margin, dtype=self.dtype)

    def output_buffer(self, like: Tensor) -> Tensor:
        return like.new_empty(len(like), self.outputs + self.margin, dtype=self.dtype)

    def stage(self, weight: Weight, for_forward: bool = True) -> Operands:
        """Copy the adapters beside the weight. Doing so at every fetch means that they can never be stale."""
        (matrix, bias, peaks), n, k = weight, self.outputs, self.inputs
        if len(matrix) > n:
            a, b = matrix[n : n + self.width, :k], matrix[:n, k : k + self.width]
        else:
            a, b = (matrix.new_empty(shape, dtype=self.dtype) for shape in ((self.width, k), (n, self.width)))
        if self.adapted:
            own_a, own_b = (self.adapters.stack(self.adapters.flat, names) for names in (self.a_names, self.b_names))
            self.kernels.staging.stage(own_a, own_b, self.spans, a, b, for_forward)
        return Operands(matrix, bias, a, b, None if peaks is None else Fp8(matrix, peaks))

    def s_buffer(self, x: Tensor, w: Operands) -> Tensor:
        """It lies in x's spare columns, if x has them."""
        return self._thin_buffer(x, self.inputs, w)

    def ds_buffer(self, dy: Tensor, w: Operands) -> Tensor:
        return self._thin_buffer(dy, self.outputs, w)

    def forward(
        self, x: Tensor, w: Operands, keys: Tensor | None, out: Tensor | None = None, residual: Tensor | None = None,
        s: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        """Return y + residual, and s for backward, which the caller may have made. `keys` turns dropout on."""
        n, k = self.outputs, self.inputs
        if s is None:
            s = self.s_buffer(x, w)
            if self.adapted:
                self.kernels.lora.project(
                    x[:, :k], w.a[: self.stack], s[:, : self.stack], self.lora.r, self.lora.scale, self.dropout(keys)
                )
        folded = self._folds(x, k, w)
        terms = [(s, w.b.T)] if self.adapted and not folded else []
        start = w.bias if residual is None else residual if w.bias is None else residual + w.bias
        if w.fp8:
            left, right = terms[0] if terms else (None, None)
            return self.kernels.fp8.forward(x, w.fp8, Terms(left, right, start), out), s
        reach = k + self.width * folded
        return _sum_products([*terms, (x[:, :reach], w.matrix[:n, :reach].T)], start, out), s

    def backward_output(self, dy: Tensor, s: Tensor, w: Operands) -> Tensor:
        """Add to the Bs' gradients and return ds."""
        ds = self.ds_buffer(dy, w)
        if self.adapted:
            b, db = (self.adapters.stack(flat, self.b_names) for flat in (self.adapters.flat, self.adapters.gradient))
            self.kernels.lora.output_grads(
                dy, self.spans, s[:, : self.stack], b, ds[:, : self.stack], db, self.lora.scale
            )
        return ds

    def input_grad(self, dy: Tensor, ds: Tensor, w: Operands, keys: Tensor | None) -> Tensor:
        n, dropout = self.outputs, self.dropout(keys)
        has_term = bool(self.adapted) and not dropout
        folded = has_term and self._folds(dy, n, w)
        terms, reach = [(ds, w.a)] if has_term and not folded else [], n + self.width * folded
        if w.fp8:
            dx = self.kernels.fp8.backward(dy, w.fp8, Terms(ds, w.a) if terms else Terms())
        else:
            dx = _sum_products([*terms, (dy[:, :reach], w.matrix[:reach, : self.inputs])], None, None)
        if self.adapted and dropout:
            self.kernels.lora.add_dropped(dx, ds[:, : self.stack], w.a[: self.stack], self.lora.r, dropout)
        return dx

    def backward_input(self, x: Tensor, ds: Tensor, keys: Tensor | None) -> None:
        """Add to the As' gradients."""
        if self.adapted:
            da = self.adapters.stack(self.adapters.gradient, self.a_names)
            self.kernels.lora.a_grad(x[:, : self.inputs], ds[:, : self.stack], da, self.lora.r, self.dropout(keys))

    def backward(self, dy: Tensor, x: Tensor, s: Tensor, w: Operands, keys: Tensor | None) -> Tensor:
        ds = self.backward_output(dy, s, w)
        self.backward_input(x, ds, keys)
        return self.input_grad(dy, ds, w, keys)

    def dropout(self, keys: Tensor | None) -> Dropout | None:
        return None if keys is None else Dropout(self.lora.dropout, keys, self.stream)

    def _folds(self, activations: Tensor, used: int, w: Operands) -> bool:
        return activations.shape[1] > used and len(w.matrix) > self.outputs

    def _thin_buffer(self, beside: Tensor, at: int, w: Operands) -> Tensor:
        thin = (
            beside[:, at : at + self.width] if self._folds(beside, at, w) else beside.new_empty(len(beside), self.width)
        )
        if self.width > self.stack:
            thin[:, self.stack :] = 0  # left-over bytes may be NaN, which a zero weight does not cancel
        return thin


def _sum_products(terms: Sequence[tuple[Tensor, Tensor]], start: Tensor | None, out: Tensor | None) -> Tensor:
    first, *rest = terms
    total = torch.mm(*first, out=out) if start is None else torch.addmm(start, *first, out=out)
    for term in rest:
        total.addmm_(*term)
    return total
