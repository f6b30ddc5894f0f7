"""Batches' micro-batches for this rank. As far as the plan has room, rows share prefixes and adapters share fetches."""

import math
from collections.abc import Sequence
from itertools import zip_longest

import torch

from engine.data.packing import Group, MicroBatch, Sharing, rows_of, subdivided, tokens_in
from engine.data.prefixes import LEAST_SAVING, common_prefixes
from engine.layers.cost import BatchShape
from engine.model.fused.padding import padded_with_prefixes
from engine.model.micro_batch import FetchGroup, Task, as_one, shape_of
from engine.parallel.modes.mode import Mode
from engine.planner.rank_plan import RankPlan, fits_graphs, has_room
from engine.planner.search import Plan

# Micro-batches that share take more memory for their tokens. If the plan has no room, they get smaller by this factor.
_SMALLER = 0.85
_MOST_TRIES = 10


# One batch's micro-batches, for each replica that this rank has to agree with. Its own come first.
_Split = list[list[MicroBatch]]


def fetch_groups(
    batches: Sequence[tuple[Task, Sequence[Group], bool]], mode: Mode, plan: Plan, own: RankPlan
) -> list[FetchGroup]:
    """Each batch comes with whether its rows may share prefixes. The earlier batches end no later than the others.

    `own` is this rank's plan, which is leaner than that in `plan` once it has run out of memory alone.
    """
    ranks = {own} if mode.can_retry else set(plan.ranks)
    # Of batches whose first micro-batches share a fetch, and whose second ones do, and so on.
    teams: list[dict[int, _Split]] = []
    for index, (_, groups, may_share) in enumerate(batches):
        split = _split_batch(groups, mode, plan, own, ranks, may_share)
        if teams and _can_share_fetches([*teams[-1].values(), split], plan, own, ranks):
            teams[-1][index] = split
        else:
            teams.append({index: split})
    return [
        [(batches[index][0], micro_batch) for index, micro_batch in zip(team, together, strict=True) if micro_batch]
        for team in teams
        for together in zip_longest(*(split[0] for split in team.values()))
    ]


def _can_share_fetches(splits: Sequence[_Split], plan: Plan, own: RankPlan, ranks: set[RankPlan]) -> bool:
    if own.placement.group == 1:
        return False
    groups = [
        [micro_batch for micro_batch in together if micro_batch]
        for of_replica in zip(*splits, strict=True)
        for together in zip_longest(*of_replica)
    ]
    if any(sum(math.ceil(each.tokens / own.budget) for each in group) > own.placement.group for group in groups):
        return False
    with_prefixes = [as_one(group) for group in groups if any(each.shared for each in group)]
    return _fit(with_prefixes, plan, ranks)


def _split_batch(
    groups: Sequence[Group], mode: Mode, plan: Plan, own: RankPlan, ranks: set[RankPlan], may_share: bool
) -> _Split:
    budget = own.budget
    if torch.is_grad_enabled():  # only backward's memory grows with the number of rows
        largest_group = max((len(rows_of(group)) for group in groups), default=1)
        budget = plan.job.workload.budget_for([tokens_in(group) for group in groups], largest_group, budget)

    def split(budget: int, sharing: Sharing) -> _Split:
        group = own.placement.group
        by_replica = mode.split(groups, group * budget, sharing)
        first = by_replica.pop(mode.replica)
        # Ranks that gather each other's weights run equally many.
        agreed = [first, *by_replica] if mode.layout.shards > 1 else [first]
        if group > 1:
            # Only repeated prefixes make the members' tokens differ from the whole's.
            count = len(agreed) if sharing.common else 1
            agreed[:count] = [[subdivided(micro_batch, budget) for micro_batch in each] for each in agreed[:count]]
        return agreed

    rows = [row for group in groups for row in rows_of(group)]
    common = common_prefixes(rows, mode.spec.longest_sharing_row) if may_share else []
    smaller = budget
    for _ in range(_MOST_TRIES if common else 0):
        by_replica = split(smaller, Sharing(common, member_budget=smaller))
        agreed = [micro_batch for each in by_replica for micro_batch in each]
        if not _saves_enough(agreed):
            break
        if _fit(agreed, plan, ranks):
            return by_replica
        largest = max(member.tokens for micro_batch in agreed for member in micro_batch.members_or_self)
        smaller = max(int(_SMALLER * min(smaller, largest)), 1)
    return split(budget, Sharing(common, is_on=False))


def _saves_enough(micro_batches: Sequence[MicroBatch]) -> bool:
    repeated = sum(micro_batch.repeated for micro_batch in micro_batches)
    return repeated >= LEAST_SAVING * (repeated + sum(micro_batch.tokens for micro_batch in micro_batches))


def _fit(micro_batches: Sequence[MicroBatch], plan: Plan, ranks: set[RankPlan]) -> bool:
    """One that shares nothing is within the plan by its budget, unless it is a fetch group that repeats prefixes."""
    workload = plan.job.workload
    planned = sum(workload.worst(plan.ranks[0].budget))

    def is_beyond_any_plan(micro_batch: MicroBatch) -> bool:
        """It cannot be cut, and repeating its prefixes would only make it larger."""
        return len(micro_batch.groups) == 1 and tokens_in(micro_batch.groups[0]) > planned

    shapes = [
        shape_of(micro_batch)
        for micro_batch in micro_batches
        if (micro_batch.shared or micro_batch.members) and not is_beyond_any_plan(micro_batch)
    ]
    if not shapes:
        return True
    group_tokens = max(shape.group_tokens for shape in shapes)
    shape = BatchShape.covering(shapes).in_group_of(group_tokens).split_over(plan.layout.context)
    return all(has_room(plan.job, rank, shape) and _keep_graphs(shapes, plan, rank) for rank in ranks)


def _keep_graphs(shapes: Sequence[BatchShape], plan: Plan, rank: RankPlan) -> bool:
    """Where Python is the limit, losing the CUDA graphs would cost more than sharing gains."""
    padded = [padded_with_prefixes(shape.tokens, shape.rows, shape.repeated) for shape in shapes]
    small = [shape for shape in padded if shape.tokens <= rank.graph_tokens]
    return not small or fits_graphs(plan.job, rank, BatchShape.covering(small))
