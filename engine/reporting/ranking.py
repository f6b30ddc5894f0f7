"""A sweep's runs in order, best first, and the table that shows them."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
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

    @property
    def has_diverged(self) -> bool:
        return self.status.startswith("diverged")

    @property
    def scores(self) -> list[Score]:
        """On the held-out rows. The one before training has step 0."""
        return [score for line in with_step_zero(self.history) if (score := held_out_score(line))]

    @property
    def score(self) -> Score | None:
        """That of its result, or the latest if it has none yet."""
        scores = [score for score in self.scores if 0 < score.step <= (self.result_step or math.inf)]
        return scores[-1] if scores else None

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
    """Runs with a result come first, then unfinished ones, and diverged ones last."""

    def __init__(self, runs: Sequence[ComparedRun]) -> None:
        self.metric = "reward" if any("reward" in run.history[0] for run in runs if run.history) else "loss"
        self.has_scores = any(run.scores for run in runs)
        self.runs = sorted(runs, key=self._sort_key)
        self.keys = list(runs[0].values)

    @property
    def best(self) -> ComparedRun | None:
        return self.runs[0] if self._has_place(self.runs[0]) else None

    @property
    def header(self) -> list[str]:
        held_out = [f"Held-out {self.metric}", "At step"] if self.has_scores else []
        return ["#", *self.keys, *held_out, f"Training {self.metric}", "Status"]

    @property
    def rows(self) -> list[Row]:
        return [Row(run, self._cells(run, place)) for place, run in enumerate(self.runs, start=1)]

    def describe_order(self) -> str:
        first = "highest first" if self.metric == "reward" else "lowest first"
        if not self.has_scores:
            return f"Ordered by the mean training {self.metric} of each run's last tenth of steps, {first}."
        order = f"Ordered by the held-out {self.metric} of each run's result, {first}."
        if self._scores_before() and not self._start_apart():
            order += f" Before training it was {_as_number(self._scores_before()[0].value)}."
        return order

    def cautions(self) -> list[str]:
        if not any(run.history for run in self.runs):
            return []
        if not self.has_scores:
            return ["No rows are held out, so the first run may only have memorized most. Set val_size or eval_data."]
        cautions = []
        if "seed" in self.keys and self._start_apart():
            cautions.append(
                "The scores differ already before training, so compare only runs of one seed. With val_size, each "
                "seed holds out other rows; eval_data is the same for all."
            )
        best = self.best
        if best and best.score and best.scores[0].step == 0 and not best.score.beats(best.scores[0]):
            cautions.append("Even the best result is no better than the model that it started from.")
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

    def _sort_key(self, run: ComparedRun) -> tuple[bool, bool, float]:
        value = self._value(run)
        badness = -value if self.metric == "reward" else value
        return run.has_diverged, not self._has_place(run), badness if math.isfinite(value) else math.inf

    def _cells(self, run: ComparedRun, place: int) -> list[str]:
        cells = [str(place) if self._has_place(run) else _NO_VALUE, *(as_text(run.values[key]) for key in self.keys)]
        if self.has_scores:
            cells += [_as_number(run.score.value), f"{run.score.step:,}"] if run.score else [_NO_VALUE] * 2
        return [*cells, _as_number(run.recent_mean(self.metric)), run.status]

    def _scores_before(self) -> list[Score]:
        return [score for run in self.runs for score in run.scores if score.step == 0]

    def _start_apart(self) -> bool:
        """Runs on the same rows differ at most by rounding."""
        values = [score.value for score in self._scores_before()]
        return any(not math.isclose(value, values[0], rel_tol=1e-3) for value in values)


def _as_number(value: float) -> str:
    if not math.isfinite(value):
        return _NO_VALUE
    return f"{value:.4f}" if abs(value) < 1e6 else f"{value:.3g}"
