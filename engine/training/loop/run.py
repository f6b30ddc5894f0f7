"""One run, as far as it needs no weights: where it stands, whether it may resume, and what is in its folder."""

import logging
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import yaml

from engine.config.schema import Config
from engine.data.example import batches
from engine.data.packing import Group
from engine.hardware.profile import DTYPES
from engine.objectives.interface import Objective, Standing
from engine.planner.job import Job
from engine.reporting.metrics import Metrics, as_json_lines, held_out_score, last_step, read_history
from engine.runs import folder
from engine.runs.checkpoints import Saved
from engine.runs.folder import Start
from engine.runs.scores import Scores
from engine.training.checkpointing.autosave import disk_space_needed
from engine.training.loop.dataset import Dataset
from engine.training.loop.held_out import basis_of
from engine.training.loop.resume import check_resumable, resolved_config, run_record, seconds_before
from engine.training.loop.summary import Ending, log_ending, write_run_model_card
from engine.training.setup.model_setup import ModelSetup

log = logging.getLogger(__name__)


class Run:
    """Its folder is claimed and its data is read. Every rank makes the same calls."""

    def __init__(
        self, name: str, config: Config, setup: ModelSetup, data: Dataset, objective: Objective, start: Start
    ) -> None:
        """`name` is that of its folder in a sweep, and otherwise empty."""
        self.name = name
        self.label = f"{name}: " if name else ""  # starts the messages that do not name its folder
        self.config = config
        self.setup = setup
        self.ranks = setup.ranks
        self.data = data
        self.objective = objective
        self.start = start
        self.output = Path(config.output_dir).expanduser()
        self.total_steps = data.steps(config)
        objective.standing = Standing(0, self.total_steps, data.steps_per_epoch(config))
        self.record = self.ranks.on_first(lambda: run_record(config, setup, data, objective))
        self.history: list[Metrics] = []
        if saved := start.saved:
            check_resumable(start, self.record, self.total_steps)
            self.history = self.ranks.on_first(lambda: read_history(saved))
        self._earlier_seconds = seconds_before(start.saved, self.history)
        self.start_time = time.monotonic()
        # In the end it has one of these two.
        self.ending: Ending | None = None
        self.divergence: Exception | None = None

    def move_to(self, base: ModelSetup) -> None:
        """Take what is settled for all the runs on a base: its type, its kernels and the embedding rows that train."""
        own = self.setup.definition
        definition = replace(base.definition, lora=own.lora, modules=own.modules, key_form=own.key_form)
        settings = base.settings.model_copy(update={"seed": self.config.seed})
        self.setup = replace(base, settings=settings, definition=definition)

    def note_base(self, identity: dict[str, Any]) -> None:
        """Once the base's weights are fetched, they can be compared with the checkpoint's too."""
        self.record["identity"] |= identity
        if self.start.saved:
            check_resumable(self.start, self.record, self.total_steps)

    def seconds_so_far(self) -> float:
        return self._earlier_seconds + time.monotonic() - self.start_time

    def resolved_config(self) -> dict[str, Any]:
        return resolved_config(self.config, self.setup, self.data)

    def batches(self, epochs: int) -> Iterator[list[Group]]:
        """From its first step on, for at most this many epochs."""
        config = self.config
        all_batches = batches(self.data.train, config.global_batch_size, config.seed, config.shuffle, epochs)
        for_each_step = chain.from_iterable(repeat(batch, config.num_iterations) for batch in all_batches)
        return islice(for_each_step, self.total_steps)

    def awaits_evaluation(self) -> bool:
        """Whether the last step is one to evaluate, and has not been. A run may have stopped in between."""
        if not self.data.held_out or not self.history or held_out_score(self.history[-1]):
            return False
        step = last_step(self.history)
        if self.config.eval_steps and step % self.config.eval_steps == 0:
            return True
        return step == self.total_steps

    def has_steps_left(self, scores: Scores | None) -> bool:
        stops_early = scores is not None and scores.has_run_out_of(self.config.early_stopping_patience)
        return last_step(self.history) < self.total_steps and not stops_early

    def was_finished(self) -> bool:
        """By an earlier command."""
        saved = self.start.saved
        if not saved or not self.start.is_own:
            return False
        config = self.config
        scores = Scores.of(saved)
        # What these keys ask for takes the model, although no step may be left.
        if saved.record.get("config", {}).get("keep_best", False) != config.keep_best:
            return False
        if saved.record.get("reported_rows", 0) != config.report_rows:
            return False
        if not scores and (config.keep_best or config.early_stopping_patience):
            return False
        # Scores on an earlier validation set would pass for those on this one.
        if scores and self.data.held_out and scores.basis != basis_of(config, self.data, self.objective):
            return False
        return not self.has_steps_left(scores) and not self.awaits_evaluation()

    def disk_space_needed(self, job: Job) -> int:
        job = replace(job, definition=self.setup.definition, optimizer=self.config.optimizer)
        steps_left = self.total_steps - last_step(self.history)
        return disk_space_needed(self.config, job, self.output, steps_left, bool(self.data.held_out))

    def begin_output(self) -> list[Metrics]:
        """Write its config and its metrics so far to its folder, and return those."""
        # A step that awaits its evaluation gets its line in metrics.jsonl after that.
        recorded = self.history[:-1] if self.awaits_evaluation() else self.history

        def write() -> None:
            config_text = yaml.safe_dump(self.resolved_config(), sort_keys=False, allow_unicode=True)
            folder.begin(self.output, self.start, config_text, as_json_lines(recorded))

        self.ranks.on_first(write)
        return recorded

    def publish(self, last: Saved) -> Ending:
        """Make its result from its last checkpoint."""
        self._take_dtype_of(last)

        def write() -> Ending:
            ending = Ending.publish(self.output, last, self.history)
            write_run_model_card(ending, self.config, self.setup, self.data, self.objective)
            return ending

        self.ending = self.ranks.on_first(write)
        step = last_step(self.history)
        if step < self.total_steps:
            log.info(
                "%sStopped early at step %d of %d, because the validation score stopped improving. "
                "To continue, raise early_stopping_patience or set it to 0.",
                self.label,
                step,
                self.total_steps,
            )
        return self.ending

    def republish(self) -> None:
        """It may have been killed between writing its last checkpoint and its result."""
        saved = self.start.saved
        assert saved
        self._take_dtype_of(saved)
        self.begin_output()
        opening = f"The run in {self.output} is finished, at step {saved.step}."
        if saved.step == self.total_steps:
            opening += " Raise max_steps or epochs to extend it."
        log_ending(self.publish(saved), opening)

    def _take_dtype_of(self, last: Saved) -> None:
        """With no step left, its files name the type that it was trained in, whichever this command asks for."""
        self.setup = replace(self.setup, dtype=DTYPES[last.record["dtype"]])
