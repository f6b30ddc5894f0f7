"""A run's validation scores: before step 1, at its best step, and at its last evaluation."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from engine.runs.checkpoints import Saved


@dataclass(frozen=True)
class Score:
    step: int
    metrics: Mapping[str, float]  # what the objective's `evaluate` has returned

    @property
    def name(self) -> str:
        """The metric that steps are ranked by."""
        return "loss" if "loss" in self.metrics else "reward"

    @property
    def value(self) -> float:
        return self.metrics[self.name]

    def beats(self, other: "Score") -> bool:
        return self.value < other.value if self.name == "loss" else self.value > other.value

    def to_record(self) -> dict[str, Any]:
        """JSON has no NaN or infinity, so those become null."""
        values = {name: value if math.isfinite(value) else None for name, value in self.metrics.items()}
        return {"step": self.step, **values}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Score":
        values = {name: math.nan if value is None else value for name, value in record.items() if name != "step"}
        return cls(record["step"], values)


@dataclass(frozen=True)
class Scores:
    """Every checkpoint holds them, so that a resumed run decides as an unbroken one would."""

    basis: str  # a hash of the validation set, and of the keys that change their score
    # It is never the best: it has no checkpoint, and an adapter that changes nothing would be no use as a result.
    before: Score
    best: Score | None = None
    last: Score | None = None
    evaluations_without_gain: int = 0

    def after(self, score: Score) -> "Scores":
        """With one more evaluation. A tie is no gain, and neither is a score that is not finite."""
        if math.isfinite(score.value) and (self.best is None or score.beats(self.best)):
            return replace(self, best=score, last=score, evaluations_without_gain=0)
        return replace(self, last=score, evaluations_without_gain=self.evaluations_without_gain + 1)

    def at(self, step: int) -> Score | None:
        return next((score for score in (self.best, self.last) if score and score.step == step), None)

    def is_best(self, step: int) -> bool:
        """Whether no other step has scored better than this one."""
        score = self.at(step)
        return self.best is None or (score is not None and score.value == self.best.value)

    def has_run_out_of(self, patience: int) -> bool:
        """A patience of 0 never runs out."""
        return 0 < patience <= self.evaluations_without_gain

    def to_record(self) -> dict[str, Any]:
        return {
            "basis": self.basis,
            "before": self.before.to_record(),
            "best": self.best.to_record() if self.best else None,
            "last": self.last.to_record() if self.last else None,
            "evaluations_without_gain": self.evaluations_without_gain,
        }

    @classmethod
    def of(cls, saved: Saved | None) -> "Scores | None":
        """None if the run has had no validation set, or the checkpoint is of a release that recorded no scores."""
        record = saved.record.get("scores") if saved else None
        if not record:
            return None
        return cls(
            record["basis"],
            Score.from_record(record["before"]),
            Score.from_record(record["best"]) if record["best"] else None,
            Score.from_record(record["last"]) if record["last"] else None,
            record["evaluations_without_gain"],
        )
