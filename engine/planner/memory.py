"""What one rank holds at its peak: the sum of what its layers, its storage format and its mode declare, and slack."""

from functools import cached_property
from typing import NamedTuple

from engine.adapters.buffer import PIECE_VALUES, Adapters
from engine.adapters.lora import count_values
from engine.kernels.sampling import sampling_scratch_bytes
from engine.layers.batch import Policy
from engine.layers.cache.storage import CacheShape
from engine.layers.cost import BatchShape
from engine.layers.head import logits_bytes
from engine.model import offload, streaming
from engine.model.fused.spec import FusedSpec
from engine.parallel.layout import RankPlacement
from engine.parallel.modes.mode import ModeCost, RankSizes
from engine.parallel.modes.registry import MODES
from engine.planner.job import STATE_PER_VALUE, Job
from engine.planner.model_cost import PassCost
from engine.planner.sampling import Sizes, most_rows

_MIB = 1 << 20
# Fitted to benchmarks/memory.py.
_FIXED_SLACK = 96 * _MIB  # cuBLAS's workspaces and the allocator's pages
_SLACK_OF_LASTING = 0.01  # gaps between tensors that stay
_SLACK_OF_PASSING = 0.055  # and between those that come and go
_HOST_PROCESS = 1664 * _MIB  # with torch, CUDA and NCCL, without shared libraries
# Assumed.
_SLACK_OF_CACHE = 0.02  # the sampler's tensors are few and large
_DECODING_GRAPH_SLACK = 64 * _MIB  # the workspace and the pages of the stream that records it
_ONE_TOKEN = BatchShape.of([1])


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
    host: int  # without streamed weights, which the ranks of a node share
    pinned: int  # the part of `host` that is for the layers' inputs
    host_state: int = 0  # and that for the optimizer's state
    sampling: int = 0  # the cache and the sampler's passes, in a run that samples between its steps

    @property
    def passing(self) -> int:
        """Training's activations, and what the sampler takes beyond them. The two take turns."""
        return self.activations + max(int((1 + _SLACK_OF_CACHE) * self.sampling) - self._freed_by_training, 0)

    @property
    def peak(self) -> int:
        """On the GPU, without the context."""
        return self.weights + self.training + self.passing + self.buffers + self.slack

    def room_for_sampling(self, limit: int) -> int:
        """The most that the sampler can have if the peak may be `limit`."""
        spare = limit - self._replace(sampling=0).peak
        return int((self._freed_by_training + spare) / (1 + _SLACK_OF_CACHE))

    @property
    def _freed_by_training(self) -> int:
        return int((1 + _SLACK_OF_PASSING) * self.activations)


def adapter_values(job: Job, placement: RankPlacement) -> list[int]:
    """On this rank, of each adapter that may be there at once. The largest comes first."""
    spec = job.spec
    ends = spec.embeddings_of(placement.is_first, placement.is_last)
    model = job.cost_on(placement.gpu)
    values = []
    for context, in_layers, runs in zip(
        model.context.of_each_kind, model.adapter_values, job.runs_by_kind, strict=True
    ):
        in_ends = count_values(spec, [module for module in ends if module in context.adapted], context.lora)
        values += [in_layers.total(placement.layers) + in_ends] * runs
    return sorted(values, reverse=True)[: job.at_once]


def mode_cost(job: Job, placement: RankPlacement, shape: BatchShape) -> ModeCost:
    model = job.cost_on(placement.gpu)
    sizes = RankSizes(
        layer=model.layer_weights.largest(placement.layers),
        all_layers=model.layer_weights.total(placement.layers),
        embedding=model.embedding,
        hidden=model.of_pass(shape).hidden,
        incoming=model.boundary_bytes(placement.layers.start, shape.group_tokens),
        outgoing=model.boundary_bytes(placement.layers.stop, shape.group_tokens),
        adapter_values=adapter_values(job, placement)[0],
        state_per_value=STATE_PER_VALUE[job.optimizer],
    )
    return MODES[placement.mode].cost(placement, sizes)


def state_bytes(job: Job, placement: RankPlacement) -> int:
    """Of the optimizers, wherever it is kept."""
    mode = mode_cost(job, placement, _ONE_TOKEN)
    values = adapter_values(job, placement)
    of_adapters = mode.adapter_state * (sum(values) / max(values[0], 1))
    return int(
        of_adapters + job.at_once * STATE_PER_VALUE[job.optimizer] * _row_values(job, placement) / mode.row_shards
    )


def sampling_bytes(job: Job, placement: RankPlacement, sizes: Sizes) -> int:
    """What takes the activations' place while the sampler runs."""
    return MemoryModel(job, placement, sizes.prefill).while_sampling(sizes.cache)


