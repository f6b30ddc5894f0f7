"""Plans with fewer activations, for when memory has run out although the plan said that it would not."""

from collections.abc import Mapping
from dataclasses import replace

from engine.planner.job import Job
from engine.planner.memory import Memory, MemoryModel, RankPlacement
from engine.planner.search import Plan, RankPlan, budgets_for, fit
from engine.planner.step_time import replica_seconds

_LEANER = 0.7  # of the activations that ran out of memory


def leaner(job: Job, failed: RankPlan, longest_row: int) -> RankPlan | None:
    """For one rank, which may choose its token budget alone. None if the settings allow no leaner plan."""
    job = replace(job, workload=job.workload.including(longest_row))
    placement = failed.placement
    before = MemoryModel(job, placement, failed.budget).estimate(failed.kept, failed.offloaded)
    budgets = [budget for budget in budgets_for(job, placement.shards) if budget <= max(failed.budget, longest_row)]
    room = min(_less_than(before), placement.gpu.memory)
    fitting = [plan for budget in budgets if not (plan := fit(job, _within(placement, room), budget)).shortfall]
    rows = job.workload.batch_size / placement.replicas
    # The model has been wrong once, so the leanest plan gets its turn even if it promises little.
    best = min(
        fitting or [fit(job, _within(placement, 0), budgets[0])],
        key=lambda plan: replica_seconds(job, [placement], [plan.kept], rows, plan.budget),
    )
    return replace(best, placement=placement) if _is_leaner(best, failed) or failed.graph_tokens else None


def leaner_together(plan: Plan, failed: Mapping[int, int]) -> Plan | None:
    """For ranks that share one token budget. `failed` has the ranks that ran out, and the most that each can have.

    The weights stay where they are.
    """
    job = plan.job
    placements = [rank.placement for rank in plan.ranks]
    for number, room in failed.items():
        placements[number] = _within(placements[number], min(_less_than(plan.ranks[number].memory), room))

    def with_budget(budget: int) -> Plan:
        ranks = tuple(fit(job, placement, budget) for placement in placements)
        stages = placements[0].stages
        rows = job.workload.batch_size / placements[0].replicas
        pipelines = (ranks[first : first + stages] for first in range(0, len(ranks), stages))
        seconds = max(
            replica_seconds(job, [rank.placement for rank in each], [rank.kept for rank in each], rows, budget)
            for each in pipelines
        )
        return replace(plan, ranks=ranks, seconds=seconds)

    plans = [with_budget(budget) for budget in budgets_for(job, placements[0].shards) if budget <= plan.ranks[0].budget]
    best = min(plans, key=lambda each: (each.shortfall, each.seconds))
    return best if all(_is_leaner(best.ranks[number], plan.ranks[number]) for number in failed) else None


def _less_than(memory: Memory) -> int:
    return int(memory.peak - (1 - _LEANER) * memory.activations)


def _within(placement: RankPlacement, room: int) -> RankPlacement:
    return replace(placement, gpu=replace(placement.gpu, memory=room))


def _is_leaner(plan: RankPlan, failed: RankPlan) -> bool:
    return plan.budget < failed.budget or plan.kept < failed.kept or plan.offloaded > failed.offloaded
