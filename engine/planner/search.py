"""The fastest layout that fits: a mode, a token budget, a split of the layers, and what each layer holds."""

import functools
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from engine.families.family import BlockSpec
from engine.kernels.attention import takes_flash
from engine.layers.layer import Policy
from engine.model.graphs import MOST_ROWS, padded_count
from engine.parallel.layout import Groups, ParallelLayout
from engine.parallel.modes.choice import possible_stages
from engine.planner.job import Job
from engine.planner.memory import Memory, MemoryModel, RankPlacement
from engine.planner.step_time import micro_batches, python_bound_tokens, rank_seconds, replica_seconds
from engine.planner.workload import Workload

# Products gain nothing above 8,192 tokens. Sharded weights do, since each micro-batch gathers the whole model.
_BUDGETS = (512, 1024, 1536, 2048, 3072, 4096, 6144, 8192)
_SHARDED_BUDGETS = (*_BUDGETS, 12288, 16384, 32768)
# A larger budget, or a mode with more moving parts, must be faster by this much to be chosen.
_BUDGET_GAIN, _MODE_GAIN = 1.01, 1.05
_LONGEST_WAVE = 8  # micro-batches for each stage
_FEWEST_GRAPH_TOKENS = 128


@dataclass(frozen=True)
class RankPlan:
    placement: RankPlacement
    budget: int
    kept: int
    offloaded: int
    memory: Memory
    graph_tokens: int = 0  # micro-batches up to this size are replayed from CUDA graphs

    @property
    def shortfall(self) -> int:
        return max(self.memory.peak - self.placement.gpu.memory, 0)

    @property
    def policies(self) -> list[Policy]:
        """The last layers keep: by the time backward recomputes the others, their activations are gone."""
        lean = self.placement.layers - self.kept
        return [
            "keep" if layer >= lean else "offload" if 1 <= layer <= self.offloaded else "recompute"
            for layer in range(self.placement.layers)
        ]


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


class _Shape(NamedTuple):
    mode: str
    stages: int = 1
    shards: int = 1


def best_plan(job: Job) -> Plan:
    """If nothing fits, the plan that comes closest."""
    by_shape = [[_lay_out(job, shape, budget) for budget in budgets_for(job, shape.shards)] for shape in _shapes(job)]
    plan = _choose([_choose(plans, _BUDGET_GAIN) for plans in by_shape], _MODE_GAIN)
    graphed = {rank: _with_graphs(job, rank) for rank in set(plan.ranks)}
    return replace(plan, ranks=tuple(graphed[rank] for rank in plan.ranks))


def fits(job: Job) -> bool:
    return any(not _lay_out(job, shape, budgets_for(job, shape.shards)[0]).shortfall for shape in _shapes(job))


def _choose(plans: Sequence[Plan], gain: float) -> Plan:
    """The first that is about as fast as the fastest."""
    closest = min(plan.shortfall for plan in plans)
    plans = [plan for plan in plans if plan.shortfall == closest]
    return next(plan for plan in plans if plan.seconds <= gain * min(plan.seconds for plan in plans))


def _shapes(job: Job) -> Iterator[_Shape]:
    """Simplest first. ZeRO is never chosen unasked: it is an optional package, and fsdp splits the same things."""
    mode, stages, ranks = job.settings.parallel, job.settings.pipeline_stages, len(job.gpus)
    if mode == "pipeline" or stages != "auto":
        yield _Shape("pipeline", ranks if stages == "auto" else stages)
        return
    if mode != "fsdp":
        yield _Shape("ddp" if mode == "auto" else mode, shards=ranks if mode == "zero3" else 1)
    if mode == "fsdp" or (mode == "auto" and ranks > 1):
        # Links between nodes are the slow ones, so each node may get a copy of its own.
        yield from (_Shape("fsdp", shards=shards) for shards in sorted({job.node_size, ranks}))
    if mode == "auto" and not job.is_generic:
        yield from (_Shape("pipeline", count) for count in possible_stages(job.spec.layers, ranks)[1:])


def budgets_for(job: Job, shards: int) -> list[int]:
    if not isinstance(job.settings.micro_batch_tokens, str):
        return [job.settings.micro_batch_tokens]
    # The longest row has to fit anyway.
    return sorted({max(budget, job.workload.longest[0]) for budget in (_SHARDED_BUDGETS if shards > 1 else _BUDGETS)})


