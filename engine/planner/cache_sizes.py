"""How many answers a replica samples at once: as many as its memory can hold a cache for.

The planner and the sampler choose alike, so a call that is given the planned memory runs as it was planned.
"""

import functools
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from engine.parallel.layout import RankPlacement
from engine.planner import sampling
from engine.planner.job import Job
from engine.planner.memory import sampling_bytes
from engine.planner.rank_plan import RankPlan
from engine.planner.sampling import Demand, Sizes, most_rows


def choose_sizes(job: Job, stages: Sequence[RankPlacement], rooms: Sequence[float], demands: Sequence[Demand]) -> Sizes:
    """For the ranks of one replica, each with its room. `demands` start with the longest. There is always one row."""
    is_generic = bool(job.spec.why_generic)

    def sizes_for(rows: int, prefill_tokens: int) -> Sizes:
        return Sizes.of(demands, rows, is_generic, prefill_tokens)

    @functools.cache
    def fits(sizes: Sizes, share: float = 1) -> bool:
        return all(sampling_bytes(job, stage, sizes) <= share * room for stage, room in zip(stages, rooms, strict=True))

    answers = sum(demand.answers for demand in demands)
    rows = min(answers, most_rows(stages[0].gpu, job.sampling, stages[0].replicas))
    prompts = sorted(demand.prompt for demand in demands)
    prefill_tokens = min(answers * demands[0].longest if is_generic else sum(prompts), sampling.MOST_PREFILL_TOKENS)
    if not fits(sizes_for(rows, prefill_tokens)):
        # More rows gain more than larger prefills do.
        while prefill_tokens > prompts[-1] and not fits(sizes_for(1, prefill_tokens), share=1 / 3):
            prefill_tokens //= 2
        too_many = bisect_left(range(1, rows + 1), True, key=lambda count: not fits(sizes_for(count, prefill_tokens)))
        rows = max(too_many, 1)
    sizes = sizes_for(rows, prefill_tokens)
    # A prompt keeps its slots until its last answer has ended. With room for more prompts, no free row waits for that.
    ample = sum(prompts[-rows:]) + rows * max(demand.new_tokens - 1 for demand in demands)
    with_more = sizes._replace(cache=sizes.cache._replace(tokens=max(ample, sizes.cache.tokens)))
    return with_more if rows < answers and fits(with_more) else sizes


def answers_at_once(job: Job, stages: Sequence[RankPlan]) -> int:
    """Of one replica in a usual step, if its cache may have all the memory that training leaves."""
    assert job.sampling
    sizes = _sizes_in_all_room(job, stages, all_longest=False)
    if not job.spec.why_generic:
        return sizes.cache.rows
    rows = min(sizes.cache.rows, sizes.prefill.tokens // sizes.cache.longest)
    # Only prompts of one length run together.
    return rows if job.sampling.mean_prompt == job.sampling.longest_prompt else min(rows, job.sampling.answers)


def with_cache(job: Job, stages: Sequence[RankPlan]) -> list[RankPlan]:
    """One replica's plans, with the memory that sampling can use: for a step of the longest prompts, if it is there."""
    both = [_sizes_in_all_room(job, stages, all_longest) for all_longest in (False, True)]
    needs = [max(sampling_bytes(job, stage.placement, sizes) for sizes in both) for stage in stages]
    return [
        replace(stage, memory=stage.memory._replace(sampling=need)) for stage, need in zip(stages, needs, strict=True)
    ]


def _sizes_in_all_room(job: Job, stages: Sequence[RankPlan], all_longest: bool) -> Sizes:
    assert job.sampling
    placements = [stage.placement for stage in stages]
    rooms = [stage.memory.room_for_sampling(stage.placement.gpu.memory) for stage in stages]
    return choose_sizes(job, placements, rooms, job.sampling.demands(placements[0].replicas, all_longest))
