"""What a run samples between its training passes, and the sizes of the cache and the prefills that this takes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from engine.hardware.profile import GpuProfile
from engine.layers.cache.storage import CacheShape
from engine.layers.cost import BatchShape

# Beyond these, the matmuls gain nothing.
MOST_ROWS = 256
_MOST_ROWS_ON_CPU = 64
MOST_PREFILL_TOKENS = 8192
# Evaluation has more prompts than a step, so a plan allows this many rows even if a step has fewer answers.
_ROWS_FOR_EVALUATION = 64


class Demand(NamedTuple):
    """One prompt and its answers, as far as memory depends on them."""

    prompt: int  # tokens
    answers: int
    new_tokens: int  # the most that each gets

    @property
    def longest(self) -> int:
        """The tokens of a row that go through the model. An answer's last one does not."""
        return self.prompt + self.new_tokens - 1

    def slots(self, rows: int) -> int:
        """Of the cache's pool, for as many of its answers as have a row."""
        return self.prompt + min(self.answers, rows) * (self.new_tokens - 1)


class SamplingLoad(NamedTuple):
    """Every `steps` optimizer steps, `prompts` prompts get `answers` answers of up to `new_tokens` tokens each."""

    prompts: int
    answers: int
    longest_prompt: int
    mean_prompt: float
    new_tokens: int
    steps: int = 1

    def prompts_for(self, replicas: int) -> int:
        """Of the replica that gets the most."""
        return math.ceil(self.prompts / replicas)

    def answers_for(self, replicas: int) -> int:
        return self.prompts_for(replicas) * self.answers

    def demands(self, replicas: int, all_longest: bool = False) -> list[Demand]:
        """Of one replica: the longest prompt, and then usual ones. More than these would not enlarge the cache."""
        longest = Demand(self.longest_prompt, self.answers, self.new_tokens)
        other = longest if all_longest else longest._replace(prompt=math.ceil(self.mean_prompt))
        return [longest, *[other] * min(self.prompts_for(replicas) - 1, MOST_ROWS)]


class Sizes(NamedTuple):
    cache: CacheShape
    prefill: BatchShape  # the largest

    @classmethod
    def of(cls, demands: Sequence[Demand], rows: int, is_generic: bool, prefill_tokens: int = 0) -> "Sizes":
        """For so many rows at once. `demands` start with the longest. A prefill has room for any one prompt."""
        longest = demands[0].longest
        # transformers' layers may have no cache, and then take whole rows in every pass.
        longest_prefill = longest if is_generic else max(demand.prompt for demand in demands)
        slots = rows * longest if is_generic else _slots_for(demands, rows)
        prefill = BatchShape(max(prefill_tokens, longest_prefill), rows, longest_prefill, longest_prefill)
        return cls(CacheShape(rows, slots, longest), prefill)


def most_rows(gpu: GpuProfile, load: SamplingLoad | None, replicas: int) -> int:
    """The answers that one replica may have under way, however much memory it has."""
    most = MOST_ROWS if gpu.capability else min(MOST_ROWS, _MOST_ROWS_ON_CPU)
    return min(most, max(load.answers_for(replicas), _ROWS_FOR_EVALUATION)) if load else most


def _slots_for(demands: Sequence[Demand], rows: int) -> int:
    """Enough for the first prompts to fill so many rows, and for any one prompt alone."""
    total = 0
    left = rows
    for demand in demands:
        if left <= 0:
            break
        total += demand.slots(left)
        left -= demand.answers
    return max(total, *(demand.slots(rows) for demand in demands))
