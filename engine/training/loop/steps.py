"""The steps of the runs that train together, from where they stand to their ends or to a signal.

They go in rounds. Each run that is free begins a step, those steps go through the base together, and their runs are
updated. A single run is the case of one step in each round.
"""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from engine.adapters.lora import count_values
from engine.config.schema import OptimizerSettings
from engine.errors import Diverged, InputError, RewardError
from engine.parallel.ranks import Ranks
from engine.reporting.progress import ProgressBars
from engine.training.loop.run import Run
from engine.training.loop.stop_watcher import StopWatcher
from engine.training.loop.trainer import Step, Trainer
from engine.training.model import Model, start_batches
from engine.training.optimizer import Optimizer

log = logging.getLogger(__name__)

_OPTIMIZER_KEYS = set(OptimizerSettings.model_fields)
_SWEEP_IS_SAVED = "Each run's last completed step is saved. Run the same command to resume."


class StepLoop:
    """Every rank makes the same calls."""

    def __init__(self, runs: Sequence[Run], models: Sequence[Model], report: Callable[[bool], None]) -> None:
        """Each run has its model, and those have one base. `report` is called after each round, and with True last."""
        self._base = models[0].base
        self._ranks = models[0].ranks
        self._report = report
        optimizers = [
            Optimizer(model, total_steps=run.total_steps, **run.config.model_dump(include=_OPTIMIZER_KEYS))
            for run, model in zip(runs, models, strict=True)
        ]
        max(models, key=_adapter_size).check_memory()
        data = runs[0].data
        work = f"{len(data.train):,} rows for {runs[0].total_steps:,} steps"
        if data.held_out:
            work += f", with {len(data.held_out):,} validation rows"
        log.info("Memory check passed. Training on %s.", work)
        self._bars = ProgressBars()
        self._watcher = StopWatcher(self._ranks)
        self._trainers: list[Trainer] = []
        for run, model, optimizer in zip(runs, models, optimizers, strict=True):
            if run.name:
                log.info("Preparing %s.", run.name)
            self._trainers.append(Trainer(run, model, optimizer, self._bars, self._watcher.changing_state))

    def run(self, is_last_group: bool) -> None:
        """After it, each run has its ending or has diverged."""
        try:
            with self._watcher.running(self._progress, self._save_and_stop):
                if self._ranks.rank == 0:
                    self._bars.open()
                try:
                    self._take_rounds()
                except RewardError as error:
                    # Every rank has raised it, between two steps.
                    with self._watcher.changing_state():
                        where_it_stands = self._save_unfinished(self._ranks)
                    raise InputError(f"{error} {where_it_stands}") from None
        finally:
            self._close()
        if not is_last_group:
            self._watcher.raise_if_signalled(self._ranks, _SWEEP_IS_SAVED)

    def _take_rounds(self) -> None:
        under_way: list[Step] = []
        # In the order of their updates, so that they take turns at being last and none runs ahead.
        free = self._trainers
        while free:
            begun = [step for trainer in free if not trainer.has_ended and (step := trainer.begin_step())]
            start_time = min((step.start_time for step in begun), default=time.perf_counter())
            if begun:
                start_batches([step.batch for step in begun])
            under_way += begun
            # The last step keeps a pipeline's stages busy while the others end, and so it never drains.
            leaves_last = self._base.mode.lag > 0 and len(under_way) > 1 and bool(begun)
            due = under_way[:-1] if leaves_last else under_way
            under_way = under_way[len(due) :]
            self._update(due, start_time)
            self._report(False)
            free = [step.trainer for step in due]

    def _update(self, steps: Sequence[Step], start_time: float) -> None:
        def tokens_per_second() -> float:
            """Of the base, since the steps have no times of their own."""
            return sum(step.tokens for step in steps) / (time.perf_counter() - start_time)

        for step in steps:
            step.trainer.update(step, tokens_per_second)
        for step in steps:
            step.trainer.after_update()

    def _progress(self) -> int:
        return self._base.decoder.passes_run() + sum(trainer.progress() for trainer in self._trainers)

    def _save_and_stop(self, ranks: Ranks) -> str | None:
        """The watcher's thread calls it on a signal. It returns where the runs stand, or None if all have ended."""
        if all(trainer.has_ended for trainer in self._trainers):
            return None
        where_it_stands = self._save_unfinished(ranks)
        self._close()
        ranks.wait()
        return where_it_stands

    def _save_unfinished(self, ranks: Ranks) -> str:
        """Returns where the runs stand."""
        if not self._trainers[0].run.name:
            return self._trainers[0].save_unfinished(ranks)
        for trainer in self._trainers:
            if not trainer.has_ended:
                with suppress(Diverged):  # that run resumes from an earlier checkpoint, and is given up then
                    trainer.save_unfinished(ranks)
        return _SWEEP_IS_SAVED

    def _close(self) -> None:
        self._bars.close()
        for trainer in self._trainers:
            trainer.close()
        self._report(True)


def _adapter_size(model: Model) -> int:
    """In the whole model, so that all ranks agree."""
    definition = model.definition
    return count_values(definition.spec, definition.modules, definition.lora)
