"""What one rank holds at its peak: the sum of what its layers, its storage format and its mode declare, and slack."""

from typing import NamedTuple

from engine.adapters.buffer import Adapters
from engine.adapters.lora import count_values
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

    def keeping(self, layers: range) -> range:
        """The last layers keep: by the time backward recomputes the others, their activations are gone."""
        return range(layers.stop - self.kept, layers.stop)

    def recomputing(self, layers: range) -> range:
        return range(layers.start, layers.stop - self.kept)

    def policies(self, layers: int) -> list[Policy]:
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
    model = job.cost_on(placement.gpu)
    adapted_ends = [module for module in ends if module in model.context.adapted]
    in_ends = count_values(spec, adapted_ends, job.definition.lora)
    return model.adapter_values.total(placement.layers) + in_ends


def mode_cost(job: Job, placement: RankPlacement, shape: BatchShape) -> ModeCost:
    model = job.cost_on(placement.gpu)
    sizes = RankSizes(
        layer=model.layer_weights.largest(placement.layers),
        all_layers=model.layer_weights.total(placement.layers),
        embedding=model.embedding,
        hidden=model.of_pass(shape).hidden,
        incoming=model.boundary_bytes(placement.layers.start, shape.tokens),
        outgoing=model.boundary_bytes(placement.layers.stop, shape.tokens),
        adapter_values=adapter_values(job, placement),
        state_per_value=_STATE_PER_VALUE[job.optimizer],
    )
    return MODES[placement.mode].cost(placement, sizes)


class MemoryModel:
    """For one rank, and micro-batches of one shape."""

    def __init__(self, job: Job, placement: RankPlacement, shape: BatchShape) -> None:
        self.job = job
        self.placement = placement
        self.layers = placement.layers
        self.model = job.cost_on(placement.gpu)
        self.passes = self.model.of_pass(shape)
        self.mode = mode_cost(job, placement, shape)
        spec = job.spec
        self._embeddings = len(set(map(spec.owner_of, spec.embeddings_of(placement.is_first, placement.is_last))))
        self._row_values = self._embeddings * len(job.definition.vocabulary.trained) * spec.hidden
        self._host_bytes_a_layer = placement.in_flight * offload.host_bytes(self.passes.hidden)
        self._weights = self._weight_bytes()
        self._training = self._trained_bytes() + self._state_bytes()
        self._buffers = self.model.scratch(self.layers) + self.mode.buffers
        # The optimizer's state is made only after the weights have loaded.
        self._loading = self.mode.loading + self.model.loading.largest(self.layers) - self._state_bytes()
        in_embedding = self.passes.embedding if placement.is_first else 0
        self._under_any_policy = in_embedding + self.passes.batch + self.passes.always_kept.total(self.layers)
        if self.model.context.stream_dtype != job.dtype:
            # Shared tensors arrive from the stage before in the stream's type, and are converted.
            self._under_any_policy += self.passes.shared[self.layers.start]

    @property
    def most_offloaded(self) -> int:
        return min(self.job.offload_limit // self._host_bytes_a_layer, len(self.layers) - 1)

    def estimate(self, recompute: Recompute) -> Memory:
        buffers = self._buffers
        # The passes, the update and the loading come one after another, and use the same memory.
        passes = (self.placement.in_flight - 1) * self.held(recompute) + self.peak_of_one_pass(recompute)
        cast_rows = self.job.dtype.itemsize * self._row_values
        update = self.mode.update + cast_rows + self.passes.held_weights.total(recompute.keeping(self.layers))
        activations = max(passes, update, self._loading)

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
        inputs = (len(self.layers) - recompute.offloaded) * self.passes.hidden
        return self._under_any_policy + inputs + self.passes.kept.total(recompute.keeping(self.layers))

    def peak_of_one_pass(self, recompute: Recompute) -> int:
        """Backward frees memory as it goes, so among layers of one kind the last has the highest peak."""
        keeping = self.model.kinds_in(recompute.keeping(self.layers))
        recomputing = self.model.kinds_in(recompute.recomputing(self.layers))
        in_layers = [self._in_backward(kind.last, recompute) for kind in keeping]
        in_layers += [self._in_recomputed_backward(kind.last, recompute) for kind in recomputing]
        peak = self._under_any_policy + self.mode.layer_copy + max(in_layers)
        if not self.placement.is_last:
            return peak
        return max(peak, self.held(recompute) + self.passes.hidden + self.mode.embedding_copy + self.passes.head)

    def _in_backward(self, layer: int, recompute: Recompute) -> int:
        """The layers before it still have what they hold. It and those after it may have their decoded weights."""
        passes = self.passes
        inputs = layer + 1 - self.layers.start - recompute.offloaded
        kept = passes.kept.total(range(recompute.keeping(self.layers).start, layer + 1))
        held_weights = passes.held_weights.total(range(layer, self.layers.stop))
        shared_gradients = passes.shared[layer + 1]
        return inputs * passes.hidden + kept + held_weights + shared_gradients + passes.layers[layer].backward

    def _in_recomputed_backward(self, layer: int, recompute: Recompute) -> int:
        """By now the layers that kept their activations are done, and may hold their decoded weights."""
        passes = self.passes
        offloaded = recompute.offloaded
        inputs = max(layer + 1 - self.layers.start - offloaded, 1 + min(offloaded, offload.INPUTS_ON_GPU))
        held_weights = passes.held_weights.total(recompute.keeping(self.layers))
        shared_gradients = passes.shared[layer + 1]
        if offloaded:
            # These grow as backward goes on, and offloaded layers free no input to make up for that.
            shared_gradients = passes.shared.largest(range(self.layers.start + 1, layer + 2))
        return inputs * passes.hidden + held_weights + shared_gradients + passes.layers[layer].recomputed_backward

    def _weight_bytes(self) -> int:
        in_units = self.model.layer_weights.total(self.layers) + self._embeddings * self.model.embedding
        return in_units // self.placement.shards + self.job.dtype.itemsize * self.job.spec.unsharded_values

    def _trained_bytes(self) -> int:
        """Of the adapters and the trained embedding rows, with their gradients."""
        adapters = Adapters.BYTES_PER_VALUE * adapter_values(self.job, self.placement)
        fp32_copy = 4 / self.mode.row_shards
        return int(adapters + (TrainedRows.bytes_per_value(self.job.dtype) + fp32_copy) * self._row_values)

    def _state_bytes(self) -> int:
        of_rows = _STATE_PER_VALUE[self.job.optimizer] * self._row_values / self.mode.row_shards
        return int(self.mode.adapter_state + of_rows)
