"""Attention under context parallelism. Each rank runs the usual operator on its share of the heads."""

import math
from dataclasses import replace

from torch import Tensor

from engine.kernels.attention.heads import Heads
from engine.layers.attention.operators import Operator, OperatorCost
from engine.layers.attention.prefixes import attend_in_rows, cost_in_rows
from engine.layers.batch import DeviceBatch
from engine.layers.cost import BatchShape, Work
from engine.layers.part import StagedWeights


def attend(operator: Operator, heads: Heads, weights: StagedWeights, batch: DeviceBatch) -> Tensor:
    """As `operator.attend`, whether or not the rows are split."""
    split = batch.split
    if split is None:
        return attend_in_rows(operator, heads, weights, batch)
    copies = _kv_copies(operator, split.ranks.size)
    own = Heads(
        split.to_heads(heads.q),
        split.to_heads(_repeated(heads.k, copies)),
        split.to_heads(_repeated(heads.v, copies)),
    )
    # A copy is aligned, and outlives the fetch.
    sinks = {tensor.name: split.own_heads(weights.tensors[tensor.name]).clone() for tensor in operator.spec.tensors}
    attended = attend_in_rows(operator, own, weights._replace(tensors=sinks), replace(batch, positions=split.positions))
    return split.to_tokens(attended)


def operator_cost(operator: Operator, shape: BatchShape) -> OperatorCost:
    ranks = shape.context
    if ranks == 1:
        return cost_in_rows(operator, shape)
    spec = operator.spec
    copies = _kv_copies(operator, ranks)
    own_spec = replace(spec, heads=spec.heads // ranks, kv_heads=copies * spec.kv_heads // ranks)
    own = operator_cost(type(operator)(own_spec, operator.context), shape.of_whole_rows())
    column = shape.tokens * operator.context.dtype.itemsize
    q = column * spec.q_width
    k_and_v = 2 * column * spec.kv_width
    # q, k, v and the result, each a second time by heads.
    traded = 2 * q + copies * k_and_v
    return OperatorCost(
        kept=own.kept + traded,
        # An all-to-all needs a second copy, sorted by rank.
        backward=q + (copies - 1) * k_and_v + own.backward,
        work=own.work + Work(traffic=8 * traded, traded=2 * traded * (ranks - 1) / ranks),
    )


def _kv_copies(operator: Operator, ranks: int) -> int:
    """Where a rank's q heads are not whole groups, each head of k and v is repeated, which makes the groups smaller."""
    spec = operator.spec
    group = spec.heads // spec.kv_heads
    return group // math.gcd(group, spec.heads // ranks)


def _repeated(heads: Tensor, copies: int) -> Tensor:
    return heads[:, :, None].expand(-1, -1, copies, -1).flatten(1, 2)
