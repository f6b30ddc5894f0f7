"""The fastest layout that fits: a mode, a token budget, a split of the layers, and each rank's plan."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from engine.hardware.profile import GpuProfile
from engine.parallel.layout import Groups, ParallelLayout, RankPlacement
from engine.parallel.modes.mode import Mesh
from engine.parallel.modes.registry import allowed_meshes
from engine.planner.cache_sizes import answers_at_once, with_cache
from engine.planner.job import Job
from engine.planner.offloading import fit_with_host, offloaded_bytes, with_requested_streaming
from engine.planner.rank_plan import RankPlan, fit, with_graphs
from engine.planner.sampling import most_rows
from engine.planner.stages import Burden, split_layers
from engine.planner.step_time import micro_batches, rank_seconds, replica_seconds, sampling_seconds

# Matmuls gain nothing above 8,192 tokens. Experts do, since each gets only a small share of the tokens. So do sharded
# weights on the generic path, where each micro-batch gathers the whole model.
_BUDGETS = (512, 1024, 1536, 2048, 3072, 4096, 6144, 8192)
_EXPERTS_BUDGETS = (*_BUDGETS, 12288, 16384)
_SHARDED_BUDGETS = (*_EXPERTS_BUDGETS, 32768)
# A larger budget, or a mode with more moving parts, must be faster by this much to be chosen.
_BUDGET_GAIN = 1.01
_MODE_GAIN = 1.05
# So must a larger fetch group that takes more host memory.
_HOST_MEMORY_GAIN = 1.03
# And weights or state on the host, or rows that ranks share, whose speed depends more on the links.
_LINK_GAIN = 1.25
_FEWEST_SHARED_TOKENS = 2048  # of the longest row for each rank, before sharing it is tried unasked
_GROUPS = (2, 4, 8, 16, 32, 64)  # micro-batches for each fetch
# Each of a sweep's runs that train together has threads, a tracker and a progress bar, and more gain little.
_MOST_AT_ONCE = 16
_LOWEST_SPEED = 1e-3  # of a replica, against the fastest


@dataclass(frozen=True)
class Plan:
    job: Job
    layout: ParallelLayout
    ranks: tuple[RankPlan, ...]
    training_seconds: float  # of a usual step

    @property
    def seconds(self) -> float:
        """Of a usual step, with its sampling."""
        return self.training_seconds + self.sampling_seconds

    @functools.cached_property
    def sampling_seconds(self) -> float:
        """The replicas get equally many prompts, so the slowest counts."""
        seconds = [
            sampling_seconds(self.job, [rank.placement for rank in stages], rows)
            for stages, rows in self._answers_by_replica.items()
        ]
        return max(seconds, default=0.0)

    @property
    def answers_at_once(self) -> int:
        """On the replica that has room for the fewest."""
        return min(self._answers_by_replica.values(), default=0)

    @property
    def pipelines(self) -> list[tuple[RankPlan, ...]]:
        """The ranks that sample the same answers."""
        size = len(self.layout.stages)
        return [self.ranks[first : first + size] for first in range(0, len(self.ranks), size)]

    def with_cache(self) -> "Plan":
        """Until now, the ranks' memory has only the least that sampling needs."""
        if not self.job.sampling:
            return self
        planned = {stages: with_cache(self.job, stages) for stages in set(self.pipelines)}
        return replace(self, ranks=tuple(rank for stages in self.pipelines for rank in planned[stages]))

    @functools.cached_property
    def _answers_by_replica(self) -> dict[tuple[RankPlan, ...], int]:
        if not self.job.sampling:
            return {}
        return {stages: answers_at_once(self.job, stages) for stages in set(self.pipelines)}

    @property
    def shortfall(self) -> int:
        """Of the GPU that is shortest of memory, or of the host."""
        return max(self.offloaded_bytes - self.job.offload_limit, *(rank.shortfall for rank in self.ranks))

    @functools.cached_property
    def offloaded_bytes(self) -> int:
        """Of host memory, on the node that takes the most."""
        return max(offloaded_bytes(self.job, node) for node in self.nodes)

    @property
    def nodes(self) -> list[tuple[RankPlan, ...]]:
        size = self.job.node_size
        return [self.ranks[first : first + size] for first in range(0, len(self.ranks), size)]

    @property
    def fetches_weights(self) -> bool:
        return self.layout.shards > 1 or any(self.layout.streamed)

    @property
    def uses_host(self) -> bool:
        """For more than the layers' inputs."""
        return any(rank.placement.streamed or rank.placement.state_on_host for rank in self.ranks)

    @property
    def groups(self) -> Groups:
        return self.job.groups(len(self.layout.stages), self.layout.shards, self.layout.context)


