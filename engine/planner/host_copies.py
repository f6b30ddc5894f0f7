"""How much the copies between host and GPU hold a pass up. They run beside the layers, and mostly hide behind them."""

from itertools import pairwise
from typing import NamedTuple

from engine.layers.cost import BatchShape
from engine.model.streaming import streamed_layers
from engine.parallel.layout import RankPlacement
from engine.planner.job import Job
from engine.planner.memory import Recompute

_SLOWDOWN_BESIDE_COPY = 0.04  # of matmuls, measured on an H200
# Assumed of GPUs that have not been timed: up to this many divide one slot's lanes between them.
_SHARING_LANES = 4


def host_rate(job: Job, placement: RankPlacement) -> float:
    """Bytes per second, each way."""
    speed = placement.gpu.speed
    return speed.host_link if speed.measured else speed.host_link / min(job.node_size, _SHARING_LANES)


class HostCopies(NamedTuple):
    """Of one micro-batch or group. Copies are given in seconds."""

    layers: int
    gaps: list[int]  # from each streamed layer to the next, in layers
    weights: float  # of one layer
    ends: float  # the embedding's and the LM head's, which do not hide
    offloaded: int  # the layers whose input goes to the host
    layer_input: float

    @classmethod
    def of(cls, job: Job, placement: RankPlacement, recompute: Recompute, shape: BatchShape) -> "HostCopies":
        model = job.cost_on(placement.gpu)
        rate = host_rate(job, placement)
        layers = placement.layers
        ends = len(job.spec.embeddings_of(placement.is_first, placement.is_last)) if placement.streamed else 0
        return cls(
            layers=len(layers),
            gaps=[later - earlier for earlier, later in pairwise(streamed_layers(layers, placement.streamed))],
            weights=model.layer_weights.total(layers) / len(layers) / rate,
            ends=ends * model.embedding / rate,
            offloaded=recompute.offloaded,
            layer_input=model.of_pass(shape).hidden / rate,
        )

    def delay(self, compute: float, in_backward: bool) -> float:
        """Of a forward or a backward whose layers take `compute` seconds.

        A layer's weights are copied while the streamed layer before it, and the resident ones in between, run.
        """
        layer = compute / self.layers
        # Its first two layers are still in their buffers from the pass before.
        gaps = self.gaps[:-1] if in_backward else self.gaps[1:]
        # Only in backward do inputs go the same way as weights.
        inputs = self.layer_input * self.offloaded / self.layers if in_backward else 0
        for_weights = sum(max(self.weights + gap * (inputs - layer), 0) for gap in gaps)
        for_inputs = self.offloaded * max(self.layer_input - layer, 0)
        copying = len(gaps) * self.weights + self.offloaded * self.layer_input
        delay = max(for_weights, for_inputs) + _SLOWDOWN_BESIDE_COPY * min(copying, compute)
        return delay if in_backward else delay + self.ends
