"""How the ranks divide the model and the rows. The planner chooses one, and a mode carries it out."""

from dataclasses import dataclass

# For each stage. Stages idle for (stages - 1) micro-batches of each wave, so more are better, until they get too
# small to fill a card.
_WANTED_MICRO_BATCHES = 4
_FEWEST_TOKENS = 512


@dataclass(frozen=True)
class Arrangement:
    name: str  # of the mode
    stages: tuple[range, ...]  # each one's layers; outside a pipeline, one stage has them all
    speeds: tuple[float, ...]  # of each replica, which is a run of consecutive ranks, one for each stage
    shards: int = 1  # ranks that hold one copy of a frozen weight between them
    wave: int = 1  # the most micro-batches that a pipeline has buffers for


def fewest_micro_batches(stages: int, rows: float, tokens: float) -> int:
    """For one pipeline's rows. 1F1B needs as many as it has stages; those that no row is left for are fillers."""
    worthwhile = int(min(rows, tokens / _FEWEST_TOKENS))
    return max(min(_WANTED_MICRO_BATCHES * stages, worthwhile), stages) if stages > 1 else 1
