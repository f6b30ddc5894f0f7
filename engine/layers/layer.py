"""A decoder layer: its branches in turn, as one node of the autograd graph.

Adapter gradients are added straight into the flat gradient buffer, so autograd only carries the residual stream,
and any tensors that the layer shares with others. A `Layer` has the frozen weights, and `Branches` for each kind of
adapter that runs on them: in a sweep, adapters may differ in rank and targets.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from engine.layers.batch import DeviceBatch
from engine.layers.branches.sequence import CHUNK_TOKENS, Branches, SavedLayer
from engine.layers.cache.storage import CacheCost, CacheShape
from engine.layers.context import LayerContext
from engine.layers.cost import BatchShape, LayerCost
from engine.layers.layer_spec import LayerSpec
from engine.layers.linear import Linear
from engine.layers.part import StagedWeights
from engine.layers.shared import Shared
from engine.weights.spec import ModelSpec
from engine.weights.store import LayerStore, LayerWeights
from engine.weights.unit import FrozenUnit


class DecoderLayer(FrozenUnit):
    """What the decoder, the modes and the planner know of a layer, whether ours or one of transformers'."""

    # The names of the shared tensors that its forward takes after the micro-batch, and returns after the stream.
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()

    def __init__(self, number: int, store: LayerStore, context: LayerContext) -> None:
        super().__init__(store.layout)
        self.number = number
        self.store = store
        self.context = context

    def holds_weights(self, batch: DeviceBatch) -> bool:
        """Whether its decoded weights take the place of its activations, from this backward to the next forward."""
        return False

    @abstractmethod
    def cost(self, shape: BatchShape) -> LayerCost: ...

    @abstractmethod
    def cache_cost(self, shape: CacheShape, prefill: BatchShape) -> CacheCost:
        """Of what it keeps for the sampler."""


