"""The training run that a config describes: finding where it stands, checking all that can be, and loading it."""

import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from engine.config.read import from_values, read_config
from engine.config.schema import Config, OptimizerSettings
from engine.config.values import PathLike
from engine.data.sources import several
from engine.errors import InputError
from engine.hardware.profile import CardProfile, dtype_name
from engine.model.untrained import name_untrained_tokens
from engine.parallel.launchers import is_restart
from engine.planner.job import Job
from engine.runs import checkpoints, folder, identity
from engine.runs.checkpoints import Saved
from engine.runs.folder import METRICS_FILE, Start
from engine.training.card import write_card
from engine.training.dataset import Dataset
from engine.training.model import Model
from engine.training.optimizer import Optimizer
from engine.training.records import Metrics, Recorder, as_lines, read_lines
from engine.training.report import Report
from engine.training.saver import Saver, checkpoints_kept
from engine.training.state import restore
from engine.training.steps import Steps, awaits_evaluation, planned_batches
from engine.training.tasks import Dpo, NextToken, eval_batches
from engine.training.trackers import Trackers, check_trackers

log = logging.getLogger(__name__)

# These change the numbers but leave a checkpoint usable, so they may differ in a new output_dir.
_TUNABLE = {*OptimizerSettings.model_fields, "lora_dropout", "dpo_beta"} - {"optimizer"}
_TOKENIZER_BYTES = 128  # for each token
_REPORT_BYTES = 12 << 20  # the old and the new one


def train(config: Mapping[str, Any] | PathLike | Config, *, card: CardProfile | None = None) -> list[Metrics]:
    """Train as a mapping of config keys, or a YAML file, says. Returns the lines of metrics.jsonl."""
    if not isinstance(config, Config):
        config = from_values(Config, config) if isinstance(config, Mapping) else read_config(Path(config))
    return run(config, Model(config, card))


def run(config: Config, model: Model) -> list[Metrics]:
    model.ranks.on_first(lambda: check_trackers(config.report_to))
    output, data = Path(config.output_dir).expanduser(), _read_data(config, model)
    config = data.settle(config, model.blueprint, model.ranks.size)
    if data.has_pairs and model.blueprint.lora.dropout:
        log.warning("lora_dropout is off under DPO, as in TRL: the reference could not drop the same inputs.")
        model.blueprint = replace(model.blueprint, lora=replace(model.blueprint.lora, dropout=0.0))
    with ExitStack() as held:

        def claim() -> Start:
            folder.refuse_foreign(output)
            held.enter_context(folder.locked(output))
            return folder.find_start(output, "auto" if config.resume == "false" and is_restart() else config.resume)

        return _run_from(model.ranks.on_first(claim), config, model, data, output)


def _read_data(config: Config, model: Model) -> Dataset:
    """Rank 0 tokenizes, and says how it goes. The others find the tokens in the cache, if they share its disk."""
    read: list[Dataset] = []
    model.ranks.on_first(lambda: read.append(Dataset.read(config, model.blueprint)))
    return read[0] if read else Dataset.read(config, model.blueprint)


def _run_from(start: Start, config: Config, model: Model, data: Dataset, output: Path) -> list[Metrics]:
    ranks, saved, steps = model.ranks, start.saved, data.steps(config)
    record = ranks.on_first(lambda: _record(config, model, data, saved))
    history: list[Metrics] = []
    if saved:
        _check_resumable(start, record, steps)
        model.keep_dtype(saved.record["dtype"])
        history = ranks.on_first(lambda: read_lines(saved.folder / METRICS_FILE))
    plan = model.make_plan(data.workload(config, model.blueprint), config.optimizer)
    with ranks.one_per_node_first():
        model.blueprint.source.fetch_weights()
    record["identity"] |= ranks.on_first(lambda: identity.of_base(model.blueprint))
    if saved:
        _check_resumable(start, record, steps)
    # A step that awaits its evaluation gets its line after that.
    pending = awaits_evaluation(config, data, history)
    lines = as_lines(history[: len(history) - pending])
    if saved and start.is_own and saved.step == steps and not pending:
        ranks.on_first(lambda: folder.begin(output, start, _resolved(config, model), lines))
        ranks.on_first(lambda: folder.publish(output, saved))
        log.info("The run in %s is finished, at step %d. Raise max_steps or epochs to extend it.", output, steps)
        return history
    ranks.on_first(lambda: folder.check_space(output, _space_needed(config, plan.job, output, steps - len(history))))

    ranks.on_first(lambda: name_untrained_tokens(model.blueprint, data.train.store.counts.template_tokens))
    model.load_weights(plan, sample=data.train[:2])
    optimizer = Optimizer(model, total_steps=steps, **config.model_dump(include=set(OptimizerSettings.model_fields)))
    model.rehearse()
    log.info("The worst micro-batch fits. %d rows, %d held out; %d steps.", len(data.train), len(data.held_out), steps)
    ranks.on_first(lambda: folder.begin(output, start, _resolved(config, model), lines))
    task = Dpo(model, config.dpo_beta) if data.has_pairs else NextToken(model)
    planned = chain(planned_batches(config, data, steps, epochs=1), eval_batches(data.held_out))
    task.prepare(planned, saved.folder if saved else None)
    if saved:
        restore(saved, model, optimizer)
        log.info("Going on from %s.", saved.folder)
    recorder = None
    if ranks.rank == 0:
        report = Report(output, steps, model.plan, data, _resolved(config, model))
        recorder = Recorder(report, Trackers(config, optimizer.run, len(history) - pending), history)
    Steps(
        config, data, Saver(config, task, optimizer, record, saved if start.is_own else None), history, recorder
    ).run()
    ranks.on_first(lambda: _write_card(config, model, data, history, output))
    log.info("Saved the adapter to %s, with %s.", output, folder.REPORT_FILE)
    return history


