"""A sweep's runs in order, best first, and the table that shows them."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from engine.config.sweep import as_text
from engine.reporting.metrics import Metrics, held_out_score, with_step_zero
from engine.runs.scores import Score

# One step's training loss says more about its batch than about the run, so this share of the steps is averaged.
_LAST_SHARE = 0.1
_NO_VALUE = "-"


@dataclass(frozen=True)
class ComparedRun:
    name: str  # of its folder
    values: dict[str, Any]  # of the keys that the sweep varies
    history: list[Metrics]
    result_step: int | None  # None unless it has a result
    status: str  # a few words, such as "finished" or "diverged at step 7"
    held_out: str = ""  # a hash of its validation set, which with val_size depends on the seed

    @property
    def has_diverged(self) -> bool:
        return self.status.startswith("diverged")

    @cached_property
    def scores(self) -> list[Score]:
        """On the validation set. The one before training has step 0."""
        return [score for line in with_step_zero(self.history) if (score := held_out_score(line))]

    @property
    def score(self) -> Score | None:
        """That of its result, or the latest if it has none yet."""
        scores = [score for score in self.scores if 0 < score.step <= (self.result_step or math.inf)]
        return scores[-1] if scores else None

    @property
    def score_before(self) -> Score | None:
        return next((score for score in self.scores if score.step == 0), None)

    @property
    def has_improved(self) -> bool:
        return not self.score_before or bool(self.score and self.score.beats(self.score_before))

    def recent_mean(self, metric: str) -> float:
        """Of a training metric, over the last steps before the result. NaN if there are none."""
        lines = [line for line in self.history if line["step"] <= (self.result_step or math.inf)]
        recent = lines[-math.ceil(len(lines) * _LAST_SHARE) :]
        finite = [line[metric] for line in recent if math.isfinite(line[metric])]
        return statistics.fmean(finite) if finite else math.nan


class Row(NamedTuple):
    run: ComparedRun
    cells: list[str]


class Ranking:
    """Runs with a result come first, then unfinished ones, and diverged ones last.

    Scores on different validation sets cannot be compared, so each set's runs are ranked separately.
    """

    def __init__(self, runs: Sequence[ComparedRun]) -> None:
        self.metric = "reward" if any("reward" in run.history[0] for run in runs if run.history) else "loss"
        self.has_scores = any(run.scores for run in runs)
        self._keys = list(runs[0].values)
        self._row_sets = list(dict.fromkeys(run.held_out for run in runs if run.scores))
        self.runs = sorted(runs, key=self._sort_key)

    @property
    def best(self) -> ComparedRun | None:
        """None unless scores on one validation set show it."""
        return self.runs[0] if len(self._row_sets) == 1 and self._has_place(self.runs[0]) else None

    @property
    def header(self) -> list[str]:
        held_out = [f"Validation {self.metric}", "At step"] if self.has_scores else []
        return ["#", *self._keys, *held_out, f"Training {self.metric}", "Status"]

    @property
    def rows(self) -> list[Row]:
        places: Counter[int] = Counter()
        rows = []
        for run in self.runs:
            places[self._row_set(run)] += 1
            rows.append(Row(run, self._cells(run, places[self._row_set(run)])))
        return rows

    def describe_order(self) -> str:
        first = "highest first" if self.metric == "reward" else "lowest first"
        if not self.has_scores:
            return f"Ordered by the mean training {self.metric} of each run's last tenth of steps, {first}."
        order = f"Ordered by the validation {self.metric} of each run's result, {first}."
        before = self.runs[0].score_before
        if before and len(self._row_sets) == 1:
            order += f" Before training it was {_as_number(before.value)}."
        return order

    def cautions(self) -> list[str]:
        if not any(run.history for run in self.runs):
            return []
        if not self.has_scores:
            return [
                "There is no validation set, so this order says nothing about unseen data. Set val_size or eval_data."
            ]
        cautions = []
        if len(self._row_sets) > 1:
            cautions.append(
                "With val_size, each seed has a different validation set, so each seed is ranked separately. "
                "To compare seeds, set eval_data."
            )
        ranked = [run for run in self.runs if self._has_place(run)]
        if ranked and not any(run.has_improved for run in ranked):
            cautions.append("No result is better than the model that it started from.")
        return cautions

    def as_text(self) -> str:
        lines = [self.header, *(row.cells for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        table = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        return "\n".join([*table, self.describe_order(), *self.cautions()])

    def _value(self, run: ComparedRun) -> float:
        if not self.has_scores:
            return run.recent_mean(self.metric)
        return run.score.value if run.score else math.nan

    def _has_place(self, run: ComparedRun) -> bool:
        return run.result_step is not None and not run.has_diverged and math.isfinite(self._value(run))

    def _row_set(self, run: ComparedRun) -> int:
        return self._row_sets.index(run.held_out) if run.held_out in self._row_sets else len(self._row_sets)

    def _sort_key(self, run: ComparedRun) -> tuple[bool, bool, int, float]:
        value = self._value(run)
        badness = -value if self.metric == "reward" else value
        return (
            run.has_diverged,
            not self._has_place(run),
            self._row_set(run),
            badness if math.isfinite(value) else math.inf,
        )

    def _cells(self, run: ComparedRun, place: int) -> list[str]:
        cells = [str(place) if self._has_place(run) else _NO_VALUE, *(as_text(run.values[key]) for key in self._keys)]
        if self.has_scores:
            cells += [_as_number(run.score.value), f"{run.score.step:,}"] if run.score else [_NO_VALUE] * 2
        return [*cells, _as_number(run.recent_mean(self.metric)), run.status]


def _as_number(value: float) -> str:
    if not math.isfinite(value):
        return _NO_VALUE
    return f"{value:.4f}" if abs(value) < 1e6 else f"{value:.3g}"
