"""How the ranks divide the model and the rows. The planner chooses a layout, and a mode carries it out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from engine.hardware.profile import GpuProfile

# For each stage. Stages idle for (stages - 1) micro-batches of each step, so more are better, until they get too
# small to fill a GPU.
_WANTED_MICRO_BATCHES = 4
_FEWEST_TOKENS = 512


@dataclass(frozen=True)
class ParallelLayout:
    name: str  # of the mode
    stages: tuple[range, ...]  # each one's layers; outside a pipeline, one stage has them all
    speeds: tuple[float, ...]  # of each run of consecutive ranks that has rows of its own
    shards: int = 1  # ranks that hold one copy of a frozen weight between them
    context: int = 1  # consecutive ranks that share each row
    streamed: tuple[int, ...] = ()  # for each rank, how many layers' weights stay in host memory


@dataclass(frozen=True)
class RankPlacement:
    """One rank's part in a layout."""

    gpu: GpuProfile
    mode: str
    layers: range
    stage: int = 0
    stages: int = 1
    replicas: int = 1
    shards: int = 1
    context: int = 1
    group: int = 1  # micro-batches that go through a layer for one fetch of its weights
    streamed: int = 0  # layers whose weights stay in host memory; with any, so do the embedding and the LM head
    state_on_host: bool = False  # the optimizer's

    @property
    def share_of_rows(self) -> float:
        """If all replicas are equally fast."""
        return self.context / self.replicas

    @property
    def is_first(self) -> bool:
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        return self.stage == self.stages - 1

    @property
    def in_flight(self) -> int:
        """Micro-batches whose activations it holds at once."""
        return self.stages - self.stage


@dataclass(frozen=True)
class Groups:
    """Which ranks talk to each other in a layout. Each group is a communicator, for which NCCL takes GPU memory."""

    ranks: int
    stages: int = 1
    shards: int = 1
    joins_ends: bool = False  # a pipeline's first and last stage both train the rows of a tied embedding
    context: int = 1

    def pipelines(self) -> list[Sequence[int]]:
        return self._consecutive(self.stages)

    def replicas(self) -> list[Sequence[int]]:
        """Those that run the same layers."""
        return [range(stage, self.ranks, self.stages) for stage in range(self.stages)]

    def ends(self) -> list[Sequence[int]]:
        return [sorted({*self.replicas()[0], *self.replicas()[-1]})]

    def sharing(self) -> list[Sequence[int]]:
        """Those that hold one copy of the frozen weights between them."""
        return self._consecutive(self.shards)

    def contexts(self) -> list[Sequence[int]]:
        """Those that share each row."""
        return self._consecutive(self.context)

    def partitions(self) -> list[list[Sequence[int]]]:
        """All that need communicators beside the one of every rank."""
        partitions = [self.pipelines(), self.replicas(), self.sharing()]
        if self.context != self.shards:
            partitions.append(self.contexts())
        if self.joins_ends:
            partitions.append(self.ends())
        return [partition for partition in partitions if 1 < len(partition[0]) < self.ranks]

    def further_communicators(self, rank: int) -> int:
        """Sending to a neighbour in a pipeline counts as one, and so does trading with the ranks that share a row."""
        neighbours = [stage for stage in range(self.stages) if abs(stage - rank % self.stages) == 1]
        return self._memberships[rank] + len(neighbours) + min(self.context - 1, 1)

    @cached_property
    def _memberships(self) -> Counter[int]:
        return Counter(rank for partition in self.partitions() for members in partition for rank in members)

    def _consecutive(self, length: int) -> list[Sequence[int]]:
        return [range(first, first + length) for first in range(0, self.ranks, length)]


def fewest_micro_batches(stages: int, rows: float, tokens: float, has_experts: bool) -> int:
    """For one pipeline's rows. With fewer than it has stages, 1F1B never has them all at work.

    Each micro-batch reads all experts, which can cost more than idle stages do. There only the token budget decides.
    """
    if stages == 1 or has_experts:
        return stages
    worthwhile = int(min(rows, tokens / _FEWEST_TOKENS))
    return max(min(_WANTED_MICRO_BATCHES * stages, worthwhile), stages)


def possible_stages(layers: int, ranks: int) -> list[int]:
    return [count for count in range(1, layers + 1) if ranks % count == 0]
