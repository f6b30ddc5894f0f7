"""Attention over rows with shared prefixes, and its cost.

Flash attention needs only k and v repeated. Any other operator gets whole rows.
"""

from dataclasses import replace
from functools import partial

from torch import Tensor

from engine.kernels.attention.heads import Heads
from engine.kernels.attention.prefixes import FlashOverPrefixes
from engine.kernels.attention.split_rows import Rearrange
from engine.layers.attention.operators import Operator, OperatorCost
from engine.layers.batch import DeviceBatch
from engine.layers.cost import BatchShape, Work
from engine.layers.part import StagedWeights

# How often forward and backward read or write a repeated tensor, beside what the operator does with it.
_PASSES_OVER_REPEATS = 4


def attend_in_rows(operator: Operator, heads: Heads, weights: StagedWeights, batch: DeviceBatch) -> Tensor:
    """As `operator.attend`, whether or not the rows share a prefix."""
    prefixes = batch.prefixes
    if prefixes is None:
        return operator.attend(heads, weights, batch)
    spec = operator.spec
    kernel = operator.context.kernels.repeats
    if operator.is_flash:
        add_sinks = operator.add_sinks(weights)
        return FlashOverPrefixes.apply(
            *heads, prefixes, batch.segments, kernel, spec.window, spec.score_scale, add_sinks
        )
    expand = partial(prefixes.expand, kernel=kernel)
    expand_backward = partial(prefixes.expand_backward, kernel=kernel)
    whole = Heads(*(Rearrange.apply(each, expand, expand_backward) for each in heads))
    attended = operator.attend(whole, weights, replace(batch, positions=prefixes.positions))
    return Rearrange.apply(attended, partial(prefixes.select, kernel=kernel), prefixes.select_backward)


def cost_in_rows(operator: Operator, shape: BatchShape) -> OperatorCost:
    if not shape.repeated:
        return operator.cost(shape)
    spec = operator.spec
    itemsize = operator.context.dtype.itemsize
    whole = shape.without_sharing()
    q = whole.tokens * spec.q_width * itemsize
    k_and_v = 2 * whole.tokens * spec.kv_width * itemsize
    # The own tokens' gradients, which the part declares, come only once the operator is done.
    if operator.is_flash:
        own = operator.cost(shape)
        repeats = k_and_v + 2 * shape.repeated * spec.kv_width * itemsize
        for_each_q_head = 2 * shape.repeated * spec.q_width * itemsize if spec.kv_heads < spec.heads else 0
        traffic = _PASSES_OVER_REPEATS * k_and_v + 2 * for_each_q_head
        return OperatorCost(own.kept, own.backward + repeats + for_each_q_head, own.work + Work(traffic=traffic))
    inner = operator.cost(whole)
    result = q if operator.keeps_result else 0
    return OperatorCost(
        kept=inner.kept + q + k_and_v + result,
        backward=inner.backward + q + shape.repeated * (spec.q_width + 2 * spec.kv_width) * itemsize,
        work=inner.work + Work(traffic=_PASSES_OVER_REPEATS * (2 * q + k_and_v)),
    )
