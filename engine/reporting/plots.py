"""The report's plots, each as the arguments of Plotly.newPlot."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from engine.data import preview
from engine.data.token_file import Rows
from engine.hardware.profile import GIB
from engine.planner.search import Plan
from engine.reporting.metrics import Metrics
from engine.runs.scores import Score

Plot = dict[str, Any]

_MOST_POINTS = 4000  # in a curve
_FEWEST_POINTS_WITHOUT_MARKERS = 50
_COLORS = ["#3b6fd4", "#e07b1a"]  # of a plot's first and second trace
_BEST_COLOR = "#17843f"
_CHECKPOINT_COLOR = "#66717f"
# A sweep's first runs get these. More could not be told apart, so the others are grey.
_RUN_COLORS = [*_COLORS, _BEST_COLOR, "#c9303e", "#8a4fc2", "#12a3b0", "#8c5a3c", "#d660ad"]
_OTHER_RUNS_COLOR = "#b4bcc7"
_MOST_OVERLAID_POINTS = 200  # which also smooths a long run's curve


class RunCurve(NamedTuple):
    name: str
    lines: Sequence[Metrics]
    sets_range: bool  # a diverged run's values would flatten all other curves


def metric_plot(lines: Sequence[Metrics], key: str, title: str, checkpoints: Sequence[int], best: Score | None) -> Plot:
    """A metric by step, together with its value on the validation set if it has one."""
    traces = []
    for name, label in ((key, "training"), (f"eval_{key}", "validation")):
        if lines_with_it := [line for line in lines if name in line]:
            traces.append(_curve(lines_with_it, name) | {"name": label})
    has_legend = key == "loss" or len(traces) > 1
    if checkpoints:
        traces.append(_checkpoint_marks(checkpoints))
    if best and key == best.name:
        marker = {"symbol": "star", "size": 15, "color": _BEST_COLOR, "line": {"color": "white", "width": 1}}
        traces.append({"name": "best", "mode": "markers", "marker": marker, "x": [best.step], "y": [best.value]})
    plot = _plot(title, "step", traces)
    plot["layout"]["showlegend"] = has_legend
    # The checkpoints' marks have an axis of their own, so that they lie at the bottom whatever the metric's range is.
    plot["layout"]["yaxis2"] = {"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True}
    return plot


def run_color(index: int) -> str:
    return _RUN_COLORS[index] if index < len(_RUN_COLORS) else _OTHER_RUNS_COLOR


def overlaid_plot(runs: Sequence[RunCurve], key: str, title: str) -> Plot:
    """One metric of several runs. A trace's `meta` is its run's index, and the plot's `span` the values to show."""
    with_key = [[line for line in run.lines if key in line] for run in runs]
    # It is the same for all runs, so that a short one is no noisier than the others.
    lines_per_point = math.ceil(max(map(len, with_key)) / _MOST_OVERLAID_POINTS)
    traces = []
    shown: list[float] = []
    for index, (run, lines) in enumerate(zip(runs, with_key, strict=True)):
        if not lines:
            continue
        trace: dict[str, Any] = _curve(lines, key, lines_per_point) | {
            "name": run.name,
            "meta": index,
            "line": {"color": run_color(index), "width": 1.5},
            "marker": {"size": 4},
            "hovertemplate": "%{fullData.name}<br>step %{x}: %{y}<extra></extra>",
        }
        traces.append(trace)
        if run.sets_range:
            shown += [value for value in trace["y"] if value is not None]
    if lines_per_point > 1:
        title += f" (means of {lines_per_point})"
    plot = _plot(title, "step", traces[::-1])  # the best is drawn last, on top
    plot["layout"]["showlegend"] = False  # the table is the legend
    plot["layout"]["margin"]["t"] = 40
    plot["span"] = [min(shown), max(shown)] if shown else None
    return plot


def _curve(lines: Sequence[Metrics], key: str, lines_per_point: int = 0) -> dict[str, Any]:
    """In a long run, each point is the mean of several steps. A point without a finite value leaves a gap."""
    lines_per_point = lines_per_point or math.ceil(len(lines) / _MOST_POINTS)
    steps = []
    means = []
    for start in range(0, len(lines), lines_per_point):
        window = lines[start : start + lines_per_point]
        finite = [line[key] for line in window if math.isfinite(line[key])]
        steps.append(window[-1]["step"])
        means.append(sum(finite) / len(finite) if finite else None)
    return {
        "mode": "lines+markers" if len(steps) < _FEWEST_POINTS_WITHOUT_MARKERS else "lines",
        "x": steps,
        "y": means,
    }


def _checkpoint_marks(steps: Sequence[int]) -> dict[str, Any]:
    return {
        "name": "checkpoint",
        "mode": "markers",
        "marker": {"symbol": "triangle-up", "size": 9, "color": _CHECKPOINT_COLOR},
        "x": steps,
        "y": [0.02] * len(steps),
        "yaxis": "y2",
        "hovertemplate": "checkpoint-%{x:d}<extra></extra>",
    }


def memory_plot(plan: Plan, measured: Sequence[int]) -> Plot:
    labels = [f"{number}: {rank.placement.gpu.name}" for number, rank in enumerate(plan.ranks)]
    planned = [rank.memory.peak for rank in plan.ranks]
    bars = [
        {"type": "bar", "name": name, "x": labels, "y": [round(size / GIB, 3) for size in sizes]}
        for name, sizes in (("planned", planned), ("measured", measured))
    ]
    is_cpu = plan.ranks[0].placement.gpu.capability is None
    title = "Peak GiB, with the libraries if measured" if is_cpu else "Peak GiB, reserved by torch"
    plot = _plot(title, "rank", bars, x_type="category")
    plot["layout"]["showlegend"] = True  # also if this start has measured nothing
    return plot


def lengths_plot(rows: Rows) -> Plot:
    labels = []
    counts = []
    for shortest, longest, count in preview.histogram(rows):
        labels.append(f"{shortest:,}-{longest:,}")
        counts.append(count)
    bars = {"type": "bar", "name": "rows", "x": labels, "y": counts}
    return _plot("Rows by length", "tokens", [bars], x_type="category")


def _plot(title: str, x_title: str, traces: list[dict[str, Any]], x_type: str = "linear") -> Plot:
    layout = {
        "title": {"text": title, "font": {"size": 15}, "x": 0.02, "y": 1, "yanchor": "top", "pad": {"t": 10}},
        "font": {"family": "system-ui, sans-serif"},
        "colorway": _COLORS,
        "margin": {"l": 55, "r": 10, "t": 60, "b": 45},
        "xaxis": {"title": {"text": x_title}, "type": x_type, "automargin": True, "zeroline": False},
        "yaxis": {"tickformat": ",.5~r", "automargin": True},
        "legend": {"orientation": "h", "x": 1, "xanchor": "right", "y": 1, "yanchor": "bottom", "font": {"size": 11}},
    }
    return {"data": traces, "layout": layout}
