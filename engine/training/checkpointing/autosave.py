"""When a run saves, and what it keeps. Rank 0 writes in a thread, so that training only waits for the copies."""

import math
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

from engine.config.schema import Config
from engine.parallel.named_tensors import own_pieces
from engine.parallel.ranks import Ranks
from engine.reporting.recorder import Metrics, as_lines
from engine.runs import checkpoints
from engine.runs.checkpoints import Retention, Saved
from engine.runs.folder import METRICS_FILE
from engine.training.checkpointing.custom_loop import Pieces, Snapshot
from engine.training.optimizer import Optimizer
from engine.training.tasks import NextToken

SECONDS_BETWEEN_SAVES = 600
LONG_STEP_SECONDS = 10
_KEPT_BY_THE_CLOCK = 2


def retention_of(config: Config, last: Saved | None) -> Retention:
    """`last` is the newest checkpoint in output_dir."""
    if config.save_total_limit:
        return Retention(config.save_total_limit)
    return Retention.by_default(None if config.save_steps else _KEPT_BY_THE_CLOCK, last)


class Saver:
    def __init__(
        self, config: Config, task: NextToken, optimizer: Optimizer, record: dict[str, Any], last: Saved | None
    ) -> None:
        self.task = task
        self.optimizer = optimizer
        self.last = last
        self.folder = Path(config.output_dir).expanduser()
        self.every = config.save_steps
        self.retention = retention_of(config, last)
        self.record = record | {"retention": asdict(self.retention)}
        self._step = last.step if last else 0
        self._time = time.monotonic()
        self._writer = ThreadPoolExecutor(1)
        self._unproven = False
        self._writing: Future[Saved] | None = None
        self._on_host: Pieces | None = None

    def after_update(self, seconds: float) -> None:
        """Where ranks wait for each other inside a step, a stop's copies would wait behind the queued collectives.

        A short step is over in time anyway. After a long one, the copies are made now.
        """
        model, self._on_host = self.task.model, None
        if seconds >= LONG_STEP_SECONDS and model.ranks.size > 1 and not model.mode.can_retry:
            self._on_host = [
                [piece._replace(values=piece.values.to("cpu", copy=True)) for piece in own_pieces(pieces)]
                for pieces in (model.pieces(), self.optimizer.pieces())
            ]

    def after_step(self, is_sound: bool, history: list[Metrics], last_step: int) -> None:
        """A step that works shows that the checkpoint before it is good. Only then do older ones go."""
        ranks = self.task.model.ranks

        def is_due() -> bool:
            if self._writing and self._writing.done():
                self._wait()
            if is_sound and self._unproven:
                self._writer.submit(checkpoints.prune, self.folder, self.retention)
                self._unproven = False
            if self.every:
                return self.optimizer.steps % self.every == 0
            return time.monotonic() - self._time >= SECONDS_BETWEEN_SAVES

        if ranks.on_first(is_due) and is_sound:
            # Where all are kept, whole histories would take quadratic space. One line overlaps, as a link to the last.
            is_one_of_many = self.retention.keep is None and self.optimizer.steps < last_step
            new_lines = self.optimizer.steps - self._step
            self._start(ranks, history[-new_lines - 1 :] if is_one_of_many else history)

    def save_now(self, ranks: Ranks, history: list[Metrics]) -> Saved | None:
        """Returns once the last completed step is on the disk."""
        self._start(ranks, history)

        def finish() -> Saved | None:
            self._wait()
            # After a loss that is not finite, an older checkpoint may be the only good one.
            if history and math.isfinite(history[-1]["loss"]):
                self._writer.submit(checkpoints.prune, self.folder, self.retention).result()
            return self.last

        return ranks.on_first(finish)

    def close(self) -> None:
        self._writer.shutdown()

    def _start(self, ranks: Ranks, history: list[Metrics]) -> None:
        if self.optimizer.steps == self._step:
            return
        ranks.on_first(self._wait)  # so that the host never holds two snapshots
        snapshot, lines = Snapshot.take(self.task.model, self.optimizer, ranks, self._on_host), list(history)
        self._step, self._time, self._unproven = self.optimizer.steps, time.monotonic(), True

        def add_files(folder: Path) -> None:
            (folder / METRICS_FILE).write_text(as_lines(lines), encoding="utf-8")
            self.task.save(folder)

        if ranks.rank == 0:
            self._writing = self._writer.submit(snapshot.write, self.folder, self.record, add_files)

    def _wait(self) -> None:
        if writing := self._writing:
            self._writing = None
            self.last = writing.result()
