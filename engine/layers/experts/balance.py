"""The routers' balancing loss, as transformers has it: `experts * sum over experts of f * p`.

f is how often an expert is chosen, and p its softmax probability. Both are means over all of a batch's tokens in all
layers, and only p has a gradient. That gradient needs f, so a first forward pass counts the choices of the whole batch.
"""

import torch
from torch import Tensor


class BalancingLoss:
    """Of one batch. The routers add to `sums` in the first pass, and after `finish_counting` to their gradient."""

    def __init__(self, coefficient: float, experts: int, device: torch.device) -> None:
        self._coefficient = coefficient
        self._experts = experts
        # One tensor, so that the ranks add it up in one call.
        self.sums = torch.zeros(2 * experts + 1, dtype=torch.float64, device=device)
        self._choices, self._probabilities, self._tokens = self.sums.split([experts, experts, 1])
        self._d_probabilities: Tensor | None = None  # the same for every token

    @property
    def is_counting(self) -> bool:
        return self._d_probabilities is None

    def reset(self) -> None:
        self.sums.zero_()

    def count(self, logits: Tensor, choices: Tensor) -> None:
        """`choices` has how many of the tokens have chosen each expert."""
        self._choices += choices
        self._probabilities += logits.softmax(1, dtype=torch.float32).sum(0)
        self._tokens += len(logits)

    def finish_counting(self, weight: float) -> Tensor:
        """Call it once `sums` has those of all ranks. Returns the loss, which gets the factor `weight` in backward."""
        tokens = self._tokens.clamp(min=1)
        d_probabilities = self._coefficient * self._experts * self._choices / tokens.square()
        self._d_probabilities = (weight * d_probabilities).float()
        return d_probabilities.dot(self._probabilities)

    def add_gradient(self, logits: Tensor, d_logits: Tensor) -> None:
        assert self._d_probabilities is not None
        probabilities = logits.softmax(1, dtype=torch.float32)
        weighted = probabilities * self._d_probabilities
        d_logits += weighted.addcmul_(probabilities, weighted.sum(1, keepdim=True), value=-1)


def balance_scratch_bytes(tokens: int, experts: int) -> int:
    return 8 * tokens * experts
