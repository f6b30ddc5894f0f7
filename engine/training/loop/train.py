"""The runs that a config describes, one or a sweep's: planning for them, loading their base, and training them."""

import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from engine.adapters.peft_files import WEIGHTS_FILE
from engine.config.read import from_values, read_config
from engine.config.schema import Config
from engine.config.values import PathLike
from engine.errors import InputError
from engine.hardware.profile import GpuProfile
from engine.parallel.launch.launchers import find_launch
from engine.parallel.ranks import join
from engine.planner.search import Plan
from engine.runs import folder, identity
from engine.runs.checkpoints import Saved
from engine.training.load import fetch_weights, load_model, train_unlearned_tokens
from engine.training.loop.opening import open_runs
from engine.training.loop.run import Run
from engine.training.loop.spawned_ranks import train_on_spawned_ranks
from engine.training.loop.steps import StepLoop
from engine.training.loop.summary import log_ending
from engine.training.loop.sweep import Sweep
from engine.training.model import Model
from engine.training.setup.model_setup import ModelSetup

log = logging.getLogger(__name__)


class RunResult(NamedTuple):
    history: Any  # the lines of metrics.jsonl. For a sweep, a dict of those by the runs' folder names
    model: Model | None  # of the last run that has trained. None if all were finished, so that no weights were loaded


def train(config: Mapping[str, Any] | PathLike | Config, *, nproc: int | None = None) -> Any:
    """Train as a mapping of config keys, or a YAML file, says. Returns the lines of metrics.jsonl.

    With `sweep`, it returns a dict that has those lines for each run, by the name of its folder.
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
    """This rank's part of the run or the sweep. For `assumed_gpu`, see `Cluster.detect`."""
    start_time = time.monotonic()
    with ExitStack() as locks:
        runs = open_runs(config, join(), locks, assumed_gpu)
        sweep = Sweep(config, runs) if config.sweep else None
        model = _train_runs(runs, sweep, Path(config.output_dir).expanduser(), start_time)
        if sweep:
            sweep.conclude()
            return RunResult({each.name: each.history for each in runs}, model)
        if runs[0].divergence:
            raise runs[0].divergence
        return RunResult(runs[0].history, model)


def _train_runs(runs: Sequence[Run], sweep: Sweep | None, output: Path, start_time: float) -> Model | None:
    """The cheap checks come before the costly steps."""
    ranks = runs[0].ranks
    saved = next((each.start.saved for each in runs if each.start.saved), None)
    _settle(runs, _as_in_checkpoint(runs[0].setup, saved) if saved else runs[0].setup)
    finished = [each for each in runs if not each.divergence and each.was_finished()]
    pending = [each for each in runs if not each.divergence and each not in finished]
    plan = _plan(pending) if pending else None

    fingerprint = fetch_weights(runs[0].setup)
    base = ranks.on_first(lambda: identity.of_base(runs[0].setup.definition)) | {"weights": fingerprint}
    for each in runs:
        each.note_base(base)
    if plan:
        job = plan.job
        ranks.on_first(lambda: folder.check_space(output, sum(each.disk_space_needed(job) for each in pending)))
    if plan and not saved:
        # An adapter on the embedding would hide the rows that the base has never learned.
        plain = min(pending, key=lambda each: sum(map(each.setup.definition.modules.count, job.spec.embeddings)))
        setup, plan = train_unlearned_tokens(plain.setup, plan, plain.data.train.token_file.token_ids())
        _settle(runs, setup)
    if sweep:
        sweep.check_trained_rows()
        sweep.begin_output()
    for each in finished:
        each.republish()
    if not plan:
        return None

    models = [load_model(pending[0].setup, plan, fingerprint, sample=pending[0].data.train[:2])]
    _settle(runs, models[0].setup)
    return _train_in_groups(pending, models, sweep, start_time)


def _as_in_checkpoint(setup: ModelSetup, saved: Saved) -> ModelSetup:
    """Runs resume with the base that they began on. Only rank 0 needs to see the checkpoint."""
    setup = setup.with_checkpoint_dtype(saved.record["dtype"])
    definition = setup.definition.with_unlearned_rows(saved.record.get("unlearned", ()))
    fp8_min_size = setup.ranks.on_first(lambda: definition.with_fp8_of(saved.folder / WEIGHTS_FILE).fp8_min_size)
    return replace(setup, definition=replace(definition, fp8_min_size=fp8_min_size))


def _settle(runs: Sequence[Run], base: ModelSetup) -> None:
    for each in runs:
        each.move_to(base)


def _plan(runs: Sequence[Run]) -> Plan:
    """Seeds may hold out different rows, so it is for the run that has the longest."""
    by_seed = {each.config.seed: each for each in runs}.values()
    spec = runs[0].setup.definition.spec
    workloads = {each: each.objective.workload(each.data.train, each.data.held_out, spec) for each in by_seed}
    longest = max(workloads, key=lambda each: workloads[each].longest)
    setup = longest.setup
    job = setup.cluster.job(setup.settings, setup.definition, workloads[longest], longest.config.optimizer)
    job = replace(job, sampling=longest.objective.sampling_load(longest.data.train, longest.data.held_out))
    if len(runs) > 1:
        job = job.for_sweep([each.setup.definition for each in runs], [each.config.optimizer for each in runs])
    return setup.cluster.plan(job)


def _train_in_groups(runs: Sequence[Run], models: list[Model], sweep: Sweep | None, start_time: float) -> Model:
    """`models` comes with the first run's. It is emptied after each group, which frees their memory for the next."""
    base = models[0].base
    at_once = models[0].plan.job.at_once
    for first in range(0, len(runs), at_once):
        group = runs[first : first + at_once]
        if first:
            start_time = time.monotonic()
            while models:
                base.mode.release(models.pop().adapters)
            base.recovery.start_anew()
        if len(group) < len(runs):
            log.info("Starting runs %d to %d of %d.", first + 1, first + len(group), len(runs))
        models += [Model(each.setup, base) for each in group[len(models) :]]
        for each in group:
            each.start_time = start_time
        StepLoop(group, models, sweep.report if sweep else lambda _: None).run(is_last_group=group[-1] is runs[-1])
        for each in group:
            if each.ending:
                log_ending(each.ending, f"Saved the adapter to {each.output}, with {folder.REPORT_FILE}.")
    return models[-1]
