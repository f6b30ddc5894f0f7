"""Other tools' defaults, which fill the gaps in a config that is recognisably theirs."""

from typing import Any

from engine.config.other_tools.draft import AXOLOTL, LLAMA_FACTORY, TRL, ConfigDraft, as_number, canonical
from engine.config.schema import Config

# Our defaults for these keys affect the result, so they are printed if they fill a gap in another tool's config.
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


def fill_defaults(draft: ConfigDraft) -> None:
    """Call this once the keys have our names."""
    tool = draft.tool
    if tool is None:
        return
    # The tool's defaults for row length and batch size apply only if its keys also describe the data.
    describes_data = any(draft.origins.get(key, key) != key for key in ("data", "max_length"))
    defaults: dict[str, Any] = {}
    if tool == LLAMA_FACTORY:
        rank = as_number(draft.ours.get("lora_r", 8)) or 1
        defaults = {"lora_r": 8, "lora_alpha": canonical(2 * rank), "learning_rate": 5e-5, "epochs": 3}
    elif tool == AXOLOTL:
        defaults = {"lr_scheduler": "cosine"}
        if draft.ours.get("lora_target_parameters"):
            defaults["lora_target_modules"] = "none"
        if as_number(draft.ours.get("early_stopping_patience")):
            defaults["keep_best"] = True
        if describes_data:
            defaults |= {"max_length": 512, "long_rows": "drop"}
    elif tool == TRL:
        # Not its learning rate, which is for a full fine-tune and would barely train an adapter.
        defaults = {"lora_alpha": 32, "lora_dropout": 0.05, "max_length": 1024, "epochs": 3}
    if "max_steps" in draft.ours:
        defaults.pop("epochs", None)
    for key, value in defaults.items():
        draft.set_default(key, value)
    if describes_data and not _BATCH_KEYS & {*draft.foreign, *draft.ours}:
        size = 1 if tool == AXOLOTL else 8
        draft.foreign["per_device_train_batch_size"] = size
        draft.notes["batch"] = f"{tool}'s default -> a batch size of {size} per device"
        draft.defaults.add("global_batch_size")


def describe_own_defaults(draft: ConfigDraft) -> str:
    """Our defaults that apply and affect the result, as `key: value, ...`."""
    unset = [key for key in _PRINTED if key not in draft.ours and key not in draft.notes]
    if "max_steps" in draft.ours and "epochs" in unset:
        unset.remove("epochs")
    values = {key: Config.model_fields[key].default for key in unset}
    return ", ".join(f"{key}: {value[0] if isinstance(value, tuple) else value}" for key, value in values.items())


def axolotl_warmup(steps: int) -> int:
    """Axolotl's default warm-up for a run of this many steps."""
    warmup = min(int(0.03 * steps), 100)
    return 2 if warmup == 1 else warmup
