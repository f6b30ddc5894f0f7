"""From a micro-batch's rows on the host to what the layers read on the device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.adapters.buffer import Adapters
from engine.data.example import IGNORED
from engine.data.packing import FILLER, MicroBatch, joined
from engine.kernels.attention.prefixes import SharedPrefixes, token_sources
from engine.kernels.attention.segments import Segments
from engine.kernels.attention.split_rows import ContextRanks, SplitRows
from engine.kernels.dropout import scramble
from engine.layers.batch import MOST_NEEDED_SHARE, DeviceBatch, Policy, TokenLoss
from engine.layers.cost import BatchShape
from engine.layers.experts.balance import BalancingLoss
from engine.layers.rotary import Angles
from engine.model.decoder import Decoder
from engine.model.offload import OffloadedInputs

# Of the ids, positions, row numbers, scored indices, targets and dropout keys.
INDEX_BYTES_PER_TOKEN = 48

# The policy of each of a rank's layers, for a micro-batch of some shape.
ChoosePolicies = Callable[[BatchShape], Sequence[Policy]]

_ALONE = ContextRanks()


class Task(NamedTuple):
    """What all the micro-batches of one batch are run with."""

    adapters: Adapters
    loss: TokenLoss | None = None
    dropout_seed: int | None = None
    balancing: BalancingLoss | None = None


# What goes through the decoder in one call: a micro-batch, or those of several adapters that share each fetch.
FetchGroup = Sequence[tuple[Task, MicroBatch]]


def to_device(
    group: FetchGroup, decoder: Decoder, choose_policies: ChoosePolicies, context: ContextRanks = _ALONE
) -> DeviceBatch:
    whole = as_one([micro_batch for _, micro_batch in group])
    chosen = choose_policies(shape_of(whole, decoder.spec.pads_rows).split_over(context.size))
    policies = {layer.number: policy for layer, policy in zip(decoder.layers, chosen, strict=True)}
    parts = []
    for task, micro_batch in group:
        members = [_move(member, task, decoder, policies, context) for member in micro_batch.members_or_self]
        part = members[0] if len(members) == 1 else _joined(members, decoder.device)
        parts.append(replace(part, micro_batch=micro_batch))
    if len(parts) == 1:
        return parts[0]
    members = [member for part in parts for member in part.members or (part,)]
    return replace(_joined(members, decoder.device), micro_batch=whole, by_adapter=tuple(parts))


def as_one(micro_batches: Sequence[MicroBatch]) -> MicroBatch:
    """Those of a fetch group's adapters, as the layers see them."""
    if len(micro_batches) == 1:
        return micro_batches[0]
    return joined([member for micro_batch in micro_batches for member in micro_batch.members_or_self])


def own_targets(micro_batch: MicroBatch, context: ContextRanks) -> np.ndarray:
    """For each token that is trained on, whether this rank scores it."""
    by_member = []
    for member in micro_batch.members_or_self:
        is_own = np.zeros(member.tokens, dtype=bool)
        is_own[context.own_tokens(member.tokens)] = True
        by_member.append(is_own[_targets(member)[0]])
    return np.concatenate(by_member)


def needed_tokens(scored: np.ndarray, tokens: int, device: torch.device) -> Tensor | None:
    """See `DeviceBatch.needed`. There is at least one, since the kernels take no empty tensors."""
    needed = np.unique(scored) if len(scored) else np.zeros(1)
    return _indices(needed, device) if len(needed) <= MOST_NEEDED_SHARE * tokens else None


def shape_of(micro_batch: MicroBatch, padded: bool = False) -> BatchShape:
    """No member of a group exceeds it in any respect."""
    members = micro_batch.members_or_self
    shapes = [BatchShape.of([len(row) for row in member.rows], padded, member.repeated) for member in members]
    return BatchShape.covering(shapes).in_group_of(sum(shape.tokens for shape in shapes))


