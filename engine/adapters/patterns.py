"""PEFT's `rank_pattern` and `alpha_pattern`, which give some adapters a rank or an alpha of their own."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import TypeVar

import regex

from engine.adapters.lora import Lora

_MOST_SECONDS = 2  # to match one name; some regular expressions would backtrack for years

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class LoraWithPatterns(Lora):
    # As in adapter_config.json.
    rank_pattern: Mapping[str, int]
    alpha_pattern: Mapping[str, float]
    # What they come to, for each target that they match.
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
        expression = rf"(.*\.)?({pattern})$"
        try:
            re.compile(expression)  # PEFT uses `re`, which accepts less than `regex` but has no time limit
            compiled = regex.compile(expression)
            for target, name in peft_names.items():
                if target not in resolved and compiled.match(name, timeout=_MOST_SECONDS):
                    resolved[target] = value
        except (re.error, regex.error, OverflowError) as error:
            raise ValueError(f"{pattern[:80]!r} is not a regular expression ({error})") from None
        except TimeoutError:
            raise ValueError(f"the regular expression {pattern[:80]!r} takes too long to match") from None
    return resolved
