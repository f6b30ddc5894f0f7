"""report.html: one file that needs no network. Plotly draws in the browser, so writing it costs the run little."""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from engine.config.sources import source_names, without_folders
from engine.data import preview
from engine.data.token_file import Rows
from engine.planner.description import describe
from engine.planner.search import Plan
from engine.reporting.metrics import Metrics, last_step, with_step_zero
from engine.reporting.outcome import Fact, as_duration, caution, describe_status, score_facts
from engine.reporting.page import template
from engine.reporting.plots import Plot, lengths_plot, memory_plot, metric_plot
from engine.reporting.rows import RowFindings
from engine.runs import checkpoints
from engine.runs.folder import REPORT_FILE, replace_own
from engine.runs.scores import Scores

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_WRITES = 30
# These become part of every row, so they are as private as the rows.
_KEYS_WITH_ROW_TEXT = ("system_prompt", "prompt_format", "answer_format")


@dataclass
class Standing:
    """What the report shows beside the history, as far as it is known."""

    peak_memory: Sequence[int] = ()  # each rank's, in bytes
    scores: Scores | None = None
    result_step: int | None = None
    findings: RowFindings | None = None


class Report:
    """It may be passed on with the adapter, so it shows no path, and no rows unless report_rows asks for some."""

    def __init__(
        self,
        output: Path,
        total_steps: int,
        plan: Plan,
        train: Rows,
        held_out: Rows,
        settings: dict[str, Any],
        objective_curves: Mapping[str, tuple[str, str]],
        seconds_so_far: Callable[[], float],
    ) -> None:
        """`objective_curves` has a metric's key and a title for each plot's HTML id. The first plot is large."""
        self._path = output / REPORT_FILE
        self._total_steps = total_steps
        self._plan = plan
        self._seconds_so_far = seconds_so_far
        self._model_name = without_folders(settings["model"])
        self._row_counts = f"{len(train):,} training rows, {len(held_out):,} for validation"
        self._last_write_time = -math.inf
        # So that the runs which train together spend no more time on their reports than one does.
        self._seconds_between_writes = plan.job.at_once * _SECONDS_BETWEEN_WRITES
        self._has_warned = False
        self._curves = {
            **objective_curves,
            "learning_rate": ("learning_rate", "Learning rate"),
            "grad_norm": ("grad_norm", "Gradient norm, before clipping"),
            "speed": ("tokens_per_second", "Tokens per second"),
        }
        self._lengths_plot = lengths_plot(train)
        rows = train.with_source_names([without_folders(name) for name in train.token_file.sources])
        self._fixed_fields = {
            "name": output.resolve().name,
            "layout": describe(plan),
            "settings": yaml.safe_dump(_shown_settings(settings), sort_keys=False, allow_unicode=True),
            "has_held_out": len(held_out) > 0,
            "has_targets": not train.are_prompts,
            "summary": preview.summary(rows, held_out),
            "samples": preview.samples(rows, plan.job.definition.tokenizer, settings["report_rows"]),
        }

    def write_if_due(self, history: Sequence[Metrics], standing: Standing) -> None:
        if time.monotonic() - self._last_write_time >= self._seconds_between_writes:
            self.write(history, standing)

    def write(self, history: Sequence[Metrics], standing: Standing) -> None:
        scores = standing.scores
        status = describe_status(last_step(history), self._total_steps, standing.result_step)
        facts = [
            Fact("Model", self._model_name),
            Fact("Time", as_duration(self._seconds_so_far()), self._row_counts),
            *(score_facts(scores, standing.result_step) if scores else []),
        ]
        page = template("report.html").render(
            self._fixed_fields,
            status=f"{status}. As of {time.strftime('%Y-%m-%d %H:%M:%S %Z')}.",
            facts=facts,
            has_scores=scores is not None,
            caution=caution(scores, standing.result_step) if scores else "",
            plots=self._plots(history, standing),
            findings=standing.findings,
        )
        try:
            replace_own(self._path, page)
        except OSError as error:  # which is no reason to lose a run
            if not self._has_warned:
                log.warning("%s is not written: %s.", self._path, error.strerror)
            self._has_warned = True
        self._last_write_time = time.monotonic()

    def _plots(self, history: Sequence[Metrics], standing: Standing) -> dict[str, Plot]:
        lines = list(with_step_zero(history))
        saved_steps = sorted(map(checkpoints.step_of, checkpoints.listed(self._path.parent)))
        best = standing.scores.best if standing.scores else None
        plots = {}
        for html_id, (key, title) in self._curves.items():
            if history and key in history[0]:
                plots[html_id] = metric_plot(lines, key, title, saved_steps, best)
        plots["memory"] = memory_plot(self._plan, standing.peak_memory)
        plots["lengths"] = self._lengths_plot
        return plots


def _shown_settings(settings: dict[str, Any]) -> dict[str, Any]:
    shown = dict(settings)
    for key in _KEYS_WITH_ROW_TEXT:
        if settings[key] and not settings["report_rows"]:
            shown[key] = "(shown only with report_rows)"
    shown["model"] = without_folders(settings["model"])
    for key in ("init_adapter", "output_dir", "cache_dir", "resume"):
        if settings[key]:
            shown[key] = Path(settings[key]).name
    shown["reward"] = [Path(name).name for name in settings["reward"]]
    for key in ("data", "eval_data"):
        if settings[key]:
            shown[key] = [without_folders(name) for name in source_names(settings[key])]
    return shown