def _write_card(config: Config, model: Model, data: Dataset, history: list[Metrics], output: Path) -> None:
    last = history[-1]
    facts = {
        "Data": ", ".join(Path(name).name if os.path.exists(name) else name for name in several(config.data)),
        "Objective": "DPO" if data.has_pairs else "next token",
        "Rows": len(data.train),
        "Steps": len(history),
        "Rows a step": config.global_batch_size,
        "Longest row": model.blueprint.max_length,
        "Learning rate": f"{config.learning_rate:g}, {config.lr_scheduler}",
        "Computed in": dtype_name(model.dtype),
        "Last loss": f"{last['loss']:.4f}",
        **({"Held-out loss": f"{last['eval_loss']:.4f}"} if "eval_loss" in last else {}),
    }
    try:
        write_card(output, model.blueprint, facts)
    except OSError as error:
        log.warning("%s is not written: %s.", output / folder.CARD_FILE, error.strerror)


def _record(config: Config, model: Model, data: Dataset, saved: Saved | None) -> dict[str, Any]:
    """What a checkpoint says of its run, but for the base's weights, which may not be downloaded yet."""
    stored, tokens = model.blueprint.stored, data.train.digest()
    # A checkpoint may instead hold the digest of all the tokens in one piece, which is slower to make.
    if saved and (theirs := saved.record["identity"].get("data", tokens)) != tokens:
        tokens = theirs if theirs == identity.of_rows(data.train) else tokens
    of_run = {
        "init_adapter": identity.of_tensors([stored.file]) if stored else None,
        "data": tokens,
        "objective": "dpo" if data.has_pairs else "sft",
        "optimizer": config.optimizer.removesuffix("_8bit"),
        **config.model_dump(include={"global_batch_size", "shuffle", "seed"}),
    }
    return {
        "identity": identity.of_adapter(model.blueprint) | of_run,
        "settings": config.model_dump(include=_TUNABLE),
        "resumed_from": config.resume,
    }


def _check_resumable(start: Start, record: dict[str, Any], steps: int) -> None:
    assert start.saved
    identity.check_same(
        start.saved, "identity", record["identity"], "Set that back, or start anew in another output_dir."
    )
    if start.is_own:
        remedy = f"Set that back; or choose another output_dir, with resume: {start.saved.folder} to go on from there."
        identity.check_same(start.saved, "settings", record["settings"], remedy)
    if start.saved.step > steps:
        raise InputError(
            f"{start.saved.folder} is already past the {steps} steps of this run. Raise max_steps or epochs, "
            "or choose another output_dir."
        )


def _space_needed(config: Config, job: Job, output: Path, steps_left: int) -> int:
    """One more checkpoint than is kept, since the old one goes only after the new one is whole."""
    count, kept = -(-steps_left // (config.save_steps or 1)) + bool(config.save_steps), checkpoints_kept(config)
    if kept:
        count = min(count, max(kept + 1 - len(checkpoints.listed(output)), 1))
    tokenizers = (count + 1) * _TOKENIZER_BYTES * job.spec.vocab
    return count * job.checkpoint_bytes + job.adapter_bytes + tokenizers + _REPORT_BYTES


def _resolved(config: Config, model: Model) -> str:
    """The config with what decides the numbers filled in. It runs again on any layout, without its token file."""
    blueprint, lora = model.blueprint, model.blueprint.lora
    values = config.model_dump(mode="json") | {
        "dtype": dtype_name(model.dtype),
        "lora_r": lora.r,
        "lora_alpha": lora.alpha,
        "lora_target_modules": list(lora.target_modules),
        "use_rslora": lora.use_rslora,
        "add_tokens": blueprint.tokenizer.convert_ids_to_tokens(list(blueprint.vocabulary.new)),
        "chat_template": config.chat_template and blueprint.tokenizer.chat_template,
    }
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
