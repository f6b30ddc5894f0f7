"""Padding a micro-batch to one of the few shapes that CUDA graphs are recorded for, by a row without targets."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from engine.adapters.buffer import Adapters
from engine.kernels.attention.prefixes import SharedPrefixes
from engine.kernels.attention.segments import Segments
from engine.layers.batch import DeviceBatch, Policy
from engine.layers.cost import BatchShape
from engine.layers.rotary import Angles
from engine.weights.unit import round_up

_LARGEST_STEP = 512  # between two counts of tokens
_FEWEST_ROWS = 16
MOST_ROWS = 256


def padded_count(tokens: int) -> int:
    if tokens <= 2048:
        return round_up(tokens, 128)
    return round_up(tokens, 256 if tokens <= 4096 else _LARGEST_STEP)


def padded_repeats(tokens: int) -> int:
    """Of the tokens that sharing saves, by less than a quarter if they are many. They take little time."""
    return round_up(tokens, max((1 << tokens.bit_length()) // 8, 128))


def padded_rows(rows: int) -> int:
    """The next power of two, which leaves room for the padding's row."""
    return max(1 << rows.bit_length(), _FEWEST_ROWS)


def padded_with_prefixes(tokens: int, rows: int, repeated: int) -> BatchShape:
    """The shape in which a micro-batch that shares prefixes is recorded. The repeats' padding is a further row."""
    tokens = padded_count(tokens)
    return BatchShape(tokens, padded_rows(rows + 1), tokens, tokens, repeated=padded_repeats(repeated))


class GraphShape(NamedTuple):
    """Micro-batches that agree in this share a recording."""

    adapters: Adapters
    tokens: int
    rows: int
    is_dense: bool
    policies: tuple[Policy, ...]
    # If rows share prefixes: the further tokens of the whole rows, and a bound on the rows that have own tokens.
    # Flash attention starts thread blocks for each row as if it were that long.
    repeated: int = 0
    longest: int = 0

    @classmethod
    def of(cls, batch: DeviceBatch) -> "GraphShape":
        rows = len(batch.segments.lengths)
        policies = tuple(batch.policies.values())
        if batch.prefixes:
            padded = padded_with_prefixes(len(batch.ids), rows, batch.prefixes.repeated)
            longest = max(1 << (batch.segments.longest - 1).bit_length(), _LARGEST_STEP)
            longest = min(longest, padded.tokens)
            return cls(batch.adapters, padded.tokens, padded.rows, False, policies, padded.repeated, longest)
        if batch.segments.is_dense:
            return cls(batch.adapters, len(batch.ids), rows, True, policies)
        return cls(batch.adapters, padded_count(len(batch.ids)), padded_rows(rows), False, policies)

    @property
    def longest_whole_row(self) -> int:
        """With the one that pads the repeats."""
        return max(self.tokens, self.repeated // 4)

    def holds(self, batch: DeviceBatch) -> bool:
        """Whether a micro-batch that shares prefixes can be padded to it."""
        assert batch.prefixes
        own = GraphShape.of(batch)
        return (
            self.policies == own.policies
            and self.rows >= own.rows
            and self.longest >= batch.segments.longest
            and 0 <= self.tokens - len(batch.ids) <= self.longest
            and 0 <= self.repeated - batch.prefixes.repeated <= self.longest_whole_row
        )


def padded_batch(batch: DeviceBatch, shape: GraphShape) -> DeviceBatch:
    """With tensors of its own. After the padding's row come empty rows."""

    def longer(values: Tensor) -> Tensor:
        return torch.cat([values, values.new_zeros(shape.tokens - len(values), *values.shape[1:])])

    segments = batch.segments
    prefixes = None
    if batch.prefixes:
        segments, prefixes = padded_prefixes(segments, batch.prefixes, shape)
    elif not shape.is_dense:
        bounds = pad(segments.bounds, (0, shape.rows + 1 - len(segments.bounds)), value=shape.tokens)
        segments = Segments((), bounds, longest=shape.tokens, is_dense=False)
    return replace(
        batch,
        ids=longer(batch.ids),
        positions=longer(batch.positions),
        segments=segments,
        prefixes=prefixes,
        needed=None,  # their count would be one more size to record for
        angles={rope: Angles(longer(cos), longer(sin)) for rope, (cos, sin) in batch.angles.items()},
        dropout_keys=None if batch.dropout_keys is None else longer(batch.dropout_keys),
    )


def padded_prefixes(whole: Segments, prefixes: SharedPrefixes, shape: GraphShape) -> tuple[Segments, SharedPrefixes]:
    """After the padding's row comes one without own tokens, which pads the repeats. Neither has a gradient."""

    def filled(values: Tensor, length: int, value: int = 0) -> Tensor:
        return torch.cat([values, values.new_full((length - len(values),), value)])

    total = shape.tokens + shape.repeated
    start = len(prefixes.sources)
    end = start + shape.tokens - len(prefixes.own)
    bounds = filled(filled(whole.bounds, len(whole.bounds) + 1, end), shape.rows + 1, total)
    own_bounds = filled(prefixes.segments.bounds, shape.rows + 1, shape.tokens)
    return Segments((), bounds, shape.longest_whole_row, is_dense=False), SharedPrefixes(
        sources=filled(prefixes.sources, total),
        positions=filled(prefixes.positions, total),
        own=torch.cat([prefixes.own, torch.arange(start, end, device=bounds.device)]),
        copies=filled(prefixes.copies, total),
        copy_bounds=filled(prefixes.copy_bounds, shape.tokens + 1, start),
        segments=Segments((), own_bounds, shape.longest, is_dense=False),
    )


def refill(recorded: DeviceBatch, batch: DeviceBatch, shape: GraphShape) -> None:
    def read_by_layers(each: DeviceBatch) -> list[Any]:
        angles = [values for pair in each.angles.values() for values in pair]
        indices = each.prefixes.tensors if each.prefixes else ()
        return [each.segments.bounds, each.positions, each.dropout_keys, *angles, *indices]

    if batch.prefixes:
        segments, prefixes = padded_prefixes(batch.segments, batch.prefixes, shape)
        batch = replace(batch, segments=segments, prefixes=prefixes)
    recorded.segments.bounds.fill_(len(recorded.ids))
    for target, source in zip(read_by_layers(recorded), read_by_layers(batch), strict=True):
        if target is not None:
            target[: len(source)] = source
