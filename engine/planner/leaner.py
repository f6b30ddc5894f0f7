"""Plans with fewer activations, for when memory has run out although the plan said that it would not."""

from collections.abc import Mapping
from dataclasses import replace

from engine.planner.job import Job
from engine.planner.memory import Memory, MemoryModel
from engine.planner.rank_plan import RankPlan, fit, with_room
from engine.planner.search import Plan, budgets_for, by_replica, step_seconds

_LEANER = 0.7  # of the activations that ran out of memory


def leaner(job: Job, failed: RankPlan, longest_row: int) -> RankPlan | None:
    """For one rank, which may choose its token budget alone. None if the settings allow no leaner plan."""
    job = replace(job, workload=job.workload.including(longest_row), ran_out_of_memory=True)
    placement = failed.placement
    shape = job.workload.worst_shape(failed.budget, job.spec.pads_rows)
    before = MemoryModel(job, placement, shape).estimate(failed.largest)
    budgets = _budgets_up_to(job, failed)
    smaller = with_room(placement, min(_less_than(before), placement.gpu.memory))
    fitting = [plan for plan in (fit(job, smaller, budget) for budget in budgets) if not plan.shortfall]
    # The estimate has been wrong once, so the leanest plan gets its turn even if it promises little.
    candidates = fitting or [fit(job, with_room(placement, 0), budgets[0])]
    rows = job.workload.batch_size / placement.replicas
    best = min(candidates, key=lambda plan: step_seconds(job, [plan], rows))
    return replace(best, placement=placement) if _is_leaner(best, failed) else None


def leaner_together(plan: Plan, failed: Mapping[int, int]) -> Plan | None:
    """For ranks that share one token budget. `failed` has the ranks that ran out, and the most that each can have.

    The weights stay where they are.
    """
    job = replace(plan.job, ran_out_of_memory=True)
    placements = [rank.placement for rank in plan.ranks]
    for number, room in failed.items():
        placements[number] = with_room(placements[number], min(_less_than(plan.ranks[number].memory), room))
    rows = job.workload.batch_size / placements[0].replicas

    def with_budget(budget: int) -> Plan:
        ranks = tuple(fit(job, placement, budget) for placement in placements)
        seconds = max(step_seconds(job, replica, rows) for replica in by_replica(ranks))
        return replace(plan, job=job, ranks=ranks, seconds=seconds)

    best = min(map(with_budget, _budgets_up_to(job, plan.ranks[0])), key=lambda each: (each.shortfall, each.seconds))
    return best if all(_is_leaner(best.ranks[number], plan.ranks[number]) for number in failed) else None


def _budgets_up_to(job: Job, failed: RankPlan) -> list[int]:
    most = max(failed.budget, job.workload.longest[0])
    return [budget for budget in budgets_for(job, failed.placement.shards) if budget <= most]


def _less_than(memory: Memory) -> int:
    return int(memory.peak - (1 - _LEANER) * memory.activations)


def _is_leaner(plan: RankPlan, failed: RankPlan) -> bool:
    # A leaner plan has no CUDA graphs, and one policy for all micro-batches.
    if failed.graph_tokens or failed.by_micro_batch:
        return True
    recomputes_more = plan.largest.kept < failed.largest.kept or plan.largest.offloaded > failed.largest.offloaded
    return recomputes_more or plan.budget < failed.budget
