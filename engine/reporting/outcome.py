"""The facts that the report opens with."""

import math
from typing import NamedTuple

from engine.runs.scores import Score, Scores


class Fact(NamedTuple):
    label: str
    value: str
    note: str = ""


def describe_status(step: int, total_steps: int, result_step: int | None) -> str:
    """`result_step` is None until the run has finished."""
    progress = f"Step {step:,} of {total_steps:,}"
    if result_step is None:
        return f"{progress}, not finished"
    return f"{progress}, finished" if step == total_steps else f"{progress}, stopped early"


def score_facts(scores: Scores, result_step: int | None) -> list[Fact]:
    facts = [Fact(f"Validation {scores.before.name}", _value(scores.before), "before training")]
    if scores.best:
        label = "Best so far" if result_step is None else "Best"
        facts.append(Fact(label, _value(scores.best), _note(scores.best, result_step)))
    if scores.last and (not scores.best or scores.last.step != scores.best.step):
        facts.append(Fact("Last", _value(scores.last), _note(scores.last, result_step)))
    return facts


def caution(scores: Scores, result_step: int | None) -> str:
    """What a reader should know before using the result, or nothing."""
    if result_step is None:
        return ""
    if scores.best is None:
        return f"No evaluation gave a finite {scores.before.name}, so the adapter is probably broken."
    if not scores.best.beats(scores.before):
        return "No evaluated step is better than the model that the run started with."
    if scores.at(result_step) and not scores.is_best(result_step):
        return f"The last step is not the best. keep_best would select checkpoint-{scores.best.step}."
    return ""


def as_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def _value(score: Score) -> str:
    return f"{score.value:.4f}" if math.isfinite(score.value) else "not finite"


def _note(score: Score, result_step: int | None) -> str:
    phrases = [f"step {score.step:,}"]
    if score.step == result_step:
        phrases.append("the result")
    return ", ".join(phrases)
