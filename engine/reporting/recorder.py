"""What a run shows and writes as it goes: the progress bar, metrics.jsonl, the report and the trackers."""

import json
import logging
import math
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from engine.errors import TrainingError
from engine.reporting.report import Report
from engine.reporting.trackers import Trackers
from engine.runs import checkpoints
from engine.runs.checkpoints import Saved
from engine.runs.folder import METRICS_FILE

log = logging.getLogger(__name__)

Metrics = dict[str, float]

_SECONDS_BETWEEN_LINES = 10


def as_lines(history: Iterable[Metrics]) -> str:
    """JSON has no NaN, and a stand-in number would be a lie."""
    lines = ({key: value if math.isfinite(value) else None for key, value in line.items()} for line in history)
    return "".join(json.dumps(line) + "\n" for line in lines)


def last_step(history: Sequence[Metrics]) -> int:
    return int(history[-1]["step"]) if history else 0


def read_history(saved: Saved) -> list[Metrics]:
    """A checkpoint may hold only its newest lines. The earlier ones are in the run's file, and in older checkpoints."""
    lines = (saved.folder / METRICS_FILE).read_bytes().splitlines()
    for folder in [saved.folder.parent, *checkpoints.listed(saved.folder.parent)]:
        if len(lines) < saved.step:
            # A line in common shows that they are of this run.
            with suppress(OSError, ValueError):
                others = (folder / METRICS_FILE).read_bytes().splitlines()
                lines = others[: others.index(lines[0])] + lines
    if len(lines) < saved.step:
        log.warning("%s is apart from its run, so its metrics lack the first steps.", saved.folder)
    parsed = map(json.loads, lines)
    return [{key: math.nan if value is None else value for key, value in line.items()} for line in parsed]


class Recorder:
    def __init__(self, report: Report, trackers: Trackers, history: list[Metrics]) -> None:
        self.folder, self.steps = report.path.parent, report.steps
        self.report, self.trackers, self.history = report, trackers, history
        console = Console(stderr=True, force_terminal=sys.stderr.isatty() and None)
        columns = (MofNCompleteColumn(), BarColumn(bar_width=16), TextColumn("{task.description}"))
        self.bar = Progress(*columns, console=console, disable=not console.is_terminal)
        self.task = self.bar.add_task("", total=self.steps)
        self.last_line = -math.inf
        self.first: tuple[int, float] | None = None  # step and time

    def open(self) -> None:
        if not self.bar.disable:
            self.bar.start()

    def close(self) -> None:
        if not self.bar.disable:
            self.bar.stop()
        self.report.write(self.history)
        self.trackers.close()

    def record(self, metrics: Metrics) -> None:
        try:
            with (self.folder / METRICS_FILE).open("a") as file:
                file.write(as_lines([metrics]))
        except OSError as error:
            raise TrainingError(
                f"{self.folder / METRICS_FILE} cannot be written ({error.strerror}). The checkpoints are whole. "
                "Free some space or fix the folder, and run the same command again."
            ) from None
        self.report.update(self.history)
        self.trackers.send(metrics)
        step, now = int(metrics["step"]), time.monotonic()
        status = "loss {loss:.4f}  {tokens_per_second:,.0f} tokens/s  {peak_memory_gib:.1f} GiB".format(**metrics)
        if "reward_accuracy" in metrics:
            status += "  margin {reward_margin:.3f}  accuracy {reward_accuracy:.0%}".format(**metrics)
        if self.first is None:
            self.first = step, now  # it includes compiling, so the estimate starts after it
        else:
            left = (now - self.first[1]) / (step - self.first[0]) * (self.steps - step)
            status += f"  {timedelta(seconds=round(left))} left"
        self.bar.update(self.task, completed=step, description=status)
        if "eval_loss" in metrics:
            log.info("step %d/%d  %s  eval loss %.4f", step, self.steps, status, metrics["eval_loss"])
        elif self.bar.disable and (now - self.last_line >= _SECONDS_BETWEEN_LINES or step == self.steps):
            log.info("step %d/%d  %s", step, self.steps, status)
            self.last_line = now
