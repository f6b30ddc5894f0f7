"""From a micro-batch's rows on the host to what the layers read on the device."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from engine.data.example import IGNORED
from engine.data.packing import MicroBatch
from engine.kernels.attention.segments import Segments
from engine.kernels.dropout import scramble
from engine.layers.batch import DeviceBatch, Policy
from engine.layers.cost import BatchShape
from engine.layers.experts.balance import BalancingLoss
from engine.model.decoder import Decoder
from engine.model.offload import OffloadedInputs

# Of the ids, positions, row numbers, scored indices, targets and dropout keys.
INDEX_BYTES_PER_TOKEN = 48

# The policy of each of a rank's layers, for a micro-batch of some shape.
ChoosePolicies = Callable[[BatchShape], Sequence[Policy]]


def to_device(
    micro_batch: MicroBatch,
    decoder: Decoder,
    choose_policies: ChoosePolicies,
    dropout_seed: int | None,
    balancing: BalancingLoss | None = None,
) -> DeviceBatch:
    device = decoder.device
    rows = micro_batch.rows
    lengths = [len(row) for row in rows]
    next_labels = np.concatenate([np.append(row.labels[1:], IGNORED) for row in rows])
    scored = np.flatnonzero(next_labels != IGNORED)
    if balancing and balancing.is_counting:
        scored = scored[:0]  # that pass needs no logits
    positions = _indices(np.concatenate([np.arange(length) for length in lengths]), device)

    dropout_keys = None
    if dropout_seed is not None:
        # A token's key depends on its place in the step's batch, and not on the micro-batch or rank that has it.
        row_numbers = _indices(np.repeat(micro_batch.row_numbers, lengths), device)
        dropout_keys = scramble(scramble(row_numbers.int() ^ dropout_seed) + positions.int())

    ids = np.concatenate([row.input_ids for row in rows])
    spec = decoder.spec
    if spec.ids_read_as_padding and spec.padding_id is not None:
        ids[np.isin(ids, spec.ids_read_as_padding)] = spec.padding_id

    policies = choose_policies(BatchShape.of(lengths, spec.pads_rows))
    return DeviceBatch(
        micro_batch=micro_batch,
        ids=_indices(ids, device),
        positions=positions,
        segments=Segments.of(lengths, device, decoder.definition.max_length),
        angles=decoder.angles(positions, lengths),
        scored=_indices(scored, device),
        targets=_indices(next_labels[scored], device),
        adapters=decoder.adapters,
        dropout_keys=dropout_keys,
        policies={layer.number: policy for layer, policy in zip(decoder.layers, policies, strict=True)},
        offloaded=OffloadedInputs(decoder.pool),
        # A filler's token is not one of the batch's.
        balancing=balancing if micro_batch.groups else None,
    )


def _indices(values: np.ndarray, device: torch.device) -> Tensor:
    """A tensor of its own, and so aligned: Triton compiles again for a pointer that is not."""
    return torch.from_numpy(values.astype(np.int64)).to(device, non_blocking=True)
