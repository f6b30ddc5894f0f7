"""The loss of rows that several ranks share. kernels/attention/split_rows.py has what the layers trade."""

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from engine.data.packing import MicroBatch
from engine.kernels.attention.split_rows import ContextRanks
from engine.layers.batch import TokenLoss
from engine.model.micro_batch import own_targets


class WholeRowLoss:
    """A loss that needs whole rows sees them on the first of the ranks. Each rank gets its own tokens' derivatives."""

    uniform_weight: float | None = None

    def __init__(self, loss: TokenLoss, ranks: ContextRanks) -> None:
        self.temperature = loss.temperature
        self._loss = loss
        self._ranks = ranks
        self._first = dist.get_global_rank(ranks.group, 0)
        self._needs_derivatives = torch.is_grad_enabled()

    def observe(self, logprobs: Tensor, micro_batch: MicroBatch) -> Tensor | None:
        is_own = own_targets(micro_batch, self._ranks)
        if len(is_own) == 0:
            return self._observe_on_first(logprobs, micro_batch)
        own = torch.from_numpy(np.flatnonzero(is_own)).to(logprobs.device)
        whole = logprobs.new_zeros(len(is_own)).index_copy_(0, own, logprobs)
        dist.all_reduce(whole, group=self._ranks.group)
        derivatives = self._observe_on_first(whole, micro_batch)
        if not self._needs_derivatives:
            return None
        if derivatives is None:
            derivatives = torch.zeros_like(whole)
        dist.broadcast(derivatives, self._first, self._ranks.group)
        return derivatives[own]

    def _observe_on_first(self, logprobs: Tensor, micro_batch: MicroBatch) -> Tensor | None:
        return self._loss.observe(logprobs, micro_batch) if self._ranks.index == 0 else None


def over_context_ranks(loss: TokenLoss, ranks: ContextRanks) -> TokenLoss:
    """A loss with a uniform derivative is a sum over tokens, of which each rank can take its own."""
    return loss if ranks.size == 1 or loss.uniform_weight is not None else WholeRowLoss(loss, ranks)
