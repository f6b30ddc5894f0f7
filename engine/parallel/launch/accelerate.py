"""The config of `accelerate launch`, which reaches us as environment variables."""

import logging
import os
from pathlib import Path
from typing import Any

from engine.config.schema import ModelSettings
from engine.errors import InputError
from engine.text import read_json_object

log = logging.getLogger(__name__)

_OFF = ("", "no", "none", "false", "auto")
_NO_OFFLOAD = "the plan offloads what does not fit; see offload_weights and host_memory"
_BATCH = "a step is global_batch_size rows"
_CLIPPING = "max_grad_norm sets the clipping"
# Variable: the key in accelerate's file, the values besides _OFF that ask for nothing, and what we do instead.
_WITHOUT_EFFECT = {
    "FSDP_OFFLOAD_PARAMS": ("fsdp_offload_params", (), _NO_OFFLOAD),
    "FSDP_IGNORED_MODULES": ("fsdp_ignored_modules", (), "every frozen layer is sharded"),
    "FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD": ("fsdp_activation_checkpointing_offload", (), "set recompute: offload"),
    "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": ("offload_optimizer_device", (), _NO_OFFLOAD),
    "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE": ("offload_param_device", (), _NO_OFFLOAD),
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": ("gradient_accumulation_steps", ("1",), _BATCH),
    "ACCELERATE_GRADIENT_CLIPPING": ("gradient_clipping", (), _CLIPPING),
    "ACCELERATE_DYNAMO_BACKEND": ("dynamo_backend", (), "the fused layers are not compiled"),
    "ACCELERATE_USE_PARALLELISM_CONFIG": ("parallelism_config", (), "parallel and context_parallel set the layout"),
}


def follow_accelerate(settings: ModelSettings) -> ModelSettings:
    """Fill in the settings that are on auto, and warn of what in accelerate's config has no effect."""
    if "ACCELERATE_MIXED_PRECISION" not in os.environ:
        return settings
    for variable, (key, harmless, instead) in _WITHOUT_EFFECT.items():
        _warn_if_set(key, _read_variable(variable), instead, harmless)
    # "no" is also what accelerate says when nobody chose, so it leaves the choice to us.
    requested = {"dtype": _read_variable("ACCELERATE_MIXED_PRECISION")}
    if _read_variable("ACCELERATE_USE_FSDP") == "true":
        requested |= _from_fsdp()
    elif _read_variable("ACCELERATE_USE_DEEPSPEED") == "true":
        requested |= _from_deepspeed()
    if requested["dtype"] not in ("fp16", "bf16"):
        _warn_if_set("mixed_precision", requested.pop("dtype"), "dtype follows the GPUs")
    if settings.pipeline_stages != "auto":
        _warn_if_set("distributed_type", requested.pop("parallel", ""), "pipeline_stages asks for a pipeline")
    for key, value in requested.items():
        if getattr(settings, key) not in ("auto", value):
            _warn_if_set(key, value, f"{key}: {getattr(settings, key)} wins")
    update = {key: value for key, value in requested.items() if getattr(settings, key) == "auto"}
    return settings.model_copy(update=update)


def _from_fsdp() -> dict[str, str]:
    strategy = {_read_variable("FSDP_SHARDING_STRATEGY"), _read_variable("FSDP_RESHARD_AFTER_FORWARD")}
    # accelerate gives a strategy by its name or by its number.
    if strategy & {"no_shard", "3"}:
        return {"parallel": "ddp"}
    if strategy & {"shard_grad_op", "hybrid_shard_zero2", "2", "5", "false"}:
        _warn_if_set("fsdp_reshard_after_forward", "off", "each layer is freed after its forward")
    if _read_variable("FSDP_ACTIVATION_CHECKPOINTING") == "true":
        return {"parallel": "fsdp", "recompute": "all"}
    return {"parallel": "fsdp"}


def _from_deepspeed() -> dict[str, str]:
    stage = _read_variable("ACCELERATE_DEEPSPEED_ZERO_STAGE") or "2"
    requested = {}
    if _read_variable("ACCELERATE_DEEPSPEED_CONFIG_FILE") not in _OFF:
        config = read_json_object(Path(os.environ["ACCELERATE_DEEPSPEED_CONFIG_FILE"]))
        found = _nested(config, "zero_optimization", "stage")
        if found != "auto":
            stage = found or "0"
        for dtype in ("fp16", "bf16"):
            if _nested(config, dtype, "enabled") == "true":
                requested["dtype"] = dtype
        for key in ("offload_optimizer", "offload_param"):
            _warn_if_set(key, _nested(config, "zero_optimization", key, "device"), _NO_OFFLOAD)
        for key in ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"):
            _warn_if_set(key, _nested(config, key), _BATCH)
        _warn_if_set("gradient_clipping", _nested(config, "gradient_clipping"), _CLIPPING)
        for key in ("optimizer", "scheduler"):
            _warn_if_set(key, _nested(config, key, "type"), "optimizer and lr_scheduler choose those")
    if stage not in ("0", "1", "2", "3"):
        raise InputError(f"accelerate's config: the ZeRO stage is {stage}. Set it to 0, 1, 2 or 3.")
    return requested | {"parallel": "ddp" if stage == "0" else f"zero{stage}"}


def _warn_if_set(key: str, value: str, instead: str, harmless: tuple[str, ...] = ()) -> None:
    if value not in (*_OFF, *harmless):
        log.warning("accelerate's %s: %s has no effect here: %s.", key, value, instead)


def _read_variable(variable: str) -> str:
    return os.environ.get(variable, "").lower()


def _nested(config: Any, *keys: str) -> str:
    for key in keys:
        config = config.get(key, "") if isinstance(config, dict) else ""
    return str(config).lower()
