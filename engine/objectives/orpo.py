"""Odds ratio preference optimization: SFT and preferences in one run, with no reference.

With p the exponential of an answer's mean log-probability per token, its odds are p / (1 - p). The loss is the
cross-entropy of the chosen rows, plus beta * the mean of -log sigmoid(log(chosen odds / rejected odds)).
As in TRL, the cross-entropy is the mean over all tokens of the step's chosen rows, prompts included.
"""

from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from engine.data.example import IGNORED, Example, Pair
from engine.data.packing import Group, rows_of
from engine.objectives.interface import BatchLoss, TrainedModel, eval_batches
from engine.objectives.pairs import PairObjective
from engine.objectives.preference import Terms, total

# An answer that is certain after rounding would have infinite odds, and a gradient of NaN.
_HIGHEST_LOGPROB = -1e-12


class _WholeRow(Example):
    """A chosen row whose prompt is scored too."""

    __slots__ = ("answer", "divisor")

    def __init__(self, row: Example, divisor: float) -> None:
        super().__init__(row.input_ids, place=row.place)
        self.answer = torch.from_numpy(np.flatnonzero(row.labels[1:] != IGNORED))  # where its log-probabilities are
        self.divisor = divisor  # of its cross-entropy


class Orpo(PairObjective):
    name = "orpo"
    title = "ORPO"
    keys = ("orpo_beta",)
    learning_rate = 5e-5

    def loss_of(self, model: TrainedModel, batch: Sequence[Group]) -> BatchLoss:
        divisor = _mean_tokens(batch)
        return super().loss_of(model, [_with_prompt(pair, divisor) for pair in batch])

    def held_out_terms(self, model: TrainedModel, held_out: Sequence[Group]) -> Iterator[Terms]:
        divisor = _mean_tokens(held_out)
        for batch in eval_batches(held_out):
            yield from super().held_out_terms(model, [_with_prompt(pair, divisor) for pair in batch])

    def row_losses(self, model: TrainedModel, held_out: Sequence[Group]) -> list[float]:
        """Each row is divided by its own length, or the longest rows would pass for the worst."""
        losses = []
        for batch in eval_batches(held_out):
            pairs = [_with_prompt(pair, _mean_tokens([pair])) for pair in batch]
            losses += [terms.loss.item() for terms in super().held_out_terms(model, pairs)]
        return losses

    def terms(self, logprobs: tuple[Tensor, Tensor], pair: tuple[_WholeRow, Example]) -> Terms:
        beta = self.settings.orpo_beta
        whole_row = pair[0]
        chosen = logprobs[0][whole_row.answer].double().mean()
        rejected = logprobs[1].double().mean()
        cross_entropy = -total(logprobs[0]) / whole_row.divisor
        loss = cross_entropy - beta * logsigmoid(_log_odds(chosen) - _log_odds(rejected))
        return Terms(loss, beta * (chosen - rejected))


def _mean_tokens(pairs: Sequence[Group]) -> float:
    """The scored tokens of a chosen row. Divided by this, the mean over pairs is the mean over tokens."""
    return fmean(len(rows_of(pair)[0]) - 1 for pair in pairs)


def _with_prompt(pair: Group, divisor: float) -> Pair:
    chosen, rejected = rows_of(pair)
    return Pair((_WholeRow(chosen, divisor), rejected))


def _log_odds(logprob: Tensor) -> Tensor:
    logprob = logprob.clamp(max=_HIGHEST_LOGPROB)
    return logprob - torch.log(-torch.expm1(logprob))
