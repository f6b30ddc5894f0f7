"""A decoder layer: its branches in turn, as one node of the autograd graph.

Adapter gradients are added straight into the flat gradient buffer, so autograd only carries the residual stream,
and any tensors that the layer shares with others. A `Layer` has the frozen weights, and `_Branches` for each kind of
adapter that runs on them.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from engine.adapters.buffer import Adapters
from engine.layers.batch import DeviceBatch
from engine.layers.branch import Branch, SavedBranch, Stream
from engine.layers.branch_pair import BranchPair
from engine.layers.cache.storage import CacheCost, CacheShape
from engine.layers.context import LayerContext
from engine.layers.cost import NO_COST, BatchShape, LayerCost, PartCost, Work
from engine.layers.layer_spec import LayerSpec
from engine.layers.linear import Linear
from engine.layers.part import StagedWeights
from engine.layers.per_layer_input import InputProjection, SavedProjection
from engine.layers.shared import Shared
from engine.weights.spec import ModelSpec
from engine.weights.store import LayerStore, LayerWeights
from engine.weights.unit import FrozenUnit

# The MLP's activations are the widest. A layer that does not keep them computes them this many tokens at a time.
CHUNK_TOKENS = 4096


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


@dataclass
class _SavedLayer:
    """Backward empties the lists, so that each branch's activations are freed once it is done."""

    is_kept: bool
    earlier: list[SavedBranch]  # of each branch but the last; nothing unless it is kept
    last: list[Any]  # of each chunk of tokens
    projection: SavedProjection | None


class Layer(DecoderLayer):
    def __init__(self, spec: LayerSpec, model: ModelSpec, number: int, context: LayerContext, needs_dx: bool) -> None:
        linears = [_make_linears(model, number, own) for own in context.of_each_kind]
        spare_columns = {name: max(own[name].spare_columns for own in linears) for name in linears[0]}
        super().__init__(number, LayerStore(model, number, spare_columns, context.storage), context)
        self._kinds = [
            _Branches(spec, own_linears, self.store, model.hidden, own, needs_dx)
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

    def run_forward(self, x: Tensor, batch: DeviceBatch, keep: bool) -> tuple[Tensor, list[_SavedLayer]]:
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

    def run_backward(self, grad: Tensor, x: Tensor, saved: list[_SavedLayer], batch: DeviceBatch) -> Tensor | None:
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
    ) -> Iterator[tuple[slice, DeviceBatch, "_Branches", StagedWeights]]:
        """Adapters take turns in the weights' spare columns, so a member has to be done before the next is taken."""
        for adapters, members in groupby(batch.each_member(), lambda each: each[1].adapters):
            branches = self._kinds[adapters.kind]
            weights = branches.stage(fetched, adapters, for_forward)
            for tokens, member in members:
                yield tokens, member, branches, weights


