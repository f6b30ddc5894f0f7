"""A batch's micro-batches for this rank. Rows share their prefixes as far as the plan has room for it."""

from collections.abc import Sequence

import torch

from engine.data.packing import Group, MicroBatch, Sharing, rows_of, subdivided, tokens_in
from engine.data.prefixes import LEAST_SAVING, common_prefixes
from engine.layers.cost import BatchShape
from engine.model.fused.graphs import padded_with_prefixes
from engine.model.micro_batch import shape_of
from engine.parallel.modes.mode import Mode
from engine.planner.rank_plan import RankPlan, fits_graphs, has_room
from engine.planner.search import Plan

# Micro-batches that share take more memory for their tokens. If the plan has no room, they get smaller by this factor.
_SMALLER = 0.85
_MOST_TRIES = 10


def split_batch(groups: Sequence[Group], mode: Mode, plan: Plan, own: RankPlan, may_share: bool) -> list[MicroBatch]:
    """`own` is this rank's plan, which is leaner than that in `plan` once it has run out of memory alone."""
    budget = own.budget
    if torch.is_grad_enabled():  # only backward's memory grows with the number of rows
        largest_group = max((len(rows_of(group)) for group in groups), default=1)
        budget = plan.job.workload.budget_for([tokens_in(group) for group in groups], largest_group, budget)

    def split(budget: int, sharing: Sharing) -> tuple[list[MicroBatch], list[MicroBatch]]:
        """This rank's, and all that it has to agree on with other ranks."""
        group = own.placement.group
        by_replica = mode.split_all(groups, group * budget, sharing)
        # Ranks that gather each other's weights run equally many.
        replicas = range(len(by_replica)) if sharing.common and mode.layout.shards > 1 else [mode.replica]
        if group > 1:
            for replica in replicas:
                by_replica[replica] = [subdivided(micro_batch, budget) for micro_batch in by_replica[replica]]
        return by_replica[mode.replica], [micro_batch for replica in replicas for micro_batch in by_replica[replica]]

    rows = [row for group in groups for row in rows_of(group)]
    common = common_prefixes(rows, mode.spec.longest_sharing_row) if may_share else []
    smaller = budget
    for _ in range(_MOST_TRIES if common else 0):
        micro_batches, agreed = split(smaller, Sharing(common, member_budget=smaller))
        if not _saves_enough(agreed):
            break
        if _fit(agreed, plan, {own} if mode.can_retry else set(plan.ranks)):
            return micro_batches
        largest = max(member.tokens for micro_batch in agreed for member in micro_batch.members_or_self)
        smaller = max(int(_SMALLER * min(smaller, largest)), 1)
    return split(budget, Sharing(common, is_on=False))[0]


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
