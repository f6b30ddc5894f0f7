"""What the sampler is asked for and what it returns, and the answers while they are under way."""

import hashlib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from engine.errors import InputError
from engine.planner.sampling import Demand

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
OnToken = Callable[[int], object]

# Dividing the logits by a lower temperature would overflow, and would choose the likeliest token anyway.
_LOWEST_TEMPERATURE = 1e-6
_MOST_ANSWERS = 1 << 16  # of one prompt


@dataclass(frozen=True, eq=False)
class Completion:
    text: str  # without the stop token
    token_ids: list[int]  # with it
    logprobs: Tensor  # of each of those, without temperature or top_p; on the host
    stopped: bool  # by a stop token, and not by a limit on its length


class Options(NamedTuple):
    max_new_tokens: int = 256
    temperature: float = 0.0
    top_p: float = 1.0
    n: int = 1
    seed: int = 0

    def checked(self) -> "Options":
        """As plain Python numbers."""

        def require(name: str, kind: type, wanted: str, holds: Callable[[Any], bool]) -> Any:
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, kind) or not holds(value):
                raise InputError(f"{name}: got {value!r}. It should be {wanted}.")
            return value

        temperature = require("temperature", Real, "a number from 0 up", lambda value: 0 <= value < math.inf)
        return Options(
            int(require("max_new_tokens", Integral, "a whole number from 1 up", lambda value: value >= 1)),
            float(temperature) if temperature > _LOWEST_TEMPERATURE else 0.0,
            float(require("top_p", Real, "a number above 0, and at most 1", lambda value: 0 < value <= 1)),
            int(
                require("n", Integral, f"a whole number from 1 to {_MOST_ANSWERS:,}", lambda n: 1 <= n <= _MOST_ANSWERS)
            ),
            int(require("seed", Integral, "a whole number", lambda value: True)),
        )


@dataclass(eq=False)
class Answer:
    prompt: int  # its place among the prompts
    number: int  # among that prompt's answers
    key: int  # of its noise
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    has_ended: bool = False

    @classmethod
    def seeded(cls, seed: int, prompt: int, number: int) -> "Answer":
        digest = hashlib.sha256(f"{seed} {prompt} {number}".encode()).digest()
        return cls(prompt, number, int.from_bytes(digest[:8], "little", signed=True))


class Request(NamedTuple):
    """Answers that continue from the same tokens."""

    ids: NDArray[np.int32]
    answers: list[Answer]
    new_tokens: int  # the most that each gets

    @property
    def demand(self) -> Demand:
        return Demand(len(self.ids), len(self.answers), self.new_tokens)


class Recorder(NamedTuple):
    """Gives answers their tokens."""

    stop_ids: Collection[int]
    on_token: OnToken | None

    def add(self, answer: Answer, token: int, logprob: float) -> None:
        """Tokens after an answer's end are dropped. It also ends where the model's output is not finite."""
        if answer.has_ended:
            return
        answer.token_ids.append(token)
        answer.logprobs.append(logprob)
        answer.has_ended = token in self.stop_ids or not math.isfinite(logprob)
        if self.on_token and not answer.has_ended:
            self.on_token(token)
