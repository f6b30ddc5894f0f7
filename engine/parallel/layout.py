"""How the ranks divide the model and the rows. The planner chooses one, and a mode carries it out."""

from collections.abc import Sequence
from dataclasses import dataclass

# For each stage. Stages idle for (stages - 1) micro-batches of each wave, so more are better, until they get too
# small to fill a GPU.
_WANTED_MICRO_BATCHES = 4
_FEWEST_TOKENS = 512


@dataclass(frozen=True)
class ParallelLayout:
    name: str  # of the mode
    stages: tuple[range, ...]  # each one's layers; outside a pipeline, one stage has them all
    speeds: tuple[float, ...]  # of each replica, which is a run of consecutive ranks, one for each stage
    shards: int = 1  # ranks that hold one copy of a frozen weight between them
    wave: int = 1  # the most micro-batches that a pipeline has buffers for


@dataclass(frozen=True)
class Groups:
    """Which ranks talk to each other in a layout. Each group is a communicator, for which NCCL takes GPU memory."""

    ranks: int
    stages: int = 1
    shards: int = 1
    joins_ends: bool = False  # a pipeline's first and last stage both train the rows of a tied embedding

    def pipelines(self) -> list[Sequence[int]]:
        return self._runs(self.stages)

    def replicas(self) -> list[Sequence[int]]:
        """Those that run the same layers."""
        return [range(stage, self.ranks, self.stages) for stage in range(self.stages)]

    def ends(self) -> list[Sequence[int]]:
        return [sorted({*self.replicas()[0], *self.replicas()[-1]})]

    def sharing(self) -> list[Sequence[int]]:
        """Those that hold one copy of the frozen weights between them."""
        return self._runs(self.shards)

    def partitions(self) -> list[list[Sequence[int]]]:
        """All that need communicators beside the one of every rank."""
        every = [self.pipelines(), self.replicas(), self.sharing(), *([self.ends()] if self.joins_ends else [])]
        return [partition for partition in every if 1 < len(partition[0]) < self.ranks]

    def further_communicators(self, rank: int) -> int:
        """Sending to a neighbour in a pipeline counts as one."""
        groups = sum(rank in members for partition in self.partitions() for members in partition)
        neighbours = [stage for stage in range(self.stages) if abs(stage - rank % self.stages) == 1]
        return groups + len(neighbours)

    def _runs(self, length: int) -> list[Sequence[int]]:
        return [range(first, first + length) for first in range(0, self.ranks, length)]


def fewest_micro_batches(stages: int, rows: float, tokens: float) -> int:
    """For one pipeline's rows. 1F1B needs as many as it has stages; those that no row is left for are fillers."""
    worthwhile = int(min(rows, tokens / _FEWEST_TOKENS))
    return max(min(_WANTED_MICRO_BATCHES * stages, worthwhile), stages) if stages > 1 else 1
