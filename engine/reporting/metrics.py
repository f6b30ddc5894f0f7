"""A run's history: one line of metrics for each step, as metrics.jsonl holds it."""

import json
import logging
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress

from engine.runs import checkpoints
from engine.runs.checkpoints import Saved
from engine.runs.folder import METRICS_FILE

log = logging.getLogger(__name__)

Metrics = dict[str, float]


def last_step(history: Sequence[Metrics]) -> int:
    return int(history[-1]["step"]) if history else 0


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
        log.warning("%s is apart from its run, so its metrics lack the first steps.", saved.folder)
    return [_parse_line(line) for line in lines]


def _parse_line(line: bytes) -> Metrics:
    return {key: math.nan if value is None else value for key, value in json.loads(line).items()}
