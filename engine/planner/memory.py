"""What one rank holds at its peak: the sum of what its layers, its storage format and its mode declare, and slack."""

from typing import NamedTuple

from engine.adapters.buffer import Adapters
from engine.layers.batch import Policy
from engine.layers.cost import BatchShape
from engine.layers.embedding import TrainedRows
from engine.model import offload
from engine.parallel.layout import RankPlacement
from engine.parallel.modes.mode import ModeCost, RankSizes
from engine.parallel.modes.registry import MODES
from engine.planner.job import Job

_MIB = 1 << 20
_STATE_PER_VALUE = {"adamw": 8.0, "adamw_8bit": 2.04, "sgd": 0.0}  # bytes
# Fitted to benchmarks/memory.py.
_FIXED_SLACK = 96 * _MIB  # cuBLAS's workspaces and the allocator's pages
_SLACK_OF_LASTING = 0.01  # gaps between tensors that stay
_SLACK_OF_PASSING = 0.055  # and between those that come and go
_HOST_PROCESS = 1664 * _MIB  # with torch, CUDA and NCCL, without shared libraries


class Recompute(NamedTuple):
    """How many of a rank's layers keep their activations, and how many of the others offload their input."""

    kept: int
    offloaded: int = 0

    def policies(self, layers: int) -> list[Policy]:
        """The last layers keep: by the time backward recomputes the others, their activations are gone."""
        policies: list[Policy] = ["recompute"] * layers
        # A stage's own input is held by whatever made it, so its first layer has nothing to gain from offloading.
        policies[1 : 1 + self.offloaded] = ["offload"] * self.offloaded
        policies[layers - self.kept :] = ["keep"] * self.kept
        return policies


class Memory(NamedTuple):
    weights: int
    training: int  # adapters and trained rows, with their gradients and the optimizer's state
    activations: int  # with the chunk of logits
    buffers: int  # for decoding, gathering, sending and receiving
    slack: int
    host: int
    pinned: int  # part of `host`

    @property
    def peak(self) -> int:
        """On the GPU, without the context."""
        return self.weights + self.training + self.activations + self.buffers + self.slack


def adapter_values(job: Job, placement: RankPlacement) -> int:
    spec = job.spec
    ends = spec.embeddings_of(placement.is_first, placement.is_last)
    adapted_ends = [module for module in ends if module in job.definition.modules]
    in_ends = len(adapted_ends) * job.definition.lora.r * (spec.vocab + spec.hidden)
    return job.cost_on(placement.gpu).adapter_values[placement.layers] + in_ends


def mode_cost(job: Job, placement: RankPlacement, shape: BatchShape) -> ModeCost:
    model = job.cost_on(placement.gpu)
    sizes = RankSizes(
        layer=model.layer_weights[1],
        embedding=model.embedding,
        hidden=model.of_pass(shape).hidden,
        adapter_values=adapter_values(job, placement),
        state_per_value=_STATE_PER_VALUE[job.optimizer],
    )
    return MODES[placement.mode].cost(placement, sizes)


class MemoryModel:
    """For one rank, and micro-batches of one shape."""

    def __init__(self, job: Job, placement: RankPlacement, shape: BatchShape) -> None:
        self.job = job
        self.placement = placement
        self.model = job.cost_on(placement.gpu)
        self.passes = self.model.of_pass(shape)
        self.mode = mode_cost(job, placement, shape)
        spec = job.spec
        self._embeddings = len(set(map(spec.owner_of, spec.embeddings_of(placement.is_first, placement.is_last))))
        self._row_values = self._embeddings * len(job.definition.vocabulary.trained) * spec.hidden
        self._host_bytes_a_layer = placement.in_flight * offload.host_bytes(self.passes.hidden)
        self._weights = self._weight_bytes()
        self._training = self._training_bytes()

    @property
    def most_offloaded(self) -> int:
        return min(self.job.offload_limit // self._host_bytes_a_layer, self.placement.layers - 1)

    def estimate(self, recompute: Recompute) -> Memory:
        buffers = self.model.scratch + self.mode.buffers
        # The passes, the update and the loading come one after another, and use the same memory.
        passes = (self.placement.in_flight - 1) * self.held(recompute) + self.peak_of_one_pass(recompute)
        cast_rows = self.job.dtype.itemsize * self._row_values
        update = self.mode.update + cast_rows + recompute.kept * self.passes.held_weights
        loading = self.mode.loading + self.model.loading - self._training
        activations = max(passes, update, loading)

        slack = _SLACK_OF_LASTING * (self._weights + self._training + buffers) + _SLACK_OF_PASSING * activations
        # A large tensor may find no gap that it fits.
        slack += self.passes.hidden + self.mode.layer_copy
        if self.placement.gpu.capability:
            slack += _FIXED_SLACK

        pinned = recompute.offloaded * self._host_bytes_a_layer
        # While it loads, the embedding is converted on the host, and its trained rows start there in fp32.
        host_loading = self.model.embedding + 8 * self._row_values if self._embeddings else 0
        host = _HOST_PROCESS + max(host_loading, pinned)
        return Memory(self._weights, self._training, activations, buffers, int(slack), host, pinned)

    def held(self, recompute: Recompute) -> int:
        """What a micro-batch holds between its forward and its backward."""
        inputs = (self.placement.layers - recompute.offloaded) * self.passes.hidden
        return self._under_any_policy() + inputs + self.passes.kept[recompute.kept]

    def peak_of_one_pass(self, recompute: Recompute) -> int:
        passes = self.passes
        kept, offloaded = recompute
        held = self.held(recompute)
        peaks = []
        if self.placement.is_last:
            peaks.append(held + passes.hidden + self.mode.embedding_copy + passes.head)
        if kept:
            peaks.append(held + self.mode.layer_copy + passes.held_weights + passes.backward)
        if kept < self.placement.layers:
            # By now the layers that kept their activations are done, and may hold their decoded weights.
            inputs = max(self.placement.layers - kept - offloaded, 1 + min(offloaded, offload.INPUTS_ON_GPU))
            waiting = self._under_any_policy() + inputs * passes.hidden + kept * passes.held_weights
            peaks.append(waiting + self.mode.layer_copy + passes.recomputed_backward)
        return max(peaks)

    def _under_any_policy(self) -> int:
        embedding = self.passes.embedding if self.placement.is_first else 0
        return embedding + self.passes.batch + self.passes.always_kept[self.placement.layers]

    def _weight_bytes(self) -> int:
        in_units = self.model.layer_weights[self.placement.layers] + self._embeddings * self.model.embedding
        return in_units // self.placement.shards + self.job.dtype.itemsize * self.job.spec.unsharded_values

    def _training_bytes(self) -> int:
        adapters = Adapters.BYTES_PER_VALUE * adapter_values(self.job, self.placement) + self.mode.adapter_state
        fp32_copy_and_state = (4 + _STATE_PER_VALUE[self.job.optimizer]) / self.mode.row_shards
        rows = (TrainedRows.bytes_per_value(self.job.dtype) + fp32_copy_and_state) * self._row_values
        return int(adapters + rows)
