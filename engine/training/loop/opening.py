"""From a config to its runs, one or a sweep's: claiming their folders, and checking all that needs no weights."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from engine.config.schema import Config
from engine.config.sweep import combinations
from engine.hardware.profile import GpuProfile
from engine.objectives.registry import choose_objective
from engine.parallel.launch.launchers import is_restart
from engine.parallel.ranks import Ranks
from engine.reporting.trackers import check_trackers
from engine.runs import folder, settings
from engine.runs.folder import Start
from engine.training.loop.dataset import Dataset
from engine.training.loop.held_out import with_eval_steps
from engine.training.loop.resume import with_adapters_of
from engine.training.loop.run import Run
from engine.training.setup.model_setup import ModelSetup, check_setup
from engine.training.setup.rank_checks import SAME_FILES_REMEDY


def open_runs(config: Config, ranks: Ranks, locks: ExitStack, assumed_gpu: GpuProfile | None) -> list[Run]:
    """Their folders stay locked until `locks` is closed. The model's files and the data are read only once."""
    configs = combinations(config) or {"": config}
    ranks.require_same(lambda: {"the key sweep": list(configs)}, SAME_FILES_REMEDY)
    starts = ranks.on_first(lambda: _claim_folders(config, configs, locks))
    # The keys that all the runs share may be known only to a checkpoint.
    first = next((name for name, start in starts.items() if start.saved), next(iter(configs)))
    for name, start in starts.items():
        with _said_once(name == first):
            configs[name] = _with_inherited_keys(configs[name], start, ranks)
    ranks.on_first(lambda: check_trackers(configs[first].report_to))
    setup = check_setup(configs[first], assumed_gpu)
    setups = {name: setup if name == first else _setup_beside(setup, own) for name, own in configs.items()}
    data = _read_data(configs[first], setup)
    by_seed = {configs[first].seed: data}
    runs = []
    for name, own in configs.items():
        if own.seed not in by_seed:
            by_seed[own.seed] = data.split_for(own)
        with _said_once(name == first):
            runs.append(_open_run(name, own, setups[name], by_seed[own.seed], starts[name]))
    return runs


def _claim_folders(config: Config, configs: dict[str, Config], locks: ExitStack) -> dict[str, Start]:
    if config.sweep:
        output = Path(config.output_dir).expanduser()
        folder.refuse_single_run(output)
        locks.enter_context(folder.locked(output))
    # A launcher restarts a failed job with the same command, which must not throw its checkpoints away.
    resume = "auto" if config.resume == "false" and is_restart() else config.resume
    starts = {}
    for name, own in configs.items():
        output = Path(own.output_dir).expanduser()
        folder.refuse_foreign(output)
        locks.enter_context(folder.locked(output))
        starts[name] = folder.find_start(output, resume)
    return starts


def _with_inherited_keys(config: Config, start: Start, ranks: Ranks) -> Config:
    saved = start.saved
    if not saved:
        return config
    inherited = settings.inherit(config, ranks.on_first(lambda: settings.recorded(saved)))
    return inherited.resuming(ranks.on_first(lambda: settings.adapted_parameters(saved, inherited)))


def _setup_beside(first: ModelSetup, config: Config) -> ModelSetup:
    return replace(first, definition=first.ranks.on_each(lambda: first.definition.with_adapters(config)))


def _read_data(config: Config, setup: ModelSetup) -> Dataset:
    """One rank of each node tokenizes, and the others find the tokens in the cache."""
    data = setup.ranks.per_node_first(lambda: Dataset.read(config, setup.definition))
    digests = {"the training rows' tokens": data.train.digest(), "the validation rows' tokens": data.held_out.digest()}
    setup.ranks.require_same(lambda: digests, SAME_FILES_REMEDY)
    return data


def _open_run(name: str, config: Config, setup: ModelSetup, data: Dataset, start: Start) -> Run:
    definition = setup.definition
    if start.saved and definition.spec.modules_beside_layers:
        definition = with_adapters_of(start.saved, definition)
    config = data.resolve_deferred(config, definition, setup.ranks.size)
    config = with_eval_steps(config, data)
    objective = choose_objective(config, data.has_pairs)
    if objective.learning_rate and "learning_rate" not in config.model_fields_set:
        config = config.model_copy(update={"learning_rate": objective.learning_rate})
    setup = replace(setup, definition=objective.adapt_definition(definition))
    objective.load(setup.ranks, setup.definition)
    return Run(name, config, setup, data, objective, start)


@contextmanager
def _said_once(is_first: bool) -> Iterator[None]:
    """A sweep's further runs would only repeat what has been logged for the first."""
    logger = logging.getLogger("engine")
    level = logger.level
    if not is_first:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
