"""What a run samples between its training passes."""

from typing import NamedTuple


class SamplingLoad(NamedTuple):
    """Every `steps` optimizer steps, `prompts` prompts get `answers` answers of up to `new_tokens` tokens each."""

    prompts: int
    answers: int
    longest_prompt: int
    mean_prompt: float
    new_tokens: int
    steps: int = 1
