"""The key `drop_duplicates`. Rows are compared by the hashes in the token file's index, so no token is read."""

import logging

import numpy as np

from engine.data.token_file import Rows
from engine.errors import InputError

log = logging.getLogger(__name__)


def without_duplicates(rows: Rows, title: str) -> Rows:
    """The first of each set of equal rows, in their order."""
    _, firsts = np.unique(rows.hashes(), return_index=True)
    if len(firsts) < len(rows):
        log.info("%s: dropped %s of %s rows as duplicates.", title, f"{len(rows) - len(firsts):,}", f"{len(rows):,}")
    return rows[np.sort(firsts)]


def without_held_out(train: Rows, held_out: Rows) -> Rows:
    """The validation set stays as it is, so that its score can be compared between runs on different data."""
    is_held_out = np.isin(train.hashes(), held_out.hashes())
    if is_held_out.all():
        raise InputError(
            "eval_data has all the rows of data, so drop_duplicates leaves none to train on. Use different rows."
        )
    if is_held_out.any():
        log.info("data: dropped %s rows that are in eval_data too.", f"{is_held_out.sum():,}")
    return train[~is_held_out]
