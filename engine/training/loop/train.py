"""The training run that a config describes: finding where it stands, checking all that can be, and loading it."""

import functools
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from engine.config.read import from_values, read_config
from engine.config.schema import Config, OptimizerSettings
from engine.config.values import PathLike
from engine.errors import InputError
from engine.hardware.profile import GpuProfile
from engine.objectives.interface import Objective, Standing, eval_batches
from engine.objectives.registry import choose_objective
from engine.parallel.launch.launchers import find_launch, is_restart
from engine.parallel.ranks import join
from engine.reporting.metrics import Metrics, as_json_lines, last_step, read_history
from engine.reporting.recorder import Recorder
from engine.reporting.report import Report
from engine.reporting.trackers import Trackers, check_trackers
from engine.runs import folder, identity, settings
from engine.runs.checkpoints import Saved
from engine.runs.folder import Start
from engine.runs.scores import Scores
from engine.training.checkpointing.autosave import Autosaver, check_disk_space
from engine.training.checkpointing.snapshot import restore
from engine.training.load import fetch_weights, load_model, train_unlearned_tokens
from engine.training.loop.dataset import Dataset
from engine.training.loop.held_out import basis_of, starting_scores, with_eval_steps
from engine.training.loop.report_rows import RowReporter
from engine.training.loop.resume import (
    check_resumable,
    has_older_labels,
    resolved_config,
    run_record,
    seconds_before,
    with_adapters_of,
)
from engine.training.loop.spawned_ranks import train_on_spawned_ranks
from engine.training.loop.steps import StepLoop, awaits_evaluation, stops_early, training_batches
from engine.training.loop.summary import Ending, log_ending, write_run_model_card
from engine.training.model import Model
from engine.training.optimizer import Optimizer
from engine.training.setup.model_setup import ModelSetup, check_setup, plan_model
from engine.training.setup.rank_checks import SAME_FILES_REMEDY
from engine.training.starting_weights import StartingWeights

log = logging.getLogger(__name__)


class RunResult(NamedTuple):
    history: list[Metrics]
    model: Model | None  # None if the run was finished already, so that no weights were loaded


def train(config: Mapping[str, Any] | PathLike | Config, *, nproc: int | None = None) -> list[Metrics]:
    """Train as a mapping of config keys, or a YAML file, says. Returns the lines of metrics.jsonl.

    With `nproc`, which may also be a key of the mapping, it starts that many ranks.
    """
    if isinstance(config, Mapping):
        config = dict(config)
        nproc_in_config = config.pop("nproc", None)
        if nproc is None:
            nproc = nproc_in_config
    if nproc is not None and (isinstance(nproc, bool) or not isinstance(nproc, int) or nproc < 1):
        raise InputError(f"nproc: got {nproc!r}. Give the number of ranks, 1 or more.")
    launch = find_launch()
    if launch and nproc not in (None, launch.size):
        raise InputError(f"nproc: {nproc}, but the launcher has started {launch.size} ranks. Leave nproc out.")
    if nproc and not launch:
        return train_on_spawned_ranks(as_config(config), nproc)
    checked_config = join().on_each(lambda: as_config(config))
    return run(checked_config).history


def as_config(config: Mapping[str, Any] | PathLike | Config) -> Config:
    if isinstance(config, Config):
        return config
    if isinstance(config, Mapping):
        return from_values(Config, config)
    return read_config(Path(config))


