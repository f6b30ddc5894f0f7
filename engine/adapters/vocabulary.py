"""The rows of the embedding and the LM head: how many there are, and which of them train."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.adapters.lora import PEFT_PREFIX

_CHUNK = 4096  # rows converted to fp32 at a time


@dataclass(frozen=True)
class Vocabulary:
    size: int  # rows of each table
    stored: int  # rows in the base checkpoint, which may have spare ones beyond its tokenizer
    new: range  # the added tokens' ids
    trained: Sequence[int]  # rising ids; a range if they are all
    unlearned: tuple[int, ...] = ()  # those of them that train because the base left them near zero

    @property
    def all_trained(self) -> bool:
        return len(self.trained) == self.size

    def rows_name(self, module: str) -> str:
        """PEFT's name for the trained rows: a saved module, or trainable tokens."""
        return PEFT_PREFIX + module + (".weight" if self.all_trained else ".token_adapter.trainable_tokens_delta")

    def first_values(self, stored: Tensor, grows_from: int) -> Tensor:
        """The trained rows in fp32 before any training. A new token starts at the mean of the old ones."""
        ids = torch.tensor(self.trained, dtype=torch.int64, device="cpu")
        values = torch.zeros(len(ids), stored.shape[1], dtype=torch.float32, device="cpu")
        for rows, its_ids in zip(values.split(_CHUNK), ids[ids < len(stored)].split(_CHUNK), strict=False):
            rows[: len(its_ids)] = stored[its_ids]
        if self.new:
            old = stored[: self.new.start]
            total = torch.stack([chunk.sum(0, dtype=torch.float32) for chunk in old.split(_CHUNK)]).sum(0)
            values[(ids >= max(self.new.start, grows_from)) & (ids < self.new.stop)] = total / len(old)
        return values
