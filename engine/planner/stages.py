"""Which consecutive layers each stage of a pipeline gets, so that the most burdened stage has as little as it can."""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import NamedTuple


class Burden(NamedTuple):
    """Of some layers on one stage. Burdens compare by whether the layers fit, and then by how long they take."""

    shortfall: int
    seconds: float


BurdenOf = Callable[[int, range], Burden]  # takes a stage and its layers
Split = tuple[range, ...]


def split_layers(layers: int, stages: int, burden_of: BurdenOf) -> Split:
    if stages == 1:
        return (range(layers),)
    split = _deal_out(layers, stages, burden_of)
    while lighter := _lighter_than(split, burden_of):
        split = lighter
    return split


def _deal_out(layers: int, stages: int, burden_of: BurdenOf) -> Split:
    """Give each further layer to the stage that it burdens least. If all layers are alike, no split is better.

    Where a stage starts is not known until the end, so it is tried on the layers where an even split would have it.
    """

    def burden_with(stage: int, count: int) -> Burden:
        start = (layers - count) * stage // (stages - 1)
        return burden_of(stage, range(start, start + count))

    counts = [1] * stages
    with_one_more = [burden_with(stage, 2) for stage in range(stages)]
    for _ in range(layers - stages):
        stage = with_one_more.index(min(with_one_more))
        counts[stage] += 1
        with_one_more[stage] = burden_with(stage, counts[stage] + 1)
    return tuple(range(start, stop) for start, stop in pairwise(accumulate(counts, initial=0)))


def _lighter_than(split: Split, burden_of: BurdenOf) -> Split | None:
    """A split in which every stage stays below the highest burden of this one. Each in turn takes all that it can."""
    limit = max(burden_of(stage, layers) for stage, layers in enumerate(split))
    last_stage = len(split) - 1
    end = split[-1].stop
    lighter = []
    start = 0
    for stage, before in enumerate(split[:-1]):
        # Each later stage needs a layer.
        furthest = end - (last_stage - stage)
        stop = max(before.stop, start + 1)
        while stop < furthest and burden_of(stage, range(start, stop + 1)) < limit:
            stop += 1
        while burden_of(stage, range(start, stop)) >= limit:
            stop -= 1
            if stop == start:
                return None
        lighter.append(range(start, stop))
        start = stop
    rest = range(start, end)
    return (*lighter, rest) if burden_of(last_stage, rest) < limit else None
