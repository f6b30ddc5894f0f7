"""A layer's branches in turn, on weights that are already fetched."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from engine.adapters.buffer import Adapters
from engine.layers.batch import MOST_NEEDED_SHARE, DeviceBatch
from engine.layers.branches.branch import Branch, SavedBranch, Stream
from engine.layers.branches.pair import BranchPair
from engine.layers.context import LayerContext
from engine.layers.cost import NO_COST, BatchShape, LayerCost, PartCost, Work
from engine.layers.layer_spec import LayerSpec
from engine.layers.linear import Linear
from engine.layers.part import StagedWeights
from engine.layers.per_layer_input import InputProjection, SavedProjection
from engine.layers.shared import Tokens
from engine.weights.store import LayerStore, LayerWeights

# The MLP's activations are the widest. A layer that does not keep them computes them this many tokens at a time.
CHUNK_TOKENS = 4096


@dataclass
class SavedLayer:
    """Backward empties the lists, so that each branch's activations are freed once it is done."""

    is_kept: bool
    earlier: list[SavedBranch]  # of each branch but the last; nothing unless it is kept
    last: list[Any]  # of each chunk of tokens
    projection: SavedProjection | None


class Branches:
    """A layer's forward and backward for one micro-batch, with adapters of one kind. It holds no tensor."""

    def __init__(
        self,
        spec: LayerSpec,
        linears: dict[str, Linear],
        store: LayerStore,
        hidden: int,
        context: LayerContext,
        needs_dx: bool,
        feeds_only_own_token: bool,
    ) -> None:
        """With `feeds_only_own_token`, the output for a token reaches no other token's logits.

        The last branch then skips the tokens that are not scored, and their output is zero.
        """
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
        self._skips_tokens = feeds_only_own_token and self.last.is_tokenwise
        self._hidden = hidden
        self._read_width = sum(spec.reads.values())
        self._written_width = sum(spec.all_writes.values())
        self._keeps_stream = [index > 0 and bool(branch.norm_before) for index, branch in enumerate(spec.branches)]

    def stage(self, fetched: LayerWeights, adapters: Adapters, for_forward: bool) -> StagedWeights:
        operands = {}
        for name, weight in fetched.linears.items():
            linear = self.linears[name]
            rows = linear.outputs + linear.spare_columns
            if len(weight.matrix) > rows:  # another adapter of a sweep needs more spare columns
                weight = weight._replace(matrix=weight.matrix[:rows, : linear.inputs + linear.spare_columns])
            operands[name] = linear.stage(weight, adapters, for_forward)
        return StagedWeights(fetched.norms, fetched.tensors, operands, fetched.stacks)

    def forward(
        self, x: Tensor, weights: StagedWeights, batch: DeviceBatch, keep: bool, out: Tensor | None = None
    ) -> tuple[Tensor, SavedLayer]:
        projection = self.projection.forward(x, weights, batch) if self.projection else None
        stream, earlier = self._run_earlier_branches(x, weights, batch, keep)
        if out is None:
            out = x.new_empty(x.shape)
        last = []
        for tokens in self._chunks(out, batch, keep):
            with _rows_to_write(out, tokens) as rows:
                last.append(self.last.forward_into(rows, stream.chunk(tokens), weights, batch.chunk(tokens), keep))
        return out, SavedLayer(keep, earlier, last, projection)

    def backward(
        self, grad: Tensor, x: Tensor, saved: SavedLayer, weights: StagedWeights, batch: DeviceBatch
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

    def _chunks(self, out: Tensor, batch: DeviceBatch, keep: bool) -> Sequence[Tokens]:
        """The tokens of each call of the last branch. If any are left out, `out` is zeroed."""
        size = self._chunk_size(len(out), keep)
        if batch.needed is None or not self._skips_tokens:
            return [slice(start, start + size) for start in range(0, len(out), size)]
        out.zero_()
        # Smaller chunks leave room for the gathered copies.
        return batch.needed.split(math.ceil(size * MOST_NEEDED_SHARE))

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
        self, grad: Tensor, x: Tensor, saved: SavedLayer, weights: StagedWeights, batch: DeviceBatch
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
        self, grad: Tensor, x: Tensor, saved: SavedLayer, weights: StagedWeights, batch: DeviceBatch
    ) -> Tensor:
        """Returns the gradient of the stream before it. What the layer has not kept is recomputed on the way."""
        branch = self.last
        grad = branch.in_gradient_buffer(grad)
        stream = None
        if not saved.is_kept:
            stream, saved.earlier = self._run_earlier_branches(x, weights, batch, keep=True)
        before = self.earlier[-1].gradient_buffer(x)
        for tokens in self._chunks(before, batch, saved.is_kept):
            chunk = batch.chunk(tokens)
            saved_chunk = saved.last.pop(0)
            if stream:
                saved_chunk = branch.recompute(stream.chunk(tokens), weights, chunk, saved_chunk)
            with _rows_to_write(before, tokens) as rows:
                branch.backward_into(rows, grad[tokens], saved_chunk, weights, chunk)
            del saved_chunk, rows
        return before


@contextmanager
def _rows_to_write(out: Tensor, tokens: Tokens) -> Iterator[Tensor]:
    """A view for a span of tokens. For their indices, a buffer that is scattered into `out` afterwards."""
    if isinstance(tokens, slice):
        yield out[tokens]
        return
    rows = out.new_empty(len(tokens), out.shape[1])
    yield rows
    out.index_copy_(0, tokens, rows)