class _Branches:
    """A layer's forward and backward for one micro-batch, with adapters of one kind. It holds no tensor."""

    def __init__(
        self,
        spec: LayerSpec,
        linears: dict[str, Linear],
        store: LayerStore,
        hidden: int,
        context: LayerContext,
        needs_dx: bool,
    ) -> None:
        self.linears = linears
        self.store = store
        self.context = context
        self.projection = InputProjection(spec.projection, linears) if spec.projection else None
        branches = [
            Branch(branch, branch.part.build(linears, store.stacks, context), context) for branch in spec.branches
        ]
        self.parts = [branch.part for branch in branches]
        ends_in_pair = len(branches) > 2 and branches[-2].is_tokenwise and branches[-1].is_tokenwise
        self.earlier = branches[:-2] if ends_in_pair else branches[:-1]
        self.last = BranchPair(*branches[-2:]) if ends_in_pair else branches[-1]
        self.needs_dx = needs_dx
        self.stages_in_place = not store.decoded_bytes and not any(each.staged_bytes() for each in linears.values())
        self._hidden = hidden
        self._read_width = sum(spec.reads.values())
        self._written_width = sum(spec.all_writes.values())
        self._keeps_stream = [index > 0 and bool(branch.norm_before) for index, branch in enumerate(spec.branches)]

    def stage(self, fetched: LayerWeights, adapters: Adapters, for_forward: bool) -> StagedWeights:
        operands = {}
        for name, weight in fetched.linears.items():
            linear = self.linears[name]
            rows = linear.outputs + linear.spare_columns
            if len(weight.matrix) > rows:  # the room is for another kind of adapter
                weight = weight._replace(matrix=weight.matrix[:rows, : linear.inputs + linear.spare_columns])
            operands[name] = linear.stage(weight, adapters, for_forward)
        return StagedWeights(fetched.norms, fetched.tensors, operands, fetched.stacks)

    def forward(
        self, x: Tensor, weights: StagedWeights, batch: DeviceBatch, keep: bool, out: Tensor | None = None
    ) -> tuple[Tensor, _SavedLayer]:
        projection = self.projection.forward(x, weights, batch) if self.projection else None
        stream, earlier = self._run_earlier_branches(x, weights, batch, keep)
        if out is None:
            out = x.new_empty(x.shape)
        last = [
            self.last.forward_into(out[tokens], stream.chunk(tokens), weights, batch.chunk(tokens), keep)
            for tokens in self._chunks(len(x), keep)
        ]
        return out, _SavedLayer(keep, earlier, last, projection)

    def backward(
        self, grad: Tensor, x: Tensor, saved: _SavedLayer, weights: StagedWeights, batch: DeviceBatch
    ) -> Tensor | None:
        if self.projection is None or saved.projection is None:
            return self._backward_branches(grad, x, saved, weights, batch)
        self.projection.restore(saved.projection, batch)
        dx = self._backward_branches(grad, x, saved, weights, batch)
        self.projection.backward(x, saved.projection, weights, batch, dx)
        return dx

    def cost(self, shape: BatchShape) -> LayerCost:
        """Without the weights that the layer holds."""
        one = self._cost_of_one(shape)
        count = shape.group_tokens / shape.tokens
        work = one.work * count + Work(traffic=2 * self.store.traffic)
        if not shape.other_tokens:
            return one._replace(work=work)
        column = shape.group_tokens * self.context.dtype.itemsize
        # The group's two gradients of the stream. Those of shared tensors are there by member, and joined.
        beside = 2 * self._stream_bytes(shape.group_tokens) + 2 * column * self._read_width
        # So is what the layer writes. Only the projection holds the members' own even if the layer recomputes.
        written = column * self._written_width
        return LayerCost(
            kept=math.ceil(one.kept * count) + (0 if self.projection else written),
            always_kept=math.ceil(one.always_kept * count) + (written if self.projection else 0),
            backward=one.backward + beside,
            recomputed_backward=one.recomputed_backward + beside,
            held_weights=0,
            work=work,
            recompute_work=one.recompute_work * count,
        )

    def kept_bytes(self, shape: BatchShape) -> list[int]:
        """By branch. A norm before a branch keeps the stream, which for the first is the layer's input."""
        kept = [cost.kept for cost in self._branch_costs(shape)]
        for index in range(len(kept)):
            if self._keeps_stream[index]:
                kept[index] += self._stream_bytes(shape.tokens)
        return kept

    def _cost_of_one(self, shape: BatchShape) -> LayerCost:
        """Without the fetch."""
        *earlier, last = self._branch_costs(shape)
        stream = self._stream_bytes(shape.tokens)
        kept = self.kept_bytes(shape)
        # The incoming gradient, its copy with spare columns, and the one that is being written.
        gradients = stream + 2 * max(branch.gradient_bytes(shape.tokens) for branch in (*self.earlier, self.last))
        throughout = gradients + sum(linear.staged_bytes() for linear in self.linears.values())
        throughout += self.store.decoding_bytes(self.context.in_triton)

        # While a branch runs its backward, those before it still have their activations.
        in_earlier = max(sum(kept[: index + 1]) + cost.scratch for index, cost in enumerate(earlier))
        chunk_tokens = self._chunk_size(shape.tokens, keep=False)
        chunk = self.last.cost(shape._replace(tokens=chunk_tokens))
        in_last_chunk = sum(kept[:-1]) + stream + chunk.kept + chunk.scratch

        projection = self.projection.cost(shape) if self.projection else NO_COST
        written = shape.tokens * self._written_width * self.context.dtype.itemsize

        # What does not grow with the tokens, such as reading all experts, is done again for each chunk.
        in_chunks = (chunk.work + chunk.recompute_work) * (shape.tokens / chunk_tokens) + last.work * -1
        return LayerCost(
            kept=sum(kept),
            always_kept=written + sum(cost.always_kept for cost in (projection, *earlier, last)),
            backward=throughout + max(last.scratch, max(in_earlier, projection.scratch) - sum(kept)),
            recomputed_backward=throughout + max(in_last_chunk, in_earlier, projection.scratch),
            held_weights=0,
            work=sum((cost.work for cost in (projection, *earlier, last)), start=Work()),
            recompute_work=sum((cost.recompute_work + cost.output_work for cost in earlier), start=in_chunks),
        )

    def _branch_costs(self, shape: BatchShape) -> list[PartCost]:
        return [branch.cost(shape) for branch in (*self.earlier, self.last)]

    def _stream_bytes(self, tokens: int) -> int:
        return tokens * self._hidden * self.context.stream_dtype.itemsize

    def _chunk_size(self, tokens: int, keep: bool) -> int:
        return min(tokens, CHUNK_TOKENS * self.last.chunk_multiple) if self.last.is_tokenwise and not keep else tokens

    def _chunks(self, tokens: int, keep: bool) -> list[slice]:
        size = self._chunk_size(tokens, keep)
        return [slice(start, start + size) for start in range(0, tokens, size)]

    def _run_earlier_branches(
        self, x: Tensor, weights: StagedWeights, batch: DeviceBatch, keep: bool
    ) -> tuple[Stream, list[SavedBranch]]:
        stream = Stream(x)
        saved = []
        for branch in self.earlier:
            stream, saved_branch = branch.forward(stream, weights, batch, keep)
            if keep:
                saved.append(saved_branch)
        return stream, saved

    def _backward_branches(
        self, grad: Tensor, x: Tensor, saved: _SavedLayer, weights: StagedWeights, batch: DeviceBatch
    ) -> Tensor | None:
        grad = self._backward_last_branch(grad, x, saved, weights, batch)
        for index in reversed(range(len(saved.earlier))):
            branch = self.earlier[index]
            saved_branch = saved.earlier.pop()
            dx = branch.backward(grad, saved_branch, weights, batch, needs_dx=index > 0 or self.needs_dx)
            if dx is None:
                return None
            # Before the first branch comes the last of another layer, which is most likely like our own.
            before = (self.earlier[index - 1] if index > 0 else self.last).gradient_buffer(x)
            branch.backward_enter(dx, grad, saved_branch, weights, before)
            grad = before
            del dx, saved_branch
        return grad[:, : self._hidden]

    def _backward_last_branch(
        self, grad: Tensor, x: Tensor, saved: _SavedLayer, weights: StagedWeights, batch: DeviceBatch
    ) -> Tensor:
        """Returns the gradient of the stream before it. What the layer has not kept is recomputed on the way."""
        branch = self.last
        grad = branch.in_gradient_buffer(grad)
        stream = None
        if not saved.is_kept:
            stream, saved.earlier = self._run_earlier_branches(x, weights, batch, keep=True)
        before = self.earlier[-1].gradient_buffer(x)
        for tokens in self._chunks(len(x), saved.is_kept):
            chunk = batch.chunk(tokens)
            saved_chunk = saved.last.pop(0)
            if stream:
                saved_chunk = branch.recompute(stream.chunk(tokens), weights, chunk, saved_chunk)
            branch.backward_into(before[tokens], grad[tokens], saved_chunk, weights, chunk)
            del saved_chunk
        return before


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
