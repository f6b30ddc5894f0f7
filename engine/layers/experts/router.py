"""The router: from each token's logits to its few experts, and the weights of their outputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.experts.matmul import matmul_kept_bytes
from engine.kernels.experts.routing import Routing, routing_bytes, routing_scratch_bytes
from engine.layers.batch import DeviceBatch
from engine.layers.context import LayerContext
from engine.layers.cost import BatchShape, PartCost, Work
from engine.layers.experts.balance import balance_scratch_bytes
from engine.layers.linear import Linear
from engine.layers.part import StagedWeights
from engine.weights.spec import LinearSpec, TensorSpec


@dataclass(frozen=True, kw_only=True)
class SigmoidScores:
    """Each expert's score is the sigmoid of its logit, in fp32. The choice alone goes by a corrected score.

    Only the groups of experts whose two best have the highest sums may be chosen from.
    """

    correction: TensorSpec  # added to the scores
    groups: int = 1
    active_groups: int = 1


@dataclass(frozen=True, kw_only=True)
class RouterSpec:
    module: str
    hidden: int
    experts: int
    active: int  # experts for each token
    bias: bool = False
    is_bare: bool = True  # as in LinearSpec
    sigmoid: SigmoidScores | None = None  # otherwise the scores are the softmax over all experts
    normalizes: bool = True  # a token's weights are its experts' scores divided by their sum
    scale: float = 1.0  # of the weights, after that
    expert_scales: TensorSpec | None = None  # the same, with one for each expert

    @property
    def linears(self) -> dict[str, LinearSpec]:
        return {"router": LinearSpec(self.hidden, {self.module: self.experts}, self.bias, is_bare=self.is_bare)}

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        correction = self.sigmoid.correction if self.sigmoid else None
        return tuple(tensor for tensor in (correction, self.expert_scales) if tensor)


class Choices(NamedTuple):
    """What the router gives the experts, and what its own backward needs."""

    routing: Routing
    weights: Tensor  # `[tokens, active]`, fp32
    logits: Tensor
    xa: Tensor


class Router:
    def __init__(self, spec: RouterSpec, linears: Mapping[str, Linear], context: LayerContext) -> None:
        self.spec = spec
        self.linear = linears["router"]
        self.context = context

    def forward(self, x: Tensor, weights: StagedWeights, batch: DeviceBatch) -> Choices:
        spec = self.spec
        w = weights.linears["router"]
        logits, xa = self.linear.forward(x, w, batch.dropout_keys)
        scores = logits
        if spec.sigmoid:
            logits = self._logits_in_fp32(x, xa, logits, weights)
            scores = self._corrected_scores(logits, spec.sigmoid, weights)
        routing = self.context.kernels.routing.route(scores, spec.active)
        if batch.balancing and batch.balancing.is_counting:
            batch.balancing.count(logits, routing.bounds.diff())
        return Choices(routing, self._scaled(self._weights(logits, routing), routing, weights), logits, xa)

    def backward(
        self, d_weights: Tensor, x: Tensor | None, choices: Choices, weights: StagedWeights, batch: DeviceBatch
    ) -> Tensor:
        """Add to its adapter's gradients, and return dx. Only an adapter needs x."""
        buffer = self.linear.output_buffer(d_weights)
        d_logits = buffer[:, : self.spec.experts]
        self._write_d_logits(self._scaled(d_weights, choices.routing, weights), choices, d_logits)
        if batch.balancing:
            batch.balancing.add_gradient(choices.logits, d_logits)
        w = weights.linears["router"]
        d_xa = self.linear.backward_b(buffer, choices.xa, w)
        if self.linear.total_rank:
            assert x is not None
            self.linear.backward_a(x, d_xa, w, batch.dropout_keys)
        return self.linear.input_gradient(buffer, d_xa, w, batch.dropout_keys)

    def cost(self, shape: BatchShape) -> PartCost:
        """Without x."""
        spec = self.spec
        context = self.context
        tokens = shape.tokens
        sizes = (tokens, spec.active, spec.experts)
        logits = tokens * spec.experts * (4 if spec.sigmoid else context.dtype.itemsize)
        kept = routing_bytes(*sizes) + matmul_kept_bytes(context.in_triton, *sizes) + 4 * tokens * spec.active + logits
        in_forward = routing_scratch_bytes(context.in_triton, *sizes) + 8 * tokens * spec.experts
        if spec.sigmoid and context.dtype != torch.float32:
            in_forward += 4 * (tokens + spec.experts) * spec.hidden
        dx = tokens * spec.hidden * context.dtype.itemsize
        beside_d_logits = max(balance_scratch_bytes(tokens, spec.experts), dx + self.linear.scratch_bytes(tokens))
        in_backward = self.linear.output_bytes(tokens) + beside_d_logits
        matmul = self.linear.matmul_work(tokens) + Work(traffic=dx)
        return PartCost(kept, 0, max(in_forward, in_backward), matmul * 2, matmul, Work())

    def _logits_in_fp32(self, x: Tensor, xa: Tensor, rounded: Tensor, weights: StagedWeights) -> Tensor:
        """Corrected scores lie so close together that rounding the logits to 16 bits would change many choices."""
        if rounded.dtype == torch.float32:
            return rounded
        spec = self.spec
        w = weights.linears["router"]
        matrix = w.matrix[: spec.experts, : spec.hidden].float()
        bias = None if w.bias is None else w.bias.float()
        logits = torch.nn.functional.linear(x[:, : spec.hidden].float(), matrix, bias)
        return logits.addmm_(xa.float(), w.b.T.float()) if self.linear.total_rank else logits

    def _corrected_scores(self, logits: Tensor, sigmoid: SigmoidScores, weights: StagedWeights) -> Tensor:
        scores = logits.sigmoid().add_(weights.tensors[sigmoid.correction.name])
        if sigmoid.active_groups < sigmoid.groups:
            by_group = scores.unflatten(1, (sigmoid.groups, -1))
            group_scores = by_group.topk(2, dim=2).values.sum(2)
            left_out = group_scores.topk(sigmoid.groups - sigmoid.active_groups, dim=1, largest=False).indices
            by_group.scatter_(1, left_out[:, :, None].expand(-1, -1, by_group.shape[2]), -torch.inf)
        return scores

    def _weights(self, logits: Tensor, routing: Routing) -> Tensor:
        """Before they are scaled."""
        spec = self.spec
        if spec.sigmoid:
            scores = logits.gather(1, routing.experts).sigmoid()
            return scores / (scores.sum(1, keepdim=True) + 1e-20) if spec.normalizes else scores
        if spec.normalizes:
            return logits.gather(1, routing.experts).softmax(1, dtype=torch.float32)
        return logits.softmax(1, dtype=torch.float32).gather(1, routing.experts)

    def _scaled(self, values: Tensor, routing: Routing, weights: StagedWeights) -> Tensor:
        """The weights or, as this is linear, their gradient."""
        spec = self.spec
        if spec.expert_scales:
            values = values * weights.tensors[spec.expert_scales.name][routing.experts]
        return values if spec.scale == 1 else values * spec.scale

    def _write_d_logits(self, d_weights: Tensor, choices: Choices, out: Tensor) -> None:
        spec = self.spec
        experts = choices.routing.experts
        is_scaled = spec.scale != 1 or spec.expert_scales
        weights = self._weights(choices.logits, choices.routing) if is_scaled else choices.weights
        # The gradient of the logarithm of each chosen expert's score.
        d_log_scores = weights * d_weights
        total = d_log_scores.sum(1, keepdim=True)
        if spec.normalizes:
            d_log_scores.addcmul_(weights, total, value=-1)
        if spec.sigmoid:
            d_log_scores *= choices.logits.gather(1, experts).neg_().sigmoid_()
        if spec.normalizes or spec.sigmoid:
            out.zero_().scatter_(1, experts, d_log_scores.to(out.dtype))
        else:
            # The softmax over all experts reaches the logits of those that were not chosen too.
            through_sum = choices.logits.softmax(1, dtype=torch.float32).mul_(-total)
            out.copy_(through_sum.scatter_add_(1, experts, d_log_scores))
