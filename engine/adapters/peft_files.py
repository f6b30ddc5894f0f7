"""The names in a PEFT adapter's folder: of its two files, and of the tensors that are not LoRA's A and B."""

from engine.adapters.lora import PEFT_PREFIX

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"


def whole_weight_key(module: str) -> str:
    """The key of an embedding or LM head that is stored whole: trained, as one of `modules_to_save`, or else frozen."""
    return f"{PEFT_PREFIX}{module}.weight"


def trained_rows_key(module: str) -> str:
    """The key of the rows that `trainable_token_indices` lists."""
    return f"{PEFT_PREFIX}{module}.token_adapter.trainable_tokens_delta"


def weight_under_lora_key(module: str) -> str:
    """The key of a frozen embedding or LM head that has an adapter."""
    return f"{PEFT_PREFIX}{module}.base_layer.weight"


def weight_under_rows_key(module: str) -> str:
    """The key of a frozen embedding or LM head of which some rows train."""
    return f"{PEFT_PREFIX}{module}.token_adapter.base_layer.weight"
