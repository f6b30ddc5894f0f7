"""What a checkpoint records about its run, and whether another run may resume from it."""

from dataclasses import replace
from typing import Any

from engine.config.schema import Config, OptimizerSettings
from engine.config.values import tokens_to_add
from engine.errors import InputError
from engine.hardware.profile import dtype_name
from engine.model.definition import ModelDefinition
from engine.objectives.interface import Objective
from engine.reporting.metrics import Metrics
from engine.runs import identity, settings
from engine.runs.checkpoints import Saved
from engine.runs.folder import Start
from engine.training.loop.dataset import Dataset
from engine.training.setup.model_setup import ModelSetup
from engine.weights.prequantized.config import as_quantize_key

# Raise it when the same rows get other tokens or labels, so that stored runs can still resume.
_LABELS_VERSION = 2
_TARGETS = "lora_target_modules"
# A run that differs in one of these keys is another run.
_IDENTITY_KEYS = {"global_batch_size", "shuffle", "seed", "dpo_reference", "num_iterations"}
# These change the numbers but leave a checkpoint usable, so they may differ in a new output_dir.
_TUNABLE_KEYS = {*OptimizerSettings.model_fields, "lora_dropout", "dpo_beta"} - {"optimizer"}


def resolved_config(config: Config, setup: ModelSetup, data: Dataset) -> dict[str, Any]:
    """The config, with every value that decides the numbers filled in.

    It gives the same run on any layout, and no longer needs the files that add_tokens and chat_template named.
    """
    definition = setup.definition
    new_tokens = definition.tokenizer.convert_ids_to_tokens(list(definition.vocabulary.new))
    has_own_template = config.chat_template and isinstance(data.template, str)
    return config.model_dump(mode="json") | {
        "dtype": dtype_name(setup.dtype),
        "quantize": as_quantize_key(definition.quantize),
        "lora_r": definition.lora.r,
        "lora_alpha": definition.lora.alpha,
        "lora_target_modules": list(definition.lora.target_modules),
        "lora_target_parameters": list(definition.lora.target_parameters),
        "use_rslora": definition.lora.use_rslora,
        "add_tokens": list(dict.fromkeys([*new_tokens, *tokens_to_add(config.add_tokens)])),
        "chat_template": data.template if has_own_template else config.chat_template,
    }


def with_adapters_of(saved: Saved, definition: ModelDefinition) -> ModelDefinition:
    """On the generic path, `all-linear` leaves out any linear module beside the layers. A run begun so stays so."""
    spec = definition.spec
    modules = [module for module in definition.modules if module not in spec.modules_beside_layers]
    without_them = replace(definition, modules=modules)
    had_none = identity.of_adapter(without_them)[_TARGETS] == saved.record["identity"][_TARGETS]
    targets = list(definition.lora.target_modules)
    has_same_targets = settings.recorded(saved).get(_TARGETS, targets) == targets
    return without_them if had_none and has_same_targets else definition


def run_record(config: Config, setup: ModelSetup, data: Dataset, objective: Objective) -> dict[str, Any]:
    """The run's part of checkpoint.json. Its identity lacks the base's weights, which may not be downloaded yet."""
    init_adapter = setup.definition.stored
    run_identity = {
        "init_adapter": identity.of_tensors([init_adapter.file]) if init_adapter else None,
        "data": data.train.digest(),
        "objective": objective.name,
        "optimizer": config.optimizer.removesuffix("_8bit"),
        **config.model_dump(include=_IDENTITY_KEYS),
    }
    return {
        "identity": identity.of_adapter(setup.definition) | run_identity,
        "settings": config.model_dump(include=_TUNABLE_KEYS) | objective.own_settings(),
        "config": settings.to_record(resolved_config(config, setup, data)),
        "labels": _LABELS_VERSION,
        "resumed_from": config.resume,
    }


def seconds_before(saved: Saved | None, history: list[Metrics]) -> float:
    """How long the run's earlier starts took to reach this checkpoint. Older ones give only the time of the steps."""
    if saved and "seconds" in saved.record:
        return saved.record["seconds"]
    return sum(line["tokens"] / line["tokens_per_second"] for line in history)


def has_older_labels(start: Start, record: dict[str, Any]) -> bool:
    """Whether the tokens differ from the checkpoint's, and an older way of making them may be the cause."""
    if not start.saved:
        return False
    stored = start.saved.record
    is_older = stored.get("labels", 1) < _LABELS_VERSION
    return is_older and stored["identity"].get("data") not in (None, record["identity"]["data"])


def check_resumable(start: Start, record: dict[str, Any], total_steps: int) -> None:
    """Raise InputError unless the run of this `record` may resume from the checkpoint of `start`."""
    saved = start.saved
    assert saved
    labels_are_older = has_older_labels(start, record)
    run_identity = dict(record["identity"])
    if labels_are_older:
        del run_identity["data"]
    identity.check_same(saved, "identity", run_identity, "Set that back, or start anew in another output_dir.")
    if start.is_own:
        remedy = f"choose another output_dir, with resume: {saved.folder} to continue from there."
        if labels_are_older:
            raise InputError(
                f"data: its tokens differ from those of {saved.folder}. An earlier version of lorafleet made those, "
                f"and this one corrects some labels. If the data and its keys are the same, {remedy}"
            )
        identity.check_same(saved, "settings", record["settings"], f"Set that back; or {remedy}")
    if saved.step > total_steps:
        raise InputError(
            f"{saved.folder} is already past the {total_steps} steps of this run. Raise max_steps or epochs, "
            "or choose another output_dir."
        )
