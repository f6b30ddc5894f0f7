"""Reading an embedding of which each layer holds some columns. It can be larger than all the layers together."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from engine.weights.base import BaseWeights
from engine.weights.spec import TableSpec

VALUES_AT_A_TIME = 1 << 24


class TablePart(NamedTuple):
    """Where a layer's `[vocabulary, width]` columns of the table go on this rank."""

    layer: int
    memory: Tensor  # flat, in the compute type: the layer's unit, or a shard of it
    start: int  # of the columns' first value in `memory`. In a shard it may lie before the start or beyond the end


def read_table(base: BaseWeights, name: str, table: TableSpec, vocab: int, parts: Sequence[TablePart]) -> None:
    """For consecutive layers. The file has all layers' values of a token side by side, so one pass serves them all."""
    first_layer = parts[0].layer
    columns = slice(first_layer * table.width, (first_layer + len(parts)) * table.width)
    for first_row, rows in table_rows(base, name, vocab, columns):
        by_layer = rows.to(parts[0].memory).split(table.width, dim=1)
        for part, values in zip(parts, by_layer, strict=True):
            _write_overlap(values.flatten(), part.memory, part.start + first_row * table.width)


def table_rows(base: BaseWeights, name: str, vocab: int, columns: slice = slice(None)) -> Iterator[tuple[int, Tensor]]:
    """`vocab` rows, a few at a time, with the number of the first.

    Tokens that the stored table lacks get the mean of its rows, as transformers' `resize_token_embeddings` gives them.
    """
    stored, width = base.shape(name)
    step = max(VALUES_AT_A_TIME // width, 1)
    sums = []
    for start in range(0, min(stored, vocab), step):
        # Each read maps the file anew, so the pages of the rows before are freed.
        rows = base.read(name)[start : min(start + step, vocab), columns]
        if vocab > stored:
            sums.append(rows.sum(0, dtype=torch.float32))
        yield start, rows
    for start in range(stored, vocab, step):
        mean = torch.stack(sums).sum(0) / stored
        yield start, mean.expand(min(step, vocab - start), -1)


def _write_overlap(values: Tensor, memory: Tensor, start: int) -> None:
    """Write those of the values that fall within `memory` if the first goes to `start`."""
    first = max(start, 0)
    end = min(start + len(values), len(memory))
    if first < end:
        memory[first:end] = values[first - start : end - start]
