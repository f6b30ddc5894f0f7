"""How many rows the sampler runs at once: as many as the memory that the plan leaves can hold a cache for."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import torch

from engine.errors import InputError
from engine.hardware.profile import GIB
from engine.layers.cache.storage import CacheShape
from engine.layers.cost import BatchShape
from engine.planner.job import Job
from engine.planner.memory import MemoryModel
from engine.planner.rank_plan import RankPlan
from engine.sampling.prompts import place_of
from engine.sampling.requests import Request

# Beyond these, the matmuls gain nothing.
MOST_ROWS = 256
_MOST_ROWS_ON_CPU = 64
MOST_PREFILL_TOKENS = 8192
# For gaps between the tensors, as a share of their size.
_SLACK = 0.03


class Sizes(NamedTuple):
    cache: CacheShape
    prefill_tokens: int  # the most of one pass


def planned_room(plan: RankPlan) -> int:
    """Activations and the cache take turns in it."""
    return plan.placement.gpu.memory - plan.memory.beside_activations


def room_now(plan: RankPlan, device: torch.device) -> int:
    """The user's program, or another one, may have taken memory since the plan was made."""
    if device.type != "cuda":
        return planned_room(plan)
    unused = (
        torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    )
    return min(planned_room(plan), unused - plan.graph_bytes - plan.memory.slack)


def choose_sizes(job: Job, stages: Sequence[RankPlan], rooms: Sequence[int], requests: Sequence[Request]) -> Sizes:
    """For the ranks of one replica, each with the room that it has now. `requests` start with the longest."""
    longest = requests[0].longest
    # transformers' layers may have no cache, and then take whole rows in every pass.
    lengths = [request.longest if job.spec.why_generic else len(request.ids) for request in requests]
    longest_prefill = max(lengths)

    def sizes_for(rows: int, prefill_tokens: int) -> Sizes:
        slots = rows * longest if job.spec.why_generic else _slots_for(requests, rows)
        return Sizes(CacheShape(rows, slots, longest), prefill_tokens)

    def needs(sizes: Sizes) -> list[int]:
        shape = BatchShape(sizes.prefill_tokens, sizes.cache.rows, longest_prefill, longest_prefill)
        return [MemoryModel(job, stage.placement, shape).while_sampling(sizes.cache) for stage in stages]

    def fits(sizes: Sizes, share: float = 1 - _SLACK) -> bool:
        return all(need <= share * room for need, room in zip(needs(sizes), rooms, strict=True))

    for need, stage in zip(needs(sizes_for(1, longest_prefill)), stages, strict=True):
        if need > planned_room(stage):
            raise InputError(_refusal(job, requests[0], need, stage))

    answers = sum(len(request.answers) for request in requests)
    all_prefills = answers * longest if job.spec.why_generic else sum(lengths)
    prefill_tokens = max(min(all_prefills, MOST_PREFILL_TOKENS), longest_prefill)
    # More rows gain more than larger prefills do.
    while prefill_tokens > longest_prefill and not fits(sizes_for(1, prefill_tokens), share=1 / 3):
        prefill_tokens = max(prefill_tokens // 2, longest_prefill)
    rows = min(answers, MOST_ROWS)
    if stages[0].placement.gpu.capability is None:
        rows = min(rows, _MOST_ROWS_ON_CPU)
    if not fits(sizes_for(rows, prefill_tokens)):
        rows = max(bisect_left(range(1, rows), True, key=lambda count: not fits(sizes_for(count, prefill_tokens))), 1)
    sizes = sizes_for(rows, prefill_tokens)
    # A prompt keeps its slots until its last answer has ended. With room for more prompts, no free row waits for that.
    ample = sum(sorted(lengths)[-rows:]) + rows * max(request.new_tokens - 1 for request in requests)
    with_more = sizes._replace(cache=sizes.cache._replace(tokens=max(ample, sizes.cache.tokens)))
    return with_more if rows < answers and fits(with_more) else sizes


def _slots_for(requests: Sequence[Request], rows: int) -> int:
    """Enough for the first requests to fill so many rows, and for any one request alone."""
    total = 0
    left = rows
    for request in requests:
        if left <= 0:
            break
        total += request.slots(min(len(request.answers), left))
        left -= len(request.answers)
    return max(total, *(request.slots(min(len(request.answers), rows)) for request in requests))


def _refusal(job: Job, request: Request, need: int, stage: RankPlan) -> str:
    remedies = ["Lower max_new_tokens", "shorten the prompt"]
    if request.longest > job.definition.max_length:
        remedies.append("load the model with a higher max_length")
    return (
        f"{place_of(request.answers[0].prompt)}: its {len(request.ids):,} tokens and {request.new_tokens:,} new ones "
        f"need {need / GIB:,.2f} GiB for their cache and activations, but {planned_room(stage) / GIB:.2f} are "
        f"left beside the model on {stage.placement.gpu.name}. {', or '.join(remedies)}."
    )
