"""A run's steps, from where it stands to its end or to a signal."""

import math
import resource
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import chain, islice, repeat
from pathlib import Path
from typing import NamedTuple

import torch

from engine.config.schema import Config
from engine.data.example import batches
from engine.data.packing import Group, tokens_in
from engine.errors import InputError, RewardError, TrainingError
from engine.hardware.profile import GIB
from engine.objectives.interface import Objective
from engine.parallel.ranks import Ranks
from engine.reporting.metrics import INITIAL, Metrics, as_json_lines, eval_metrics, held_out_score, last_step
from engine.reporting.recorder import Recorder
from engine.reporting.rows import RowFindings
from engine.runs.checkpoints import Saved
from engine.runs.folder import METRICS_FILE, replace_text
from engine.runs.scores import Scores
from engine.training.checkpointing.autosave import Autosaver
from engine.training.loop.dataset import Dataset
from engine.training.loop.held_out import evaluate
from engine.training.loop.stop_watcher import StopWatcher
from engine.training.loop.summary import Ending
from engine.training.model import Model
from engine.training.optimizer import Optimizer
from engine.training.starting_weights import StartingWeights

_MOST_CONSECUTIVE_FAILURES = 3


class _PeakMemory(NamedTuple):
    allocated: int
    reserved: int


def training_batches(config: Config, data: Dataset, epochs: int) -> Iterator[list[Group]]:
    """The run's batches from its first step on, for at most this many epochs."""
    all_batches = batches(data.train, config.global_batch_size, config.seed, config.shuffle, epochs)
    for_each_step = chain.from_iterable(repeat(batch, config.num_iterations) for batch in all_batches)
    return islice(for_each_step, data.steps(config))


def awaits_evaluation(config: Config, data: Dataset, history: list[Metrics]) -> bool:
    """Whether the last step is one to evaluate, and has not been. A run may have stopped in between."""
    if not data.held_out or not history or held_out_score(history[-1]):
        return False
    step = last_step(history)
    if config.eval_steps and step % config.eval_steps == 0:
        return True
    return step == data.steps(config)


def stops_early(config: Config, scores: Scores | None) -> bool:
    return scores is not None and scores.has_run_out_of(config.early_stopping_patience)


