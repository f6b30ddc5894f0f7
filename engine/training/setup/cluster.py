"""The ranks' GPUs and links, and planning for them so that the plan still holds once NCCL has taken its memory."""

import functools
import gc
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from engine.config.schema import ModelSettings
from engine.errors import InputError
from engine.hardware.cuda import check_build, use_expandable_segments
from engine.hardware.host import available_memory
from engine.hardware.profile import GIB, GpuProfile, free_memory
from engine.model.definition import ModelDefinition
from engine.parallel.layout import Groups
from engine.parallel.links import LinkSpeeds, LinkTest
from engine.parallel.modes.registry import uses_neighbour_links
from engine.parallel.ranks import Ranks
from engine.planner.job import Job
from engine.planner.remedies import checked
from engine.planner.search import Plan, best_plan
from engine.planner.workload import Workload

# The host memory that a rank still takes after planning, for its libraries and for reading the weights.
_HOST_MEMORY_TO_COME = GIB
# GPUs of one name whose speeds are this close count as equal, so that noise does not split the work unevenly.
_SAME_SPEED_RATIO = 0.85


@dataclass(frozen=True)
class Cluster:
    """It is the same on every rank, and every rank makes the same calls."""

    ranks: Ranks
    gpus: tuple[GpuProfile, ...]  # one for each rank
    is_measured: bool  # if not, memory and link speeds come from the GPUs' data sheets
    # The layouts whose communicators are open. They stay open, so copies of a cluster share this set.
    _opened: set[Groups] = field(default_factory=set)

    @classmethod
    def detect(cls, ranks: Ranks, assumed_gpu: GpuProfile | None = None) -> "Cluster":
        """Tests and benchmarks pass `assumed_gpu`, to make this rank take the code paths of another GPU."""
        # A dropped model must not count against the next one's memory. The first pass may only destroy ZeRO's engines.
        gc.collect()
        gc.collect()
        on_gpu = ranks.device.type == "cuda"
        for problem in ranks.gather(check_build(ranks.device) if on_gpu else None):
            if problem:
                raise InputError(problem)
        if on_gpu:
            use_expandable_segments(ranks.device)
        own_gpu = ranks.on_each(lambda: assumed_gpu or GpuProfile.detect(ranks.device, ranks.node_size))
        return cls(ranks, _with_equal_speeds(ranks.gather(own_gpu)), is_measured=assumed_gpu is None)

    def job(self, settings: ModelSettings, definition: ModelDefinition, workload: Workload, optimizer: str) -> Job:
        """The planner's input, with the host's spare memory and the links' speeds as they are measured now."""
        ranks = self.ranks
        spare_host_memory = min(ranks.gather(available_memory() - ranks.node_size * _HOST_MEMORY_TO_COME))
        job = Job(settings, definition, workload, self.gpus, ranks.node_size, optimizer, spare_host_memory)
        if ranks.size == 1:
            return job
        with_neighbours = uses_neighbour_links(settings, ranks.size, ranks.node_size)
        links = _link_speeds(ranks, self._gpu_names, with_neighbours)
        self._opened.update([Groups(ranks.size), Groups(ranks.size, shards=ranks.size)])
        return replace(job, links=links) if self.is_measured else job

    def plan(self, job: Job) -> Plan:
        """What a layout's communicators take is only known once they are open. So it opens them, and plans again."""
        while True:
            plan = best_plan(self._with_current_memory(job))
            if self.ranks.size == 1 or plan.groups in self._opened:
                return checked(plan)
            LinkTest(self.ranks, self._gpu_names).open(plan.groups)
            self._opened.add(plan.groups)

    @property
    def _gpu_names(self) -> tuple[str, ...]:
        return tuple(gpu.name for gpu in self.gpus)

    def _with_current_memory(self, job: Job) -> Job:
        ranks = self.ranks
        if not self.is_measured or ranks.device.type != "cuda":
            return replace(job, found=self.gpus)
        torch.cuda.empty_cache()
        ranks.wait()
        free = ranks.gather(free_memory(ranks.device))
        gpus = tuple(replace(gpu, memory=memory) for gpu, memory in zip(self.gpus, free, strict=True))
        return replace(job, found=gpus, opened=frozenset(self._opened))


@functools.cache
def _link_speeds(ranks: Ranks, gpu_names: tuple[str, ...], with_neighbours: bool) -> LinkSpeeds:
    """They are measured once in a process, and never stored on the disk, because networks change."""
    return LinkTest(ranks, gpu_names).measure(with_neighbours)


def _with_equal_speeds(gpus: Sequence[GpuProfile]) -> tuple[GpuProfile, ...]:
    result = []
    for gpu in gpus:
        fastest = max(other.speed for other in gpus if other.name == gpu.name)
        is_close = gpu.speed.flops >= _SAME_SPEED_RATIO * fastest.flops
        # Like GPUs may sit in unlike slots.
        host_link = max(other.speed.host_link for other in gpus if other.name == gpu.name)
        if gpu.speed.host_link < _SAME_SPEED_RATIO * host_link:
            host_link = gpu.speed.host_link
        result.append(replace(gpu, speed=(fastest if is_close else gpu.speed)._replace(host_link=host_link)))
    return tuple(result)