def best_plan(job: Job) -> Plan:
    """If nothing fits, the plan that comes closest. A sweep gets as many runs at once as do not slow its steps."""
    alone = _best_layout(replace(job, at_once=1))
    runs = len(job.sweep)
    if runs < 2 or alone.shortfall:
        return alone
    # Those that divide the runs into groups of about equal size.
    counts = {math.ceil(runs / groups) for groups in range(math.ceil(runs / _MOST_AT_ONCE), runs)}
    plans = [_best_layout(replace(job, at_once=count)) for count in sorted(counts, reverse=True)]
    return _choose([*(plan for plan in plans if not _loses_graphs(plan, alone)), alone], _BUDGET_GAIN)


def _loses_graphs(plan: Plan, alone: Plan) -> bool:
    """The estimated time does not show what CUDA graphs gain."""
    pairs = zip(plan.ranks, alone.ranks, strict=True)
    return plan.layout.name == alone.layout.name and any(rank.graph_tokens < own.graph_tokens for rank, own in pairs)


def _best_layout(job: Job) -> Plan:
    meshes = _meshes(job)
    plans = [_best_of(job, mesh, may_use_host=False) for mesh in meshes]
    if not all(plan.shortfall for plan in plans):
        # Planning takes time, and only where each rank holds all weights could the host make a run much faster.
        meshes = [mesh for mesh in meshes if mesh.stages == mesh.shards == mesh.context == 1]
    plans += [_best_of(job, mesh, may_use_host=True) for mesh in meshes]
    plan = replace(_choose(plans, _MODE_GAIN), job=job).with_cache()
    graphed = {rank: _with_graphs_beside_cache(job, rank) for rank in set(plan.ranks)}
    return replace(plan, ranks=tuple(graphed[rank] for rank in plan.ranks))


def fits(job: Job) -> bool:
    return leanest_that_fits(job) is not None


def leanest_that_fits(job: Job) -> Plan | None:
    leanest = (_lay_out(job, mesh, budgets_for(job, mesh.shards, mesh.context)[0], True) for mesh in _meshes(job))
    return next((plan for plan in leanest if not plan.shortfall), None)


def budgets_for(job: Job, shards: int, context: int) -> list[int]:
    if not isinstance(job.settings.micro_batch_tokens, str):
        return [job.settings.micro_batch_tokens]
    # The longest row has to fit anyway. But an outlier that has a policy of its own need not set the others' size.
    smallest = job.workload.usual_longest if job.recomputes_by_micro_batch else job.workload.longest[0]
    budgets: tuple[int, ...] = _EXPERTS_BUDGETS if any(job.spec.stacks) else _BUDGETS
    if shards > 1:
        budgets = _SHARDED_BUDGETS
    return sorted({max(context * budget, smallest) for budget in budgets})


def step_seconds(job: Job, replica: Sequence[RankPlan], rows: float) -> float:
    """For one replica's ranks and its share of the rows."""
    budget = replica[0].budget
    if replica[0].placement.context > 1:
        return max(replica_seconds(job, [rank.placement], [rank.usual], rows, budget) for rank in set(replica))
    return replica_seconds(job, [rank.placement for rank in replica], [rank.usual for rank in replica], rows, budget)


def by_replica(ranks: tuple[RankPlan, ...]) -> list[tuple[RankPlan, ...]]:
    """The ranks that run the same rows: a pipeline's stages, or those that share each row."""
    size = ranks[0].placement.stages * ranks[0].placement.context
    return [ranks[first : first + size] for first in range(0, len(ranks), size)]