def run(config: Config, assumed_gpu: GpuProfile | None = None) -> RunResult:
    """This rank's part of the run. For `assumed_gpu`, see `Cluster.detect`."""
    start_time = time.monotonic()
    ranks = join()
    output = Path(config.output_dir).expanduser()
    # A launcher restarts a failed job with the same command, which must not throw its checkpoints away.
    resume = "auto" if config.resume == "false" and is_restart() else config.resume
    with ExitStack() as locks:

        def claim_output() -> Start:
            folder.refuse_foreign(output)
            locks.enter_context(folder.locked(output))
            return folder.find_start(output, resume)

        start = ranks.on_first(claim_output)
        if saved := start.saved:
            config = settings.inherit(config, ranks.on_first(lambda: settings.recorded(saved)))
            config = config.resuming(ranks.on_first(lambda: settings.adapted_parameters(saved, config)))
        ranks.on_first(lambda: check_trackers(config.report_to))
        setup = check_setup(config, assumed_gpu)
        if saved and setup.definition.spec.modules_beside_layers:
            setup = replace(setup, definition=with_adapters_of(saved, setup.definition))
        data = _read_data(config, setup)
        config = data.resolve_deferred(config, setup.definition, ranks.size)
        config = with_eval_steps(config, data)
        objective = choose_objective(config, data.has_pairs)
        if objective.learning_rate and "learning_rate" not in config.model_fields_set:
            config = config.model_copy(update={"learning_rate": objective.learning_rate})
        setup = replace(setup, definition=objective.adapt_definition(setup.definition))
        objective.load(ranks, setup.definition)
        return _Run(config, data, objective, output, start, start_time).execute(setup)


def _read_data(config: Config, setup: ModelSetup) -> Dataset:
    """One rank of each node tokenizes, and the others find the tokens in the cache."""
    data = setup.ranks.per_node_first(lambda: Dataset.read(config, setup.definition))
    digests = {"the training rows' tokens": data.train.digest(), "the held-out rows' tokens": data.held_out.digest()}
    setup.ranks.require_same(lambda: digests, SAME_FILES_REMEDY)
    return data


