"""One residual branch of a layer: `stream += scale * norm_after(part(norm_before(stream)))`.

An update is added to the residual stream in a pass over memory that is needed anyway: that of the norm after the part,
or else that of the next branch's norm. A layer's last branch, if it has no such norm, adds inside its last matmul.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.kernels.norm import norm_scratch_bytes, rstd_bytes
from engine.layers.batch import DeviceBatch
from engine.layers.context import LayerContext
from engine.layers.cost import PASSES_OVER_ACTIVATIONS, BatchShape, PartCost, Work
from engine.layers.linear import Linear
from engine.layers.part import Part, PartSpec, StagedWeights
from engine.layers.shared import Tokens
from engine.weights.spec import NormSpec, TensorSpec


@dataclass(frozen=True)
class BranchSpec:
    part: PartSpec
    norm_before: NormSpec | None = None
    norm_after: NormSpec | None = None
    scale: float = 1.0
    stream_factor: TensorSpec | None = None  # one stored value, which multiplies the stream after the addition

    def __post_init__(self) -> None:
        assert self.scale == 1 or not self.norm_after, "the norm's kernel has no scale for the update"
        assert self.norm_after or not self.stream_factor, "the factor is applied in the norm's kernel"

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        return (*self.part.tensors, self.stream_factor) if self.stream_factor else self.part.tensors

    @property
    def norms(self) -> tuple[NormSpec, ...]:
        return tuple(norm for norm in (self.norm_before, *self.part.norms, self.norm_after) if norm)


class Stream(NamedTuple):
    """The residual stream is `values + update`."""

    values: Tensor
    update: Tensor | None = None

    def chunk(self, tokens: Tokens) -> "Stream":
        return Stream(self.values[tokens], None if self.update is None else self.update[tokens])


class _NormInput(NamedTuple):
    values: Tensor
    rstd: Tensor


class SavedBranch(NamedTuple):
    part: Any
    norm_before: _NormInput | None = None
    norm_after: _NormInput | None = None


# The backward of a norm after the part needs the part's output, so such a branch recomputes all of it.
_NOTHING_SAVED = SavedBranch(None)


class Branch:
    def __init__(self, spec: BranchSpec, part: Part, context: LayerContext) -> None:
        self.spec = spec
        self.part = part
        self.context = context
        self.hidden = part.first_linear.inputs
        self.is_tokenwise = part.is_tokenwise
        self.chunk_multiple = part.chunk_multiple
        # Then the part's output is the update, and the stream's gradient is the part's dy.
        self._is_plain = spec.norm_after is None and spec.scale == 1 and context.stream_dtype == context.dtype

    def forward(
        self, stream: Stream, weights: StagedWeights, batch: DeviceBatch, keep: bool
    ) -> tuple[Stream, SavedBranch]:
        x, values, norm_before = self._enter(stream, weights)
        y, saved = self.part.forward(x, weights, batch, keep)
        if self.spec.norm_after:
            out = values.new_empty(values.shape)
            norm_after = self._add_normalized(y, saved, values, weights, out)
            return Stream(out), SavedBranch(saved, norm_before, norm_after) if keep else _NOTHING_SAVED
        update = y if self._is_plain else torch.mul(y, self.spec.scale, out=values.new_empty(values.shape))
        return Stream(values, update), SavedBranch(saved, norm_before) if keep else SavedBranch(saved)

    def forward_into(
        self, out: Tensor, stream: Stream, weights: StagedWeights, batch: DeviceBatch, keep: bool
    ) -> SavedBranch:
        """Write the stream after this branch, with its update added."""
        # cuBLAS adds only to its own output. The norm that adds the update writes the stream there too.
        last = self.part.last_linear
        ends_in_cublas = isinstance(last, Linear) and not last.format.has_own_matmul
        adds_in_place = self._is_plain and ends_in_cublas and stream.update is not None
        x, values, norm_before = self._enter(stream, weights, out if adds_in_place else None)
        if self.spec.norm_after:
            y, saved = self.part.forward(x, weights, batch, keep)
            norm_after = self._add_normalized(y, saved, values, weights, out)
            return SavedBranch(saved, norm_before, norm_after) if keep else _NOTHING_SAVED
        if self._is_plain:
            _, saved = self.part.forward(x, weights, batch, keep, out, residual=out if adds_in_place else values)
        else:
            y, saved = self.part.forward(x, weights, batch, keep)
            torch.mul(y, self.spec.scale, out=out)
            out += values
        return SavedBranch(saved, norm_before) if keep else SavedBranch(saved)

    def recompute(self, stream: Stream, weights: StagedWeights, batch: DeviceBatch, saved: SavedBranch) -> SavedBranch:
        """Returns what `forward` with `keep` would have saved. `saved` is what it did save without."""
        if self.spec.norm_after:
            return self.forward(stream, weights, batch, keep=True)[1]
        x, _, norm_before = self._enter(stream, weights)
        return SavedBranch(self.part.recompute(x, weights, batch, saved.part), norm_before)

    def backward(
        self, grad: Tensor, saved: SavedBranch, weights: StagedWeights, batch: DeviceBatch, needs_dx: bool = True
    ) -> Tensor | None:
        """From the gradient of the stream after the branch, in a `gradient_buffer`, to that of the part's input.

        `grad` is multiplied by the stream's factor in place.
        """
        dy = grad if self._is_plain else self._backward_leave(grad, saved, weights)
        return self.part.backward(dy, saved.part, weights, batch, needs_dx)

    def backward_enter(self, dx: Tensor, grad: Tensor, saved: SavedBranch, weights: StagedWeights, out: Tensor) -> None:
        """Write the gradient of the stream before the branch: what came through the part, plus what went past it."""
        grad = grad[:, : self.hidden]
        out = out[:, : self.hidden]
        if self.spec.norm_before and saved.norm_before:
            weight = weights.norms[self.spec.norm_before.module]
            self.context.kernels.norm.backward(dx, saved.norm_before.values, weight, saved.norm_before.rstd, out, grad)
        else:
            torch.add(dx, grad, out=out)

    def backward_into(
        self, out: Tensor, grad: Tensor, saved: SavedBranch, weights: StagedWeights, batch: DeviceBatch
    ) -> None:
        """`backward` and `backward_enter` in turn."""
        dx = self.backward(grad, saved, weights, batch)
        assert dx is not None
        self.backward_enter(dx, grad, saved, weights, out)

    def gradient_buffer(self, like: Tensor) -> Tensor:
        """For the gradient of the stream after the branch. If that is also the part's dy, it has spare columns."""
        return self.part.last_linear.output_buffer(like) if self._is_plain else like.new_empty(like.shape)

    def in_gradient_buffer(self, grad: Tensor) -> Tensor:
        """The next layer's backward has left spare columns beside its result. A gradient from elsewhere is copied."""
        if not self._is_plain:
            return grad.contiguous()
        width = self.hidden + self.part.last_linear.spare_columns
        is_view = grad.stride() == (width, 1) and grad.storage_offset() == 0
        if is_view and grad.untyped_storage().nbytes() == len(grad) * width * grad.itemsize:
            return grad.as_strided((len(grad), width), grad.stride())
        buffer = self.gradient_buffer(grad)
        buffer[:, : self.hidden] = grad
        return buffer

    def gradient_bytes(self, tokens: int) -> int:
        """Of `gradient_buffer`."""
        if self._is_plain:
            return self.part.last_linear.output_bytes(tokens)
        return tokens * self.hidden * self.context.stream_dtype.itemsize

    def cost(self, shape: BatchShape) -> PartCost:
        """The part's, with that of the norms. The stream itself is the layer's."""
        spec = self.spec
        tokens = shape.tokens
        cost = self.part.cost(shape)
        hidden = tokens * self.hidden * self.context.dtype.itemsize
        x = self.part.first_linear.input_bytes(tokens)
        kept = cost.kept + x if self.part.keeps_input else cost.kept
        in_part = cost.scratch if self.part.keeps_input else cost.scratch + x
        if spec.norm_before:
            kept += rstd_bytes(tokens)
        if spec.norm_after:
            kept += cost.always_kept + hidden + rstd_bytes(tokens)
        dy = 0 if self._is_plain else self.part.last_linear.output_bytes(tokens)
        in_norms = hidden + norm_scratch_bytes(self.context.in_triton, tokens, self.hidden)
        passes = Work(traffic=PASSES_OVER_ACTIVATIONS * 2 * hidden)
        return cost._replace(
            kept=kept,
            always_kept=0 if spec.norm_after else cost.always_kept,
            scratch=max(dy + in_part, in_norms),
            work=cost.work + passes,
            recompute_work=cost.recompute_work + passes * 0.25 + (cost.output_work if spec.norm_after else Work()),
            output_work=Work() if spec.norm_after else cost.output_work,
        )

    def _enter(
        self, stream: Stream, weights: StagedWeights, copy: Tensor | None = None
    ) -> tuple[Tensor, Tensor, _NormInput | None]:
        """Returns the part's input, and the stream with its update added, which `copy` gets too.

        The sum takes the update's place.
        """
        total = stream.values if stream.update is None else stream.update
        if norm := self.spec.norm_before:
            x = self.part.first_linear.input_buffer(total)
            rstd = self.context.kernels.norm.forward(
                stream.values, weights.norms[norm.module], norm.eps, x[:, : self.hidden], stream.update, copy
            )
            return x, total, _NormInput(total, rstd)
        if stream.update is not None:
            total += stream.values
        if copy is not None:
            copy.copy_(total)
        if self.part.takes_stream:
            return total, total, None
        x = self.part.first_linear.input_buffer(total)
        x[:, : self.hidden] = total
        return x, total, None

    def _add_normalized(self, y: Tensor, saved: Any, stream: Tensor, weights: StagedWeights, out: Tensor) -> _NormInput:
        """Write the stream after the branch. `y` and `saved` are what the part's forward has returned."""
        norm = self.spec.norm_after
        assert norm
        factor = self._stream_factor(weights)
        scales = self.part.output_scales(saved)
        weight = weights.norms[norm.module]
        return _NormInput(y, self.context.kernels.norm.add_normalized(y, weight, norm.eps, stream, out, factor, scales))

    def _backward_leave(self, grad: Tensor, saved: SavedBranch, weights: StagedWeights) -> Tensor:
        buffer = self.part.last_linear.output_buffer(grad)
        dy = buffer[:, : self.hidden]
        if self.spec.norm_after is None or saved.norm_after is None:
            torch.mul(grad, self.spec.scale, out=dy)
            return buffer
        weight = weights.norms[self.spec.norm_after.module]
        factor = self._stream_factor(weights)
        self.context.kernels.norm.backward(
            grad, saved.norm_after.values, weight, saved.norm_after.rstd, dy, factor=factor
        )
        return buffer

    def _stream_factor(self, weights: StagedWeights) -> Tensor | None:
        return weights.tensors[self.spec.stream_factor.name] if self.spec.stream_factor else None
