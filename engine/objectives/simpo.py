"""Simple preference optimization, which needs no reference.

An answer's reward is beta * its mean log-probability per token. The reward margin is the chosen answer's reward less
the rejected one's, and the loss is the mean of -log sigmoid(margin - gamma). `simpo_sft_weight` adds the cross-entropy
of the chosen answers, as a mean over all of their tokens in the step.
"""

from collections.abc import Iterator, Sequence
from statistics import fmean

from torch import Tensor
from torch.nn.functional import logsigmoid

from engine.data.example import Pair
from engine.data.packing import Group, rows_of
from engine.objectives.interface import BatchLoss, TrainedModel
from engine.objectives.pairs import PairObjective
from engine.objectives.preference import Terms, total


class _PairInBatch(Pair):
    # The mean length of the batch's chosen answers. Divided by this, the mean over pairs is the mean over tokens.
    mean_tokens: float


class Simpo(PairObjective):
    name = "simpo"
    title = "SimPO"
    keys = ("simpo_beta", "simpo_gamma", "simpo_sft_weight")
    learning_rate = 1e-5

    def loss_of(self, model: TrainedModel, batch: Sequence[Group]) -> BatchLoss:
        return super().loss_of(model, _in_one_batch(batch))

    def held_out_terms(self, model: TrainedModel, held_out: Sequence[Group]) -> Iterator[Terms]:
        return super().held_out_terms(model, _in_one_batch(held_out))

    def row_losses(self, model: TrainedModel, held_out: Sequence[Group]) -> list[float]:
        """Each pair is a batch of its own, so that a long answer does not count as a bad one."""
        pairs = [_in_one_batch([pair])[0] for pair in held_out]
        return [terms.loss.item() for terms in super().held_out_terms(model, pairs)]

    def terms(self, logprobs: tuple[Tensor, Tensor], pair: _PairInBatch) -> Terms:
        chosen, rejected = logprobs
        margin = self.settings.simpo_beta * (chosen.double().mean() - rejected.double().mean())
        cross_entropy = -total(chosen) / pair.mean_tokens
        loss = self.settings.simpo_sft_weight * cross_entropy - logsigmoid(margin - self.settings.simpo_gamma)
        return Terms(loss, margin)


def _in_one_batch(batch: Sequence[Group]) -> list[Group]:
    pairs = [_PairInBatch(rows_of(pair)) for pair in batch]
    mean_tokens = fmean(chosen.target_count for chosen, _ in pairs)
    for pair in pairs:
        pair.mean_tokens = mean_tokens
    return list(pairs)