class _Run:
    """A run whose folder is claimed and whose data is read. Its cheap checks come before the costly steps."""

    def __init__(
        self, config: Config, data: Dataset, objective: Objective, output: Path, start: Start, start_time: float
    ) -> None:
        self.ranks = join()
        self.config = config
        self.data = data
        self.objective = objective
        self.output = output
        self.start = start
        self.start_time = start_time
        self.total_steps = data.steps(config)
        objective.standing = Standing(0, self.total_steps, data.steps_per_epoch(config))

    def execute(self, setup: ModelSetup) -> RunResult:
        ranks = self.ranks
        saved = self.start.saved
        record = ranks.on_first(lambda: run_record(self.config, setup, self.data, self.objective))
        history: list[Metrics] = []
        if saved:
            check_resumable(self.start, record, self.total_steps)
            setup = setup.with_checkpoint_dtype(saved.record["dtype"])
            setup = replace(setup, definition=setup.definition.with_unlearned_rows(saved.record.get("unlearned", ())))
            history = ranks.on_first(lambda: read_history(saved))
        splits = (self.data.train, self.data.held_out)
        workload = self.objective.workload(*splits, setup.definition.spec)
        plan = plan_model(setup, workload, self.config.optimizer, self.objective.sampling_load(*splits))

        fingerprint = fetch_weights(setup)
        record["identity"] |= ranks.on_first(lambda: identity.of_base(setup.definition))
        record["identity"]["weights"] = fingerprint
        if saved:
            check_resumable(self.start, record, self.total_steps)  # again, now that the weights can be compared
        if self._is_finished(history):
            self._republish(setup, history)
            return RunResult(history, None)

        steps_left = self.total_steps - last_step(history)
        ranks.on_first(
            lambda: check_disk_space(self.config, plan.job, self.output, steps_left, bool(self.data.held_out))
        )
        if not saved:
            setup, plan = train_unlearned_tokens(setup, plan, self.data.train.token_file.token_ids())
        model = load_model(setup, plan, fingerprint, sample=self.data.train[:2])
        return RunResult(self._train(model, record, history), model)

    def _is_finished(self, history: list[Metrics]) -> bool:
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
        goes_by_scores = config.keep_best or config.early_stopping_patience
        if goes_by_scores and (not scores or scores.basis != basis_of(config, self.data, self.objective)):
            return False
        is_at_end = saved.step == self.total_steps or stops_early(config, scores)
        return is_at_end and not awaits_evaluation(config, self.data, history)

    def _republish(self, setup: ModelSetup, history: list[Metrics]) -> None:
        """The run may have been killed between writing its last checkpoint and its result."""
        saved = self.start.saved
        assert saved
        self.ranks.on_first(lambda: self._begin_output(setup, history))
        ending = self.ranks.on_first(lambda: self._publish(setup, saved, history))
        self._log_early_stop(ending)
        opening = f"The run in {self.output} is finished, at step {saved.step}."
        if saved.step == self.total_steps:
            opening += " Raise max_steps or epochs to extend it."
        log_ending(ending, opening)

    def _publish(self, setup: ModelSetup, last: Saved, history: list[Metrics]) -> Ending:
        ending = Ending.publish(self.output, last, history)
        write_run_model_card(ending, self.config, setup, self.data, self.objective)
        return ending

    def _log_early_stop(self, ending: Ending) -> None:
        step = last_step(ending.history)
        if step < self.total_steps:
            log.info(
                "Stopped early at step %d of %d, as the held-out score has stopped improving. "
                "To go on, raise early_stopping_patience, or set it to 0.",
                step,
                self.total_steps,
            )

    def _train(self, model: Model, record: dict[str, Any], history: list[Metrics]) -> list[Metrics]:
        config = self.config
        data = self.data
        optimizer_keys = config.model_dump(include=set(OptimizerSettings.model_fields))
        optimizer = Optimizer(model, total_steps=self.total_steps, **optimizer_keys)
        model.check_memory()
        log.info(
            "The worst micro-batch fits. %d rows, %d held out; %d steps.",
            len(data.train),
            len(data.held_out),
            self.total_steps,
        )
        # A step that awaits its evaluation gets its line in metrics.jsonl after that.
        recorded = history[:-1] if awaits_evaluation(config, data, history) else history
        self.ranks.on_first(lambda: self._begin_output(model.setup, recorded))
        starting_weights = StartingWeights(model) if config.report_rows or self.objective.needs_start else None
        scores = self._prepare_and_restore(model, optimizer, record, history)
        earlier_seconds = seconds_before(self.start.saved, history)

        def seconds_so_far() -> float:
            return earlier_seconds + time.monotonic() - self.start_time

        recorder = self._make_recorder(model, optimizer, recorded, seconds_so_far) if self.ranks.rank == 0 else None
        autosaver = Autosaver(config, model, optimizer, self.objective, record, self.start, seconds_so_far)
        loop = StepLoop(
            config, data, model, optimizer, self.objective, starting_weights, autosaver, recorder, history, scores
        )
        row_reporter = RowReporter(config, data, model, self.objective, starting_weights, self.output)
        ending = loop.run(functools.partial(self._publish, model.setup), row_reporter.examine)
        self._log_early_stop(ending)
        log_ending(ending, f"Saved the adapter to {self.output}, with {folder.REPORT_FILE}.")
        return ending.history

    def _begin_output(self, setup: ModelSetup, recorded: list[Metrics]) -> None:
        """Write the run's config and its metrics so far to output_dir."""
        keys = resolved_config(self.config, setup, self.data)
        config_text = yaml.safe_dump(keys, sort_keys=False, allow_unicode=True)
        folder.begin(self.output, self.start, config_text, as_json_lines(recorded))

    def _prepare_and_restore(
        self, model: Model, optimizer: Optimizer, record: dict[str, Any], history: list[Metrics]
    ) -> Scores | None:
        """The objective and the first score come first, since they need the model as it was before any step."""
        saved = self.start.saved
        upcoming = chain(training_batches(self.config, self.data, epochs=1), eval_batches(self.data.held_out))
        self.objective.prepare(model, upcoming, saved.folder if saved else None)
        scores = starting_scores(self.config, self.data, model, self.objective, saved, history)
        if saved:
            restore(saved, model, optimizer)
            log.info("Going on from %s.", saved.folder)
        if has_older_labels(self.start, record):
            log.warning(
                "The tokens differ from the checkpoint's. The run goes on with this version's corrected labels."
            )
        return scores

    def _make_recorder(
        self, model: Model, optimizer: Optimizer, recorded: list[Metrics], seconds_so_far: Callable[[], float]
    ) -> Recorder:
        report = Report(
            self.output,
            self.total_steps,
            model.plan,
            self.data.train,
            self.data.held_out,
            resolved_config(self.config, model.setup, self.data),
            self.objective.plots(),
            seconds_so_far,
        )
        trackers = Trackers(self.config, optimizer.run_id, last_step(recorded))
        return Recorder(self.output, self.total_steps, recorded, report, trackers, self.objective.describe_metrics)
