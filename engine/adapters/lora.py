"""LoRA's settings, and the names and shapes that PEFT gives its matrices."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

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
    target_parameters: Sequence[str] | str = ()
    exclude_modules: Sequence[str] | str = ()

    @property
    def scale(self) -> float:
        """The update's scale, for a target that no rank_pattern or alpha_pattern applies to."""
        return self._scale(self.r, self.alpha)

    def rank_of(self, target: str) -> int:
        """`target` is the full name of a module or of a stack of experts."""
        return self.r

    def alpha_of(self, target: str) -> float:
        return self.alpha

    def scale_of(self, target: str) -> float:
        return self._scale(self.rank_of(target), self.alpha_of(target))

    def with_rank(self, r: int) -> "Lora":
        """A copy in which all ranks have changed in proportion."""
        return replace(self, r=r)

    def _scale(self, rank: int, alpha: float) -> float:
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def a_name(module: str, embedding: bool = False) -> str:
    return PEFT_PREFIX + module + (".lora_embedding_A" if embedding else ".lora_A.weight")


def b_name(module: str, embedding: bool = False) -> str:
    return PEFT_PREFIX + module + (".lora_embedding_B" if embedding else ".lora_B.weight")


def adapter_shapes(spec: ModelSpec, targets: Iterable[str], lora: Lora) -> dict[str, tuple[int, ...]]:
    """All As come first, so that those of one matmul are adjacent and read as one matrix.

    On a stack of E experts, expert e has the rows `A[e r : (e + 1) r]` and the columns `B[:, e::E]`.
    """
    a_shapes: dict[str, tuple[int, ...]] = {}
    b_shapes: dict[str, tuple[int, ...]] = {}
    for target in targets:
        outputs, inputs, experts = spec.targets[target]
        width = experts * lora.rank_of(target)
        a_shapes[a_name(target, target == spec.embedding)] = (width, inputs)
        b_shapes[b_name(target, target == spec.embedding)] = (outputs, width)
    return a_shapes | b_shapes


def count_values(spec: ModelSpec, targets: Iterable[str], lora: Lora) -> int:
    """The number of LoRA parameters on these targets."""
    return sum(map(math.prod, adapter_shapes(spec, targets, lora).values()))
