"""What one rank holds at its peak. The terms follow the allocations in engine/model/ and engine/parallel/."""

from dataclasses import dataclass
from typing import NamedTuple

from engine.hardware.profile import GpuProfile
from engine.layers.layer import has_room_to_hold
from engine.model.generic.spec import GenericSpec
from engine.model.offload import PAGE_BYTES
from engine.planner.activations import BlockActivations, GenericActivations
from engine.planner.job import Job
from engine.weights.unit import round_up

_MIB = 1 << 20
_STATE_BYTES = {"adamw": 8.0, "adamw_8bit": 2.04, "sgd": 0.0}  # for each trained value
# Fitted to benchmarks/memory.py.
_FIXED_SLACK = 96 * _MIB  # cuBLAS's workspaces and the allocator's pages
_SLACK_OF_LASTING, _SLACK_OF_PASSING = 0.01, 0.05  # gaps between tensors that stay, and that come and go
_SLACK_OF_GRAPHS, _GRAPHS = 0.2, 256 * _MIB
_HOST_PROCESS = 1664 * _MIB  # with torch, CUDA and NCCL, without shared libraries


@dataclass(frozen=True)
class RankPlacement:
    """One rank's part in an arrangement."""

    gpu: GpuProfile
    mode: str
    layers: int
    stage: int = 0
    stages: int = 1
    replicas: int = 1
    shards: int = 1
    wave: int = 1

    @property
    def is_last(self) -> bool:
        return self.stage == self.stages - 1

    @property
    def in_flight(self) -> int:
        """Micro-batches whose activations it holds at once."""
        return self.stages - self.stage


class Memory(NamedTuple):
    weights: int
    training: int  # adapters and trained rows, with their gradients and the optimizer's state
    activations: int  # with the logits' chunk
    buffers: int  # for decoding, gathering, sending and receiving
    slack: int
    host: int
    pinned: int  # part of `host`

    @property
    def peak(self) -> int:
        """On the GPU, without the context."""
        return self.weights + self.training + self.activations + self.buffers + self.slack


class MemoryModel:
    """For one seat and one token budget, by how many layers keep their activations and how many offload."""

    def __init__(self, job: Job, placement: RankPlacement, budget: int) -> None:
        self.job, self.placement, self.spec, self.item = job, placement, job.spec, job.dtype.itemsize
        # Whether the unit in use is a copy of what was gathered.
        self.unshards = placement.mode == "fsdp" or (placement.mode == "zero3" and placement.shards == 1)
        self.passes = (GenericActivations if job.is_generic else BlockActivations)(job, placement.gpu, budget)
        self.hidden = self.passes.hidden
        holds = job.decodes and not job.is_generic and has_room_to_hold(self.spec, self.passes.tokens)
        self.decoded = holds * job.dense_layer_bytes  # in the place of a layer's kept activations
        self.ends = [self.spec.embedding] * (placement.stage == 0) + [self.spec.head] * placement.is_last
        self.offload_slot = placement.in_flight * round_up(self.hidden, PAGE_BYTES)
        self.tables = 1 if self.spec.tied and self.ends else len(self.ends)
        vocabulary = job.definition.vocabulary
        self.table_bytes = 0 if vocabulary.all_trained else vocabulary.size * self.spec.hidden * self.item
        self.row_values = self.tables * len(vocabulary.trained) * self.spec.hidden
        on_tables = sum(end in job.definition.modules for end in self.ends) * (self.spec.vocab + self.spec.hidden)
        self.adapter_values = job.adapter_values[placement.layers] + on_tables * job.definition.lora.r
        self.row_shards = placement.replicas if placement.mode not in ("ddp", "pipeline") else 1

    @property
    def most_offloaded(self) -> int:
        """A stage's own input is held by whatever made it, so its first layer has nothing to gain."""
        return min(self.job.offload_limit // self.offload_slot, self.placement.layers - 1)

    def estimate(self, kept: int, offloaded: int) -> Memory:
        placement = self.placement
        weights = (self.job.frozen_bytes[placement.layers] + self.tables * self.table_bytes) // placement.shards
        weights += self.item * self.spec.loose_values if isinstance(self.spec, GenericSpec) else 0
        training, buffers = self._training(), self._buffers()
        # The passes, the update and the loading come one after another, and use the same memory.
        update = self._update() + kept * self.decoded
        activations = max(self._activations(kept, offloaded), update, self._loading() - training)
        slack = _SLACK_OF_LASTING * (weights + training + buffers) + _SLACK_OF_PASSING * activations
        # A large tensor may find no gap that it fits. fsdp makes and frees a whole layer among the activations.
        slack += self.hidden + (self.job.frozen_bytes[1] if self.unshards else 0)
        slack += _FIXED_SLACK if placement.gpu.capability else 0
        pinned = offloaded * self.offload_slot
        # A table is converted on the host, and trained rows start there in fp32.
        host = _HOST_PROCESS + max(self.table_bytes * bool(self.ends) + 8 * self.row_values, pinned)
        return Memory(weights, training, activations, buffers, int(slack), host, pinned)

    def graph_bytes(self, kept: int) -> int:
        """The pool of CUDA graphs of this budget, their two ends, and the graphs themselves."""
        return int((1 + _SLACK_OF_GRAPHS) * self._activations(kept, 0)) + 2 * self.hidden + _GRAPHS

    def _training(self) -> int:
        state = _STATE_BYTES[self.job.optimizer]
        # Values and gradient are whole. DeepSpeed adds a copy of the values to the state that it splits.
        adapters = 8 + ((4 + state) / self.placement.replicas if self.placement.mode.startswith("zero") else state)
        rows = self.item + 4 + (4 + state) / self.row_shards
        return int(adapters * self.adapter_values + rows * self.row_values)

    def _buffers(self) -> int:
        placement, layer = self.placement, self.job.frozen_bytes[1]
        total = self.job.scratch_bytes
        # Gathers land in memory of their own stream, which nothing else can use. DeepSpeed computes on them there.
        if placement.shards > 1:
            total += layer + max(layer, self.table_bytes) * (2 if placement.mode == "zero3" else 1)
        neighbours = (placement.stage > 0) + (placement.stage < placement.stages - 1)
        return total + neighbours * (placement.wave + placement.in_flight) * self.hidden

    def _update(self) -> int:
        """ZeRO's copies of the gradient; and trained rows, which are cast at each step."""
        zero = 16 * self.adapter_values if self.placement.mode.startswith("zero") else 0
        return zero + self.item * self.row_values

    def _loading(self) -> int:
        whole_unit = max(self.job.frozen_bytes[1], self.table_bytes) if self.placement.mode in ("fsdp", "zero3") else 0
        return whole_unit + whole_unit // self.placement.shards + 2 * self.item * self.spec.largest_matrix

    def _activations(self, kept: int, offloaded: int) -> int:
        placement, passes, hidden = self.placement, self.passes, self.hidden
        inputs, small = placement.layers - kept - offloaded, passes.small(placement.layers)
        held = small + inputs * hidden + kept * (hidden + passes.kept_by_layer())
        in_use = self.unshards * self.job.frozen_bytes[1] + passes.decoding()
        peaks = [held + hidden + self.unshards * self.table_bytes + passes.head()] if placement.is_last else []
        if kept:
            peaks.append(held + in_use + self.decoded + passes.backward())
        if kept < placement.layers:
            # An offloaded input is back for its own layer, and the next is on its way.
            waiting = max(inputs, 1 + min(offloaded, 2)) * hidden + kept * self.decoded
            peaks.append(small + waiting + in_use + passes.recomputed_backward())
        return (placement.in_flight - 1) * held + max(peaks)
