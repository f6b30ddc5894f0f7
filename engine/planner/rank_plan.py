"""One rank's plan: how much its layers recompute, for its largest micro-batch and for each that really comes."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from engine.layers.batch import Policy
from engine.layers.cost import BatchShape
from engine.model.fused.graphs import graph_bytes
from engine.model.fused.padding import MOST_ROWS, padded_count, padded_repeats, padded_rows
from engine.parallel.layout import RankPlacement
from engine.parallel.modes.registry import MODES
from engine.planner.job import Job
from engine.planner.memory import Memory, MemoryModel, Recompute
from engine.planner.step_time import python_bound_tokens
from engine.planner.workload import Workload

_FEWEST_GRAPH_TOKENS = 128

Fits = Callable[[Recompute], bool]


@dataclass(frozen=True)
class RankPlan:
    placement: RankPlacement
    budget: int  # the most tokens of a micro-batch, unless it is one longer row
    largest: Recompute  # for the largest micro-batch
    usual: Recompute  # for a full one without outliers
    memory: Memory
    by_micro_batch: bool  # smaller micro-batches recompute less than the largest
    graph_tokens: int = 0  # micro-batches up to this size are replayed from CUDA graphs
    graph_bytes: int = 0  # part of `memory.buffers`

    @property
    def shortfall(self) -> int:
        return max(self.memory.peak - self.placement.gpu.memory, 0)

    @property
    def peak_without_graphs(self) -> int:
        return self.memory.peak - self.graph_bytes


def fit(job: Job, placement: RankPlacement, budget: int) -> RankPlan:
    """The least recomputation that fits the GPU. If none does, the most that the settings allow."""
    room = placement.gpu.memory
    model = _model_of_worst(job, job.workload, placement, budget)
    largest = _least_recompute(model, lambda recompute: model.estimate(recompute).peak <= room)
    by_micro_batch = job.recomputes_by_micro_batch and largest.kept < len(placement.layers)
    plan = RankPlan(placement, budget, largest, largest, model.estimate(largest), by_micro_batch)
    usual_rows = job.workload.without_outliers(budget)
    if not by_micro_batch or usual_rows is job.workload or plan.shortfall:
        return plan

    # The outliers leave memory over, since they can keep only whole layers. Usual micro-batches may have it.
    usual_model = _model_of_worst(job, usual_rows, placement, budget)
    usual = _recompute_within(job, plan, usual_model, room)
    memory = usual_model.estimate(usual)._replace(host=plan.memory.host, pinned=plan.memory.pinned)
    return replace(plan, usual=usual, memory=max(plan.memory, memory, key=lambda each: each.peak))


def policies_for(job: Job, plan: RankPlan, shape: BatchShape, sharing: Iterable[RankPlan] = ()) -> list[Policy]:
    """The least recomputation for one micro-batch that stays within the planned peak.

    `sharing` are the plans of the ranks that share its rows. They recompute the same layers, as those trade tokens.
    """
    recompute = _recompute_for(job, plan, shape)
    kept = min((_recompute_for(job, other, shape).kept for other in set(sharing)), default=recompute.kept)
    return recompute._replace(kept=kept).policies(len(plan.placement.layers))


def has_room(job: Job, plan: RankPlan, shape: BatchShape) -> bool:
    """Whether a micro-batch stays within the planned peak. One that shares prefixes may not, even within the budget."""
    worst = worst_shape(job, job.workload, plan.placement, plan.budget)
    if shape.group_tokens > worst.group_tokens:
        return False  # the buffers between stages and on the host are made for those
    return _fits_within(job, plan, MemoryModel(job, plan.placement, shape), plan.peak_without_graphs)(plan.largest)


def fits_graphs(job: Job, plan: RankPlan, shape: BatchShape) -> bool:
    """Whether a padded micro-batch can be recorded in the graphs' pool. Its indices and angles lie outside of that."""
    outside = job.cost_on(plan.placement.gpu).of_pass(shape).batch
    return _graph_bytes(job, plan, shape) - outside <= plan.graph_bytes


def rows_for_memory_check(job: Job, plan: RankPlan) -> list[tuple[list[int], list[int]]]:
    """The micro-batches that take the rank to its planned peak: their rows' lengths, and any tokens that they share."""
    workloads = [job.workload]
    if plan.usual != plan.largest:
        workloads.append(job.workload.without_outliers(plan.budget))
    budget = plan.placement.group * plan.budget
    checks: list[tuple[list[int], list[int]]] = [
        (each.worst_rows(budget, job.spec.pads_rows), []) for each in workloads
    ]
    lengths, shared = workloads[-1].worst_sharing(plan.budget)
    return [*checks, (lengths, shared)] if any(shared) and job.definition.shares_prefixes else checks


