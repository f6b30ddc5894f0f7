"""report.html: one file that needs no network. Plotly draws in the browser, so writing it costs the run little."""

import functools
import logging
import math
import time
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import yaml

from engine.config.values import source_names, without_folders
from engine.data import preview
from engine.data.token_file import Rows
from engine.hardware.profile import GIB
from engine.planner.report import describe
from engine.planner.search import Plan
from engine.runs.folder import OWN_MARK, REPORT_FILE, replace_own

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_WRITES = 30
_MOST_POINTS = 4000
_CURVES = {
    "loss": ("Loss", ("loss", "eval_loss")),
    "reward": ("Reward margin", ("reward_margin", "eval_reward_margin")),
    "learning_rate": ("Learning rate", ("learning_rate",)),
    "grad_norm": ("Gradient norm, before clipping", ("grad_norm",)),
    "speed": ("Tokens per second", ("tokens_per_second",)),
}


class Report:
    def __init__(
        self, folder: Path, steps: int, plan: Plan, train: Rows, held_out: Rows, settings: dict[str, Any]
    ) -> None:
        """It may be passed on with the adapter, so it has no path, and no rows unless report_rows asks for some."""
        self.path, self.steps, self.plan = folder / REPORT_FILE, steps, plan
        self.peaks: Sequence[int] = ()  # each rank's, in bytes
        self._written, self._has_failed = -math.inf, False
        self._lengths = preview.histogram(train)
        sources = [without_folders(name) for name in train.store.sources]
        rows = train.named(sources)
        self._fixed = {
            "mark": OWN_MARK,
            "name": folder.resolve().name,
            "layout": describe(plan),
            "settings": yaml.safe_dump(_without_paths(settings), sort_keys=False, allow_unicode=True),
            "summary": preview.summary(rows, held_out),
            "samples": preview.samples(rows, plan.job.definition.tokenizer, settings["report_rows"]),
        }

    def update(self, history: Sequence[dict[str, float]]) -> None:
        if time.monotonic() - self._written >= _SECONDS_BETWEEN_WRITES:
            self.write(history)

    def write(self, history: Sequence[dict[str, float]]) -> None:
        """A report that cannot be written is no reason to lose a run."""
        plots = {
            name: _plot(title, "step", [_curve(history, key) for key in keys if any(key in line for line in history)])
            for name, (title, keys) in _CURVES.items()
            if any(keys[0] in line for line in history[:1])
        }
        step = history[-1]["step"] if history else 0
        status = f"Step {step:,} of {self.steps:,}, as of {time.strftime('%Y-%m-%d %H:%M:%S %Z')}."
        page = _template().render(self._fixed, status=status, plots=plots | self._bars())
        try:
            replace_own(self.path, page)
        except OSError as error:
            if not self._has_failed:
                log.warning("%s is not written: %s.", self.path, error.strerror)
            self._has_failed = True
        self._written = time.monotonic()

    def _bars(self) -> dict[str, Any]:
        names = [f"{number}: {rank.placement.gpu.name}" for number, rank in enumerate(self.plan.ranks)]
        sizes = {"planned": [rank.memory.peak for rank in self.plan.ranks], "measured": self.peaks}
        memory = [
            {"type": "bar", "name": name, "x": names, "y": [round(size / GIB, 3) for size in values]}
            for name, values in sizes.items()
        ]
        is_cpu = self.plan.ranks[0].placement.gpu.capability is None
        title = "Peak GiB, " + ("with the libraries if measured" if is_cpu else "reserved by torch")
        bins = [f"{first:,}-{last:,}" for first, last, _ in self._lengths]
        lengths = {"type": "bar", "name": "rows", "x": bins, "y": [count for _, _, count in self._lengths]}
        return {
            "memory": _plot(title, "rank", memory, "category"),
            "lengths": _plot("Rows by length", "tokens", [lengths], "category"),
        }


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    shown = dict(settings)
    for key in ("model", "init_adapter", "output_dir", "cache_dir", "resume"):
        if settings[key]:
            shown[key] = without_folders(settings[key]) if key == "model" else Path(settings[key]).name
    for key in ("data", "eval_data"):
        if settings[key]:
            shown[key] = [without_folders(name) for name in source_names(settings[key])]
    return shown


def _curve(history: Sequence[dict[str, float]], key: str) -> dict[str, Any]:
    """A long run's points are means of neighbours. A value that is not finite leaves a gap."""
    lines = [line for line in history if key in line]
    width = -(-len(lines) // _MOST_POINTS)
    runs = [lines[start : start + width] for start in range(0, len(lines), width)]
    values = [[line[key] for line in run if math.isfinite(line[key])] for run in runs]
    return {
        "name": key.replace("_", " "), "mode": "lines+markers" if len(runs) < 50 else "lines",
        "x": [run[-1]["step"] for run in runs], "y": [sum(each) / len(each) if each else None for each in values],
    }  # fmt: skip


def _plot(title: str, across: str, data: list[dict[str, Any]], axis: str = "linear") -> dict[str, Any]:
    layout = {
        "title": {"text": title, "font": {"size": 15}, "x": 0.02}, "margin": {"l": 55, "r": 10, "t": 40, "b": 50},
        "xaxis": {"title": {"text": across}, "type": axis, "automargin": True}, "yaxis": {"exponentformat": "e"},
        "legend": {"orientation": "h", "x": 1, "xanchor": "right", "y": 1, "yanchor": "bottom"},
    }  # fmt: skip
    return {"data": data, "layout": layout}


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True)
    environment.policies["json.dumps_kwargs"] = {}  # the plots keep their order
    source = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    return environment.from_string(source, {"library": _library()})


def _library() -> str:
    try:
        from plotly.offline import get_plotlyjs
    except ImportError:
        log.warning("plotly is not installed, so the report has no plots. Run `pip install plotly`.")
        return ""
    return get_plotlyjs()
