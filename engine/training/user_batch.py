"""A batch as users pass it: checking it, and taking its split conversations apart."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from engine.data.example import Example, Pair, SplitRow
from engine.data.packing import Group, rows_of
from engine.errors import InputError
from engine.parallel.ranks import Ranks
from engine.weights.spec import ModelSpec


def checked_rows(batch: Sequence[Group], spec: ModelSpec, ranks: Ranks) -> list[Example]:
    """On the host, where a bad id can be named: on the device it would be an assert."""
    rows: list[Example] = []

    def check() -> dict[str, list[int]]:
        rows.extend(row for group in batch for row in rows_of(group))
        for row in rows:
            row.check_vocabulary(spec.vocab)
            if spec.positions and len(row) > spec.positions:
                raise InputError(
                    f"{row.place}: it has {len(row)} tokens, but the model only {spec.positions} positions. Cut it."
                )
        if ranks.size == 1:
            return {}
        return {"the batch's rows": [zlib.crc32(row.input_ids.tobytes() + row.labels.tobytes()) for row in rows]}

    ranks.require_same(check, "Pass the whole batch on every rank, and check that every node has the same data.")
    return rows


def refuse_pairs(batch: Sequence[Group]) -> None:
    for group in batch:
        if isinstance(group, Pair):
            raise InputError(
                f"{group[0].place}: it is a preference pair, and cross-entropy would learn its rejected answer too. "
                "Pass a loss_fn, or only each pair's first row."
            )


def in_pieces(batch: Sequence[Group]) -> list[Group]:
    """A conversation's pieces need not share a micro-batch."""
    return [piece for group in batch for piece in (group if isinstance(group, SplitRow) else [group])]


def by_group(batch: Sequence[Group], by_number: Mapping[int, Tensor]) -> list[Any]:
    """Each row's values in the batch's form. A split conversation's are joined."""
    ordered = (by_number[number] for number in range(len(by_number)))
    results: list[Any] = []
    for group in batch:
        values = tuple(next(ordered) for _ in rows_of(group))
        if isinstance(group, SplitRow):
            results.append(torch.cat(values))
        else:
            results.append(values if isinstance(group, tuple) else values[0])
    return results
