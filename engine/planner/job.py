"""Everything that a plan depends on."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import torch

from engine.config.schema import ModelSettings
from engine.hardware.profile import GIB, GpuProfile, choose_dtype
from engine.layers.linear import margin_for
from engine.model.definition import ModelDefinition
from engine.model.generic.spec import GenericSpec
from engine.parallel.layout import Groups
from engine.parallel.links import LinkSpeeds
from engine.planner.workload import Workload
from engine.weights.spec import ModelSpec
from engine.weights.store import encoding_for, matrix_fields
from engine.weights.unit import BufferLayout, vector_fields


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

    @property
    def spec(self) -> ModelSpec:
        return self.definition.spec

    @property
    def is_generic(self) -> bool:
        return isinstance(self.spec, GenericSpec)

    @property
    def decodes(self) -> bool:
        """Whether each layer's matrices pass through the scratch."""
        return self.is_generic or self.definition.quantize in ("nf4", "int8")

    @cached_property
    def gpus(self) -> tuple[GpuProfile, ...]:
        return tuple(self._limited(rank, gpu) for rank, gpu in enumerate(self.found))

    def groups(self, stages: int, shards: int) -> Groups:
        joins_ends = stages > 1 and self.spec.tied and bool(self.definition.vocabulary.trained)
        return Groups(len(self.found), stages, shards, joins_ends)

    def gpu_in(self, mode: str, groups: Groups, rank: int) -> GpuProfile:
        """A rank's GPU, less a reserve for the communicators that are not open yet."""
        gpu = self.found[rank]
        if groups.ranks == 1:
            return self.gpus[rank]
        # DeepSpeed opens one of its own, once the plan is final.
        late = 1 if mode.startswith("zero") else 0
        needed = 1 + groups.further_communicators(rank) + late
        pending = late if groups in self.opened else needed - 1 if self.opened else needed
        size = gpu.communicator_bytes
        return self._limited(rank, replace(gpu, memory=gpu.memory - pending * size, nccl=needed * size))

    @cached_property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.overflows_fp16 else choose_dtype(self.settings.dtype, self.found)

    @cached_property
    def offload_limit(self) -> int:
        """Bytes of host memory for one rank's pool."""
        if self.is_generic:
            return 0
        limits = [1 << 60 if self.spare_host_memory is None else max(self.spare_host_memory, 0)]
        if not isinstance(self.settings.host_memory, str):
            limits.append(int(self.settings.host_memory * GIB))
        return min(limits) // self.node_size

    @cached_property
    def stacks(self) -> list[dict[str, int]]:
        """For each layer and product, the total rank of its adapters."""
        adapted, rank, spec = set(self.definition.modules), self.definition.lora.r, self.spec
        return [
            {
                name: rank * sum(f"{spec.layer_name(layer)}.{part}" in adapted for part in joined.outputs)
                for name, joined in products.items()
            }
            for layer, products in enumerate(spec.linears)
        ]

    @cached_property
    def thin_columns(self) -> int:
        """What a layer's adapters add to the width of its activations."""
        return max(sum(max(stack, margin_for(stack)) for stack in stacks.values()) for stacks in self.stacks)

    @cached_property
    def dense_layer_bytes(self) -> int:
        return max(map(self._dense_bytes, range(self.spec.layers)))

    @cached_property
    def scratch_bytes(self) -> int:
        if self.definition.quantize == "fp8":
            return max(j.rows * j.inputs for products in self.spec.linears for j in products.values())  # one, turned
        shapes = {item for layer in range(self.spec.layers) for item in self._dense_shapes(layer).items()}
        return self.decodes * self.dtype.itemsize * sum(rows * columns for _, (rows, columns) in shapes)

    @cached_property
    def frozen_bytes(self) -> list[int]:
        """Of any n layers, at most, by n."""
        size = self._stored_bytes if self.decodes or self.definition.quantize == "fp8" else self._dense_bytes
        return _largest_sums(list(map(size, range(self.spec.layers))))

    @cached_property
    def adapter_values(self) -> list[int]:
        """Of any n layers, at most, by n."""
        adapted, rank = set(self.definition.modules), self.definition.lora.r
        by_layer = map(self.spec.projections, range(self.spec.layers))
        return _largest_sums([rank * sum(sum(sizes[name]) for name in adapted & sizes.keys()) for sizes in by_layer])

    @cached_property
    def adapter_bytes(self) -> int:
        """Of the saved adapter."""
        sizes, rows = self.spec.modules(), len(self.definition.vocabulary.trained) * self.spec.hidden
        return 4 * (self.definition.lora.r * sum(sum(sizes[module]) for module in self.definition.modules) + 2 * rows)

    @property
    def checkpoint_bytes(self) -> int:
        return self.adapter_bytes * (1 if self.optimizer == "sgd" else 3)

    def _limited(self, rank: int, gpu: GpuProfile) -> GpuProfile:
        limits = self.settings.gpu_memory
        return gpu if isinstance(limits, str) else gpu.limited_to(limits[rank % len(limits)])

    def _dense_shapes(self, layer: int) -> dict[str, tuple[int, int]]:
        margins = {name: 0 if self.is_generic else margin_for(stack) for name, stack in self.stacks[layer].items()}
        return {n: (j.rows + margins[n], j.inputs + margins[n]) for n, j in self.spec.linears[layer].items()}

    def _dense_bytes(self, layer: int) -> int:
        matrices = {name: (shape, self.dtype) for name, shape in self._dense_shapes(layer).items()}
        return BufferLayout({**vector_fields(self.spec, layer, self.dtype), **matrices}).bytes

    def _stored_bytes(self, layer: int) -> int:
        stored = getattr(self.definition.config, "quantization_config", None) or {"bnb_4bit_use_double_quant": True}
        skipped, nested = stored.get("llm_int8_skip_modules") or (), bool(stored.get("bnb_4bit_use_double_quant"))
        total = BufferLayout(vector_fields(self.spec, layer, self.dtype)).bytes
        for joined in self.spec.linears[layer].values():
            for module, rows in joined.outputs.items():
                path, encoding = f".{self.spec.layer_name(layer)}.{module}.", self.definition.quantize
                if any(f".{name}." in path for name in skipped) or (
                    joined.experts and self.definition.already_quantized
                ):
                    encoding = "none"
                total += BufferLayout(
                    matrix_fields(encoding_for(encoding, joined), rows, joined.inputs, self.dtype, nested)
                ).bytes
        return total


def _largest_sums(sizes: list[int]) -> list[int]:
    return list(accumulate(sorted(sizes, reverse=True), initial=0))
