"""One run on a loaded base: its optimizer, the two halves of a step, its evaluations, checkpoints and result."""

import logging
import math
import resource
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import chain, islice
from typing import NamedTuple

import torch

from engine.data.packing import tokens_in
from engine.errors import Diverged, NonFiniteLogits
from engine.hardware.profile import GIB
from engine.objectives.interface import eval_batches
from engine.parallel.ranks import Ranks
from engine.reporting.metrics import INITIAL, Metrics, as_json_lines, eval_metrics, last_step
from engine.reporting.progress import ProgressBars, ProgressDisplay
from engine.reporting.recorder import Recorder
from engine.reporting.report import Report
from engine.reporting.trackers import Trackers
from engine.runs.folder import METRICS_FILE, replace_text
from engine.runs.scores import Scores
from engine.training.checkpointing.autosave import Autosaver
from engine.training.checkpointing.snapshot import restore
from engine.training.loop.held_out import evaluate, starting_scores
from engine.training.loop.report_rows import RowReporter
from engine.training.loop.resume import has_older_labels
from engine.training.loop.run import Run
from engine.training.model import Model, PendingBatch
from engine.training.optimizer import Optimizer
from engine.training.starting_weights import StartingWeights

log = logging.getLogger(__name__)

_MOST_CONSECUTIVE_FAILURES = 3


class Step(NamedTuple):
    """One that has begun."""

    trainer: "Trainer"
    batch: PendingBatch
    tokens: int
    start_time: float


class _PeakMemory(NamedTuple):
    allocated: int
    reserved: int