def _meshes(job: Job) -> list[Mesh]:
    meshes = allowed_meshes(job.settings, job.spec, len(job.gpus), job.node_size)
    if job.settings.context_parallel != "auto":
        return meshes
    # The sampler gives each prompt to one rank.
    most = max(job.workload.longest[0] // _FEWEST_SHARED_TOKENS, 1) if job.trains else 1
    return [mesh for mesh in meshes if mesh.context <= most]


def _with_graphs_beside_cache(job: Job, rank: RankPlan) -> RankPlan:
    """Training's CUDA graphs keep their memory while the sampler runs, so they get none that its cache can use."""
    graphed = with_graphs(job, rank)
    graphed = replace(graphed, memory=graphed.memory._replace(sampling=rank.memory.sampling))
    return rank if graphed.shortfall else graphed


def _best_of(job: Job, mesh: Mesh, may_use_host: bool) -> Plan:
    """Another split of the layers, or more of them on the host, may make room for more answers at once."""
    plans = [_with_best_budget(job, mesh, may_use_host)]
    if not job.sampling or (mesh.stages == 1 and not may_use_host):
        return plans[0]
    replicas = len(job.gpus) // mesh.stages
    answers = job.sampling.answers_for(replicas)
    most = min(answers, most_rows(job.gpus[0], job.sampling, replicas))
    rows = 0
    while not plans[-1].shortfall and (rows := max(rows, plans[-1].answers_at_once)) < most:
        # In half as many rounds.
        rounds = math.ceil(answers / rows)
        rows = min(math.ceil(answers / math.ceil(rounds / 2)), most)
        plans.append(_with_best_budget(replace(job, fewest_at_once=rows), mesh, may_use_host))
    return _choose(plans, _BUDGET_GAIN)


def _with_best_budget(job: Job, mesh: Mesh, may_use_host: bool) -> Plan:
    budgets = budgets_for(job, mesh.shards, mesh.context)
    return _choose([_with_best_group(job, mesh, budget, may_use_host) for budget in budgets], _BUDGET_GAIN)


def _with_best_group(job: Job, mesh: Mesh, budget: int, may_use_host: bool) -> Plan:
    """Where weights have to be fetched, more micro-batches for each fetch trade memory for time on the links."""
    best = _lay_out(job, mesh, budget, may_use_host)
    if best.shortfall or not best.fetches_weights or job.spec.pads_rows:
        return best
    rows = math.ceil(job.workload.batch_size * best.ranks[0].placement.share_of_rows)
    most = micro_batches(job, rows, budget, mesh.stages)[0] / mesh.stages
    if job.at_once > 1:
        most *= 2 * job.at_once  # a step that is a little larger than usual takes one more
    for group in _GROUPS:
        if group >= 2 * most or (plan := _lay_out(job, mesh, budget, may_use_host, group)).shortfall:
            break
        gain = _HOST_MEMORY_GAIN if plan.offloaded_bytes > best.offloaded_bytes else 1
        if gain * _handicapped_seconds(plan) < _handicapped_seconds(best):
            best = plan
    return best


def _handicapped_seconds(plan: Plan) -> float:
    reasons = [plan.uses_host, plan.layout.context > 1]
    return plan.seconds * _LINK_GAIN ** reasons.count(True)


def _choose(plans: Sequence[Plan], gain: float) -> Plan:
    """The first that is about as fast as the fastest."""
    closest = min(plan.shortfall for plan in plans)
    plans = [plan for plan in plans if plan.shortfall == closest]
    fastest = min(map(_handicapped_seconds, plans))
    return next(plan for plan in plans if _handicapped_seconds(plan) <= gain * fastest)


def _lay_out(job: Job, mesh: Mesh, budget: int, may_use_host: bool, group: int = 1) -> Plan:
    mode, stages, shards, context = mesh
    rank_count = len(job.gpus)
    replicas = rank_count // stages
    batch_size = job.workload.batch_size
    _, usual_tokens = micro_batches(job, math.ceil(batch_size * context / replicas), group * budget, stages)
    groups = job.groups(stages, shards, context)
    gpus = [job.gpu_in(mode, groups, rank) for rank in range(rank_count)]
    gpus_by_stage = [set(gpus[stage::stages]) for stage in range(stages)]

    @functools.cache
    def plan_for(gpu: GpuProfile, stage: int, layers: range) -> RankPlan:
        placement = RankPlacement(gpu, mode, layers, stage, stages, replicas, shards, context, group)
        if may_use_host:
            return fit_with_host(job, placement, budget)
        return fit(job, with_requested_streaming(job, placement), budget)

    @functools.cache
    def burden(stage: int, layers: range) -> Burden:
        plans = [plan_for(gpu, stage, layers) for gpu in gpus_by_stage[stage]]
        return max(
            Burden(plan.shortfall, rank_seconds(job, plan.placement, plan.usual, usual_tokens, budget))
            for plan in plans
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
    streamed = tuple(rank.placement.streamed for rank in ranks)
    layout = ParallelLayout(mode, split, speeds, shards, context, streamed)
    return Plan(job, layout, ranks, max(map(seconds, by_replica(ranks), rows)))
