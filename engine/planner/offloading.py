"""What a rank keeps in host memory beside the layers' inputs: frozen weights, and last of all the optimizer's state."""

import functools
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from engine.parallel.layout import RankPlacement
from engine.parallel.modes.registry import MODES
from engine.planner.job import Job
from engine.planner.memory import host_room
from engine.planner.rank_plan import RankPlan, fit


def with_requested_streaming(job: Job, placement: RankPlacement) -> RankPlacement:
    """With the weights on the host that `offload_weights` asks for, and nothing else."""
    setting = job.settings.offload_weights
    layers = len(placement.layers)
    if isinstance(setting, int):
        return replace(placement, streamed=min(setting, layers))
    return replace(placement, streamed=layers if setting == "all" else 0)


def fit_with_host(job: Job, placement: RankPlacement, budget: int) -> RankPlan:
    """With as little on the host as fits, after recomputing all that may be. If nothing fits, the closest."""
    placement = with_requested_streaming(job, placement)
    if placement.gpu.capability is None:
        return fit(job, placement, budget)  # a CPU rank's host memory is the memory that it is short of
    plan = _with_fewest_streamed(job, placement, budget)
    without_state = replace(placement, state_on_host=True)
    if plan.shortfall and host_room(job, without_state) >= 0:
        return min(plan, _with_fewest_streamed(job, without_state, budget), key=lambda each: each.shortfall)
    return plan


def offloaded_bytes(job: Job, node: Sequence[RankPlan]) -> int:
    """The host memory that one node's ranks offload to."""
    return streamed_bytes(job, node) + sum(rank.memory.pinned + rank.memory.host_state for rank in node)


def streamed_bytes(job: Job, node: Sequence[RankPlan]) -> int:
    """Ranks that stream the same unit share it."""
    units = {name: size for rank in node for name, size in job.streamed_units(rank.placement).items()}
    return sum(units.values())


def _with_fewest_streamed(job: Job, placement: RankPlacement, budget: int) -> RankPlan:
    if job.settings.offload_weights != "auto" or not MODES[placement.mode].allows_streaming:
        return fit(job, placement, budget)

    @functools.cache
    def plan_with(count: int) -> RankPlan:
        return fit(job, replace(placement, streamed=count), budget)

    if not plan_with(0).shortfall:
        return plan_with(0)
    counts = range(1, len(placement.layers) + 1)
    most = bisect_left(counts, True, key=lambda count: host_room(job, replace(placement, streamed=count)) < 0)
    if plan_with(most).shortfall:
        return min(plan_with(0), plan_with(most), key=lambda plan: plan.shortfall)
    return plan_with(bisect_left(range(most), True, key=lambda count: not plan_with(count).shortfall))