class Trainer:
    """All that a checkpoint holds changes only inside `changing_state`, so that a signal can save at any time."""

    def __init__(
        self,
        run: Run,
        model: Model,
        optimizer: Optimizer,
        bars: ProgressBars,
        changing_state: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """It brings the model, which is as before step 1, to where the run stands."""
        self.run = run
        self.has_ended = False
        self._model = model
        self._optimizer = optimizer
        self._objective = run.objective
        self._changing_state = changing_state
        config = run.config
        recorded = run.begin_output()
        self._starting_weights = StartingWeights(model) if config.report_rows or run.objective.needs_start else None
        self._scores = self._prepare_and_restore()
        self._recorder = self._make_recorder(recorded, bars) if model.ranks.rank == 0 else None
        self._autosaver = Autosaver(config, model, optimizer, run.objective, run.record, run.start, run.seconds_so_far)
        # An epoch has at least one step, so this many epochs are always enough.
        self._batches = islice(run.batches(epochs=run.total_steps), optimizer.steps, None)
        self._consecutive_failures = 0

    def begin_step(self) -> Step | None:
        """Get the next step's rows and loss ready for the base. None if the run ends instead."""
        with self._ending_on_divergence():
            if self.run.awaits_evaluation():
                self._evaluate_and_record()
            if not self.run.has_steps_left(self._scores):
                self._finish()
                return None
            start_time = time.perf_counter()
            objective = self._objective
            objective.standing = objective.standing._replace(steps_done=self._optimizer.steps)
            rows = objective.rows_for(self._model, next(self._batches), self._as_before_training)
            batch = PendingBatch(self._model, objective.loss_of(self._model, rows))
            return Step(self, batch, sum(map(tokens_in, rows)), start_time)
        return None

    def update(self, step: Step, tokens_per_second: Callable[[], float]) -> None:
        """Wait for the step's gradient, and take the optimizer's step."""
        model = self._model
        learning_rate = self._optimizer.learning_rate
        # An fp16 gradient that overflows is routine, as long as the loss scale can still be lowered.
        may_overflow = model.trainable.can_lower_loss_scale
        loss = step.batch.finish().item()
        with self._changing_state():
            grad_norm = self._optimizer.step()
            if model.device.type == "cuda":
                # A stop reads the updated state through another stream.
                torch.cuda.current_stream(model.device).synchronize()
            self._autosaver.after_update(time.perf_counter() - step.start_time)
            peaks = model.ranks.gather(_peak_memory(model.device))
            if self._recorder:
                self._recorder.note_peak_memory([peak.reserved for peak in peaks])
            metrics = {
                "step": self._optimizer.steps,
                "loss": loss,
                "grad_norm": grad_norm,
                "learning_rate": learning_rate,
                "tokens": step.tokens,
                "tokens_per_second": tokens_per_second(),
                "peak_memory_gib": max(peak.allocated for peak in peaks) / GIB,
            }
            metrics |= self._objective.step_metrics(model)
            if self._scores and self._optimizer.steps == 1:
                metrics |= eval_metrics(self._scores.before, INITIAL)
            self.run.history.append(metrics)
        succeeded = math.isfinite(loss) and (math.isfinite(grad_norm) or may_overflow)
        self._consecutive_failures = 0 if succeeded else self._consecutive_failures + 1

    def after_update(self) -> None:
        """Record the step, and evaluate and save if those are due."""
        run = self.run
        with self._ending_on_divergence():
            self._evaluate_and_record()
            if self._consecutive_failures == _MOST_CONSECUTIVE_FAILURES or self._ends_without_update():
                raise Diverged(
                    f"Step {self._optimizer.steps}: the loss or its gradient keeps being NaN or infinite, so nothing "
                    "is learned. Lower learning_rate; in fp16, also try more steps, or dtype: bf16 or fp32."
                )
            with self._changing_state():
                self._autosaver.after_step(not self._consecutive_failures, run.history, self._scores, run.total_steps)

    def save_unfinished(self, ranks: Ranks) -> str:
        """Returns where the run stands. A thread passes `ranks` with its own process group."""
        run = self.run
        if run.ending:
            return f"The adapter is saved in {run.output}. Run the same command to add its answers to the report."
        saved = self._autosaver.save_now(ranks, run.history, self._scores)
        if self._recorder:
            replace_text(run.output / METRICS_FILE, as_json_lines(run.history))
        return f"Run the same command to resume from {saved.folder}." if saved else "No step had been completed."

    def close(self) -> None:
        """Wait for what is being written, and write the last report."""
        self._autosaver.close()
        if recorder := self._recorder:
            self._recorder = None
            recorder.close(self.run.history)

    def progress(self) -> int:
        return self._objective.progress()

    @contextmanager
    def _ending_on_divergence(self) -> Iterator[None]:
        try:
            yield
        except (Diverged, NonFiniteLogits) as error:
            with self._changing_state():
                self.run.divergence = error.with_traceback(None)  # whose frames would keep the adapter alive
                self._end()

    def _end(self) -> None:
        self.has_ended = True
        self.close()

    def _prepare_and_restore(self) -> Scores | None:
        """The objective and the first score come first, since they need the model as it was before any step."""
        run = self.run
        saved = run.start.saved
        upcoming = chain(run.batches(epochs=1), eval_batches(run.data.held_out))
        self._objective.prepare(self._model, upcoming, saved.folder if saved else None)
        scores = starting_scores(run.config, run.data, self._model, self._objective, saved, run.history)
        if saved:
            restore(saved, self._model, self._optimizer)
            log.info("Resuming from %s.", saved.folder)
        if has_older_labels(run.start, run.record):
            log.warning(
                "The tokens differ from the checkpoint's. The run continues with this version's corrected labels."
            )
        return scores

    def _make_recorder(self, recorded: list[Metrics], bars: ProgressBars) -> Recorder:
        run = self.run
        report = Report(
            run.output,
            run.total_steps,
            self._model.plan,
            run.data.train,
            run.data.held_out,
            run.resolved_config(),
            self._objective.plots(),
            run.seconds_so_far,
        )
        trackers = Trackers(run.config, self._optimizer.run_id, last_step(recorded), in_sweep=bool(run.name))
        progress = ProgressDisplay(bars, run.label, run.total_steps, self._objective.describe_metrics)
        recorder = Recorder(run.output, recorded, report, trackers, progress)
        recorder.note_scores(self._scores)
        return recorder

    def _as_before_training(self) -> AbstractContextManager[None]:
        assert self._starting_weights
        return self._starting_weights.in_use(self._changing_state)

    def _ends_without_update(self) -> bool:
        is_last_step = self._optimizer.steps == self.run.total_steps
        return is_last_step and not any(math.isfinite(line["grad_norm"]) for line in self.run.history)

    def _evaluate_and_record(self) -> None:
        """Evaluate if that is due, and record the last step's metrics either way."""
        history = self.run.history
        score = None
        if self.run.awaits_evaluation():
            score = evaluate(self._model, self._objective, self.run.data, self._optimizer.steps)
        with self._changing_state():
            if score and self._scores:
                self._scores = self._scores.after(score)
                # A new dict, since a checkpoint that is being written may hold the old one.
                history[-1] = history[-1] | eval_metrics(score)
            if self._recorder:
                self._recorder.note_scores(self._scores)
                self._recorder.record(history[-1])

    def _finish(self) -> None:
        run = self.run
        with self._changing_state():
            saved = self._autosaver.save_now(run.ranks, run.history, self._scores)
            assert saved
            self._autosaver.note_reported_rows(0)
            ending = run.publish(saved)
            if self._recorder:
                self._recorder.note_result(ending.result_step)
            if not run.config.report_rows:
                self._end()
        if run.config.report_rows:
            self._complete_report()

    def _complete_report(self) -> None:
        """It comes after the result is safe, since sampling takes long and may fail."""
        run = self.run
        if self._recorder:
            self._recorder.write_report()
        reporter = RowReporter(run.config, run.data, self._model, self._objective, self._starting_weights, run.output)
        findings = reporter.examine()
        with self._changing_state():
            if self._recorder:
                self._recorder.note_findings(findings)
            if findings.is_complete:
                self._autosaver.note_reported_rows(run.config.report_rows)
            self._end()


def _peak_memory(device: torch.device) -> _PeakMemory:
    if device.type == "cuda":
        return _PeakMemory(torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device))
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return _PeakMemory(resident, resident)
