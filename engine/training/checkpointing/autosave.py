"""When `engine.train` saves a checkpoint, and which ones it keeps.

Rank 0 writes in a thread, so that training only waits for the copies to the host.
"""

import math
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

from engine.config.schema import Config
from engine.hardware.profile import GIB
from engine.objectives.interface import Objective
from engine.parallel.ranks import Ranks
from engine.planner.job import Job
from engine.reporting.metrics import Metrics, as_json_lines
from engine.runs import checkpoints
from engine.runs.checkpoints import Retention, Saved
from engine.runs.folder import METRICS_FILE, check_space
from engine.training.checkpointing.snapshot import LocalState, Snapshot
from engine.training.model import Model
from engine.training.optimizer import Optimizer

# After such a step the state may be copied to the host ahead of a stop. A state above 1 GiB needs this long for each
# GiB, so that the copies never take more than a few percent of the time.
LONG_STEP_SECONDS = 10
# These two apply if save_steps is not set.
SECONDS_BETWEEN_SAVES = 600
_TIMED_CHECKPOINTS_KEPT = 2

_TOKENIZER_BYTES_PER_TOKEN = 128
_REPORT_BYTES = 12 << 20  # for two copies of report.html, as the old one stays until the new one is whole


class Autosaver:
    """Every rank makes the same calls."""

    def __init__(
        self,
        config: Config,
        model: Model,
        optimizer: Optimizer,
        objective: Objective,
        record: dict[str, Any],
        newest: Saved | None,
    ) -> None:
        """`record` goes into every checkpoint.json. `newest` is the newest checkpoint that output_dir has already."""
        self._model = model
        self._optimizer = optimizer
        self._objective = objective
        self._folder = Path(config.output_dir).expanduser()
        self._save_steps = config.save_steps
        self._retention = _retention(config, newest)
        self._record = record | {"retention": asdict(self._retention)}
        self._newest = newest
        self._last_save_step = newest.step if newest else 0
        self._last_save_time = time.monotonic()
        self._prune_is_pending = False
        self._writer = ThreadPoolExecutor(1)
        self._pending_write: Future[Saved] | None = None
        self._host_copy: LocalState | None = None

    def after_update(self, step_seconds: float) -> None:
        """Copy the state to the host now, if a stop during the next step could not do so in time.

        Where ranks wait for each other inside a step, a stop's copies would wait behind the queued collectives.
        That does no harm if the step is short.
        """
        self._host_copy = None
        if step_seconds < LONG_STEP_SECONDS or self._model.ranks.size == 1 or self._model.mode.can_retry:
            return
        state = LocalState.of(self._model, self._optimizer)
        if step_seconds >= LONG_STEP_SECONDS * state.copied_bytes / GIB:
            self._host_copy = state.on_host()

    def after_step(self, succeeded: bool, history: list[Metrics], total_steps: int) -> None:
        """Start to save, if that is due."""
        ranks = self._model.ranks

        def maintain_and_decide() -> bool:
            if self._pending_write and self._pending_write.done():
                self._finish_write()
            # A step that succeeds shows that the checkpoint before it is good. Only then do older ones go.
            if succeeded and self._prune_is_pending:
                self._start_pruning()
                self._prune_is_pending = False
            return self._is_due()

        is_due = ranks.on_first(maintain_and_decide)
        if not is_due or not succeeded:
            return
        if self._retention.keep is None and self._optimizer.steps < total_steps:
            # If all checkpoints are kept, whole histories would take quadratic space. So each has only its new lines,
            # and the line before those, by which `read_history` finds the earlier ones.
            new_lines = self._optimizer.steps - self._last_save_step
            history = history[-new_lines - 1 :]
        self._start_save(ranks, history)

    def save_now(self, ranks: Ranks, history: list[Metrics]) -> Saved | None:
        """Returns once the last completed step is on the disk. A thread passes `ranks` with its own process group."""
        self._start_save(ranks, history)

        def finish() -> Saved | None:
            self._finish_write()
            # After a loss that is not finite, an older checkpoint may be the only good one.
            if history and math.isfinite(history[-1]["loss"]):
                self._start_pruning().result()
            return self._newest

        return ranks.on_first(finish)

    def close(self) -> None:
        self._writer.shutdown()

    def _is_due(self) -> bool:
        if self._save_steps:
            return self._optimizer.steps % self._save_steps == 0
        return time.monotonic() - self._last_save_time >= SECONDS_BETWEEN_SAVES

    def _start_save(self, ranks: Ranks, history: list[Metrics]) -> None:
        if self._optimizer.steps == self._last_save_step:
            return
        ranks.on_first(self._finish_write)  # so that the host never holds two snapshots
        snapshot = Snapshot.take(self._model, self._optimizer, ranks, self._host_copy)
        history = list(history)  # the run adds to the original while the thread writes
        self._last_save_step = self._optimizer.steps
        self._last_save_time = time.monotonic()
        self._prune_is_pending = True

        def add_files(folder: Path) -> None:
            (folder / METRICS_FILE).write_text(as_json_lines(history), encoding="utf-8")
            self._objective.save(folder)

        if ranks.rank == 0:
            self._pending_write = self._writer.submit(snapshot.write, self._folder, self._record, add_files)

    def _start_pruning(self) -> Future[None]:
        return self._writer.submit(checkpoints.prune, self._folder, self._retention)

    def _finish_write(self) -> None:
        """Wait for the checkpoint that is being written, and raise what writing it has raised."""
        write = self._pending_write
        if write:
            self._pending_write = None
            self._newest = write.result()


def check_disk_space(config: Config, job: Job, output: Path, steps_left: int) -> None:
    """Raise InputError if the disk has no room for what the rest of the run writes."""
    new_checkpoints = math.ceil(steps_left / config.save_steps) + 1 if config.save_steps else steps_left
    if kept := _retention(config, None).keep:
        # There is one more than is kept, since the old one goes only after the new one is whole.
        room_for = max(kept + 1 - len(checkpoints.listed(output)), 1)
        new_checkpoints = min(new_checkpoints, room_for)
    tokenizer_bytes = _TOKENIZER_BYTES_PER_TOKEN * job.spec.vocab
    result_bytes = job.adapter_bytes + tokenizer_bytes + _REPORT_BYTES
    check_space(output, new_checkpoints * (job.checkpoint_bytes + tokenizer_bytes) + result_bytes)


def _retention(config: Config, newest: Saved | None) -> Retention:
    if config.save_total_limit:
        return Retention(config.save_total_limit)
    return Retention.by_default(None if config.save_steps else _TIMED_CHECKPOINTS_KEPT, newest)
