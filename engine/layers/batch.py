"""A micro-batch as tensors on the device: flat tokens, with no padding."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from engine.data.example import IGNORED
from engine.data.packing import MicroBatch
from engine.kernels.attention import PackedRows
from engine.kernels.dropout import scramble
from engine.layers.rotary import Angles, Rotary
from engine.model.offload import Parked


@dataclass(frozen=True, eq=False)
class DeviceBatch:
    micro_batch: MicroBatch
    ids: Tensor
    rows: PackedRows
    positions: Tensor
    angles: dict[str | None, Angles]
    labelled: Tensor  # the positions whose next token is a target
    targets: Tensor
    dropout_keys: Tensor | None
    parked: list[Parked] = field(default_factory=list)  # the layer inputs that wait on the host, in the layers' order


def place(
    micro_batch: MicroBatch, device: torch.device, rotary: Rotary | None, dropout_seed: int | None, full_length: int
) -> DeviceBatch:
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
        torch.from_numpy(array.astype(np.int64)).to(device, non_blocking=True) for array in arrays
    )
    keys = None
    if dropout_seed is not None:
        keys = scramble(scramble(row_numbers.int() ^ dropout_seed) + positions.int())
    angles = rotary.angles(positions, lengths) if rotary else {}
    return DeviceBatch(
        micro_batch, ids, PackedRows.of(lengths, device, full_length), positions, angles, labelled_at, targets, keys
    )