def weights_stay(placement: RankPlacement) -> bool:
    """Whether all of the model's weights are on this GPU, and keep their addresses."""
    return MODES[placement.mode].allows_cuda_graphs and not placement.streamed


def decodes_in_graph(job: Job, placement: RankPlacement) -> bool:
    if job.spec.why_generic or placement.gpu.capability is None or not weights_stay(placement):
        return False
    assert isinstance(job.spec, FusedSpec)
    return job.spec.decodes_in_cuda_graph(job.cost_on(placement.gpu).context)


def decoding_graph_bytes(job: Job, placement: RankPlacement, rows: int) -> int:
    """The graph has a pool of its own."""
    return MemoryModel(job, placement, _ONE_TOKEN).in_decoding(rows) + _DECODING_GRAPH_SLACK


def host_room(job: Job, placement: RankPlacement) -> int:
    """The host memory that is left for the rank's layers' inputs. Below 0, its weights and state do not fit there."""
    # A node has one copy of each stage's weights.
    copies = min(placement.stages, job.node_size)
    weights = copies * sum(job.streamed_units(placement).values())
    state = state_bytes(job, placement) if placement.state_on_host else 0
    return (job.offload_limit - weights) // job.node_size - state


def _embeddings(job: Job, placement: RankPlacement) -> int:
    return len(set(map(job.spec.owner_of, job.spec.embeddings_of(placement.is_first, placement.is_last))))


def _row_values(job: Job, placement: RankPlacement) -> int:
    return _embeddings(job, placement) * len(job.definition.vocabulary.trained) * job.spec.hidden


