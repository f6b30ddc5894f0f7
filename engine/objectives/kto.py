"""Kahneman-Tversky optimization, which learns from single answers that are rated good or bad.

An answer's gain is its log-probability less the reference's. The baseline estimates the KL divergence between the two
models: it is the step's mean gain on mismatched rows, which are its prompts with other rows' answers, and at least 0.
The margin is beta * (gain - baseline), negated for a bad answer, and the loss is the mean of weight * sigmoid(-margin).
"""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import ClassVar

import torch
from torch import Tensor

from engine.config.schema import RunSettings
from engine.data.example import Example
from engine.data.packing import Group, rows_of
from engine.data.rated import (
    MismatchedRows,
    RatedExample,
    count_ratings,
    longest_mismatched,
    mismatched_within,
    rated_answers,
)
from engine.data.token_file import Rows
from engine.errors import InputError
from engine.model.spec import DecoderSpec
from engine.objectives.interface import BatchLoss, TrainedModel, eval_batches
from engine.objectives.preference import PreferenceObjective, Terms, total
from engine.objectives.reference_scores import ReferenceScores
from engine.planner.workload import Workload

log = logging.getLogger(__name__)

# KTO's authors advise that all good answers together weigh 1 to 4/3 times as much as all bad ones.
_BALANCED = (1.0, 1.33)


class Kto(PreferenceObjective):
    name = "kto"
    title = "KTO"
    keys = ("kto_beta", "kto_desirable_weight", "kto_undesirable_weight")
    learning_rate = 1e-5
    curves: ClassVar[Mapping[str, tuple[str, str]]] = {**PreferenceObjective.curves, "kl": ("kl", "KL baseline")}

    def __init__(self, settings: RunSettings) -> None:
        super().__init__(settings)
        if settings.global_batch_size == 1 and not settings.deferred.batch_is_per_rank:
            raise InputError("global_batch_size: KTO's baseline needs other rows' answers. Set it to 2 or more.")
        self._reference = ReferenceScores(total, "answers")
        self._mismatched = MismatchedRows()
        self._baseline = 0.0  # of the rows that are being scored

    def check_rows(self, splits: Sequence[Rows]) -> None:
        (good, bad), *_ = [count_ratings(rows) for rows in splits]
        if not good or not bad:
            log.warning(
                "All %d answers are %s. KTO learns best from both kinds.", good + bad, "good" if good else "bad"
            )
            return
        good_weight = self.settings.kto_desirable_weight
        bad_weight = self.settings.kto_undesirable_weight
        if good == bad or not good_weight or not bad_weight:
            return
        lowest, highest = _BALANCED
        if not lowest <= round(good * good_weight / (bad * bad_weight), 2) <= highest:
            even = bad * bad_weight / good
            log.warning(
                "%d answers are good and %d bad, and the weights do not make up for that. "
                "Set kto_desirable_weight between %.3g and %.3g.",
                good,
                bad,
                even * lowest,
                even * highest,
            )

    def workload(self, train: Rows, held_out: Rows, spec: DecoderSpec) -> Workload:
        return super().workload(train, held_out, spec).including(max(map(longest_mismatched, (train, held_out))))

    def prepare(self, model: TrainedModel, upcoming: Iterable[Sequence[Group]], checkpoint: Path | None) -> None:
        batches = (rows for batch in upcoming for rows in (rated_answers(batch), self._mismatched.of(batch)))
        self._reference.fill(model, batches, checkpoint)

    def save(self, checkpoint: Path) -> None:
        self._reference.save(checkpoint)

    def loss_of(self, model: TrainedModel, batch: Sequence[Group]) -> BatchLoss:
        self._set_baseline(model, [self._mismatched.of(batch)])
        return super().loss_of(model, rated_answers(batch))

    def step_metrics(self, model: TrainedModel) -> dict[str, float]:
        return super().step_metrics(model) | {"kl": self._baseline}

    def evaluate(self, model: TrainedModel, held_out: Sequence[Group]) -> dict[str, float]:
        metrics = super().evaluate(model, held_out)
        return metrics | {"kl": self._baseline}

    def held_out_terms(self, model: TrainedModel, held_out: Sequence[Group]) -> Iterator[Terms]:
        self._set_baseline(model, map(mismatched_within, eval_batches(held_out)))
        for answers in map(rated_answers, eval_batches(held_out)):
            yield from map(self.terms, model.logprobs(answers), answers)

    def row_losses(self, model: TrainedModel, held_out: Sequence[Group]) -> list[float]:
        losses = iter(super().row_losses(model, held_out))
        return [fmean(islice(losses, len(rows_of(group)))) for group in held_out]

    def terms(self, logprobs: Tensor, answer: RatedExample) -> Terms:
        margin = self.settings.kto_beta * (self._reference.gain(logprobs, answer) - self._baseline)
        if answer.is_good:
            return Terms(self.settings.kto_desirable_weight * torch.sigmoid(-margin), margin)
        return Terms(self.settings.kto_undesirable_weight * torch.sigmoid(margin), -margin)

    def _set_baseline(self, model: TrainedModel, batches: Iterable[Sequence[Example]]) -> None:
        """Every rank gets all rows' log-probabilities, so all have the same baseline. It has no gradient."""
        gains = (gain.item() for rows in batches for gain in map(self._reference.gain, model.logprobs(rows), rows))
        self._baseline = max(fmean(gains), 0.0)
