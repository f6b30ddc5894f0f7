"""report.html: one file that needs no network. Plotly draws in the browser, so writing it costs the run little."""

import functools
import logging
import math
import time
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import yaml

from engine.config.values import source_names, without_folders
from engine.data import preview
from engine.data.token_file import Rows
from engine.hardware.profile import GIB
from engine.planner.description import describe
from engine.planner.search import Plan
from engine.reporting.metrics import Metrics, last_step
from engine.runs.folder import OWN_MARK, REPORT_FILE, replace_own

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_WRITES = 30
_MOST_POINTS = 4000  # in a curve
_FEWEST_POINTS_WITHOUT_MARKERS = 50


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
    ) -> None:
        """`objective_curves` are the objective's own plots: for each HTML id, a metric's key and a title."""
        self._path = output / REPORT_FILE
        self._total_steps = total_steps
        self._plan = plan
        self._last_write_time = -math.inf
        self._has_warned = False
        self._curves = {
            "loss": ("loss", "Loss"),
            **objective_curves,
            "learning_rate": ("learning_rate", "Learning rate"),
            "grad_norm": ("grad_norm", "Gradient norm, before clipping"),
            "speed": ("tokens_per_second", "Tokens per second"),
        }
        self._lengths_plot = _lengths_plot(train)
        rows = train.with_source_names([without_folders(name) for name in train.token_file.sources])
        self._fixed_fields = {
            "mark": OWN_MARK,
            "name": output.resolve().name,
            "layout": describe(plan),
            "settings": yaml.safe_dump(_without_paths(settings), sort_keys=False, allow_unicode=True),
            "summary": preview.summary(rows, held_out),
            "samples": preview.samples(rows, plan.job.definition.tokenizer, settings["report_rows"]),
        }

    def write_if_due(self, history: Sequence[Metrics], peak_memory: Sequence[int]) -> None:
        if time.monotonic() - self._last_write_time >= _SECONDS_BETWEEN_WRITES:
            self.write(history, peak_memory)

    def write(self, history: Sequence[Metrics], peak_memory: Sequence[int]) -> None:
        """`peak_memory` has each rank's, in bytes."""
        plots = {}
        for html_id, (key, title) in self._curves.items():
            if history and key in history[0]:
                plots[html_id] = _metric_plot(history, key, title)
        plots["memory"] = _memory_plot(self._plan, peak_memory)
        plots["lengths"] = self._lengths_plot
        status = f"Step {last_step(history):,} of {self._total_steps:,}, as of {time.strftime('%Y-%m-%d %H:%M:%S %Z')}."
        page = _template().render(self._fixed_fields, status=status, plots=plots)
        try:
            replace_own(self._path, page)
        except OSError as error:  # which is no reason to lose a run
            if not self._has_warned:
                log.warning("%s is not written: %s.", self._path, error.strerror)
            self._has_warned = True
        self._last_write_time = time.monotonic()


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    shown = dict(settings)
    shown["model"] = without_folders(settings["model"])
    for key in ("init_adapter", "output_dir", "cache_dir", "resume"):
        if settings[key]:
            shown[key] = Path(settings[key]).name
    for key in ("data", "eval_data"):
        if settings[key]:
            shown[key] = [without_folders(name) for name in source_names(settings[key])]
    return shown


def _metric_plot(history: Sequence[Metrics], key: str, title: str) -> dict[str, Any]:
    """A metric by step, together with its value on the held-out rows if it has one."""
    curves = []
    for name in (key, f"eval_{key}"):
        if lines := [line for line in history if name in line]:
            curves.append(_curve(lines, name))
    return _plot(title, "step", curves)


def _curve(lines: Sequence[Metrics], key: str) -> dict[str, Any]:
    """In a long run, each point is the mean of several steps. A point without a finite value leaves a gap."""
    lines_per_point = math.ceil(len(lines) / _MOST_POINTS)
    steps = []
    means = []
    for start in range(0, len(lines), lines_per_point):
        window = lines[start : start + lines_per_point]
        finite = [line[key] for line in window if math.isfinite(line[key])]
        steps.append(window[-1]["step"])
        means.append(sum(finite) / len(finite) if finite else None)
    return {
        "name": key.replace("_", " "),
        "mode": "lines+markers" if len(steps) < _FEWEST_POINTS_WITHOUT_MARKERS else "lines",
        "x": steps,
        "y": means,
    }


def _memory_plot(plan: Plan, measured: Sequence[int]) -> dict[str, Any]:
    labels = [f"{number}: {rank.placement.gpu.name}" for number, rank in enumerate(plan.ranks)]
    planned = [rank.memory.peak for rank in plan.ranks]
    bars = [
        {"type": "bar", "name": name, "x": labels, "y": [round(size / GIB, 3) for size in sizes]}
        for name, sizes in (("planned", planned), ("measured", measured))
    ]
    is_cpu = plan.ranks[0].placement.gpu.capability is None
    title = "Peak GiB, with the libraries if measured" if is_cpu else "Peak GiB, reserved by torch"
    return _plot(title, "rank", bars, x_type="category")


def _lengths_plot(rows: Rows) -> dict[str, Any]:
    labels = []
    counts = []
    for shortest, longest, count in preview.histogram(rows):
        labels.append(f"{shortest:,}-{longest:,}")
        counts.append(count)
    bars = {"type": "bar", "name": "rows", "x": labels, "y": counts}
    return _plot("Rows by length", "tokens", [bars], x_type="category")


def _plot(title: str, x_title: str, traces: list[dict[str, Any]], x_type: str = "linear") -> dict[str, Any]:
    """The arguments of Plotly.newPlot."""
    layout = {
        "title": {"text": title, "font": {"size": 15}, "x": 0.02},
        "margin": {"l": 55, "r": 10, "t": 40, "b": 50},
        "xaxis": {"title": {"text": x_title}, "type": x_type, "automargin": True},
        "yaxis": {"exponentformat": "e"},
        "legend": {"orientation": "h", "x": 1, "xanchor": "right", "y": 1, "yanchor": "bottom"},
    }
    return {"data": traces, "layout": layout}


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True)
    environment.policies["json.dumps_kwargs"] = {}  # by default the keys are sorted, which would reorder the plots
    source = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    return environment.from_string(source, {"plotly_script": _plotly_script()})


def _plotly_script() -> str:
    try:
        from plotly.offline import get_plotlyjs
    except ImportError:
        log.warning("plotly is not installed, so the report has no plots. Run `pip install plotly`.")
        return ""
    return get_plotlyjs()
