"""Each run's progress: a bar on a terminal, and a line in the log now and then anywhere else."""

import logging
import math
import sys
import time
from collections.abc import Callable
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from engine.reporting.metrics import Metrics, held_out_score

log = logging.getLogger(__name__)

# Returns the phrases for those metrics that only some objectives have.
DescribeMetrics = Callable[[Metrics], list[str]]

_SECONDS_BETWEEN_LOG_LINES = 10


class ProgressBars:
    """One above the other, for the runs that train together."""

    def __init__(self) -> None:
        # With None, rich decides, and it may take a pipe for a terminal because of FORCE_COLOR.
        console = Console(stderr=True, force_terminal=None if sys.stderr.isatty() else False)
        self.are_shown = console.is_terminal
        columns = (MofNCompleteColumn(), BarColumn(bar_width=16), TextColumn("{task.description}"))
        self.progress = Progress(*columns, console=console, disable=not self.are_shown)

    def open(self) -> None:
        if self.are_shown:
            self.progress.start()

    def close(self) -> None:
        if self.are_shown:
            self.progress.stop()


class ProgressDisplay:
    def __init__(self, bars: ProgressBars, label: str, total_steps: int, describe_metrics: DescribeMetrics) -> None:
        """`label` starts each line."""
        self._bars = bars
        self._label = label
        self._total_steps = total_steps
        self._describe_metrics = describe_metrics
        self._task = bars.progress.add_task(label, total=total_steps)
        self._last_log_time = -math.inf
        self._first_step_and_time: tuple[int, float] | None = None

    def show(self, metrics: Metrics) -> None:
        step = int(metrics["step"])
        now = time.monotonic()
        phrases = [
            f"loss {metrics['loss']:.4f}",
            f"{metrics['tokens_per_second']:,.0f} tokens/s",
            f"{metrics['peak_memory_gib']:.1f} GiB",
            *self._describe_metrics(metrics),
        ]
        if self._first_step_and_time is None:
            # The first step includes compiling, so the estimate of the time left starts after it.
            self._first_step_and_time = (step, now)
        else:
            first_step, first_time = self._first_step_and_time
            seconds_left = (now - first_time) / (step - first_step) * (self._total_steps - step)
            phrases.append(f"{timedelta(seconds=round(seconds_left))} left")
        status = "  ".join(phrases)
        self._bars.progress.update(self._task, completed=step, description=self._label + status)
        line = f"{self._label}step {step}/{self._total_steps}  {status}"
        log_line_is_due = now - self._last_log_time >= _SECONDS_BETWEEN_LOG_LINES or step == self._total_steps
        if score := held_out_score(metrics):
            log.info("%s  eval %s %.4f", line, score.name, score.value)
        elif log_line_is_due and not self._bars.are_shown:
            log.info("%s", line)
            self._last_log_time = now
