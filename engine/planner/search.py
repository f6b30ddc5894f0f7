"""The fastest layout that fits: a mode, a token budget, a split of the layers, and each rank's plan."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from engine.hardware.profile import GpuProfile
from engine.parallel.layout import Groups, ParallelLayout, RankPlacement
from engine.parallel.modes.mode import Mesh
from engine.parallel.modes.registry import allowed_meshes
from engine.planner.job import Job
from engine.planner.rank_plan import RankPlan, fit, with_graphs
from engine.planner.stages import Burden, split_layers
from engine.planner.step_time import micro_batches, rank_seconds, replica_seconds

# Matmuls gain nothing above 8,192 tokens. Sharded weights do, since each micro-batch gathers the whole model, and
# so do experts, since each gets only a small share of the tokens.
_BUDGETS = (512, 1024, 1536, 2048, 3072, 4096, 6144, 8192)
_EXPERTS_BUDGETS = (*_BUDGETS, 12288, 16384)
_SHARDED_BUDGETS = (*_EXPERTS_BUDGETS, 32768)
# A larger budget, or a mode with more moving parts, must be faster by this much to be chosen.
_BUDGET_GAIN = 1.01
_MODE_GAIN = 1.05
_LONGEST_WAVE = 8  # micro-batches for each stage
_LOWEST_SPEED = 1e-3  # of a replica, against the fastest


@dataclass(frozen=True)
class Plan:
    job: Job
    layout: ParallelLayout
    ranks: tuple[RankPlan, ...]
    seconds: float  # of a usual step

    @property
    def shortfall(self) -> int:
        return max(rank.shortfall for rank in self.ranks)

    @property
    def groups(self) -> Groups:
        return self.job.groups(len(self.layout.stages), self.layout.shards)


def best_plan(job: Job) -> Plan:
    """If nothing fits, the plan that comes closest."""
    best_of_each = [
        _choose([_lay_out(job, mesh, budget) for budget in budgets_for(job, mesh.shards)], _BUDGET_GAIN)
        for mesh in _meshes(job)
    ]
    plan = _choose(best_of_each, _MODE_GAIN)
    graphed = {rank: with_graphs(job, rank) for rank in set(plan.ranks)}
    return replace(plan, ranks=tuple(graphed[rank] for rank in plan.ranks))


def fits(job: Job) -> bool:
    return any(not _lay_out(job, mesh, budgets_for(job, mesh.shards)[0]).shortfall for mesh in _meshes(job))


def budgets_for(job: Job, shards: int) -> list[int]:
    if not isinstance(job.settings.micro_batch_tokens, str):
        return [job.settings.micro_batch_tokens]
    # The longest row has to fit anyway. But an outlier that has a policy of its own need not set the others' size.
    smallest = job.workload.usual_longest if job.recomputes_by_micro_batch else job.workload.longest[0]
    budgets: tuple[int, ...] = _EXPERTS_BUDGETS if any(job.spec.stacks) else _BUDGETS
    if shards > 1:
        budgets = _SHARDED_BUDGETS
    return sorted({max(budget, smallest) for budget in budgets})


def step_seconds(job: Job, replica: Sequence[RankPlan], rows: float) -> float:
    """For one replica's ranks and its share of the rows."""
    placements = [rank.placement for rank in replica]
    return replica_seconds(job, placements, [rank.usual.kept for rank in replica], rows, replica[0].budget)


def by_replica(ranks: tuple[RankPlan, ...]) -> list[tuple[RankPlan, ...]]:
    stages = ranks[0].placement.stages
    return [ranks[first : first + stages] for first in range(0, len(ranks), stages)]


def _meshes(job: Job) -> list[Mesh]:
    return allowed_meshes(job.settings, job.spec, len(job.gpus), job.node_size)


def _choose(plans: Sequence[Plan], gain: float) -> Plan:
    """The first that is about as fast as the fastest."""
    closest = min(plan.shortfall for plan in plans)
    plans = [plan for plan in plans if plan.shortfall == closest]
    fastest = min(plan.seconds for plan in plans)
    return next(plan for plan in plans if plan.seconds <= gain * fastest)


def _lay_out(job: Job, mesh: Mesh, budget: int) -> Plan:
    mode, stages, shards = mesh
    rank_count = len(job.gpus)
    replicas = rank_count // stages
    batch_size = job.workload.batch_size
    usual_count, usual_tokens = micro_batches(job, math.ceil(batch_size / replicas), budget, stages)
    # Waves are of equal length, so with room for two pipelines' worth, none is too short for 1F1B.
    wave = min(max(math.ceil(1.25 * usual_count), 2 * stages), _LONGEST_WAVE * stages, max(batch_size, stages))
    groups = job.groups(stages, shards)
    gpus = [job.gpu_in(mode, groups, rank) for rank in range(rank_count)]
    gpus_by_stage = [set(gpus[stage::stages]) for stage in range(stages)]

    @functools.cache
    def plan_for(gpu: GpuProfile, stage: int, layers: range) -> RankPlan:
        return fit(job, RankPlacement(gpu, mode, layers, stage, stages, replicas, shards, wave), budget)

    @functools.cache
    def burden(stage: int, layers: range) -> Burden:
        plans = [plan_for(gpu, stage, layers) for gpu in gpus_by_stage[stage]]
        return max(
            Burden(plan.shortfall, rank_seconds(job, plan.placement, plan.usual.kept, usual_tokens)) for plan in plans
        )

    split = split_layers(job.spec.layers, stages, burden)
    ranks = tuple(plan_for(gpu, rank % stages, split[rank % stages]) for rank, gpu in enumerate(gpus))
    seconds = functools.cache(functools.partial(step_seconds, job))
    # Ranks that gather each other's weights move in step, so a faster GPU gains nothing from more rows.
    times = [1.0 if shards > 1 else seconds(replica, batch_size) for replica in by_replica(ranks)]
    speeds = tuple(max(round(min(times) / time, 3), _LOWEST_SPEED) for time in times)
    shares = [batch_size * speed / sum(speeds) for speed in speeds]
    # Rows that do not divide evenly go to the fastest replicas.
    rows = [math.ceil(share) if speed == 1 else share for share, speed in zip(shares, speeds, strict=True)]
    layout = ParallelLayout(mode, split, speeds, shards, wave)
    return Plan(job, layout, ranks, max(map(seconds, by_replica(ranks), rows)))
