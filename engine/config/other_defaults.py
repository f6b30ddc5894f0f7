"""What a config means by the keys that it leaves out, where it is plainly another tool's."""

from typing import Any

from engine.config.given import Given, as_number, word_of
from engine.config.schema import Config

AXOLOTL = "Axolotl"
FACTORY = "LLaMA-Factory"
TRL = "TRL"

# Ours that change the result, and so are printed if they fill a gap in another tool's config.
_PRINTED = (
    "max_length",
    "lora_r",
    "lora_alpha",
    "lora_dropout",
    "lora_target_modules",
    "learning_rate",
    "lr_scheduler",
    "warmup_steps",
    "weight_decay",
    "max_grad_norm",
    "global_batch_size",
    "epochs",
    "seed",
)
_BATCH_KEYS = {"batch_size", "global_batch_size", "micro_batch_size", "per_device_train_batch_size"}


def find_tool(given: Given) -> str | None:
    """By keys that only it has."""
    keys = given.left.keys()
    if keys & {"finetuning_type", "stage"} or keys >= {"dataset", "template", "cutoff_len"}:
        return FACTORY
    if "adapter" in keys or keys >= {"base_model", "sequence_len"}:
        return AXOLOTL
    return TRL if "use_peft" in keys else None


def fill_defaults(given: Given, tool: str | None) -> None:
    """Called once the keys have our names. The defaults for rows apply if the tool's keys describe the rows."""
    names_rows = any(given.origins.get(key, key) != key for key in ("data", "max_length"))
    defaults: dict[str, Any] = {}
    if tool == FACTORY:
        rank = as_number(given.ours.get("lora_r", 8)) or 1
        defaults = {"lora_r": 8, "lora_alpha": word_of(2 * rank), "learning_rate": 5e-5, "epochs": 3}
        if given.ours.get("objective") == "dpo" and "init_adapter" in given.ours:
            defaults["dpo_reference"] = "base"
    elif tool == AXOLOTL:
        defaults = {"lr_scheduler": "cosine"}
        if names_rows:
            defaults |= {"max_length": 512, "long_rows": "drop"}
    elif tool == TRL:
        # Not its learning rate, which is for a full fine-tune and leaves an adapter all but untrained.
        defaults = {"lora_alpha": 32, "lora_dropout": 0.05, "max_length": 1024, "epochs": 3}
    if "max_steps" in given.ours:
        defaults.pop("epochs", None)
    for key, value in defaults.items():
        given.default(key, value, tool or "")
    if tool and names_rows and not _BATCH_KEYS & {*given.left, *given.ours}:
        given.left["per_device_train_batch_size"] = 1 if tool == AXOLOTL else 8
        given.translated["batch"] = (
            f"{tool}'s default -> a batch of {given.left['per_device_train_batch_size']} a device"
        )
        given.defaults.add("global_batch_size")


def own_defaults(given: Given) -> str:
    """Those of ours that apply."""
    unset = [key for key in _PRINTED if key not in given.ours and key not in given.translated]
    if "max_steps" in given.ours and "epochs" in unset:
        unset.remove("epochs")
    values = {key: Config.model_fields[key].default for key in unset}
    return ", ".join(f"{key}: {value[0] if isinstance(value, tuple) else value}" for key, value in values.items())


def axolotl_warmup(steps: int) -> int:
    warmup = min(int(0.03 * steps), 100)
    return 2 if warmup == 1 else warmup
