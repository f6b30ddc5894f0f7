"""What a run shows and writes as it goes: the progress bar, metrics.jsonl and the resolved config."""

import json
import logging
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import yaml
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from engine.errors import InputError
from engine.model.peft_folder import WEIGHTS_FILE

log = logging.getLogger(__name__)

CONFIG_FILE, METRICS_FILE = "lorafleet.yaml", "metrics.jsonl"
_SECONDS_BETWEEN_LINES = 10
# Files that a run would replace.
_KEPT = {WEIGHTS_FILE: "an adapter", "adapter_model.bin": "an adapter", "tokenizer_config.json": "a model or tokenizer"}


def claim_folder(folder: Path) -> None:
    """Find out now, not after training, that the result cannot be saved or would replace another."""
    try:
        for file, what in _KEPT.items():
            if (folder / file).exists():
                raise InputError(f"output_dir: {folder} already holds {what}. Choose another folder, or remove it.")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / METRICS_FILE).touch()
    except OSError as error:
        raise InputError(f"output_dir: {folder} cannot be written ({error.strerror}). Choose another.") from None


class Recorder:
    def __init__(self, folder: Path, steps: int) -> None:
        self.folder, self.steps = folder, steps
        console = Console(stderr=True)
        columns = (MofNCompleteColumn(), BarColumn(bar_width=16), TextColumn("{task.description}"))
        self.bar = Progress(*columns, console=console, disable=not console.is_terminal)
        self.task = self.bar.add_task("", total=steps)
        self.last_line = -math.inf
        self.first_step_end = 0.0

    @contextmanager
    def running(self, config: Mapping[str, Any]) -> Iterator[None]:
        text = yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True)
        (self.folder / CONFIG_FILE).write_text(text, encoding="utf-8")
        (self.folder / METRICS_FILE).write_text("")
        if self.bar.disable:
            yield
        else:
            with self.bar:
                yield

    def record(self, metrics: Mapping[str, float]) -> None:
        # JSON has no NaN, and a stand-in number would be a lie.
        line = json.dumps({key: value if math.isfinite(value) else None for key, value in metrics.items()})
        with (self.folder / METRICS_FILE).open("a") as file:
            file.write(line + "\n")
        step, now = int(metrics["step"]), time.monotonic()
        status = "loss {loss:.4f}  {tokens_per_second:,.0f} tokens/s  {peak_memory_gib:.1f} GiB".format(**metrics)
        if "reward_accuracy" in metrics:
            status += "  margin {reward_margin:.3f}  accuracy {reward_accuracy:.0%}".format(**metrics)
        if step == 1:
            self.first_step_end = now  # it includes compiling, so the estimate starts after it
        else:
            left = (now - self.first_step_end) / (step - 1) * (self.steps - step)
            status += f"  {timedelta(seconds=round(left))} left"
        self.bar.update(self.task, completed=step, description=status)
        if "eval_loss" in metrics:
            log.info("step %d/%d  %s  eval loss %.4f", step, self.steps, status, metrics["eval_loss"])
        elif self.bar.disable and (now - self.last_line >= _SECONDS_BETWEEN_LINES or step == self.steps):
            log.info("step %d/%d  %s", step, self.steps, status)
            self.last_line = now
