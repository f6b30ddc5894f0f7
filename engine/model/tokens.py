"""A micro-batch as tensors on the device: flat tokens, with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from engine.data.example import IGNORED
from engine.data.packing import MicroBatch
from engine.kernels.attention import PackedRows
from engine.kernels.dropout import scramble
from engine.model.offload import Parked


@dataclass(frozen=True, eq=False)
class Tokens:
    micro_batch: MicroBatch
    ids: Tensor
    rows: PackedRows
    cos: Tensor
    sin: Tensor
    labelled: Tensor  # the positions whose next token is a target
    targets: Tensor
    dropout_keys: Tensor | None
    parked: list[Parked] = field(default_factory=list)  # the layer inputs that wait on the host, in the layers' order


class TokenPlacer:
    def __init__(self, config: Any, device: torch.device) -> None:
        self.config, self.device = config, device
        self.rotary = LlamaRotaryEmbedding(config).to(device)

    def place(self, micro_batch: MicroBatch, dropout_seed: int | None) -> Tokens:
        rows = micro_batch.rows
        lengths = [len(row) for row in rows]
        next_labels = np.concatenate([np.append(row.labels[1:], IGNORED) for row in rows])
        labelled = np.flatnonzero(next_labels != IGNORED)
        arrays = [
            np.concatenate([row.input_ids for row in rows]),
            np.concatenate([np.arange(length) for length in lengths]),
            np.repeat(micro_batch.row_numbers, lengths),
            labelled,
            next_labels[labelled],
        ]
        # Separate tensors keep each one aligned, and Triton compiles again for a pointer that is not.
        ids, positions, row_numbers, labelled_at, targets = (
            torch.from_numpy(array.astype(np.int64)).to(self.device, non_blocking=True) for array in arrays
        )
        keys = None
        if dropout_seed is not None:
            keys = scramble(scramble(row_numbers.int() ^ dropout_seed) + positions.int())
        cos, sin = self._angles(positions, lengths)
        return Tokens(micro_batch, ids, PackedRows.of(lengths, self.device), cos, sin, labelled_at, targets, keys)

    def _angles(self, positions: Tensor, lengths: Sequence[int]) -> tuple[Tensor, Tensor]:
        like = positions.new_empty(0, dtype=torch.float32)
        if self.rotary.rope_type in ("dynamic", "longrope"):
            # These depend on the row's length, and the module remembers the longest row that it has seen.
            rows = positions.split(list(lengths))
            tables = [LlamaRotaryEmbedding(self.config).to(self.device)(like, row[None]) for row in rows]
        else:
            tables = [self.rotary(like, positions[None])]
        cos, sin = (torch.cat([table[0].chunk(2, dim=1)[0] for table in kind]) for kind in zip(*tables, strict=True))
        return cos, sin
