"""The training run that a config describes: finding where it stands, checking all that can be, and loading it."""

import logging
import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from engine.config.read import from_values, read_config
from engine.config.schema import Config, OptimizerSettings
from engine.config.values import PathLike, source_names, without_folders
from engine.errors import InputError
from engine.hardware.profile import GpuProfile, dtype_name
from engine.parallel.launch.launchers import find_launch, is_restart
from engine.parallel.ranks import join
from engine.planner.job import Job
from engine.reporting.model_card import write_model_card
from engine.reporting.recorder import Metrics, Recorder, as_lines, last_step, read_history
from engine.reporting.report import Report
from engine.reporting.trackers import Trackers, check_trackers
from engine.runs import adapter, checkpoints, folder, identity, settings
from engine.runs.folder import Start
from engine.training.checkpointing.autosave import Saver, retention_of
from engine.training.checkpointing.custom_loop import restore
from engine.training.loop.dataset import Dataset
from engine.training.loop.resume import check_resumable, has_other_labels, record_of, resolved
from engine.training.loop.spawned_ranks import train_on_own_ranks
from engine.training.loop.steps import Steps, awaits_evaluation, planned_batches
from engine.training.model import Model
from engine.training.optimizer import Optimizer
from engine.training.setup.rank_checks import SAME_FILES
from engine.training.tasks import Dpo, NextToken, eval_batches

log = logging.getLogger(__name__)

_TOKENIZER_BYTES = 128  # for each token
_REPORT_BYTES = 12 << 20  # the old and the new one


def train(
    config: Mapping[str, Any] | PathLike | Config, *, nproc: int | None = None, gpu: GpuProfile | None = None
) -> list[Metrics]:
    """Train as a mapping of config keys, or a YAML file, says. Returns the lines of metrics.jsonl.

    With `nproc`, which may also be a key of the mapping, it starts that many ranks.
    """
    if isinstance(config, Mapping):
        config = dict(config)
        in_config = config.pop("nproc", None)
        nproc = in_config if nproc is None else nproc
    if nproc is not None and (isinstance(nproc, bool) or not isinstance(nproc, int) or nproc < 1):
        raise InputError(f"nproc: got {nproc!r}. Give the number of ranks, 1 or more.")
    launch = find_launch()
    if launch and nproc not in (None, launch.size):
        raise InputError(f"nproc: {nproc}, but the launcher has started {launch.size} ranks. Leave nproc out.")
    if nproc and not launch:
        return train_on_own_ranks(_as_config(config), nproc, gpu)
    history, _ = run(join().on_each(lambda: _as_config(config)), gpu)
    return history


def run(config: Config, gpu: GpuProfile | None = None) -> tuple[list[Metrics], Model]:
    ranks = join()
    output = Path(config.output_dir).expanduser()
    resume = "auto" if config.resume == "false" and is_restart() else config.resume
    with ExitStack() as held:

        def claim() -> Start:
            folder.refuse_foreign(output)
            held.enter_context(folder.locked(output))
            return folder.find_start(output, resume)

        start = ranks.on_first(claim)
        if saved := start.saved:
            config = settings.inherit(config, ranks.on_first(lambda: settings.recorded(saved)))
        ranks.on_first(lambda: check_trackers(config.report_to))
        model = Model(config, gpu)
        data = _read_data(config, model)
        config = data.settle(config, model.definition, ranks.size)
        if data.has_pairs:
            _prepare_for_dpo(config, model)
        return _run_from(start, config, model, data, output), model


def _as_config(config: Mapping[str, Any] | PathLike | Config) -> Config:
    if isinstance(config, Config):
        return config
    return from_values(Config, config) if isinstance(config, Mapping) else read_config(Path(config))


def _read_data(config: Config, model: Model) -> Dataset:
    """One rank of each node tokenizes, and the others find the tokens in the cache."""
    data = model.ranks.per_node_first(lambda: Dataset.read(config, model.definition))
    digests = {"the training rows' tokens": data.train.digest(), "the held-out rows' tokens": data.held_out.digest()}
    model.ranks.require_same(lambda: digests, SAME_FILES)
    return data


def _prepare_for_dpo(config: Config, model: Model) -> None:
    definition = model.definition
    if definition.lora.dropout:
        log.warning("lora_dropout is off under DPO, as in TRL: the reference could not drop the same inputs.")
        model.definition = replace(definition, lora=replace(definition.lora, dropout=0.0))
    if config.dpo_reference == "base" and definition.stored and definition.stored.trained_rows():
        raise InputError("dpo_reference: base, but init_adapter has trained embedding rows. Set dpo_reference: start.")


