"""The attention operators, which take q, k and v after RoPE. Each declares its cost."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from engine.kernels.attention.capped import attend_capped, capped_backward_bytes
from engine.kernels.attention.heads import Heads
from engine.kernels.attention.packed import AddSinks, attend, attention_flops, backward_bytes, kept_bytes, takes_flash
from engine.kernels.attention.wide import is_wide, wide_backward_bytes, wide_kept_bytes
from engine.kernels.attention.window import Window, is_short_window, window_bytes
from engine.kernels.attention.with_sinks import attend_with_sinks
from engine.layers.batch import DeviceBatch
from engine.layers.context import LayerContext
from engine.layers.cost import BatchShape, Work
from engine.layers.part import StagedWeights

if TYPE_CHECKING:
    from engine.layers.attention.spec import AttentionSpec


class OperatorCost(NamedTuple):
    kept: int  # beside q, k, v and the result
    backward: int  # beside the gradients of those
    work: Work


class Operator:
    """The fastest of torch's own operators."""

    kernel_names: frozenset[str] = frozenset()

    def __init__(self, spec: "AttentionSpec", context: LayerContext) -> None:
        self.spec = spec
        self.context = context

    @property
    def is_flash(self) -> bool:
        """Whether rows of unequal lengths go to flash attention."""
        return takes_flash(self.context.gpu.attention, self.context.dtype, self.spec.head_dim)

    @property
    def fits_cuda_graph(self) -> bool:
        """Of torch's operators, only flash attention reads the rows' bounds on the device."""
        return self.is_flash

    @property
    def keeps_result(self) -> bool:
        """Whether backward reads the very tensor that `attend` returns."""
        return self.context.gpu.attention != "plain"

    def add_sinks(self, weights: StagedWeights) -> AddSinks | None:
        return None

    def attend(self, heads: Heads, weights: StagedWeights, batch: DeviceBatch) -> Tensor:
        """The result is differentiable, and has q's shape."""
        return attend(*heads, batch.segments, self.spec.window, self.context.gpu.attention, self.spec.score_scale)

    def cost(self, shape: BatchShape) -> OperatorCost:
        return OperatorCost(self.kept_bytes(shape), self.backward_bytes(shape), Work(self.flops(shape)))

    def kept_bytes(self, shape: BatchShape) -> int:
        """Beside q, k, v and the result."""
        spec = self.spec
        context = self.context
        return kept_bytes(
            context.gpu, context.dtype, spec.heads, spec.head_dim, shape.tokens, shape.longest_row, spec.window
        )

    def backward_bytes(self, shape: BatchShape) -> int:
        """Beside the gradients of q, k and v."""
        spec = self.spec
        context = self.context
        return backward_bytes(
            context.gpu,
            context.dtype,
            spec.heads,
            spec.kv_heads,
            spec.head_dim,
            shape.tokens,
            shape.rows,
            shape.longest_row,
        )

    def flops(self, shape: BatchShape) -> float:
        return attention_flops(self.context.gpu, self.spec.q_width, shape.tokens, shape.attended, self.spec.window)


class SinksOperator(Operator):
    kernel_names = frozenset({"attention_sinks"})

    @property
    def keeps_result(self) -> bool:
        return True

    def add_sinks(self, weights: StagedWeights) -> AddSinks:
        return partial(self.context.kernels.attention_sinks.add, sinks=self._sinks(weights))

    def attend(self, heads: Heads, weights: StagedWeights, batch: DeviceBatch) -> Tensor:
        spec = self.spec
        return attend_with_sinks(
            *heads, batch.segments, spec.window, self.context.gpu.attention, spec.score_scale, self.add_sinks(weights)
        )

    def kept_bytes(self, shape: BatchShape) -> int:
        """The log-sum-exp, on any back end."""
        return 4 * shape.tokens * self.spec.heads

    def backward_bytes(self, shape: BatchShape) -> int:
        """The CPU's operator takes a window as a mask, which is made again for each row."""
        window = self.spec.window
        has_mask = self.context.gpu.attention == "plain" and window is not None and window < shape.longest_row
        mask = shape.longest_row**2 * (1 + self.context.dtype.itemsize) if has_mask else 0
        return super().backward_bytes(shape) + mask

    def _sinks(self, weights: StagedWeights) -> Tensor:
        (sinks,) = self.spec.tensors
        return weights.tensors[sinks.name]


