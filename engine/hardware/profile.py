"""The one record that every hardware choice reads. Pass another to take another card's code paths."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import psutil
import torch

from engine.errors import InputError

AttentionBackend = Literal["cudnn", "flash", "efficient", "plain"]

KERNEL_NAMES = frozenset({"lora", "rope", "loss", "norm", "glu", "quant"})
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

# Bytes that one thread block may use, from NVIDIA's table of compute capabilities.
_SHARED_MEMORY = {(7, 0): 96 << 10, (7, 5): 64 << 10, (8, 0): 163 << 10, (9, 0): 227 << 10, (10, 0): 227 << 10}


@dataclass(frozen=True)
class CardProfile:
    name: str
    memory: int  # bytes that this rank may use
    capability: tuple[int, int] | None  # None on a CPU
    bf16: bool
    attention: AttentionBackend  # the best one; each micro-batch may need a more general one
    triton_kernels: frozenset[str]  # the others run as their PyTorch twins

    @classmethod
    def of_card(cls, name: str, memory: int, capability: tuple[int, int]) -> "CardProfile":
        # Below sm_80, bf16 is emulated and tl.dot has no tensor cores, while cuBLAS has.
        modern = capability >= (8, 0)
        attention: AttentionBackend = "cudnn" if capability >= (9, 0) else "flash" if modern else "efficient"
        return cls(name, memory, capability, modern, attention, KERNEL_NAMES if modern else KERNEL_NAMES - {"lora"})

    @classmethod
    def detect(cls, device: torch.device) -> "CardProfile":
        if device.type == "cpu":
            return cls("cpu", psutil.virtual_memory().available, None, False, "plain", frozenset())
        card = torch.cuda.get_device_properties(device)
        free, total = torch.cuda.mem_get_info(device)
        cap = int(torch.cuda.get_per_process_memory_fraction(device) * total)
        memory = min(free + torch.cuda.memory_reserved(device), cap) - torch.cuda.memory_allocated(device)
        return cls.of_card(card.name, memory, (card.major, card.minor))

    @property
    def shared_memory(self) -> int:
        if self.capability is None or self.capability < (7, 0):
            return 48 << 10
        return _SHARED_MEMORY.get(self.capability, 99 << 10)


def choose_dtype(setting: str, cards: Sequence[CardProfile]) -> torch.dtype:
    """One precision for all ranks: `auto` follows the weakest card."""
    without_bf16 = [card for card in cards if card.capability and not card.bf16]
    if setting == "bf16" and without_bf16:
        raise InputError(f"dtype: {without_bf16[0].name} has no bf16. Use fp16 or auto.")
    if setting != "auto":
        return DTYPES[setting]
    if any(card.capability is None for card in cards):
        return torch.float32
    return torch.float16 if without_bf16 else torch.bfloat16