class Layer(DecoderLayer):
    def __init__(
        self,
        spec: LayerSpec,
        model: ModelSpec,
        number: int,
        context: LayerContext,
        needs_dx: bool,
        feeds_only_own_token: bool,
    ) -> None:
        linears = [_make_linears(model, number, own) for own in context.of_each_kind]
        spare_columns = {name: max(own[name].spare_columns for own in linears) for name in linears[0]}
        super().__init__(number, LayerStore(model, number, spare_columns, context.storage), context)
        self._kinds = [
            Branches(spec, own_linears, self.store, model.hidden, own, needs_dx, feeds_only_own_token)
            for own_linears, own in zip(linears, context.of_each_kind, strict=True)
        ]
        self.needs_dx = needs_dx
        self.reads = tuple(spec.reads)
        self.writes = tuple(spec.writes)

    def forward(self, x: Tensor, batch: DeviceBatch, *read: Tensor) -> tuple[Tensor, ...]:
        if torch.is_grad_enabled():
            return _LayerFunction.apply(x, self, batch, *read)
        batch = self.with_shared(batch, read)
        out, _ = self.run_forward(x, batch, keep=False)
        return out, *map(batch.shared.read, self.writes)

    def with_shared(self, batch: DeviceBatch, read: Sequence[Tensor], gradients: Sequence[Tensor] = ()) -> DeviceBatch:
        """The micro-batch for `run_forward`, or with the gradients of what the layer wrote for `run_backward`."""
        if not self.reads and not self.writes:
            return batch
        values = {name: value.detach() for name, value in zip(self.reads, read, strict=True)}
        return replace(batch, shared=Shared(values, dict(zip(self.writes, gradients, strict=False))))

    def run_forward(self, x: Tensor, batch: DeviceBatch, keep: bool) -> tuple[Tensor, list[SavedLayer]]:
        """The weights are fetched once for all the members of a group."""
        if not batch.members:
            out, saved = self._kinds[batch.adapters.kind].forward(x, self._staged_for_forward(batch), batch, keep)
            return out, [saved]
        fetched = self.store.fetch(self.weights(), self.context.kernels)
        out = x.new_empty(x.shape)
        members = []
        by_member = []
        for tokens, member, branches, weights in self._each_member(batch, fetched, for_forward=True):
            members.append(member)
            by_member.append(branches.forward(x[tokens], weights, member, keep, out[tokens])[1])
        for name in self.writes:
            batch.shared.write(name, torch.cat([member.shared.read(name) for member in members]))
        return out, by_member

    def run_backward(self, grad: Tensor, x: Tensor, saved: list[SavedLayer], batch: DeviceBatch) -> Tensor | None:
        fetched = self.store.fetch(self.weights(in_backward=True), self.context.kernels, self.holds_weights(batch))
        recomputes = not saved[0].is_kept
        if not batch.members:
            branches = self._kinds[batch.adapters.kind]
            return branches.backward(grad, x, saved.pop(), branches.stage(fetched, batch.adapters, recomputes), batch)
        dx = x.new_empty(x.shape) if self.needs_dx else None
        for tokens, member, branches, weights in self._each_member(batch, fetched, for_forward=recomputes):
            own_dx = branches.backward(grad[tokens], x[tokens], saved.pop(0), weights, member)
            if dx is not None and own_dx is not None:
                dx[tokens] = own_dx
            for name in self.reads:
                batch.shared.give_gradient(name, member.shared.take_given(name))
            del own_dx
        return dx

    def holds_weights(self, batch: DeviceBatch) -> bool:
        """They do if they are the smaller of the two. That saves every second decoding."""
        return batch.policies[self.number] == "keep" and len(batch.ids) >= self._fewest_tokens_to_hold

    def cost(self, shape: BatchShape) -> LayerCost:
        """No kind of adapter exceeds it."""
        held_weights = self.store.decoded_bytes if shape.group_tokens >= self._fewest_tokens_to_hold else 0
        return LayerCost.covering([branches.cost(shape) for branches in self._kinds])._replace(
            held_weights=held_weights
        )

    def cache_cost(self, shape: CacheShape, prefill: BatchShape) -> CacheCost:
        return reduce(CacheCost.plus, (part.cache_cost(shape, prefill) for part in self._kinds[0].parts))

    @cached_property
    def _fewest_tokens_to_hold(self) -> float:
        # Of many tokens, since a part may keep some things only once for hundreds of them.
        many = BatchShape(tokens=CHUNK_TOKENS, rows=1, longest_row=1, attended=1)
        kept = max(sum(branches.kept_bytes(many)) for branches in self._kinds)
        return self.store.decoded_bytes * many.tokens / kept

    def _staged_for_forward(self, batch: DeviceBatch) -> StagedWeights:
        """The adapters do not change while the sampler runs, so copies beside weights that stay are made only once."""
        branches = self._kinds[batch.adapters.kind]
        staged = batch.sampling.cache.staged if batch.sampling and branches.stages_in_place else None
        if staged is not None and self.number in staged:
            return staged[self.number]
        fetched = self.store.fetch(self.weights(), self.context.kernels)
        weights = branches.stage(fetched, batch.adapters, for_forward=True)
        if staged is not None:
            staged[self.number] = weights
        return weights

    def _each_member(
        self, batch: DeviceBatch, fetched: LayerWeights, for_forward: bool
    ) -> Iterator[tuple[slice, DeviceBatch, Branches, StagedWeights]]:
        """Adapters take turns in the weights' spare columns, so a member has to be done before the next is taken."""
        for adapters, members in groupby(batch.each_member(), lambda each: each[1].adapters):
            branches = self._kinds[adapters.kind]
            weights = branches.stage(fetched, adapters, for_forward)
            for tokens, member in members:
                yield tokens, member, branches, weights


def _make_linears(model: ModelSpec, number: int, context: LayerContext) -> dict[str, Linear]:
    linears = {}
    for name, spec in model.linears[number].items():
        prefix = model.prefix(number, spec)
        first_module = prefix + next(iter(spec.outputs))
        storage_format = context.storage.format_of(spec.parameter(first_module), spec)
        stream = None if spec.is_bare else model.dropout_streams[first_module]
        linears[name] = Linear(prefix, spec, storage_format, stream, context)
    return linears


class _LayerFunction(torch.autograd.Function):
    """Holds activations only. The frozen weights are fetched again in backward, and may be absent in between."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Layer, batch: DeviceBatch, *read: Tensor) -> tuple[Tensor, ...]:
        ctx.layer = layer
        ctx.batch = batch
        policy = batch.policies[layer.number]
        # The copy to the host runs beside this layer's forward.
        is_offloaded = policy == "offload" and batch.offloaded.push(x)
        batch = layer.with_shared(batch, read)
        out, ctx.saved = layer.run_forward(x, batch, keep=policy == "keep")
        if is_offloaded:
            batch.offloaded.wait()
        ctx.save_for_backward(None if is_offloaded else x, *read)
        # A part may have saved what it wrote. As an output, that very tensor would refer to ctx and never be freed.
        return out, *(batch.shared.read(name).detach() for name in layer.writes)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, *read = ctx.saved_tensors
        if x is None:
            x = ctx.batch.offloaded.pop()
        layer = ctx.layer
        batch = layer.with_shared(ctx.batch, read, gradients)
        dx = layer.run_backward(grad, x, ctx.saved, batch)
        return dx, None, None, *map(batch.shared.take_given, layer.reads)