class MemoryModel:
    """For one rank, and micro-batches of one shape."""

    def __init__(self, job: Job, placement: RankPlacement, shape: BatchShape) -> None:
        self.job = job
        self.placement = placement
        self.shape = shape
        self.layers = placement.layers
        self.model = job.cost_on(placement.gpu)
        self.passes = self.model.of_pass(shape)
        self.mode = mode_cost(job, placement, shape)
        self._embeddings = _embeddings(job, placement)
        self._row_values = _row_values(job, placement)
        self._host_bytes_per_layer = placement.in_flight * offload.host_bytes(self.passes.hidden)
        self._weights = self._weight_bytes()
        state = state_bytes(job, placement)
        self._host_state = state if placement.state_on_host else 0
        state_on_gpu = state - self._host_state
        self._training = self._trained_bytes() + state_on_gpu
        double_buffer = min(placement.streamed, streaming.BUFFERS) * self.model.layer_weights.largest(self.layers)
        self._buffers = self.model.scratch(self.layers) + self.mode.buffers + double_buffer
        self._embedding_copy = self.model.embedding if placement.streamed else self.mode.embedding_copy
        # The optimizer's state is made only after the weights have loaded.
        self._loading = self.mode.loading + self.model.loading.largest(self.layers) - state_on_gpu // job.at_once
        in_embedding = self.passes.embedding if placement.is_first else 0
        self._under_any_policy = in_embedding + self.passes.batch + self.passes.always_kept.total(self.layers)
        if self.model.context.stream_dtype != job.dtype:
            # Shared tensors arrive from the stage before in the stream's type, and are converted.
            self._under_any_policy += self.passes.shared[self.layers.start]

    @property
    def most_offloaded(self) -> int:
        if not self.job.spec.supports("recompute: offload"):
            return 0
        return min(host_room(self.job, self.placement) // self._host_bytes_per_layer, len(self.layers) - 1)

    def estimate(self, recompute: Recompute) -> Memory:
        buffers = self._buffers + self._decoding_graph
        # The passes, the update and the loading come one after another, and use the same memory.
        if self.job.trains:
            passes = (self.placement.in_flight - 1) * self.held(recompute) + self.peak_of_one_pass(recompute)
        else:
            passes = self._peak_without_training()
        cast_rows = self.job.dtype.itemsize * self._row_values
        visiting_state = min(self._host_state, int(STATE_PER_VALUE[self.job.optimizer] * PIECE_VALUES))
        held_weights = self.passes.held_weights.total(recompute.keeping(self.layers)) if self.job.trains else 0
        update = self.mode.update + cast_rows + visiting_state + held_weights
        if self.job.at_once > 1 and self.placement.stages > 1:
            update += self.placement.in_flight * self.held(recompute)  # another adapter's step is under way
        activations = max(passes, update, self._loading)

        slack = _SLACK_OF_LASTING * (self._weights + self._training + buffers) + _SLACK_OF_PASSING * activations
        # A large tensor may find no gap that it fits.
        slack += self.passes.hidden + self.mode.layer_copy
        if self.placement.gpu.capability:
            slack += _FIXED_SLACK

        pinned = recompute.offloaded * self._host_bytes_per_layer
        # While it loads, the embedding is converted on the host, and its trained rows start there in fp32.
        host_loading = self.model.embedding + 8 * self._row_values if self._embeddings else 0
        host = _HOST_PROCESS + max(host_loading, pinned + self._host_state)
        memory = Memory(self._weights, self._training, activations, buffers, int(slack), host, pinned, self._host_state)
        if not self.job.sampling:
            return memory
        return memory._replace(sampling=self._least_for_sampling)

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
        if self.placement.is_first and self.placement.streamed:
            held_weights = self.passes.held_weights.total(recompute.keeping(self.layers))
            peak = max(peak, self.passes.batch + self.passes.hidden + held_weights + self._embedding_copy)
        if not self.placement.is_last:
            return peak
        return max(peak, self.held(recompute) + self.passes.hidden + self._embedding_copy + self.passes.head)

    def while_sampling(self, cache: CacheShape) -> int:
        """What takes the activations' place while the sampler runs, if the micro-batch is its largest prefill."""
        prefill = self._in_sampling_pass(self.passes, cache.rows)
        decode = self.in_decoding(cache.rows)
        # A CUDA graph has memory of its own. A plan that has counted on sampling has that among its buffers.
        has_own = not self.job.sampling and decodes_in_graph(self.job, self.placement)
        passes = prefill + decode if has_own else max(prefill, decode)
        return self.model.cache_bytes(self.layers, cache, self.shape) + passes

    def in_decoding(self, rows: int) -> int:
        """Our layers attend to the cache, without the workspace that training's attention has for each row."""
        shape = BatchShape(rows, rows if self.job.spec.why_generic else 1, longest_row=1, attended=1)
        return self._in_sampling_pass(self.model.of_pass(shape), rows)

    def _in_sampling_pass(self, passes: PassCost, rows: int) -> int:
        context = self.model.context
        spec = self.job.spec
        head = logits_bytes(spec, context, rows) + sampling_scratch_bytes(context.in_triton, rows, spec.vocab)
        return self._in_forward(passes, self.mode.layer_copy, self._embedding_copy + head)

    @cached_property
    def _least_for_sampling(self) -> int:
        job = self.job
        assert job.sampling
        demands = job.sampling.demands(self.placement.replicas)
        return sampling_bytes(job, self.placement, Sizes.of(demands, job.fewest_at_once, bool(job.spec.why_generic)))

    @cached_property
    def _decoding_graph(self) -> int:
        """A run that samples at every step leaves the graph its memory in between."""
        job = self.job
        placement = self.placement
        if not job.sampling or not decodes_in_graph(job, placement):
            return 0
        return decoding_graph_bytes(job, placement, most_rows(placement.gpu, job.sampling, placement.replicas))

    def _peak_without_training(self) -> int:
        """Of scoring the micro-batch, or of sampling one row that is as long as its longest."""
        length = self.shape.longest_row
        scoring = self._in_forward(self.passes, self.mode.layer_copy, self._embedding_copy + self.passes.head)
        return max(scoring, self.while_sampling(CacheShape(1, length, length)))

    def _in_forward(self, passes: PassCost, layer_copy: int, in_head: int) -> int:
        """Of a pass that keeps nothing. A layer's forward holds less than its recomputed backward, which stands in."""
        costs = [passes.layers[kind.last] for kind in self.model.kinds_in(self.layers)]
        in_layer = layer_copy + max(cost.always_kept + cost.recomputed_backward for cost in costs)
        # They stay until the pass ends, and a pipeline's stage has them side by side too.
        shared = 2 * passes.shared.largest(range(self.job.spec.layers))
        in_ends = max(in_head if self.placement.is_last else 0, self._embedding_copy + passes.embedding)
        return passes.batch + 2 * passes.hidden + shared + max(in_layer, in_ends)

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
        in_units -= sum(self.job.streamed_units(self.placement).values())
        return in_units // self.placement.shards + self.job.dtype.itemsize * self.job.spec.unsharded_values

    def _trained_bytes(self) -> int:
        """Of the adapters and the trained embedding rows, with their gradients."""
        adapters = sum(adapter_values(self.job, self.placement))
        fp32_copy = 4 / self.mode.row_shards
        rows = (Adapters.bytes_per_row_value(self.job.dtype) + fp32_copy) * self._row_values * self.job.at_once
        absent_gradients = 0 if self.job.trains else 4 * (adapters + self._row_values)
        return int(Adapters.BYTES_PER_VALUE * adapters + rows - absent_gradients)
