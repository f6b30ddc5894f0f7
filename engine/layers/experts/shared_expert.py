"""An MLP that every token takes beside its chosen experts. Its output may be multiplied by `sigmoid(gate(x))`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.layers.batch import DeviceBatch
from engine.layers.context import LayerContext
from engine.layers.cost import BatchShape, PartCost, Work
from engine.layers.linear import Linear
from engine.layers.mlp import MlpSpec
from engine.layers.part import StagedWeights
from engine.weights.spec import LinearSpec


@dataclass(frozen=True)
class SharedExpertSpec:
    mlp: MlpSpec
    gate: str | None = None  # a linear module with one output

    @property
    def linears(self) -> dict[str, LinearSpec]:
        if self.gate is None:
            return self.mlp.linears
        return self.mlp.linears | {"shared_expert_gate": LinearSpec(self.mlp.hidden, {self.gate: 1})}


class _Gated(NamedTuple):
    y: Tensor
    factors: Tensor  # `[tokens, 1]`
    xa: Tensor


class SavedSharedExpert(NamedTuple):
    mlp: Any
    gated: _Gated | None = None


class SharedExpert:
    """x has no spare columns, since the router's adapter may be using them."""

    def __init__(self, spec: SharedExpertSpec, linears: Mapping[str, Linear], context: LayerContext) -> None:
        self.spec = spec
        self.context = context
        self.mlp = spec.mlp.build(linears, {}, context)
        self.gate = linears["shared_expert_gate"] if spec.gate else None

    def forward(self, x: Tensor, weights: StagedWeights, batch: DeviceBatch) -> tuple[Tensor, SavedSharedExpert]:
        y, saved = self.mlp.forward(x, weights, batch, keep=True)
        if self.gate is None:
            return y, SavedSharedExpert(saved)
        logits, xa = self.gate.forward(x, weights.linears["shared_expert_gate"], batch.dropout_keys)
        factors = logits.sigmoid_()
        y *= factors
        return y, SavedSharedExpert(saved, _Gated(y, factors, xa))

    def backward(
        self, dy: Tensor, x: Tensor, saved: SavedSharedExpert, weights: StagedWeights, batch: DeviceBatch
    ) -> Tensor:
        d_mlp = dy
        if saved.gated:
            d_mlp = self.mlp.last_linear.output_buffer(dy)
            torch.mul(dy, saved.gated.factors, out=d_mlp[:, : dy.shape[1]])
        dx = self.mlp.backward(d_mlp, saved.mlp, weights, batch, needs_dx=True)
        assert dx is not None
        del d_mlp
        if self.gate and saved.gated:
            # y has the factor in it already, and the sigmoid's derivative is factor * (1 - factor).
            y, factors, xa = saved.gated
            d_logits = y.mul_(dy).sum(1, keepdim=True) * (1 - factors)
            dx += self.gate.backward(d_logits, x, xa, weights.linears["shared_expert_gate"], batch.dropout_keys)
        return dx

    def cost(self, shape: BatchShape) -> PartCost:
        """Without x and dy."""
        tokens = shape.tokens
        mlp = self.mlp.cost(shape)
        hidden = tokens * self.spec.mlp.hidden * self.context.dtype.itemsize
        kept = mlp.kept + mlp.always_kept + self.mlp.first_linear.xa_bytes(tokens)
        scratch = mlp.scratch
        passes = Work()
        if self.gate:
            kept += hidden + tokens * self.context.dtype.itemsize + self.gate.xa_bytes(tokens)
            in_gate = 2 * hidden + self.gate.scratch_bytes(tokens)
            scratch = max(scratch + self.mlp.last_linear.output_bytes(tokens), in_gate)
            passes = Work(traffic=14 * hidden)
        return PartCost(kept, 0, scratch, mlp.work + passes, mlp.recompute_work + mlp.output_work, Work())
