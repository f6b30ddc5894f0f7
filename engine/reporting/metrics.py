"""A run's history: one line of metrics for each step, as metrics.jsonl holds it."""

import json
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from engine.runs import checkpoints
from engine.runs.checkpoints import Saved
from engine.runs.folder import METRICS_FILE
from engine.runs.scores import Score, Scores

log = logging.getLogger(__name__)

Metrics = dict[str, float]

# The validation score before step 1 is in that step's line, under `initial_eval_loss` and so on. A line of its own
# would break the programs that expect one line for each step, each with a loss.
INITIAL = "initial_"


def last_step(history: Sequence[Metrics]) -> int:
    return int(history[-1]["step"]) if history else 0


def held_out_score(line: Metrics) -> Score | None:
    """None if the line's step has not been evaluated."""
    metrics = {key.removeprefix("eval_"): value for key, value in line.items() if key.startswith("eval_")}
    return Score(int(line["step"]), metrics) if metrics else None


def eval_metrics(score: Score, prefix: str = "") -> Metrics:
    return {f"{prefix}eval_{name}": value for name, value in score.metrics.items()}


def with_scores(history: Sequence[Metrics], scores: Scores) -> list[Metrics]:
    """A copy whose lines have these scores, which differ from their own if they were measured again."""
    lines = []
    for line in history:
        score = scores.at(int(line["step"]))
        initial = eval_metrics(scores.before, INITIAL) if line["step"] == 1 else {}
        lines.append(line | initial | (eval_metrics(score) if score else {}))
    return lines


def with_step_zero(lines: Iterable[Metrics]) -> Iterator[Metrics]:
    """The lines, with the score before step 1 moved to a line of its own, as charts need it."""
    for line in lines:
        if initial := {key.removeprefix(INITIAL): value for key, value in line.items() if key.startswith(INITIAL)}:
            yield {"step": 0, **initial}
            yield {key: value for key, value in line.items() if not key.startswith(INITIAL)}
        else:
            yield line


def as_json_lines(history: Iterable[Metrics]) -> str:
    """JSON has no NaN or infinity, so those become null."""
    lines = []
    for metrics in history:
        values = {key: value if math.isfinite(value) else None for key, value in metrics.items()}
        lines.append(json.dumps(values) + "\n")
    return "".join(lines)


def read_history(saved: Saved) -> list[Metrics]:
    """A checkpoint may hold only its newest lines. The earlier ones are in the run's file, and in older checkpoints."""
    lines = (saved.folder / METRICS_FILE).read_bytes().splitlines()
    output = saved.folder.parent
    for folder in [output, *checkpoints.listed(output)]:
        if len(lines) >= saved.step:
            break
        # A file that does not have our first line is of another run, and is skipped like one that is missing.
        with suppress(OSError, ValueError):
            other_lines = (folder / METRICS_FILE).read_bytes().splitlines()
            lines = other_lines[: other_lines.index(lines[0])] + lines
    if len(lines) < saved.step:
        log.warning(
            "%s is not in its original run folder, so the metrics of the first steps are missing.", saved.folder
        )
    history = [_parse_line(line) for line in lines]
    # A checkpoint that a signal wrote in the middle of an evaluation gets that score later, in checkpoint.json only.
    scores = Scores.of(saved)
    score = scores.at(saved.step) if scores else None
    if score and not held_out_score(history[-1]):
        history[-1] |= eval_metrics(score)
    return history


def read_recorded(output: Path) -> list[Metrics]:
    """All that a run has recorded, also after its last checkpoint."""
    return [_parse_line(line) for line in (output / METRICS_FILE).read_bytes().splitlines()]


def _parse_line(line: bytes) -> Metrics:
    return {key: math.nan if value is None else value for key, value in json.loads(line).items()}
