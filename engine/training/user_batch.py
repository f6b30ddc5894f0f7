"""A batch as users pass it: checking its rows, and taking its split conversations apart and together again."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.data.example import Example, Pair, SplitRow
from engine.data.packing import Group, rows_of
from engine.errors import InputError
from engine.model import untrained
from engine.model.definition import ModelDefinition
from engine.parallel.ranks import Ranks
from engine.weights.spec import ModelSpec


def checked_rows(batch: Sequence[Group], spec: ModelSpec, ranks: Ranks) -> list[Example]:
    """The batch's rows. They are checked on the host, because a bad id on the device is only an assert."""
    rows: list[Example] = []

    def check_and_hash() -> dict[str, list[int]]:
        """All that may raise is in here, so that every rank raises if one does."""
        for group in batch:
            rows.extend(rows_of(group))
        for row in rows:
            row.check_vocabulary(spec.vocab)
            if spec.positions and len(row) > spec.positions:
                raise InputError(
                    f"{row.place}: it has {len(row)} tokens, but the model only {spec.positions} positions. Cut it."
                )
        if ranks.size == 1:
            return {}
        return {"the batch's rows": [zlib.crc32(row.input_ids.tobytes() + row.labels.tobytes()) for row in rows]}

    remedy = "Pass the whole batch on every rank, and check that every node has the same data."
    ranks.require_same(check_and_hash, remedy)
    return rows


def refuse_unlearned_tokens(rows: Sequence[Example], unlearned: Sequence[int], definition: ModelDefinition) -> None:
    if not unlearned:
        return
    for row in rows:
        if found := np.intersect1d(row.input_ids, unlearned).tolist():
            raise InputError(
                f"{row.place}: the base model has untrained tokens, which no adapter can learn: "
                f"{untrained.names_of(definition, found)}. "
                "List them in load's add_tokens to train their rows, or pass train_embeddings='none'."
            )


def refuse_pairs(batch: Sequence[Group]) -> None:
    for group in batch:
        if isinstance(group, Pair):
            raise InputError(
                f"{group[0].place}: it is a preference pair, and cross-entropy would learn its rejected answer too. "
                "Pass a loss_fn, or only each pair's first row."
            )


def groups_to_pack(batch: Sequence[Group]) -> list[Group]:
    """Each piece of a split conversation stands alone, since the pieces need not share a micro-batch."""
    groups: list[Group] = []
    for group in batch:
        if isinstance(group, SplitRow):
            groups.extend(group)
        else:
            groups.append(group)
    return groups


def grouped_like(batch: Sequence[Group], by_row_number: Mapping[int, Tensor]) -> list[Any]:
    """The rows' values, with a tuple wherever the batch has one. Those of a split conversation are joined."""
    in_order = (by_row_number[number] for number in range(len(by_row_number)))
    results: list[Any] = []
    for group in batch:
        values = tuple(next(in_order) for _ in rows_of(group))
        if isinstance(group, SplitRow):
            results.append(torch.cat(values))
        elif isinstance(group, tuple):
            results.append(values)
        else:
            results.append(values[0])
    return results
