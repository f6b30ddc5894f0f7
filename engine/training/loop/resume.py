"""What a checkpoint says of its run, and whether a run may go on from one."""

from typing import Any

from engine.config.schema import Config, OptimizerSettings
from engine.config.values import tokens_to_add
from engine.errors import InputError
from engine.hardware.profile import dtype_name
from engine.runs import identity, settings
from engine.runs.folder import Start
from engine.training.loop.dataset import Dataset
from engine.training.model import Model

# Raise it when the same rows get other tokens or labels, so that stored runs can still go on.
_LABELS_VERSION = 2
# These change the numbers but leave a checkpoint usable, so they may differ in a new output_dir.
_TUNABLE = {*OptimizerSettings.model_fields, "lora_dropout", "dpo_beta"} - {"optimizer"}


def resolved(config: Config, model: Model, data: Dataset) -> dict[str, Any]:
    """The config with what decides the numbers filled in. It runs again on any layout, without its token file."""
    definition = model.definition
    new_tokens = definition.tokenizer.convert_ids_to_tokens(list(definition.vocabulary.new))
    has_own_template = config.chat_template and isinstance(data.template, str)
    return config.model_dump(mode="json") | {
        "dtype": dtype_name(model.dtype),
        "quantize": definition.quantize,
        "lora_r": definition.lora.r,
        "lora_alpha": definition.lora.alpha,
        "lora_target_modules": list(definition.lora.target_modules),
        "use_rslora": definition.lora.use_rslora,
        "add_tokens": list(dict.fromkeys([*new_tokens, *tokens_to_add(config.add_tokens)])),
        "chat_template": data.template if has_own_template else config.chat_template,
    }


def record_of(config: Config, model: Model, data: Dataset) -> dict[str, Any]:
    """All but the base's weights, which may not be downloaded yet."""
    stored = model.definition.stored
    of_run = {
        "init_adapter": identity.of_tensors([stored.file]) if stored else None,
        "data": data.train.digest(),
        "objective": "dpo" if data.has_pairs else "sft",
        "optimizer": config.optimizer.removesuffix("_8bit"),
        **config.model_dump(include={"global_batch_size", "shuffle", "seed", "dpo_reference"}),
    }
    return {
        "identity": identity.of_adapter(model.definition) | of_run,
        "settings": config.model_dump(include=_TUNABLE),
        "config": settings.to_record(resolved(config, model, data)),
        "labels": _LABELS_VERSION,
        "resumed_from": config.resume,
    }


def has_other_labels(start: Start, record: dict[str, Any]) -> bool:
    """Whether the tokens differ from a checkpoint's, and an older way of making them may be the cause."""
    theirs = start.saved.record if start.saved else record
    is_older = theirs.get("labels", 1) < _LABELS_VERSION
    return is_older and theirs["identity"].get("data") not in (None, record["identity"]["data"])


def check_resumable(start: Start, record: dict[str, Any], steps: int) -> None:
    saved = start.saved
    assert saved
    ours = dict(record["identity"])
    if has_other_labels(start, record):
        del ours["data"]
    identity.check_same(saved, "identity", ours, "Set that back, or start anew in another output_dir.")
    elsewhere = f"choose another output_dir, with resume: {saved.folder} to go on from there."
    if start.is_own and has_other_labels(start, record):
        raise InputError(
            f"data: its tokens differ from those of {saved.folder}. An earlier version of lorafleet made those, and "
            f"this one corrects some labels. If the data and its keys are the same, {elsewhere}"
        )
    if start.is_own:
        identity.check_same(saved, "settings", record["settings"], f"Set that back; or {elsewhere}")
    if saved.step > steps:
        raise InputError(
            f"{saved.folder} is already past the {steps} steps of this run. Raise max_steps or epochs, "
            "or choose another output_dir."
        )