class StepLoop:
    """All that a checkpoint holds changes only inside `changing_state`, so that a signal can save at any time."""

    def __init__(
        self,
        config: Config,
        data: Dataset,
        model: Model,
        optimizer: Optimizer,
        objective: Objective,
        starting_weights: StartingWeights | None,
        autosaver: Autosaver,
        recorder: Recorder | None,
        history: list[Metrics],
        scores: Scores | None,
    ) -> None:
        """Only rank 0 has a `recorder`. `history` and `scores` are those of the steps before this process."""
        self._config = config
        self._data = data
        self._model = model
        self._optimizer = optimizer
        self._objective = objective
        self._starting_weights = starting_weights
        self._autosaver = autosaver
        self._recorder = recorder
        self._history = list(history)
        self._scores = scores
        self._output = Path(config.output_dir).expanduser()
        self._total_steps = data.steps(config)
        self._watcher = StopWatcher(model.ranks, self._progress, self._save_and_stop)
        self._is_published = False
        self._is_finished = False

    def run(
        self, publish: Callable[[Saved, list[Metrics]], Ending], report_on_rows: Callable[[], RowFindings]
    ) -> Ending:
        """Train to the end. Rank 0 then calls `publish` with the last checkpoint, and all call `report_on_rows`."""
        try:
            with self._watcher.running():
                if self._recorder:
                    self._recorder.note_scores(self._scores)
                    self._recorder.open()
                try:
                    self._take_remaining_steps()
                except RewardError as error:
                    # Every rank has raised it, between two steps.
                    with self._watcher.changing_state():
                        where_it_stands = self._save_unfinished(self._model.ranks)
                    raise InputError(f"{error} {where_it_stands}") from None
                ending = self._publish(publish)
                if self._config.report_rows:
                    self._complete_report(report_on_rows)
        finally:
            self._autosaver.close()
            if self._recorder:
                self._recorder.close(self._history)
        return ending

    def _take_remaining_steps(self) -> None:
        if awaits_evaluation(self._config, self._data, self._history):
            self._evaluate_and_record()
        # An epoch has at least one step, so this many epochs are always enough.
        all_batches = training_batches(self._config, self._data, epochs=self._total_steps)
        consecutive_failures = 0
        for batch in islice(all_batches, self._optimizer.steps, None):
            if stops_early(self._config, self._scores):
                break
            succeeded = self._step(batch)
            consecutive_failures = 0 if succeeded else consecutive_failures + 1
            self._evaluate_and_record()
            if consecutive_failures == _MOST_CONSECUTIVE_FAILURES or self._ends_without_update():
                raise TrainingError(
                    f"Step {self._optimizer.steps}: the loss or its gradient keeps being NaN or infinite, so nothing "
                    "is learned. Lower learning_rate; in fp16, also try more steps, or dtype: bf16 or fp32."
                )
            with self._watcher.changing_state():
                self._autosaver.after_step(succeeded, self._history, self._scores, self._total_steps)

    def _step(self, batch: list[Group]) -> bool:
        """Take one step, and return whether it has succeeded."""
        model = self._model
        start_time = time.perf_counter()
        learning_rate = self._optimizer.learning_rate
        # An fp16 gradient that overflows is routine, as long as the loss scale can still be lowered.
        may_overflow = model.trainable.can_lower_loss_scale
        self._objective.standing = self._objective.standing._replace(steps_done=self._optimizer.steps)
        rows = self._objective.rows_for(model, batch, self._as_before_training)
        loss = model.forward_backward(*self._objective.loss_of(model, rows)).item()
        with self._watcher.changing_state():
            grad_norm = self._optimizer.step()
            tokens = sum(map(tokens_in, rows))
            if model.device.type == "cuda":
                # A stop reads the updated state through another stream.
                torch.cuda.current_stream(model.device).synchronize()
            self._autosaver.after_update(time.perf_counter() - start_time)
            peaks = model.ranks.gather(_peak_memory(model.device))
            if self._recorder:
                self._recorder.note_peak_memory([peak.reserved for peak in peaks])
            metrics = {
                "step": self._optimizer.steps,
                "loss": loss,
                "grad_norm": grad_norm,
                "learning_rate": learning_rate,
                "tokens": tokens,
                "tokens_per_second": tokens / (time.perf_counter() - start_time),
                "peak_memory_gib": max(peak.allocated for peak in peaks) / GIB,
            }
            metrics |= self._objective.step_metrics(model)
            if self._scores and self._optimizer.steps == 1:
                metrics |= eval_metrics(self._scores.before, INITIAL)
            self._history.append(metrics)
        return math.isfinite(loss) and (math.isfinite(grad_norm) or may_overflow)

    def _as_before_training(self) -> AbstractContextManager[None]:
        assert self._starting_weights
        return self._starting_weights.in_use(self._watcher.changing_state)

    def _progress(self) -> int:
        return self._model.decoder.passes_run() + self._objective.progress()

    def _ends_without_update(self) -> bool:
        is_last_step = self._optimizer.steps == self._total_steps
        return is_last_step and not any(math.isfinite(line["grad_norm"]) for line in self._history)

    def _evaluate_and_record(self) -> None:
        """Evaluate if that is due, and record the last step's metrics either way."""
        score = None
        if awaits_evaluation(self._config, self._data, self._history):
            score = evaluate(self._model, self._objective, self._data, self._optimizer.steps)
        with self._watcher.changing_state():
            if score and self._scores:
                self._scores = self._scores.after(score)
                # A new dict, since a checkpoint that is being written may hold the old one.
                self._history[-1] = self._history[-1] | eval_metrics(score)
            if self._recorder:
                self._recorder.note_scores(self._scores)
                self._recorder.record(self._history[-1])

    def _publish(self, publish: Callable[[Saved, list[Metrics]], Ending]) -> Ending:
        ranks = self._model.ranks
        with self._watcher.changing_state():
            saved = self._autosaver.save_now(ranks, self._history, self._scores)
            assert saved
            self._autosaver.note_reported_rows(0)
            ending = ranks.on_first(lambda: publish(saved, self._history))
            if self._recorder:
                self._recorder.note_result(ending.result_step)
            self._is_published = True
            self._is_finished = not self._config.report_rows
        return ending

    def _complete_report(self, report_on_rows: Callable[[], RowFindings]) -> None:
        """It comes after the result is safe, since sampling takes long and may fail."""
        if self._recorder:
            self._recorder.write_report()
        findings = report_on_rows()
        with self._watcher.changing_state():
            if self._recorder:
                self._recorder.note_findings(findings)
            if findings.is_complete:
                self._autosaver.note_reported_rows(self._config.report_rows)
            self._is_finished = True

    def _save_and_stop(self, ranks: Ranks) -> str | None:
        """The watcher's thread calls it on a signal. It returns where the run stands, or None if it is finished."""
        if self._is_finished:
            return None
        if self._is_published:
            if self._recorder:
                self._recorder.close(self._history)
            ranks.wait()
            return f"The adapter is saved in {self._output}. Run the same command to add its answers to the report."
        where_it_stands = self._save_unfinished(ranks)
        if self._recorder:
            self._recorder.close(self._history)
        ranks.wait()
        return where_it_stands

    def _save_unfinished(self, ranks: Ranks) -> str:
        """Returns where the run stands."""
        saved = self._autosaver.save_now(ranks, self._history, self._scores)
        if self._recorder:
            replace_text(self._output / METRICS_FILE, as_json_lines(self._history))
        return f"Run the same command to go on from {saved.folder}." if saved else "No step had been completed."


def _peak_memory(device: torch.device) -> _PeakMemory:
    if device.type == "cuda":
        return _PeakMemory(torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device))
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return _PeakMemory(resident, resident)
