"""A run's steps, from where it stands to its end or to a signal."""

import math
import resource
import time
from collections.abc import Iterator
from itertools import islice

import torch

from engine.config.schema import Config
from engine.data.example import batches
from engine.data.packing import Group, tokens_in
from engine.errors import TrainingError
from engine.hardware.profile import GIB
from engine.parallel.ranks import Ranks
from engine.reporting.recorder import Metrics, Recorder, as_lines, last_step
from engine.runs.adapter import publish
from engine.runs.folder import METRICS_FILE, replace_text
from engine.training.checkpointing.autosave import Saver
from engine.training.loop.dataset import Dataset
from engine.training.loop.stop_watcher import Watch

_FAILED_STEPS_ALLOWED = 3  # in a row


def planned_batches(config: Config, data: Dataset, steps: int, epochs: int) -> Iterator[list[Group]]:
    return islice(batches(data.train, config.global_batch_size, config.seed, config.shuffle, epochs), steps)


def awaits_evaluation(config: Config, data: Dataset, history: list[Metrics]) -> bool:
    """Whether the last step is one to evaluate, and has not been. A run may have stopped in between."""
    step = last_step(history)
    is_due = step == data.steps(config) or (config.eval_steps and step % config.eval_steps == 0)
    return bool(data.held_out and history and is_due and "eval_loss" not in history[-1])


class Steps:
    def __init__(
        self, config: Config, data: Dataset, saver: Saver, history: list[Metrics], recorder: Recorder | None
    ) -> None:
        self.config, self.data, self.saver, self.history, self.total = config, data, saver, history, data.steps(config)
        self.task, self.optimizer, self.model = saver.task, saver.optimizer, saver.task.model
        self.recorder = recorder  # on rank 0
        self.watch = Watch(self.model.ranks, self.model.decoder.passes_run, self._save_and_stop)
        self.is_finished = False

    def run(self) -> None:
        try:
            with self.watch.running():
                if self.recorder:
                    self.recorder.open()
                self._run()
        finally:
            self.saver.close()
            if self.recorder:
                self.recorder.close()

    def _run(self) -> None:
        if awaits_evaluation(self.config, self.data, self.history):
            self._evaluate_and_record()
        failures, planned = 0, planned_batches(self.config, self.data, self.total, epochs=self.total)
        for batch in islice(planned, self.optimizer.steps, None):
            failures = 0 if self._step(batch) else failures + 1
            self._evaluate_and_record()
            step = self.optimizer.steps
            ends_unchanged = step == self.total and not any(math.isfinite(line["grad_norm"]) for line in self.history)
            if failures == _FAILED_STEPS_ALLOWED or ends_unchanged:
                raise TrainingError(
                    f"Step {step}: the loss or its gradient keeps being NaN or infinite, so nothing is learned. "
                    "Lower learning_rate; in fp16, also try more steps, or dtype: bf16 or fp32."
                )
            with self.watch.changing():
                self.saver.after_step(not failures, self.history, self.total)
        with self.watch.changing():
            saved = self.saver.save_now(self.model.ranks, self.history)
            assert saved
            self.model.ranks.on_first(lambda: publish(self.saver.folder, saved))
            self.is_finished = True

    def _step(self, batch: list[Group]) -> bool:
        """Returns whether it was sound."""
        model, start = self.model, time.perf_counter()
        learning_rate, can_back_off = self.optimizer.learning_rate, model.scaler.can_back_off
        loss = self.task.forward_backward(batch).item()
        with self.watch.changing():
            grad_norm, tokens, peak = self.optimizer.step(), sum(map(tokens_in, batch)), _peak_once_idle(model.device)
            self.saver.after_update(time.perf_counter() - start)
            allocated, reserved = zip(*model.ranks.gather(peak), strict=True)
            if self.recorder:
                self.recorder.report.peaks = reserved
            metrics = {
                "step": self.optimizer.steps,
                "loss": loss,
                "grad_norm": grad_norm,
                "learning_rate": learning_rate,
                "tokens": tokens,
                "tokens_per_second": tokens / (time.perf_counter() - start),
                "peak_memory_gib": max(allocated) / GIB,
            }
            self.history.append(metrics | self.task.metrics(batch))
        # An fp16 gradient that overflows is routine: the loss scale backs off.
        return math.isfinite(loss) and (math.isfinite(grad_norm) or can_back_off)

    def _evaluate_and_record(self) -> None:
        found = (
            self.task.evaluate(self.data.held_out) if awaits_evaluation(self.config, self.data, self.history) else {}
        )
        with self.watch.changing():
            self.history[-1] = self.history[-1] | {f"eval_{name}": value for name, value in found.items()}
            if self.recorder:
                self.recorder.record(self.history[-1])

    def _save_and_stop(self, ranks: Ranks) -> str | None:
        if self.is_finished:
            return None
        saved = self.saver.save_now(ranks, self.history)
        if self.recorder:
            replace_text(self.saver.folder / METRICS_FILE, as_lines(self.history))
            self.recorder.close()
        ranks.wait()
        return f"Run the same command to go on from {saved.folder}." if saved else "No step had been completed."


def _peak_once_idle(device: torch.device) -> tuple[int, int]:
    """Allocated and reserved. The wait lets another stream read the updated state."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
        return torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,) * 2