def _move(
    micro_batch: MicroBatch, task: Task, decoder: Decoder, policies: Mapping[int, Policy], context: ContextRanks
) -> DeviceBatch:
    """This rank's tokens of one micro-batch."""
    adapters, loss, dropout_seed, balancing = task
    if not context.splits(micro_batch.tokens):
        micro_batch = micro_batch if context.index == 0 else FILLER
        context = _ALONE
    device = decoder.device
    own = context.own_tokens(micro_batch.tokens)
    lengths = [len(row) for row in micro_batch.rows]
    scored, targets = _targets(micro_batch)
    is_scored_here = (own.start <= scored) & (scored < own.stop)
    if balancing and balancing.is_counting:
        is_scored_here[:] = False  # that pass needs no logits

    prefixes = None
    if micro_batch.shared:
        assert dropout_seed is None, "each row has masks of its own"
        prefixes = SharedPrefixes.of(lengths, micro_batch.shared, device)
        positions = prefixes.positions[prefixes.own]
        angles = _angles_of(prefixes.own, decoder.angles(prefixes.positions, lengths))
    else:
        positions = _indices(np.concatenate([np.arange(length) for length in lengths]), device)
        angles = decoder.angles(positions, lengths)
    split = None
    if context.size > 1:
        split = SplitRows(context, positions)
        positions = positions[own].clone()
        angles = {rope: Angles(cos[own].clone(), sin[own].clone()) for rope, (cos, sin) in angles.items()}

    dropout_keys = None
    if dropout_seed is not None:
        # A token's key depends on its place in the step's batch, and not on the micro-batch or rank that has it.
        row_numbers = _indices(np.repeat(micro_batch.row_numbers, lengths)[own], device)
        dropout_keys = scramble(scramble(row_numbers.int() ^ dropout_seed) + positions.int())

    shared = micro_batch.shared or [0] * len(lengths)
    ids = np.concatenate([row.input_ids[count:] for row, count in zip(micro_batch.rows, shared, strict=True)])[own]
    spec = decoder.spec
    if spec.ids_read_as_padding and spec.padding_id is not None:
        ids[np.isin(ids, spec.ids_read_as_padding)] = spec.padding_id

    own_scored = scored[is_scored_here] - own.start
    return DeviceBatch(
        micro_batch=micro_batch,
        ids=_indices(ids, device),
        positions=positions,
        segments=Segments.of(lengths, device, decoder.definition.max_length),
        angles=angles,
        scored=_indices(own_scored, device),
        targets=_indices(targets[is_scored_here], device),
        adapters=adapters,
        dropout_keys=dropout_keys,
        policies=policies,
        offloaded=OffloadedInputs(decoder.pool),
        # The balancing loss counts every token's routing.
        needed=None if balancing else needed_tokens(own_scored, len(ids), device),
        loss=loss,
        # A filler's token is not one of the batch's.
        balancing=balancing if micro_batch.groups else None,
        split=split,
        prefixes=prefixes,
    )


def _joined(members: Sequence[DeviceBatch], device: torch.device) -> DeviceBatch:
    """The embedding and the LM head take one adapter's members as one micro-batch. Only layers go through them."""
    starts = accumulate((len(member.ids) for member in members), initial=0)
    keys = [member.dropout_keys for member in members if member.dropout_keys is not None]
    return replace(
        members[0],
        ids=torch.cat([member.ids for member in members]),
        positions=torch.cat([member.positions for member in members]),
        segments=Segments.of([length for member in members for length in member.segments.lengths], device),
        angles={},
        scored=torch.cat([member.scored + start for member, start in zip(members, starts, strict=False)]),
        targets=torch.cat([member.targets for member in members]),
        dropout_keys=torch.cat(keys) if len(keys) == len(members) else None,
        needed=None,
        split=None,
        prefixes=None,
        members=tuple(members),
    )


def _targets(micro_batch: MicroBatch) -> tuple[np.ndarray, np.ndarray]:
    """Row by row, the indices of the scored tokens, and their targets. A prefix's last token is scored for each row."""
    next_labels = np.concatenate([np.append(row.labels[1:], IGNORED) for row in micro_batch.rows])
    scored = np.flatnonzero(next_labels != IGNORED)
    if not micro_batch.shared:
        return scored, next_labels[scored]
    return token_sources([len(row) for row in micro_batch.rows], micro_batch.shared)[scored], next_labels[scored]


def _angles_of(tokens: Tensor, angles: Mapping[str, Angles]) -> Mapping[str, Angles]:
    return {rope: Angles(cos[tokens], sin[tokens]) for rope, (cos, sin) in angles.items()}


def _indices(values: np.ndarray, device: torch.device) -> Tensor:
    """A tensor of its own, and so aligned: Triton compiles again for a pointer that is not."""
    return torch.from_numpy(values.astype(np.int64)).to(device, non_blocking=True)
