"""Everything that a plan depends on."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch

from engine.config.schema import ModelSettings
from engine.hardware.profile import GIB, CardProfile, choose_dtype
from engine.model.blueprint import Blueprint
from engine.model.frozen import Layout, nf4_fields
from engine.model.projection import margin_for
from engine.model.spec import ModelSpec, layer_name
from engine.planner.workload import Workload


@dataclass(frozen=True)
class Job:
    settings: ModelSettings
    blueprint: Blueprint
    workload: Workload
    found: tuple[CardProfile, ...]  # one for each rank, before gpu_memory
    node_size: int
    optimizer: str = "adamw"
    spare_host_memory: int | None = None  # bytes on the tightest node, if known

    @property
    def spec(self) -> ModelSpec:
        return self.blueprint.spec

    @cached_property
    def cards(self) -> tuple[CardProfile, ...]:
        limits = self.settings.gpu_memory
        if isinstance(limits, str):
            return self.found
        return tuple(card.limited_to(limits[rank % len(limits)]) for rank, card in enumerate(self.found))

    @cached_property
    def dtype(self) -> torch.dtype:
        return choose_dtype(self.settings.dtype, self.found)

    @cached_property
    def offload_limit(self) -> int:
        """Bytes of host memory for one rank's pool."""
        limits = [1 << 60 if self.spare_host_memory is None else max(self.spare_host_memory, 0)]
        if not isinstance(self.settings.host_memory, str):
            limits.append(int(self.settings.host_memory * GIB))
        return min(limits) // self.node_size

    @cached_property
    def stacks(self) -> list[dict[str, int]]:
        """For each layer and product, the total rank of its adapters."""
        adapted, rank, products = set(self.blueprint.modules), self.blueprint.lora.r, self.spec.products
        return [
            {name: rank * sum(f"{layer}.{part}" in adapted for part in j.outputs) for name, j in products.items()}
            for layer in map(layer_name, range(self.spec.layers))
        ]

    @cached_property
    def thin_columns(self) -> int:
        """What a layer's adapters add to the width of its activations."""
        return max(sum(max(stack, margin_for(stack)) for stack in stacks.values()) for stacks in self.stacks)

    @cached_property
    def dense_layer_bytes(self) -> int:
        """Also what NF4 is decoded into."""
        return max(map(self._dense_bytes, self.stacks))

    @cached_property
    def frozen_bytes(self) -> list[int]:
        """Of any n layers, at most, by n."""
        layers = range(self.spec.layers)
        return _largest_sums(
            [self._nf4_bytes(n) if self.blueprint.nf4 else self._dense_bytes(self.stacks[n]) for n in layers]
        )

    @cached_property
    def adapter_values(self) -> list[int]:
        """Of any n layers, at most, by n."""
        sizes, by_layer = self.spec.modules(), dict.fromkeys(map(layer_name, range(self.spec.layers)), 0)
        for module in self.blueprint.modules:
            if (layer := ".".join(module.split(".")[:3])) in by_layer:
                by_layer[layer] += self.blueprint.lora.r * sum(sizes[module])
        return _largest_sums(list(by_layer.values()))

    def _dense_bytes(self, stacks: dict[str, int]) -> int:
        margins, products = map(margin_for, stacks.values()), self.spec.products.values()
        values = sum((j.rows + margin) * (j.inputs + margin) for j, margin in zip(products, margins, strict=True))
        return (values + 2 * self.spec.hidden) * self.dtype.itemsize

    def _nf4_bytes(self, layer: int) -> int:
        stored = getattr(self.blueprint.config, "quantization_config", None) or {"bnb_4bit_use_double_quant": True}
        skipped, total = stored.get("llm_int8_skip_modules") or (), 2 * self.spec.hidden * self.dtype.itemsize
        for joined in self.spec.products.values():
            for module, rows in joined.outputs.items():
                size, path = rows * joined.inputs, f".{layer_name(layer)}.{module}."
                if any(f".{name}." in path for name in skipped):
                    total += size * self.dtype.itemsize
                else:
                    total += Layout(nf4_fields(size, bool(stored.get("bnb_4bit_use_double_quant")))).bytes
        return total


def _largest_sums(sizes: list[int]) -> list[int]:
    return list(accumulate(sorted(sizes, reverse=True), initial=0))
