"""The ranks' GPUs and links as measured here, and a plan that holds once NCCL has taken its memory."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch

from engine.config.schema import ModelSettings
from engine.errors import InputError
from engine.hardware.cuda import check_build, use_expandable_segments
from engine.hardware.host import available_memory
from engine.hardware.profile import GIB, GpuProfile, free_memory
from engine.model.definition import ModelDefinition
from engine.parallel.layout import Groups
from engine.parallel.links import LinkSpeeds, LinkTest
from engine.parallel.ranks import Ranks
from engine.planner.job import Job
from engine.planner.remedies import checked
from engine.planner.search import Plan, best_plan
from engine.planner.workload import Workload

# What a rank's libraries and its reading of the checkpoint still take once the plan is made.
_HOST_MEMORY_TO_COME = GIB
# GPUs of one name whose speeds are this close count as equal, so that noise does not split the work unevenly.
_SAME_SPEED = 0.85


class Machine:
    def __init__(self, ranks: Ranks, given: GpuProfile | None = None) -> None:
        """A `given` profile stands for this rank's GPU, with its data sheet's memory, speed and link."""
        self.ranks = ranks
        self._is_real = given is None
        self._opened: set[Groups] = set()
        on_gpu = ranks.device.type == "cuda"
        for problem in filter(None, ranks.gather(check_build(ranks.device) if on_gpu else None)):
            raise InputError(problem)
        if on_gpu:
            use_expandable_segments(ranks.device)
        own = ranks.on_each(lambda: given or GpuProfile.detect(ranks.device, ranks.node_size))
        self.gpus = _with_like_speeds(ranks.gather(own))

    def job(self, settings: ModelSettings, definition: ModelDefinition, workload: Workload, optimizer: str) -> Job:
        ranks = self.ranks
        spare = min(ranks.gather(available_memory() - ranks.node_size * _HOST_MEMORY_TO_COME))
        links = None
        if ranks.size > 1:
            # Neighbours' links decide a pipeline's speed, and that of shards within a node.
            is_flat = settings.parallel != "pipeline" and ranks.node_size == ranks.size
            with_neighbours = settings.parallel == "auto" or not is_flat
            links = _link_speeds(ranks, tuple(gpu.name for gpu in self.gpus), with_neighbours)
            self._opened |= {Groups(ranks.size), Groups(ranks.size, shards=ranks.size)}
        job = Job(settings, definition, workload, tuple(self.gpus), ranks.node_size, optimizer, spare)
        return replace(job, links=links) if self._is_real else job

    def plan(self, job: Job) -> Plan:
        """A layout is chosen with a reserve for its communicators. Once they are open, the free memory tells."""
        ranks = self.ranks
        while True:
            plan = best_plan(self._as_it_is_now(job))
            if plan.groups in self._opened or ranks.size == 1:
                return checked(plan)
            LinkTest(ranks, [gpu.name for gpu in self.gpus]).open(plan.groups)
            self._opened.add(plan.groups)

    def _as_it_is_now(self, job: Job) -> Job:
        ranks = self.ranks
        if not self._is_real or ranks.device.type != "cuda":
            return replace(job, found=tuple(self.gpus))
        torch.cuda.empty_cache()
        ranks.wait()
        free = ranks.gather(free_memory(ranks.device))
        self.gpus = [replace(gpu, memory=memory) for gpu, memory in zip(self.gpus, free, strict=True)]
        return replace(job, found=tuple(self.gpus), opened=frozenset(self._opened))


@functools.cache
def _link_speeds(ranks: Ranks, gpu_names: tuple[str, ...], with_neighbours: bool) -> LinkSpeeds:
    """Once in a process, and never kept beyond it: networks change."""
    return LinkTest(ranks, gpu_names).measure(with_neighbours)


def _with_like_speeds(gpus: Sequence[GpuProfile]) -> list[GpuProfile]:
    alike = []
    for gpu in gpus:
        fastest = max(other.speed for other in gpus if other.name == gpu.name)
        alike.append(replace(gpu, speed=fastest) if gpu.speed.flops >= _SAME_SPEED * fastest.flops else gpu)
    return alike