class WindowOperator(SinksOperator):
    """Our kernels for sinks within a short window. Where they do not run, torch's operator does."""

    kernel_names = SinksOperator.kernel_names | {"window_attention"}

    @property
    def is_flash(self) -> bool:
        return not self._in_triton and super().is_flash

    @property
    def fits_cuda_graph(self) -> bool:
        return self._in_triton or self.is_flash

    def attend(self, heads: Heads, weights: StagedWeights, batch: DeviceBatch) -> Tensor:
        if not self._in_triton:
            return super().attend(heads, weights, batch)
        spec = self.spec
        assert spec.window is not None
        window = Window(spec.window, spec.score_scale, self._sinks(weights))
        return self.context.kernels.window_attention.attend(heads, batch.segments, batch.positions, window)

    def kept_bytes(self, shape: BatchShape) -> int:
        if not self._in_triton:
            return super().kept_bytes(shape)
        return window_bytes(shape.tokens, self.spec.heads, self.spec.kv_heads)

    def backward_bytes(self, shape: BatchShape) -> int:
        return self.kept_bytes(shape) if self._in_triton else super().backward_bytes(shape)

    @property
    def _in_triton(self) -> bool:
        return "window_attention" in self.context.in_triton


class CappedOperator(Operator):
    kernel_names = frozenset({"softcap"})

    @property
    def is_flash(self) -> bool:
        return False

    @property
    def keeps_result(self) -> bool:
        return False

    def attend(self, heads: Heads, weights: StagedWeights, batch: DeviceBatch) -> Tensor:
        spec = self.spec
        assert spec.score_cap is not None
        softcap = self.context.kernels.softcap
        return attend_capped(*heads, batch.segments, spec.window, spec.score_scale, spec.score_cap, softcap)

    def kept_bytes(self, shape: BatchShape) -> int:
        return 0

    def backward_bytes(self, shape: BatchShape) -> int:
        spec = self.spec
        in_triton = "softcap" in self.context.in_triton
        return capped_backward_bytes(
            self.context.dtype, spec.heads, spec.kv_width, shape.tokens, shape.longest_row, in_triton
        )


class WideOperator(Operator):
    """Our kernels for heads that flash attention refuses. They fall back to torch's operator."""

    kernel_names = frozenset({"wide_attention"})

    @property
    def fits_cuda_graph(self) -> bool:
        return self._in_triton

    @property
    def keeps_result(self) -> bool:
        return self._in_triton or super().keeps_result

    def attend(self, heads: Heads, weights: StagedWeights, batch: DeviceBatch) -> Tensor:
        return self.context.kernels.wide_attention.attend(
            *heads, batch.segments, self.spec.window, self.spec.score_scale
        )

    def kept_bytes(self, shape: BatchShape) -> int:
        if not self._in_triton:
            return super().kept_bytes(shape)
        return wide_kept_bytes(self.spec.heads, shape.tokens)

    def backward_bytes(self, shape: BatchShape) -> int:
        if not self._in_triton:
            return super().backward_bytes(shape)
        return wide_backward_bytes(self.context.dtype, self.spec.heads, self.spec.kv_width, shape.tokens)

    def flops(self, shape: BatchShape) -> float:
        """For each FLOP, the kernels take about as long as flash attention."""
        gpu = self.context.gpu
        if gpu.capability:
            gpu = replace(gpu, attention="flash" if self._in_triton else "efficient")
        return attention_flops(gpu, self.spec.q_width, shape.tokens, shape.attended, self.spec.window)

    @property
    def _in_triton(self) -> bool:
        return "wide_attention" in self.context.in_triton


def operator_for(spec: "AttentionSpec") -> type[Operator]:
    if spec.score_cap is not None:
        return CappedOperator
    if spec.has_sinks:
        return WindowOperator if is_short_window(spec.head_dim, spec.window) else SinksOperator
    return WideOperator if is_wide(spec.head_dim) else Operator
