"""Frozen matrices that share an input, with their LoRA adapters: one matmul forward and one backward.

    y = x W' + xa B'     where xa = scale * dropout(x) A', which is only as wide as the adapters' ranks together
    dx = dy W + d_xa A   where d_xa = scale * dy B

W is stored with spare rows and columns, and activations are allocated with spare columns. With B copied into W's spare
columns and A into its spare rows, LoRA folds into the base matmuls, exactly:

    y  = [x, xa]    @ [W, B]'
    dx = [dy, d_xa] @ [W; A]

Where the weight or the activation has nothing spare, LoRA's term is written first and the base matmul adds to it.
An FP8 matmul adds LoRA's term afterwards, in 16 bits.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from engine.adapters.buffer import Adapters
from engine.adapters.lora import Lora, a_name, b_name
from engine.kernels.dropout import Dropout
from engine.kernels.fp8.rounding import Fp8
from engine.kernels.fp8.terms import Terms
from engine.layers.context import LayerContext
from engine.layers.cost import Work
from engine.weights.formats import StorageFormat
from engine.weights.spec import LinearSpec
from engine.weights.store import Weight
from engine.weights.unit import round_up

_SPARE_MULTIPLE = 64  # keeps rows aligned to 128 bytes
_XA_MULTIPLE = 16  # of an inner dimension, for tensor cores
_MOST_SPARE_COLUMNS = 192  # more would cost more memory than folding is worth


class Operands(NamedTuple):
    """One pass's weights in the compute type."""

    matrix: Tensor
    bias: Tensor | None
    a: Tensor  # the As, one above the other
    b: Tensor  # the Bs, as a block diagonal
    fp8: Fp8 | None
    adapters: Adapters  # which `a` and `b` are copies of, and which get the gradients


class AdapterGroup(NamedTuple):
    """Adjacent adapters of one rank and scale, which the kernels take in one call. Most matmuls have one group."""

    a_names: list[str]
    b_names: list[str]
    rows: list[slice]  # of the frozen matrix, for each adapter
    columns: slice  # of xa
    rank: int
    scale: float
    first: int  # how many of the matmul's adapters come before it