def _run_from(start: Start, config: Config, model: Model, data: Dataset, output: Path) -> list[Metrics]:
    ranks = model.ranks
    saved = start.saved
    steps = data.steps(config)
    record = ranks.on_first(lambda: record_of(config, model, data))
    history: list[Metrics] = []
    if saved:
        check_resumable(start, record, steps)
        model.keep_dtype(saved.record["dtype"])
        history = ranks.on_first(lambda: read_history(saved))
        model.definition = model.definition.training_too(saved.record.get("unlearned", ()))
    plan = model.make_plan(data.workload(config, model.definition), config.optimizer)
    model.fetch_weights()
    record["identity"] |= ranks.on_first(lambda: identity.of_base(model.definition)) | {"weights": model.fingerprint}
    if saved:
        check_resumable(start, record, steps)
    # A step that awaits its evaluation gets its line after that.
    is_pending = awaits_evaluation(config, data, history)
    recorded = history[:-1] if is_pending else history

    def begin() -> None:
        text = yaml.safe_dump(resolved(config, model, data), sort_keys=False, allow_unicode=True)
        folder.begin(output, start, text, as_lines(recorded))

    if saved and start.is_own and saved.step == steps and not is_pending:
        ranks.on_first(begin)
        ranks.on_first(lambda: adapter.publish(output, saved))
        log.info("The run in %s is finished, at step %d. Raise max_steps or epochs to extend it.", output, steps)
        _warn_if_useless(history, output)
        return history
    ranks.on_first(lambda: _check_space(config, plan.job, output, steps - last_step(history)))

    model.load_weights(plan, sample=data.train[:2], tokens=None if saved else data.train.store.token_ids())
    optimizer = Optimizer(model, total_steps=steps, **config.model_dump(include=set(OptimizerSettings.model_fields)))
    model.check_memory()
    log.info("The worst micro-batch fits. %d rows, %d held out; %d steps.", len(data.train), len(data.held_out), steps)
    ranks.on_first(begin)
    task = Dpo(model, config.dpo_beta, config.dpo_reference) if data.has_pairs else NextToken(model)
    planned = chain(planned_batches(config, data, steps, epochs=1), eval_batches(data.held_out))
    task.prepare(planned, saved.folder if saved else None)
    if saved:
        restore(saved, model, optimizer)
        log.info("Going on from %s.", saved.folder)
    if has_other_labels(start, record):
        log.warning("The tokens differ from the checkpoint's. The run goes on with this version's corrected labels.")
    recorder = None
    if ranks.rank == 0:
        report = Report(output, steps, model.plan, data.train, data.held_out, resolved(config, model, data))
        recorder = Recorder(report, Trackers(config, optimizer.run, last_step(recorded)), history)
    saver = Saver(config, task, optimizer, record, saved if start.is_own else None)
    Steps(config, data, saver, history, recorder).run()
    ranks.on_first(lambda: _write_model_card(config, model, data, history, output))
    if not _warn_if_useless(history, output):
        log.info("Saved the adapter to %s, with %s.", output, folder.REPORT_FILE)
    return history


def _warn_if_useless(history: list[Metrics], output: Path) -> bool:
    last = history[-1]
    if not all(math.isfinite(last.get(key, 0)) for key in ("loss", "eval_loss")):
        log.warning(
            "The last step's loss is NaN or infinite, so the adapter in %s is probably broken. "
            "Lower learning_rate, or use an earlier checkpoint.",
            output,
        )
        return True
    if len(history) == last_step(history) and not any(line["learning_rate"] and line["grad_norm"] for line in history):
        log.warning(
            "The adapter in %s has learned nothing: at every step, the learning rate or the gradient was 0. "
            "Train for more steps than warmup_steps, with a learning_rate above 0.",
            output,
        )
        return True
    return False


def _write_model_card(config: Config, model: Model, data: Dataset, history: list[Metrics], output: Path) -> None:
    last = history[-1]
    facts = {
        "Data": ", ".join(without_folders(str(name)) for name in source_names(config.data)),
        "Objective": "DPO" if data.has_pairs else "next token",
        "Rows": len(data.train),
        "Steps": last_step(history),
        "Rows a step": config.global_batch_size,
        "Longest row": model.definition.max_length,
        "Learning rate": f"{config.learning_rate:g}, {config.lr_scheduler}",
        "Computed in": dtype_name(model.dtype),
        "Last loss": f"{last['loss']:.4f}",
        **({"Held-out loss": f"{last['eval_loss']:.4f}"} if "eval_loss" in last else {}),
    }
    write_model_card(output, model.definition, facts)


def _check_space(config: Config, job: Job, output: Path, steps_left: int) -> None:
    """One more checkpoint than is kept, since the old one goes only after the new one is whole."""
    count = math.ceil(steps_left / config.save_steps) + 1 if config.save_steps else steps_left
    if kept := retention_of(config, None).keep:
        count = min(count, max(kept + 1 - len(checkpoints.listed(output)), 1))
    tokenizers = (count + 1) * _TOKENIZER_BYTES * job.spec.vocab
    folder.check_space(output, count * job.checkpoint_bytes + job.adapter_bytes + tokenizers + _REPORT_BYTES)
