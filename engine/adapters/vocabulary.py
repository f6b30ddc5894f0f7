"""The rows of the embedding and the LM head: how many there are, and which of them train."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.adapters.peft_files import trained_rows_key, whole_weight_key

# Rows are converted to fp32 in chunks of this size, so that no fp32 copy of a whole embedding is made.
ROWS_AT_A_TIME = 4096


@dataclass(frozen=True)
class Vocabulary:
    size: int  # rows of the embedding, and of the LM head
    stored: int  # rows in the base checkpoint, which may have more than its tokenizer has tokens
    new: range  # the added tokens' ids
    trained: Sequence[int]  # the ids of the rows that train, in ascending order; a range if all do
    unlearned: tuple[int, ...] = ()  # those of them that train because the base left them near zero

    @property
    def all_trained(self) -> bool:
        return len(self.trained) == self.size

    def rows_name(self, module: str) -> str:
        """PEFT's key for the trained rows of the embedding or the LM head."""
        return whole_weight_key(module) if self.all_trained else trained_rows_key(module)

    def initial_values(self, frozen: Tensor, keep_below: int) -> Tensor:
        """The trained rows in fp32 before any training, taken from the `frozen` embedding or LM head.

        A new token starts at the mean of the old ones, unless its id is below `keep_below`.
        """
        ids = torch.tensor(self.trained, dtype=torch.int64, device="cpu")
        values = torch.zeros(len(ids), frozen.shape[1], dtype=torch.float32, device="cpu")
        existing = ids[ids < len(frozen)]
        for rows, row_ids in zip(values.split(ROWS_AT_A_TIME), existing.split(ROWS_AT_A_TIME), strict=False):
            rows[: len(row_ids)] = frozen[row_ids]
        if self.new:
            old = frozen[: self.new.start]
            total = torch.stack([rows.sum(0, dtype=torch.float32) for rows in old.split(ROWS_AT_A_TIME)]).sum(0)
            starts_at_mean = (ids >= max(self.new.start, keep_below)) & (ids < self.new.stop)
            values[starts_at_mean] = total / len(old)
        return values