class Linear:
    def __init__(
        self,
        prefix: str,
        spec: LinearSpec,
        storage_format: StorageFormat,
        dropout_stream: int | None,
        context: LayerContext,
    ) -> None:
        """`dropout_stream` is that of the first adapter. The others take the numbers after it. None has no dropout."""
        self.spec = spec
        self.format = storage_format
        self.context = context
        self.dropout_stream = dropout_stream
        self.dtype = context.dtype
        self.inputs = spec.inputs
        self.outputs = spec.rows
        adapted = {prefix + name: rows for name, rows in spec.row_ranges().items() if prefix + name in context.adapted}
        self.groups = _group_adapters(adapted, context.lora)
        self.rank = max((group.rank for group in self.groups), default=0)  # the largest
        self.a_names = list(map(a_name, adapted))
        self.b_names = list(map(b_name, adapted))
        self.total_rank = sum(map(context.lora.rank_of, adapted))
        self.xa_width = round_up(self.total_rank, _XA_MULTIPLE)
        folds = self.total_rank <= _MOST_SPARE_COLUMNS and not storage_format.has_own_matmul
        self.spare_columns = round_up(self.total_rank, _SPARE_MULTIPLE) if folds else 0

    def input_buffer(self, like: Tensor) -> Tensor:
        return like.new_empty(len(like), self.inputs + self.spare_columns, dtype=self.dtype)

    def output_buffer(self, like: Tensor) -> Tensor:
        return like.new_empty(len(like), self.outputs + self.spare_columns, dtype=self.dtype)

    def xa_buffer(self, x: Tensor, w: Operands) -> Tensor:
        """It lies in x's spare columns, if x has them."""
        return self._narrow_buffer(x, self.inputs, w)

    def d_xa_buffer(self, dy: Tensor, w: Operands) -> Tensor:
        return self._narrow_buffer(dy, self.outputs, w)

    def stage(self, weight: Weight, adapters: Adapters, for_forward: bool = True) -> Operands:
        """Copy the adapters beside the weight. That happens at every fetch, so the copies can never be stale."""
        matrix = weight.matrix
        if len(matrix) > self.outputs:
            a = matrix[self.outputs : self.outputs + self.xa_width, : self.inputs]
            b = matrix[: self.outputs, self.inputs : self.inputs + self.xa_width]
        else:
            a = matrix.new_empty(self.xa_width, self.inputs, dtype=self.dtype)
            b = matrix.new_empty(self.outputs, self.xa_width, dtype=self.dtype)
        for group in self.groups:
            exact_a = adapters.stack(adapters.flat, group.a_names)
            exact_b = adapters.stack(adapters.flat, group.b_names)
            # Staging zeroes all after the group's own columns, and the next group then fills in its part of that.
            start = group.columns.start
            a_out = a[start:] if start else a
            b_out = b[:, start:] if start else b
            self.context.kernels.staging.stage(exact_a, exact_b, group.rows, a_out, b_out, for_forward)
        fp8 = None if weight.peaks is None else Fp8(matrix, weight.peaks)
        return Operands(matrix, weight.bias, a, b, fp8, adapters)

    def forward(
        self,
        x: Tensor,
        w: Operands,
        dropout_keys: Tensor | None,
        out: Tensor | None = None,
        residual: Tensor | None = None,
        xa: Tensor | None = None,
        block_peaks: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns y + residual, and xa for backward. The caller may have computed xa already.

        An FP8 matmul fills `block_peaks` with y's amax in each block of columns.
        """
        if xa is None:
            xa = self._project(x, w, dropout_keys)
        if w.fp8:
            return self.forward_in_fp8(self.context.kernels.fp8.round_rows(x), xa, w, out, residual, block_peaks), xa
        start = _add(residual, w.bias)
        is_folded = self._folds(x, self.inputs, w)
        width = self.inputs + self.xa_width if is_folded else self.inputs
        pairs = [(x[:, :width], w.matrix[: self.outputs, :width].T)]
        if self.total_rank and not is_folded:
            pairs.insert(0, (xa, w.b.T))
        return _sum_of_matmuls(pairs, start, out), xa

    def forward_in_fp8(
        self,
        x: Fp8,
        xa: Tensor,
        w: Operands,
        out: Tensor | None,
        residual: Tensor | None,
        block_peaks: Tensor | None = None,
    ) -> Tensor:
        """`forward` for an x that is in FP8 already. Returns only y + residual."""
        assert w.fp8
        start = _add(residual, w.bias)
        terms = Terms(xa, w.b.T, start) if self.total_rank else Terms(start=start)
        if out is None:
            out = xa.new_empty(len(xa), self.outputs)
        self.context.kernels.fp8.forward(x, w.fp8, terms, out, block_peaks)
        return out

    def backward(self, dy: Tensor, x: Tensor, xa: Tensor, w: Operands, dropout_keys: Tensor | None) -> Tensor:
        """Add to the adapters' gradients, and return dx."""
        d_xa = self.backward_adapters(dy, x, xa, w, dropout_keys)
        return self.input_gradient(dy, d_xa, w, dropout_keys)

    def backward_adapters(self, dy: Tensor, x: Tensor, xa: Tensor, w: Operands, dropout_keys: Tensor | None) -> Tensor:
        """Add to the adapters' gradients, and return d_xa."""
        d_xa = self.backward_b(dy, xa, w)
        self.backward_a(x, d_xa, w, dropout_keys)
        return d_xa

    def backward_b(self, dy: Tensor, xa: Tensor, w: Operands) -> Tensor:
        """Add to the Bs' gradients, and return d_xa."""
        d_xa = self.d_xa_buffer(dy, w)
        for group in self.groups:
            b = w.adapters.stack(w.adapters.flat, group.b_names)
            d_b = w.adapters.stack(w.adapters.gradient, group.b_names)
            own = group.columns
            self.context.kernels.lora.output_grads(dy, group.rows, xa[:, own], b, d_xa[:, own], d_b, group.scale)
        return d_xa

    def backward_a(self, x: Tensor, d_xa: Tensor, w: Operands, dropout_keys: Tensor | None) -> None:
        """Add to the As' gradients."""
        for group in self.groups:
            d_a = w.adapters.stack(w.adapters.gradient, group.a_names)
            dropout = self.dropout(w, dropout_keys, group.first)
            self.context.kernels.lora.a_grad(x[:, : self.inputs], d_xa[:, group.columns], d_a, group.rank, dropout)

    def input_gradient(
        self,
        dy: Tensor | Fp8,
        d_xa: Tensor,
        w: Operands,
        dropout_keys: Tensor | None,
        block_peaks: Tensor | None = None,
    ) -> Tensor:
        """Returns dx. An FP8 matmul also takes dy in FP8, and without dropout fills `block_peaks` for dx."""
        has_dropout = dropout_keys is not None and self.dropout_stream is not None
        # Under dropout LoRA's term needs the masks, so a kernel adds it afterwards.
        has_plain_term = self.total_rank > 0 and not has_dropout
        if w.fp8:
            fp8 = self.context.kernels.fp8
            rounded = dy if isinstance(dy, Fp8) else fp8.round_rows(dy, w.fp8.peaks)
            dx = d_xa.new_empty(len(d_xa), self.inputs)
            fp8.backward(rounded, w.fp8, Terms(d_xa, w.a) if has_plain_term else Terms(), dx, block_peaks)
        else:
            assert isinstance(dy, Tensor)
            is_folded = has_plain_term and self._folds(dy, self.outputs, w)
            width = self.outputs + self.xa_width if is_folded else self.outputs
            pairs = [(dy[:, :width], w.matrix[:width, : self.inputs])]
            if has_plain_term and not is_folded:
                pairs.insert(0, (d_xa, w.a))
            dx = _sum_of_matmuls(pairs, None, None)
        for group in self.groups:
            if dropout := self.dropout(w, dropout_keys, group.first):
                own = group.columns
                self.context.kernels.lora.add_dropped(dx, d_xa[:, own], w.a[own], group.rank, dropout)
        return dx

    def dropout(self, w: Operands, dropout_keys: Tensor | None, first_adapter: int = 0) -> Dropout | None:
        if dropout_keys is None or self.dropout_stream is None:
            return None
        return Dropout(w.adapters.lora.dropout, dropout_keys, self.dropout_stream + first_adapter)

    def input_bytes(self, tokens: int) -> int:
        """Of `input_buffer`, with xa."""
        return tokens * (self.inputs + max(self.spare_columns, self.xa_width)) * self.dtype.itemsize

    def output_bytes(self, tokens: int) -> int:
        """Of `output_buffer`."""
        return tokens * (self.outputs + self.spare_columns) * self.dtype.itemsize

    def xa_bytes(self, tokens: int) -> int:
        return tokens * self.xa_width * self.dtype.itemsize

    def staged_bytes(self) -> int:
        """Of the adapters' copies, if the weight has no room for them."""
        return 0 if self.spare_columns else self.xa_width * (self.inputs + self.outputs) * self.dtype.itemsize

    def scratch_bytes(self, tokens: int) -> int:
        """What backward needs beside dy and dx: d_xa unless it folds, and the largest temporary."""
        d_xa = 0 if self.spare_columns else self.xa_bytes(tokens)
        in_matmul = self.format.matmul_bytes(self.spec, tokens, self.context.in_triton)
        return d_xa + max(self.lora_scratch_bytes(tokens), in_matmul)

    def lora_scratch_bytes(self, tokens: int) -> int:
        """The largest temporary of the LoRA matmuls."""
        if not self.total_rank:
            return 0
        if "lora" in self.context.in_triton:
            # The partial sums of the kernels' programs.
            return tokens * self.rank * max(self.inputs, self.outputs // 2) * self.dtype.itemsize // 32
        # The fallback's int32 hashes, its mask, and the input after dropout.
        return tokens * self.inputs * (5 + self.dtype.itemsize) if self.context.lora.dropout else 0

    def matmul_work(self, tokens: int) -> Work:
        """Of y, or of dx. The weights' gradient is never computed."""
        return Work(flops=2 * tokens * self.inputs * self.outputs / self.format.matmul_speedup)

    def _project(self, x: Tensor, w: Operands, dropout_keys: Tensor | None) -> Tensor:
        xa = self.xa_buffer(x, w)
        kernel = self.context.kernels.lora
        for group in self.groups:
            dropout = self.dropout(w, dropout_keys, group.first)
            own = group.columns
            kernel.project(x[:, : self.inputs], w.a[own], xa[:, own], group.rank, group.scale, dropout)
        return xa

    def _folds(self, activations: Tensor, width: int, w: Operands) -> bool:
        return activations.shape[1] > width and len(w.matrix) > self.outputs

    def _narrow_buffer(self, activations: Tensor, width: int, w: Operands) -> Tensor:
        if self._folds(activations, width, w):
            narrow = activations[:, width : width + self.xa_width]
        else:
            narrow = activations.new_empty(len(activations), self.xa_width)
        if self.xa_width > self.total_rank:
            narrow[:, self.total_rank :] = 0  # left-over bytes may be NaN, which a zero weight does not cancel
        return narrow


def _group_adapters(adapted: Mapping[str, slice], lora: Lora) -> list[AdapterGroup]:
    """`adapted` has each module's rows of the frozen matrix."""
    groups = []
    start = 0
    first = 0
    for (rank, scale), alike in groupby(adapted, lambda module: (lora.rank_of(module), lora.scale_of(module))):
        modules = list(alike)
        group = AdapterGroup(
            a_names=list(map(a_name, modules)),
            b_names=list(map(b_name, modules)),
            rows=[adapted[module] for module in modules],
            columns=slice(start, start + len(modules) * rank),
            rank=rank,
            scale=scale,
            first=first,
        )
        groups.append(group)
        start = group.columns.stop
        first += len(modules)
    return groups


def _add(residual: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if residual is None:
        return bias
    return residual if bias is None else residual + bias


def _sum_of_matmuls(pairs: Sequence[tuple[Tensor, Tensor]], start: Tensor | None, out: Tensor | None) -> Tensor:
    first, *rest = pairs
    total = torch.mm(*first, out=out) if start is None else torch.addmm(start, *first, out=out)
    for pair in rest:
        total.addmm_(*pair)
    return total
