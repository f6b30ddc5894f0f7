"""When `engine.train` saves a checkpoint, and which ones it keeps.

Rank 0 writes in a thread, so that training only waits for the copies to the host.
"""

import math
import time
from collections.abc import Callable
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
from engine.runs.folder import METRICS_FILE, Start
from engine.runs.scores import Scores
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
_REPORT_BYTES = 12 << 20  # for two copies of report.html, as the old one stays until the new one is complete


class Autosaver:
    """Every rank makes the same calls."""

    def __init__(
        self,
        config: Config,
        model: Model,
        optimizer: Optimizer,
        objective: Objective,
        record: dict[str, Any],
        start: Start,
        seconds_so_far: Callable[[], float],
    ) -> None:
        """`record` goes into every checkpoint.json."""
        newest = start.saved if start.is_own else None
        self._model = model
        self._optimizer = optimizer
        self._objective = objective
        self._folder = Path(config.output_dir).expanduser()
        self._save_steps = config.save_steps
        self._retention = _retention(config, newest)
        self._record = record | {"retention": asdict(self._retention)}
        self._seconds_so_far = seconds_so_far
        self._newest = newest
        self._start_elsewhere = None if start.is_own else start.saved
        self._provisional_steps = newest.provisional_steps if newest else []
        self._last_save_step = newest.step if newest else 0
        # The newest checkpoint that stays even if it is no longer the best.
        steps_on_disk = map(checkpoints.step_of, checkpoints.listed(self._folder))
        self._last_regular_step = max(
            (step for step in steps_on_disk if step not in self._provisional_steps), default=0
        )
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

    def after_step(self, succeeded: bool, history: list[Metrics], scores: Scores | None, total_steps: int) -> None:
        """Start to save, if that is due or the step is the best so far."""
        ranks = self._model.ranks

        def maintain_and_decide() -> bool:
            if self._pending_write and self._pending_write.done():
                self._finish_write()
            # A step that succeeds shows that the checkpoint before it is good. Only then do older ones go.
            if succeeded and self._prune_is_pending:
                self._start_pruning()
                self._prune_is_pending = False
            return self._is_due()

        is_due = ranks.on_first(maintain_and_decide) and succeeded
        step = self._optimizer.steps
        is_best = bool(scores and scores.best and scores.best.step == step)
        if not is_due and not is_best:
            return
        ranks.on_first(self._finish_write)
        if step < total_steps:
            if not is_due:
                self._provisional_steps = [*self._provisional_on_disk(), step]
            if self._retention.keep is None:
                # If all checkpoints are kept, whole histories would take quadratic space. So each has only its new
                # lines, and the line before those, by which `read_history` finds the earlier ones.
                new_lines = step - self._last_regular_step
                history = history[-new_lines - 1 :]
        self._start_save(ranks, history, scores)

    def save_now(self, ranks: Ranks, history: list[Metrics], scores: Scores | None) -> Saved | None:
        """Returns once the last completed step is on the disk. A thread passes `ranks` with its own process group."""
        if self._optimizer.steps != self._last_save_step:
            ranks.on_first(self._finish_write)
            self._start_save(ranks, history, scores)

        def finish() -> Saved | None:
            self._finish_write()
            # A run that has taken no step since its checkpoint may still have evaluated, or have got keep_best.
            self._amend({"config": self._record["config"], "scores": scores.to_record() if scores else None})
            # After a loss that is not finite, an older checkpoint may be the only good one.
            if history and math.isfinite(history[-1]["loss"]):
                self._start_pruning().result()
            return self._newest

        return ranks.on_first(finish)

    def note_reported_rows(self, count: int) -> None:
        """Record in the last checkpoint how many rows the finished run's report shows, for the run's next start."""

        def amend() -> None:
            if self._newest and self._newest.record.get("reported_rows", 0) != count:
                self._amend({"reported_rows": count})

        self._model.ranks.on_first(amend)

    def close(self) -> None:
        self._writer.shutdown()

    def _is_due(self) -> bool:
        if self._save_steps:
            return self._optimizer.steps % self._save_steps == 0
        return time.monotonic() - self._last_save_time >= SECONDS_BETWEEN_SAVES

    def _provisional_on_disk(self) -> list[int]:
        return [step for step in self._provisional_steps if checkpoints.folder_of(self._folder, step).exists()]

    def _start_save(self, ranks: Ranks, history: list[Metrics], scores: Scores | None) -> None:
        """The write before it must have finished, so that the host never holds two snapshots."""
        snapshot = Snapshot.take(self._model, self._optimizer, ranks, self._host_copy)
        add_objective_files = self._objective.saver(self._optimizer.steps)
        history = list(history)  # the run adds to the original while the thread writes
        record = self._record | {
            "scores": scores.to_record() if scores else None,
            "provisional": self._provisional_steps,
            "seconds": self._seconds_so_far(),
        }
        self._last_save_step = self._optimizer.steps
        if self._last_save_step not in self._provisional_steps:
            self._last_regular_step = self._last_save_step
        self._last_save_time = time.monotonic()
        self._prune_is_pending = True

        def add_files(folder: Path) -> None:
            (folder / METRICS_FILE).write_text(as_json_lines(history), encoding="utf-8")
            add_objective_files(folder)

        def write() -> Saved:
            saved = snapshot.write(self._folder, record, add_files)
            self._bring_best_here(saved)
            return saved

        if ranks.rank == 0:
            self._pending_write = self._writer.submit(write)

    def _bring_best_here(self, first: Saved) -> None:
        """A run that resumes from another folder copies the best checkpoint, so that it needs that folder no more.

        It does so after its own first one. Were the copy its only checkpoint, a restart would resume from there.
        """
        start = self._start_elsewhere
        self._start_elsewhere = None
        if start and first.best_step is not None and first.best_step < first.step and first.best_step <= start.step:
            best = checkpoints.of_same_run(start, first.best_step)
            if best:
                checkpoints.copy(best, self._folder)

    def _amend(self, fields: dict[str, Any]) -> None:
        newest = self._newest
        if newest and any(newest.record.get(name) != value for name, value in fields.items()):
            self._newest = checkpoints.amend(newest, fields)

    def _start_pruning(self) -> Future[None]:
        return self._writer.submit(checkpoints.prune, self._folder, self._retention)

    def _finish_write(self) -> None:
        """Wait for the checkpoint that is being written, and raise what writing it has raised."""
        write = self._pending_write
        if write:
            self._pending_write = None
            self._newest = write.result()


def disk_space_needed(config: Config, job: Job, output: Path, steps_left: int, has_held_out: bool) -> int:
    """For what the rest of the run writes, in bytes."""
    new_checkpoints = math.ceil(steps_left / config.save_steps) + 1 if config.save_steps else steps_left
    if kept := _retention(config, None).keep:
        # There is one more than is kept, since the old one goes only after the new one is complete.
        room_for = max(kept + 1 - len(checkpoints.listed(output)), 1)
        new_checkpoints = min(new_checkpoints, room_for)
    if has_held_out and config.eval_steps:
        # The best, and a better one that is being written.
        new_checkpoints = min(new_checkpoints + 2, steps_left)
    tokenizer_bytes = _TOKENIZER_BYTES_PER_TOKEN * job.spec.vocab
    result_bytes = job.adapter_bytes + tokenizer_bytes + _REPORT_BYTES
    return new_checkpoints * (job.checkpoint_bytes + tokenizer_bytes) + result_bytes


def _retention(config: Config, newest: Saved | None) -> Retention:
    if config.save_total_limit:
        return Retention(config.save_total_limit)
    return Retention.by_default(None if config.save_steps else _TIMED_CHECKPOINTS_KEPT, newest)
