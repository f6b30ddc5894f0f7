"""PEFT's `rank_pattern` and `alpha_pattern`, which give some adapters a rank or an alpha of their own."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import TypeVar

from engine.adapters.expressions import full_matches
from engine.adapters.lora import Lora

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class LoraWithPatterns(Lora):
    # As in adapter_config.json.
    rank_pattern: Mapping[str, int]
    alpha_pattern: Mapping[str, float]
    # The resulting values, for each target that a pattern matches.
    ranks: Mapping[str, int]
    alphas: Mapping[str, float]

    def rank_of(self, target: str) -> int:
        return self.ranks.get(target, self.r)

    def alpha_of(self, target: str) -> float:
        return self.alphas.get(target, self.alpha)

    def with_rank(self, r: int) -> Lora:
        return replace(self, r=r, ranks={target: max(rank * r // self.r, 1) for target, rank in self.ranks.items()})


def with_patterns(
    lora: Lora, rank_pattern: Mapping[str, int], alpha_pattern: Mapping[str, float], peft_names: Mapping[str, str]
) -> Lora:
    """`peft_names` has the name that PEFT matches, for each target. A pattern that cannot be used raises ValueError."""
    if not rank_pattern and not alpha_pattern:
        return lora
    return LoraWithPatterns(
        **asdict(lora),
        rank_pattern=rank_pattern,
        alpha_pattern=alpha_pattern,
        ranks=_resolve(rank_pattern, peft_names),
        alphas=_resolve(alpha_pattern, peft_names),
    )


def _resolve(values: Mapping[str, T], peft_names: Mapping[str, str]) -> dict[str, T]:
    """A pattern has to match a name's end, from its start or from a dot on. The first one that does so wins."""
    resolved: dict[str, T] = {}
    for pattern, value in values.items():
        for target in full_matches(rf"(.*\.)?({pattern})", peft_names, as_written=pattern):
            resolved.setdefault(target, value)
    return resolved
