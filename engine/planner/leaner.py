"""Plans with fewer activations, for when memory has run out although the plan said that it would not."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from engine.parallel.layout import RankPlacement
from engine.planner.job import Job
from engine.planner.memory import Memory, MemoryModel
from engine.planner.rank_plan import RankPlan, fit, with_room, worst_shape
from engine.planner.search import Plan, budgets_for, by_replica, step_seconds

_LEANER = 0.7  # of the activations that ran out of memory


class _Size(NamedTuple):
    budget: int
    group: int


def leaner(job: Job, failed: RankPlan, longest_row: int) -> RankPlan | None:
    """For one rank, which may choose its token budget alone. None if the settings allow no leaner plan."""
    job = replace(job, workload=job.workload.including(longest_row), ran_out_of_memory=True)
    placement = failed.placement
    shape = worst_shape(job, job.workload, placement, failed.budget)
    before = MemoryModel(job, placement, shape).estimate(failed.largest)
    sizes = _sizes_up_to(job, failed)
    smaller = with_room(placement, min(_less_than(before), placement.gpu.memory))
    fitting = [plan for plan in (_fit(job, smaller, size) for size in sizes) if not plan.shortfall]
    # The estimate has been wrong once, so the leanest plan gets its turn even if it promises little.
    candidates = fitting or [_fit(job, with_room(placement, 0), sizes[0])]
    rows = job.workload.batch_size * placement.share_of_rows
    best = min(candidates, key=lambda plan: step_seconds(job, [plan], rows))
    return (
        replace(best, placement=with_room(best.placement, placement.gpu.memory)) if _is_leaner(best, failed) else None
    )


def leaner_together(plan: Plan, failed: Mapping[int, int]) -> Plan | None:
    """For ranks that share one token budget. `failed` has the ranks that ran out, and the most that each can have.

    The weights stay where they are.
    """
    job = replace(plan.job, ran_out_of_memory=True)
    placements = [rank.placement for rank in plan.ranks]
    for number, room in failed.items():
        placements[number] = with_room(placements[number], min(_less_than(plan.ranks[number].memory), room))
    rows = job.workload.batch_size * placements[0].share_of_rows

    def with_size(size: _Size) -> Plan:
        ranks = tuple(_fit(job, placement, size) for placement in placements)
        seconds = max(step_seconds(job, replica, rows) for replica in by_replica(ranks))
        return replace(plan, job=job, ranks=ranks, training_seconds=seconds)

    best = min(map(with_size, _sizes_up_to(job, plan.ranks[0])), key=lambda each: (each.shortfall, each.seconds))
    return best.with_cache() if all(_is_leaner(best.ranks[number], plan.ranks[number]) for number in failed) else None


def _sizes_up_to(job: Job, failed: RankPlan) -> list[_Size]:
    """The smallest comes first."""
    placement = failed.placement
    most = max(failed.budget, job.workload.longest[0])
    budgets = [budget for budget in budgets_for(job, placement.shards, placement.context) if budget <= most]
    return [_Size(budget, 1 << power) for budget in budgets for power in range(placement.group.bit_length())]


def _fit(job: Job, placement: RankPlacement, size: _Size) -> RankPlan:
    return fit(job, replace(placement, group=size.group), size.budget)


def _less_than(memory: Memory) -> int:
    """Training has run out, so what only the sampler takes does not count."""
    return int(memory._replace(sampling=0).peak - (1 - _LEANER) * memory.activations)


def _is_leaner(plan: RankPlan, failed: RankPlan) -> bool:
    # A leaner plan has no CUDA graphs, and one policy for all micro-batches.
    if failed.graph_tokens or failed.by_micro_batch:
        return True
    recomputes_more = plan.largest.kept < failed.largest.kept or plan.largest.offloaded > failed.largest.offloaded
    return recomputes_more or plan.budget < failed.budget or plan.placement.group < failed.placement.group