def _lay_out(job: Job, shape: _Shape, budget: int) -> Plan:
    (mode, stages, shards), batch_size = shape, job.workload.batch_size
    replicas = len(job.gpus) // stages
    usual_count, usual_tokens = micro_batches(job, math.ceil(batch_size / replicas), budget, stages)
    # Waves are of equal length, so with room for two pipelines' worth, none is too short for 1F1B.
    wave = min(max(math.ceil(1.25 * usual_count), 2 * stages), _LONGEST_WAVE * stages, max(batch_size, stages))
    fitted = functools.cache(lambda placement: fit(job, placement, budget))
    gpus = [job.gpu_in(mode, job.groups(stages, shards), rank) for rank in range(len(job.gpus))]

    def plan_for(rank: int, layers: int) -> RankPlan:
        return fitted(RankPlacement(gpus[rank], mode, layers, rank % stages, stages, replicas, shards, wave))

    @functools.cache
    def strain(stage: int, layers: int) -> tuple[int, float]:
        plans = {plan_for(rank, layers) for rank in range(stage, len(job.gpus), stages)}
        return max((plan.shortfall, rank_seconds(job, plan.placement, plan.kept, usual_tokens)) for plan in plans)

    counts = _split_layers(job.spec.layers, stages, strain)
    ranks = tuple(plan_for(rank, counts[rank % stages]) for rank in range(len(job.gpus)))
    by_replica = [ranks[first : first + stages] for first in range(0, len(ranks), stages)]

    @functools.cache
    def seconds(replica: tuple[RankPlan, ...], rows: float) -> float:
        return replica_seconds(job, [plan.placement for plan in replica], [plan.kept for plan in replica], rows, budget)

    # Ranks that gather each other's weights move in step, so a faster GPU gains nothing from more rows.
    times = [1.0 if shards > 1 else seconds(replica, batch_size) for replica in by_replica]
    speeds = tuple(round(min(times) / time, 3) or 1e-3 for time in times)
    rows = [batch_size * speed / sum(speeds) for speed in speeds]
    rows = [math.ceil(share) if speed == 1 else share for share, speed in zip(rows, speeds, strict=True)]
    layers = tuple(range(start, end) for start, end in pairwise(accumulate(counts, initial=0)))
    return Plan(job, ParallelLayout(mode, layers, speeds, shards, wave), ranks, max(map(seconds, by_replica, rows)))


def _split_layers(layers: int, stages: int, strain: Callable[[int, int], tuple[int, float]]) -> list[int]:
    """Each layer goes to the stage that it strains least: where it fits, and then where it is done soonest."""
    counts = [1] * stages if stages > 1 else [layers]
    while sum(counts) < layers:
        counts[min(range(stages), key=lambda stage: strain(stage, counts[stage] + 1))] += 1
    return counts


def fit(job: Job, placement: RankPlacement, budget: int) -> RankPlan:
    """Keep as many layers as fit. Offload only when recomputing all that may be is not enough."""
    model, setting = MemoryModel(job, placement, budget), job.settings.recompute

    def overflows(kept: int, offloaded: int) -> bool:
        return model.estimate(kept, offloaded).peak > placement.gpu.memory

    if setting == "auto":
        kept = bisect_left(range(1, placement.layers + 1), True, key=lambda count: overflows(count, 0))
    else:
        kept = (
            placement.layers
            if setting == "none"
            else 0
            if isinstance(setting, str)
            else max(placement.layers - setting, 0)
        )
    offloaded = most = max(min(model.most_offloaded, placement.layers - kept - 1), 0)
    if setting != "offload":
        # A CPU rank's host memory is the memory that it is short of.
        counts = range(most if placement.gpu.capability else 0)
        offloaded = bisect_left(counts, True, key=lambda count: not overflows(kept, count))
    return RankPlan(placement, budget, kept, offloaded, model.estimate(kept, offloaded))


def _with_graphs(job: Job, plan: RankPlan) -> RankPlan:
    """Graphs keep activations of their own, so they get only what memory is left. No engine may move the weights."""
    spec, placement = job.spec, plan.placement
    if (
        not isinstance(spec, BlockSpec)
        or spec.score_cap
        or not takes_flash(placement.gpu.attention, job.dtype, spec.head_dim)
    ):
        return plan
    if placement.mode not in ("ddp", "zero1", "zero2") or plan.offloaded:
        return plan
    tokens = padded_count(min(python_bound_tokens(job, placement.gpu), sum(job.workload.worst(plan.budget))))
    while tokens >= _FEWEST_GRAPH_TOKENS:
        small = MemoryModel(replace(job, workload=Workload.assumed(tokens, MOST_ROWS)), placement, tokens)
        memory = plan.memory._replace(buffers=plan.memory.buffers + small.graph_bytes(plan.kept))
        if memory.peak <= placement.gpu.memory:
            return replace(plan, memory=memory, graph_tokens=tokens)
        tokens = padded_count(tokens // 2) * (tokens > _FEWEST_GRAPH_TOKENS)
    return plan
