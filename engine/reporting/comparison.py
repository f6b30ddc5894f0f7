"""A sweep's report.html: the table of its runs, and their curves overlaid."""

import html
import logging
import os
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from engine.reporting.metrics import with_step_zero
from engine.reporting.page import template
from engine.reporting.plots import Plot, RunCurve, overlaid_plot, run_color
from engine.reporting.ranking import ComparedRun, Ranking
from engine.runs.folder import REPORT_FILE, replace_own
from engine.text import printable

log = logging.getLogger(__name__)


def write_comparison(folder: Path, runs: Sequence[ComparedRun]) -> str:
    """Returns the table as text. `folder` holds the runs' folders."""
    ranking = Ranking(runs)
    rows = [
        {"cells": row.cells, "name": row.run.name, "color": run_color(index), "link": _link(folder, row.run)}
        for index, row in enumerate(ranking.rows)
    ]
    page = template("comparison.html").render(
        name=folder.resolve().name,
        status=f"{_count_statuses(ranking.runs)}. As of {time.strftime('%Y-%m-%d %H:%M:%S %Z')}.",
        ranking=ranking,
        rows=rows,
        plots=_plots(ranking),
    )
    try:
        replace_own(folder / REPORT_FILE, page)
    except OSError as error:  # the runs are complete without it
        log.warning("%s is not written: %s.", folder / REPORT_FILE, error.strerror)
    best = f"\nThe best result is in {folder / ranking.best.name}" if ranking.best else ""
    return printable(ranking.as_text() + best)


def _link(folder: Path, run: ComparedRun) -> str | None:
    return f"./{quote(run.name)}/{REPORT_FILE}" if os.path.exists(folder / run.name / REPORT_FILE) else None


def _count_statuses(runs: Sequence[ComparedRun]) -> str:
    counts = Counter(run.status.partition(" at step")[0] for run in runs)
    return f"A sweep of {len(runs)}: " + ", ".join(f"{count} {status}" for status, count in counts.items())


def _plots(ranking: Ranking) -> dict[str, Plot]:
    # Plotly reads some HTML in a trace's name.
    curves = [
        RunCurve(html.escape(run.name), list(with_step_zero(run.history)), sets_range=not run.has_diverged)
        for run in ranking.runs
    ]
    metric = ranking.metric
    titles = {f"eval_{metric}": f"Validation {metric}"} if ranking.has_scores else {}
    titles |= {metric: f"Training {metric}", "grad_norm": "Gradient norm, before clipping"}
    return {key: overlaid_plot(curves, key, title) for key, title in titles.items()}