def with_graphs(job: Job, plan: RankPlan) -> RankPlan:
    """CUDA graphs keep activations of their own. They get only memory that usual micro-batches do not need."""
    placement = plan.placement
    context = job.cost_on(placement.gpu).context
    if not job.trains:
        return plan
    if not MODES[placement.mode].allows_cuda_graphs or not job.spec.fits_cuda_graph(context) or plan.usual.offloaded:
        return plan
    if job.definition.balancing_coefficient or placement.streamed or placement.group > 1 or placement.context > 1:
        return plan
    usual_tokens = worst_shape(job, job.workload.without_outliers(plan.budget), placement, plan.budget).tokens
    tokens = padded_count(min(python_bound_tokens(job, placement.gpu), usual_tokens))
    while True:
        size = _graph_bytes(job, plan, _largest_in_graph(job, tokens))
        beside = fit(job, with_room(placement, placement.gpu.memory - size), plan.budget)
        if not beside.shortfall and beside.usual == plan.usual:
            memory = beside.memory._replace(buffers=beside.memory.buffers + size)
            return replace(beside, placement=placement, memory=memory, graph_tokens=tokens, graph_bytes=size)
        if tokens == _FEWEST_GRAPH_TOKENS:
            return plan
        tokens = padded_count(tokens // 2)


def worst_shape(job: Job, workload: Workload, placement: RankPlacement, budget: int) -> BatchShape:
    """This rank's part of a micro-batch, and of its group, that no real one exceeds."""
    shape = workload.worst_shape(budget, job.spec.pads_rows)
    if job.definition.shares_prefixes:
        shape = workload.with_sharing(shape, budget)
    if placement.group > 1:
        tokens = sum(workload.worst(placement.group * budget))
        if shape.repeated:  # a budget holds more rows then, which fill it better
            tokens = max(tokens, min(placement.group * shape.tokens, sum(workload.longest)))
        of_all_adapters = min(job.at_once * tokens, placement.group * budget)
        shape = shape.in_group_of(max(tokens, of_all_adapters))
    return shape.split_over(placement.context)


def with_room(placement: RankPlacement, room: int) -> RankPlacement:
    return replace(placement, gpu=replace(placement.gpu, memory=room))


def _graph_bytes(job: Job, plan: RankPlan, shape: BatchShape) -> int:
    model = MemoryModel(job, plan.placement, shape)
    recompute = Recompute(len(plan.placement.layers)) if plan.by_micro_batch else plan.largest
    return graph_bytes(model.peak_of_one_pass(recompute), model.passes.hidden, job.at_once)


def _largest_in_graph(job: Job, tokens: int) -> BatchShape:
    shape = Workload.assumed(tokens, MOST_ROWS).worst_shape(tokens, job.spec.pads_rows)
    if job.definition.shares_prefixes:
        shape = job.workload.with_sharing(shape, tokens)
        shape = shape._replace(repeated=padded_repeats(shape.repeated))
    known_rows = job.workload.known_rows_within(tokens)
    if not known_rows:
        return shape
    return shape._replace(rows=max(shape.rows, min(padded_rows(known_rows), MOST_ROWS)))


def _model_of_worst(job: Job, workload: Workload, placement: RankPlacement, budget: int) -> MemoryModel:
    return MemoryModel(job, placement, worst_shape(job, workload, placement, budget))


def _recompute_for(job: Job, plan: RankPlan, shape: BatchShape) -> Recompute:
    if not plan.by_micro_batch:
        return plan.largest
    worst = worst_shape(job, job.workload, plan.placement, plan.budget)
    if shape.tokens >= worst.tokens and shape.group_tokens >= worst.group_tokens:
        return plan.largest
    return _recompute_within(job, plan, MemoryModel(job, plan.placement, shape), plan.peak_without_graphs)


def _recompute_within(job: Job, plan: RankPlan, model: MemoryModel, room: int) -> Recompute:
    """For a micro-batch other than the largest. It never recomputes or offloads more than that does."""
    recompute = _least_recompute(model, _fits_within(job, plan, model, room))
    return Recompute(max(recompute.kept, plan.largest.kept), min(recompute.offloaded, plan.largest.offloaded))


def _fits_within(job: Job, plan: RankPlan, model: MemoryModel, room: int) -> Fits:
    if plan.placement.stages == 1:
        return lambda each: model.estimate(each).peak <= room
    # Micro-batches of any sizes are in flight together, so each has to stay within the largest one's share.
    largest = _model_of_worst(job, job.workload, plan.placement, plan.budget)
    most_held = largest.held(plan.largest)
    highest_peak = largest.peak_of_one_pass(plan.largest)
    return lambda each: model.held(each) <= most_held and model.peak_of_one_pass(each) <= highest_peak


def _least_recompute(model: MemoryModel, fits: Fits) -> Recompute:
    """Keep as many layers as fit. Offload only when recomputing all that may be recomputed is not enough."""
    setting = model.job.settings.recompute
    layers = len(model.layers)
    if not model.job.trains:
        return Recompute(layers)
    if setting == "auto":
        kept = _first(range(1, layers + 1), lambda count: not fits(Recompute(count)))
    elif isinstance(setting, int):
        kept = max(layers - setting, 0)
    else:
        kept = layers if setting == "none" else 0
    most = max(min(model.most_offloaded, layers - kept - 1), 0)
    if setting == "offload":
        return Recompute(kept, most)
    if model.placement.gpu.capability is None:
        return Recompute(kept)  # a CPU rank's host memory is the memory that it is short of
    return Recompute(kept, _first(range(most), lambda count: fits(Recompute(kept, count))))


def _first(counts: range, holds: Callable[[int], bool]) -> int:
    """The index of the count from which on it holds. Most often that is at an end, so the ends are tried first."""
    if not counts or not holds(counts[-1]):
        return len(counts)
    if holds(counts[0]):
        return 0
    return bisect_left(counts, True, lo=1, hi=len(counts) - 1, key=holds)
