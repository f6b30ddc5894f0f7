"""The memory that one call of the sampler may take, and the sizes of its cache and its prefills within that."""

from collections.abc import Sequence

import torch

from engine.errors import InputError
from engine.hardware.profile import GIB
from engine.planner.cache_sizes import choose_sizes
from engine.planner.job import Job
from engine.planner.memory import sampling_bytes
from engine.planner.rank_plan import RankPlan
from engine.planner.sampling import Sizes
from engine.sampling.prompts import place_of
from engine.sampling.requests import Request

# Of free memory. The rest is for gaps between the tensors.
_USABLE = 0.97


def room_beside_model(plan: RankPlan) -> int:
    """Activations and the cache take turns in it."""
    memory = plan.memory
    if memory.sampling:
        return max(memory.sampling, memory.room_for_sampling(plan.placement.gpu.memory))
    return memory.activations + plan.placement.gpu.memory - memory.peak


def planned_room(plan: RankPlan) -> float:
    """If the plan has counted on sampling, the sampler keeps to its peak. Otherwise it may take what is spare too."""
    memory = plan.memory
    if memory.sampling:
        return max(memory.sampling, memory.room_for_sampling(memory.peak))
    return _USABLE * room_beside_model(plan)


def room_now(plan: RankPlan, device: torch.device) -> float:
    """The user's program, or another one, may have taken memory since the plan was made."""
    if device.type != "cuda":
        return planned_room(plan)
    unused = (
        torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    )
    return min(planned_room(plan), _USABLE * (unused - plan.graph_bytes - plan.memory.slack))


def checked_sizes(job: Job, stages: Sequence[RankPlan], rooms: Sequence[float], requests: Sequence[Request]) -> Sizes:
    """For the ranks of one replica, each with the room that it has now. `requests` start with the longest."""
    demands = [request.demand for request in requests]
    one_row = Sizes.of(demands, 1, bool(job.spec.why_generic))
    for stage in stages:
        need = sampling_bytes(job, stage.placement, one_row)
        if need > room_beside_model(stage):
            raise InputError(_refusal(job, requests[0], need, stage))
    return choose_sizes(job, [stage.placement for stage in stages], rooms, demands)


def _refusal(job: Job, request: Request, need: int, stage: RankPlan) -> str:
    remedies = ["Lower max_new_tokens", "shorten the prompt"]
    if request.demand.longest > job.definition.max_length:
        remedies.append("load the model with a higher max_length")
    return (
        f"{place_of(request.answers[0].prompt)}: its {len(request.ids):,} tokens and {request.new_tokens:,} new ones "
        f"need {need / GIB:,.2f} GiB for their cache and activations, but {room_beside_model(stage) / GIB:.2f} are "
        f"left beside the model on {stage.placement.gpu.name}. {', or '.join(remedies)}."
    )
