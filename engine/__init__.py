"""lorafleet: LoRA fine-tuning on whatever GPUs you have. `__all__` is the public interface."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from engine.adapters.lora import Lora
    from engine.data.example import Example, batches
    from engine.data.rows import read_examples
    from engine.errors import InputError
    from engine.interop.fuse import fuse
    from engine.interop.shard import shard
    from engine.training.checkpointing.custom_loop import load_checkpoint, save_checkpoint
    from engine.training.load import load
    from engine.training.loop.train import train
    from engine.training.optimizer import Optimizer

__all__ = [
    "Example",
    "InputError",
    "Lora",
    "Optimizer",
    "batches",
    "fuse",
    "load",
    "load_checkpoint",
    "read_examples",
    "save_checkpoint",
    "shard",
    "train",
]

# Imported on first use, so that `lorafleet --help` does not wait for torch.
_HOMES = {
    "Example": "data.example",
    "InputError": "errors",
    "Lora": "adapters.lora",
    "Optimizer": "training.optimizer",
    "batches": "data.example",
    "fuse": "interop.fuse",
    "load": "training.load",
    "load_checkpoint": "training.checkpointing.custom_loop",
    "read_examples": "data.rows",
    "save_checkpoint": "training.checkpointing.custom_loop",
    "shard": "interop.shard",
    "train": "training.loop.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'engine' has no attribute {name!r}")
    return getattr(importlib.import_module(f"engine.{_HOMES[name]}"), name)
