"""The gated MLP: `down(activation(gate(x)) * up(x))`.

Its backward needs gate and up, and the down projection's xa. It computes the down projection's input again on the way,
so that wide tensor is never kept, and recomputing the MLP stops after gate and up.

Under FP8, the kernel that computes the activation or its gradient also quantizes it (see kernels/fp8/glu_peaks.py).
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.kernels.fp8.glu_peaks import activation_peaks, gradient_peaks
from engine.kernels.fp8.rounding import Fp8, empty_rows, rounding_bytes
from engine.kernels.fp8.terms import PEAK_BLOCK
from engine.kernels.glu import scales_bytes
from engine.kernels.glu_lora import LARGEST_RANK, Down, GateUp, RoundedGradient
from engine.layers.batch import DeviceBatch
from engine.layers.context import LayerContext
from engine.layers.cost import PASSES_OVER_ACTIVATIONS, BatchShape, PartCost, Work
from engine.layers.linear import Linear, Operands
from engine.layers.part import Part, PartSpec, StagedWeights
from engine.weights.spec import LinearSpec
from engine.weights.stack import StackStore


@dataclass(frozen=True, kw_only=True)
class MlpSpec(PartSpec):
    hidden: int
    intermediate: int
    gelu: bool  # with the tanh approximation; otherwise SiLU
    bias: bool = False
    module: str = "mlp"
    has_one_gate_up_module: bool = False
    scales_in_fp16: bool = False  # each token's activation is scaled down to fit, which needs a norm after the MLP

    def __post_init__(self) -> None:
        assert not (self.scales_in_fp16 and self.bias), "the down projection's bias would not be scaled"

    @property
    def linears(self) -> dict[str, LinearSpec]:
        gate_up = {f"{self.module}.gate_proj": self.intermediate, f"{self.module}.up_proj": self.intermediate}
        if self.has_one_gate_up_module:
            gate_up = {f"{self.module}.gate_up_proj": 2 * self.intermediate}
        return {
            "gate_up": LinearSpec(self.hidden, gate_up, self.bias),
            "down": LinearSpec(self.intermediate, {f"{self.module}.down_proj": self.hidden}, self.bias),
        }

    @property
    def kernel_names(self) -> frozenset[str]:
        return frozenset({"glu"})

    def build(self, linears: Mapping[str, Linear], stacks: Mapping[str, StackStore], context: LayerContext) -> "Mlp":
        return Mlp(self, linears["gate_up"], linears["down"], context)


class _Saved(NamedTuple):
    x: Tensor
    xa_gate_up: Tensor
    gate_up: Tensor
    block_peaks: Tensor | None  # of `gate_up`
    xa_down: Tensor
    scales: Tensor | None = None


class Mlp(Part):
    is_tokenwise = True

    def __init__(self, spec: MlpSpec, gate_up: Linear, down: Linear, context: LayerContext) -> None:
        self.spec = spec
        self.context = context
        self.first_linear = self.gate_up = gate_up
        self.last_linear = self.down = down
        self._is_scaled = spec.scales_in_fp16 and context.dtype == torch.float16

    def forward(
        self,
        x: Tensor,
        weights: StagedWeights,
        batch: DeviceBatch,
        keep: bool,
        out: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> tuple[Tensor, _Saved | Tensor]:
        w_down = weights.linears["down"]
        xa_gate_up, gate_up, block_peaks = self._gate_and_up(x, weights, batch)
        scales = self.context.kernels.glu.scales(*self._halves(gate_up), self.spec.gelu) if self._is_scaled else None
        if block_peaks is None:
            activated = self.down.input_buffer(x)
            xa_down = self._activate(gate_up, scales, activated, w_down, batch)
            y, xa_down = self.down.forward(activated, w_down, batch.dropout_keys, out, residual, xa_down)
            # A copy, as a view would keep all of `activated` alive.
            xa_down = xa_down.clone()
        else:
            rounded = empty_rows(activation_peaks(block_peaks), self.spec.intermediate)
            xa_down = self.down.xa_buffer(x, w_down)
            self._activate_with_lora(gate_up, rounded, xa_down, w_down, batch)
            y = self.down.forward_in_fp8(rounded, xa_down, w_down, out, residual)
        saved = _Saved(x, xa_gate_up, gate_up, block_peaks, xa_down, scales)
        return y, saved if keep or self._is_scaled else xa_down

    def output_scales(self, saved: Any) -> Tensor | None:
        return saved.scales if self._is_scaled else None

    def recompute(self, x: Tensor, weights: StagedWeights, batch: DeviceBatch, saved: Tensor) -> _Saved:
        return _Saved(x, *self._gate_and_up(x, weights, batch), xa_down=saved)

    def backward(
        self, dy: Tensor, saved: _Saved, weights: StagedWeights, batch: DeviceBatch, needs_dx: bool
    ) -> Tensor | None:
        w = weights.linears["gate_up"]
        d_gate_up, d_xa = self._backward_to_gate_up(dy, saved, weights, batch)
        self.gate_up.backward_a(saved.x, d_xa, w, batch.dropout_keys)
        return self.gate_up.input_gradient(d_gate_up, d_xa, w, batch.dropout_keys) if needs_dx else None

    def cost(self, shape: BatchShape) -> PartCost:
        tokens = shape.tokens
        column = tokens * self.context.dtype.itemsize
        activated = column * self.spec.intermediate
        copies_in_fallback = 9 if self._is_scaled else 4
        glu_fallback = 0 if "glu" in self.context.in_triton else copies_in_fallback * activated
        block_peaks = 0
        in_glu = glu_fallback
        if self._rounds_in_glu:
            block_peaks = column * self.gate_up.outputs // PEAK_BLOCK
            # The kernel writes the gradient in FP8 and LoRA's partial sums at the same time.
            in_glu += rounding_bytes(self.context.in_triton, tokens, self.gate_up.outputs)
            in_glu += self.gate_up.lora_scratch_bytes(tokens) + 4 * block_peaks
        scratch = max(
            activated + self.gate_up.xa_bytes(tokens) + max(in_glu, self.down.scratch_bytes(tokens)),
            column * self.spec.hidden + self.gate_up.scratch_bytes(tokens),
        )
        gate_up = self.gate_up.matmul_work(tokens)
        down = self.down.matmul_work(tokens)
        passes = Work(traffic=PASSES_OVER_ACTIVATIONS * 2 * activated)
        return PartCost(
            kept=self.gate_up.output_bytes(tokens) + block_peaks + (scales_bytes(tokens) if self._is_scaled else 0),
            always_kept=self.down.xa_bytes(tokens),
            scratch=scratch,
            work=(gate_up + down) * 2 + passes,
            recompute_work=gate_up + passes * 0.25,
            output_work=down,
        )

    @cached_property
    def _fuses_lora(self) -> bool:
        """Whether one kernel does the activation and the LoRA matmuls on both sides of it."""
        has_all_adapters = len(self.gate_up.a_names) == 2 and len(self.down.a_names) == 1
        are_alike = len({(group.rank, group.scale) for group in self.gate_up.groups + self.down.groups}) == 1
        # If only the activation has a Triton kernel, that is faster than the fallback of the fused one.
        is_faster = "glu_lora" in self.context.in_triton or "glu" not in self.context.in_triton
        return has_all_adapters and are_alike and self.down.rank <= LARGEST_RANK and is_faster and not self._is_scaled

    @cached_property
    def _rounds_in_glu(self) -> bool:
        """Whether that kernel also writes its results in FP8, for the matmuls after it."""
        are_in_fp8 = self.gate_up.format.has_own_matmul and self.down.format.has_own_matmul
        # The Triton kernel's FP8 branch is checked by the self-test of "fp8", so it runs only where that has passed.
        is_tested = "fp8" in self.context.in_triton or "glu_lora" not in self.context.in_triton
        return are_in_fp8 and is_tested and self._fuses_lora and self.spec.intermediate % PEAK_BLOCK == 0

    def _gate_and_up(
        self, x: Tensor, weights: StagedWeights, batch: DeviceBatch
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns their xa, gate and up side by side, and with `_rounds_in_glu` the peaks of their column blocks."""
        # With spare columns, because backward turns it into its own gradient.
        gate_up = self.gate_up.output_buffer(x)
        out = gate_up[:, : self.gate_up.outputs]
        block_peaks = x.new_empty(len(x), self.gate_up.outputs // PEAK_BLOCK) if self._rounds_in_glu else None
        _, xa = self.gate_up.forward(x, weights.linears["gate_up"], batch.dropout_keys, out, block_peaks=block_peaks)
        return xa, gate_up, block_peaks

    def _halves(self, gate_up: Tensor) -> tuple[Tensor, Tensor]:
        width = self.spec.intermediate
        return gate_up[:, :width], gate_up[:, width : 2 * width]

    def _activate(
        self, gate_up: Tensor, scales: Tensor | None, out: Tensor, w_down: Operands, batch: DeviceBatch
    ) -> Tensor | None:
        """Returns the down projection's xa, if that was computed on the way."""
        activated = out[:, : self.spec.intermediate]
        if not self._fuses_lora:
            self.context.kernels.glu.forward(*self._halves(gate_up), activated, self.spec.gelu, scales)
            return None
        xa = self.down.xa_buffer(out, w_down)
        self._activate_with_lora(gate_up, activated, xa, w_down, batch)
        return xa

    def _activate_with_lora(
        self, gate_up: Tensor, out: Tensor | Fp8, xa: Tensor, w_down: Operands, batch: DeviceBatch
    ) -> None:
        rank = self.down.rank
        self.context.kernels.glu_lora.forward(
            gate_up[:, : self.gate_up.outputs],
            out,
            w_down.a[:rank],
            xa[:, :rank],
            self.down.groups[0].scale,
            self.down.dropout(w_down, batch.dropout_keys),
            self.spec.gelu,
        )

    def _backward_to_gate_up(
        self, dy: Tensor, saved: _Saved, weights: StagedWeights, batch: DeviceBatch
    ) -> tuple[Tensor | Fp8, Tensor]:
        """Returns the gradient of gate and up, and their d_xa. Unless it is in FP8, it overwrites gate and up."""
        kernels = self.context.kernels
        w_gate_up = weights.linears["gate_up"]
        w_down = weights.linears["down"]
        d_xa_down = self.down.backward_b(dy, saved.xa_down, w_down)
        # Under dropout, LoRA's term is added after the matmul has found the peaks.
        knows_peaks = self._rounds_in_glu and batch.dropout_keys is None
        grad_peaks = dy.new_empty(len(dy), self.spec.intermediate // PEAK_BLOCK) if knows_peaks else None
        d_activated = self.down.input_gradient(dy, d_xa_down, w_down, batch.dropout_keys, grad_peaks)
        if not self._fuses_lora:
            # The down projection's A needs that projection's input, which the kernel leaves in its gradient's place.
            needs_input = self.down.total_rank > 0
            kernels.glu.backward(*self._halves(saved.gate_up), d_activated, self.spec.gelu, needs_input, saved.scales)
            self.down.backward_a(d_activated, d_xa_down, w_down, batch.dropout_keys)
            del d_activated
            return saved.gate_up, self.gate_up.backward_b(saved.gate_up, saved.xa_gate_up, w_gate_up)

        adapters = batch.adapters
        rank = self.down.rank
        d_xa = self.gate_up.d_xa_buffer(saved.gate_up, w_gate_up)
        before = GateUp(
            saved.xa_gate_up[:, : 2 * rank],
            adapters.stack(adapters.flat, self.gate_up.b_names),
            d_xa[:, : 2 * rank],
            adapters.stack(adapters.gradient, self.gate_up.b_names),
        )
        after = Down(
            d_xa_down[:, :rank],
            adapters.stack(adapters.gradient, self.down.a_names),
            self.down.dropout(w_down, batch.dropout_keys),
        )
        gate_up = saved.gate_up[:, : self.gate_up.outputs]
        rounded = None
        if w_gate_up.fp8 and saved.block_peaks is not None and grad_peaks is not None:
            peaks = gradient_peaks(saved.block_peaks, grad_peaks, w_gate_up.fp8.peaks)
            rounded = RoundedGradient(empty_rows(peaks, self.gate_up.outputs), w_gate_up.fp8.peaks)
        scale = self.down.groups[0].scale
        kernels.glu_lora.backward(gate_up, d_activated, before, after, scale, self.spec.gelu, rounded)
        return rounded.out if rounded else saved.gate_up, d_xa
