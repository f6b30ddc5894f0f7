"""Everything that a plan depends on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from engine.adapters.buffer import AdapterKind
from engine.adapters.lora import count_values
from engine.config.schema import ModelSettings
from engine.hardware.profile import GIB, GpuProfile, choose_dtype
from engine.model.decoder import kind_of
from engine.model.definition import ModelDefinition
from engine.model.layer_context import layer_context
from engine.model.spec import DecoderSpec
from engine.model.streaming import streamed_layers
from engine.parallel.layout import Groups, RankPlacement
from engine.parallel.links import LinkSpeeds
from engine.parallel.modes.registry import MODES
from engine.planner.model_cost import ModelCost
from engine.planner.sampling import SamplingLoad
from engine.planner.workload import Workload

_UNLIMITED = 1 << 60
STATE_PER_VALUE = {"adamw": 8.0, "adamw_8bit": 2.04, "sgd": 0.0}  # bytes, by optimizer


@dataclass(frozen=True)
class Job:
    settings: ModelSettings
    definition: ModelDefinition
    workload: Workload
    found: tuple[GpuProfile, ...]  # one for each rank, before gpu_memory
    node_size: int
    optimizer: str = "adamw"
    spare_host_memory: int | None = None  # bytes on the tightest node, if known
    overflows_fp16: bool = False
    links: LinkSpeeds | None = None  # without them, the GPUs' data sheets tell
    opened: frozenset[Groups] = frozenset()  # `found` was read with these communicators open
    ran_out_of_memory: bool = False  # under an earlier plan
    trains: bool = True  # if not, the model only scores rows and samples
    sampling: SamplingLoad | None = None  # of a run that samples between its training passes
    fewest_at_once: int = 1  # of those answers, for which each replica must have room
    sweep: tuple[AdapterKind, ...] = ()  # for each of its runs. Then `definition` and `optimizer` are the largest
    at_once: int = 1  # how many of those train together

    def for_sweep(self, definitions: Sequence[ModelDefinition], optimizers: Sequence[str]) -> "Job":
        return replace(
            self,
            definition=max(definitions, key=lambda each: count_values(each.spec, each.modules, each.lora)),
            optimizer=max(optimizers, key=STATE_PER_VALUE.__getitem__),
            sweep=tuple(map(kind_of, definitions)),
        )

    @cached_property
    def kinds(self) -> tuple[AdapterKind, ...]:
        """The sweep's, each once."""
        return tuple(kind for index, kind in enumerate(self.sweep) if kind not in self.sweep[:index])

    @cached_property
    def runs_by_kind(self) -> list[int]:
        return [self.sweep.count(kind) for kind in self.kinds] or [1]

    @property
    def spec(self) -> DecoderSpec:
        return self.definition.spec

    @property
    def recomputes_by_micro_batch(self) -> bool:
        """That relies on the estimate for every size. Once an estimate has been wrong, all take the leanest policy."""
        return self.settings.recompute == "auto" and not self.ran_out_of_memory

    @cached_property
    def timed_workload(self) -> Workload:
        """Rows that begin alike save no time if the model cannot share their prefix."""
        return self.workload if self.definition.shares_prefixes else replace(self.workload, prefix=0.0, answers=1)

    @cached_property
    def gpus(self) -> tuple[GpuProfile, ...]:
        return tuple(self._limited(rank, gpu) for rank, gpu in enumerate(self.found))

    @cached_property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.overflows_fp16 else choose_dtype(self.settings.dtype, self.found)

    def cost_on(self, gpu: GpuProfile) -> ModelCost:
        kind = (gpu.capability, gpu.attention, gpu.triton_kernels)
        if kind not in self._costs:
            context = layer_context(self.definition, gpu, self.settings.kernels, self.dtype)
            self._costs[kind] = ModelCost(self.definition, replace(context, kinds=self.kinds))
        return self._costs[kind]

    def streamed_units(self, placement: RankPlacement) -> dict[int | str, int]:
        """The bytes of each layer and embedding whose weights the rank keeps in host memory."""
        if not placement.streamed:
            return {}
        model = self.cost_on(placement.gpu)
        layers = streamed_layers(placement.layers, placement.streamed)
        ends = map(self.spec.owner_of, self.spec.embeddings_of(placement.is_first, placement.is_last))
        return {**{layer: model.layer_weights[layer] for layer in layers}, **dict.fromkeys(ends, model.embedding)}

    def groups(self, stages: int, shards: int, context: int) -> Groups:
        joins_ends = stages > 1 and self.spec.tied and bool(self.definition.vocabulary.trained)
        return Groups(len(self.found), stages, shards, joins_ends, context)

    def gpu_in(self, mode: str, groups: Groups, rank: int) -> GpuProfile:
        """A rank's GPU, less a reserve for the communicators that are not open yet."""
        if groups.ranks == 1:
            return self.gpus[rank]
        further = groups.further_communicators(rank)
        total = 1 + further + MODES[mode].own_communicators
        already_open = 0
        if self.opened:
            already_open = 1 + further if groups in self.opened else 1
        gpu = self.found[rank]
        size = gpu.communicator_bytes
        return self._limited(rank, replace(gpu, memory=gpu.memory - (total - already_open) * size, nccl=total * size))

    @cached_property
    def offload_limit(self) -> int:
        """Bytes of host memory that a node's ranks may offload to."""
        setting = self.settings.host_memory
        return max(min(self.free_for_offloading, _UNLIMITED if isinstance(setting, str) else int(setting * GIB)), 0)

    @property
    def free_for_offloading(self) -> int:
        return _UNLIMITED if self.spare_host_memory is None else self.spare_host_memory - self.snapshot_bytes

    @property
    def snapshot_bytes(self) -> int:
        """Rank 0 holds a complete checkpoint of each run while it is written."""
        return self.at_once * self.checkpoint_bytes

    @cached_property
    def adapter_bytes(self) -> int:
        """Of the saved adapter."""
        lora_values = count_values(self.spec, self.definition.modules, self.definition.lora)
        row_values = 2 * len(self.definition.vocabulary.trained) * self.spec.hidden
        return 4 * (lora_values + row_values)

    @property
    def checkpoint_bytes(self) -> int:
        """Adam's two moments are saved in fp32, whatever holds them."""
        return self.adapter_bytes if self.optimizer == "sgd" else 3 * self.adapter_bytes

    @cached_property
    def _costs(self) -> dict[object, ModelCost]:
        return {}

    def _limited(self, rank: int, gpu: GpuProfile) -> GpuProfile:
        limits = self.settings.gpu_memory
        return gpu if isinstance(limits, str) else gpu.limited_to(limits[rank % len(limits)])
