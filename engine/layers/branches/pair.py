"""A layer's last two branches as one, if both treat each token alone. Then a chunk of tokens goes through both."""

from typing import NamedTuple

from torch import Tensor

from engine.layers.batch import DeviceBatch
from engine.layers.branches.branch import Branch, SavedBranch, Stream
from engine.layers.cost import BatchShape, PartCost
from engine.layers.part import StagedWeights


class _Saved(NamedTuple):
    first: SavedBranch
    second: SavedBranch


class BranchPair:
    """It has the methods of Branch that a layer calls on its last one."""

    is_tokenwise = True

    def __init__(self, first: Branch, second: Branch) -> None:
        assert second.spec.norm_before is None, "the stream that such a norm keeps is not among the costs"
        self.first = first
        self.second = second
        self.chunk_multiple = max(first.chunk_multiple, second.chunk_multiple)

    def forward_into(
        self, out: Tensor, stream: Stream, weights: StagedWeights, batch: DeviceBatch, keep: bool
    ) -> _Saved:
        stream, saved_first = self.first.forward(stream, weights, batch, keep)
        return _Saved(saved_first, self.second.forward_into(out, stream, weights, batch, keep))

    def recompute(self, stream: Stream, weights: StagedWeights, batch: DeviceBatch, saved: _Saved) -> _Saved:
        stream, saved_first = self.first.forward(stream, weights, batch, keep=True)
        return _Saved(saved_first, self.second.recompute(stream, weights, batch, saved.second))

    def backward_into(
        self, out: Tensor, grad: Tensor, saved: _Saved, weights: StagedWeights, batch: DeviceBatch
    ) -> None:
        between = self.first.gradient_buffer(grad[:, : self.first.hidden])
        self.second.backward_into(between, grad, saved.second, weights, batch)
        self.first.backward_into(out, between, saved.first, weights, batch)

    def gradient_buffer(self, like: Tensor) -> Tensor:
        return self.second.gradient_buffer(like)

    def in_gradient_buffer(self, grad: Tensor) -> Tensor:
        return self.second.in_gradient_buffer(grad)

    def gradient_bytes(self, tokens: int) -> int:
        return self.second.gradient_bytes(tokens)

    def cost(self, shape: BatchShape) -> PartCost:
        first = self.first.cost(shape)
        second = self.second.cost(shape)
        return PartCost(
            kept=first.kept + second.kept,
            always_kept=first.always_kept + second.always_kept,
            scratch=self.first.gradient_bytes(shape.tokens) + max(first.scratch, second.scratch),
            work=first.work + second.work,
            recompute_work=first.recompute_work + first.output_work + second.recompute_work,
            output_work=second.output_work,
        )
