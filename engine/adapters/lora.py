"""LoRA's settings, and the names and shapes that PEFT gives its matrices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from engine.weights.spec import ModelSpec

PEFT_PREFIX = "base_model.model."


@dataclass(frozen=True)
class Lora:
    """The adapters to train. The fields mean what they do in PEFT's LoraConfig."""

    r: int = 16
    alpha: float = 16
    dropout: float = 0.0
    target_modules: Sequence[str] | str = "all-linear"
    use_rslora: bool = False

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.r) if self.use_rslora else self.r)

    def rank_of(self, target: str) -> int:
        """Of the adapter on a module or a stack of experts, by its full name."""
        return self.r

    def scale_of(self, target: str) -> float:
        return self.scale


def a_name(module: str, embedding: bool = False) -> str:
    return PEFT_PREFIX + module + (".lora_embedding_A" if embedding else ".lora_A.weight")


def b_name(module: str, embedding: bool = False) -> str:
    return PEFT_PREFIX + module + (".lora_embedding_B" if embedding else ".lora_B.weight")


def adapter_shapes(spec: ModelSpec, modules: Sequence[str], rank: int) -> dict[str, tuple[int, ...]]:
    """All As come first, so that those of one matmul are adjacent and read as one matrix."""
    sizes = spec.modules()
    shapes: dict[str, tuple[int, ...]] = {a_name(m, m == spec.embedding): (rank, sizes[m][1]) for m in modules}
    return shapes | {b_name(m, m == spec.embedding): (sizes[m][0], rank) for m in modules}
