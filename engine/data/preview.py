"""What `lorafleet data` and the report show: which text is trained on, how long the rows are, and what was dropped."""

import math
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from engine.data.example import IGNORED, Example, Pair
from engine.data.packing import Group, rows_of
from engine.data.reading.folders import listing
from engine.data.token_file import BAD, GOOD, Rows, StoredExample
from engine.text import printable

# A longer stretch of text is shown without its middle.
_SHOWN_CHARACTERS = 1500
_BINS = 10


class Sample(NamedTuple):
    title: str
    runs: list[tuple[str, bool]]  # the row's text in stretches, each with whether it is trained on


def samples(rows: Rows, tokenizer: Any, count: int) -> list[Sample]:
    """`count` rows from evenly spaced positions, so that each source has a chance to appear."""
    found = []
    positions = np.linspace(0, len(rows) - 1, min(count, len(rows))).astype(int)
    for group in rows[np.unique(positions)]:
        for row, part in zip(rows_of(group), _part_names(group), strict=True):
            place = f"{row.place}, {part}" if part else row.place
            title = f"{printable(place)}: {len(row):,} tokens"
            if not rows.are_prompts:
                title += f", {row.target_count:,} trained on"
            found.append(Sample(title, _runs(row, tokenizer)))
    return found


def _part_names(group: Group) -> list[str]:
    if isinstance(group, Pair):
        return ["chosen", "rejected"]
    if isinstance(group, tuple):
        return [f"piece {number + 1}" for number in range(len(group))]
    if isinstance(group, StoredExample) and group.rating:
        return ["good" if group.rating == GOOD else "bad"]
    return [""]


def histogram(rows: Rows) -> list[tuple[int, int, int]]:
    """The shortest and the longest length of each bin, and its count. A row counts by its longest example."""
    lengths = rows.of_rows("length", np.maximum)
    shortest = int(lengths.min())
    width = math.ceil((int(lengths.max()) - shortest + 1) / _BINS)
    counts = np.bincount((lengths - shortest) // width).tolist()
    return [(shortest + at * width, shortest + (at + 1) * width - 1, count) for at, count in enumerate(counts)]


def summary(train: Rows, held_out: Rows) -> list[str]:
    sources = train.token_file.sources
    counts = train.token_file.counts
    tokens = int(train.of_examples("length").sum())
    targets = int(train.of_examples("targets").sum())
    lengths = train.of_rows("length", np.maximum)
    shapes = ", ".join(f"{count:,} {shape}" for shape, count in counts.shapes.items())
    of_targets = "" if train.are_prompts else f", {targets:,} of them trained on ({targets / tokens:.0%})"
    lines = [
        f"Read {counts.rows:,} rows from {listing(sources)}. Row formats: {shapes}.",
        f"Truncated: {counts.cut:,}. Dropped: {counts.why_dropped(sources) or 'none'}.",
        *counts.remarks(sources),
        f"Training set: {len(train):,} rows, {tokens:,} tokens{of_targets}. Validation set: {len(held_out):,} rows.",
        f"Tokens per row: median {np.median(lengths):,.0f}, longest {lengths.max():,}.",
    ]
    ratings = train.of_rows("rating")
    if ratings.any():
        lines.append(f"Labels: {(ratings == GOOD).sum():,} good, {(ratings == BAD).sum():,} bad.")
    return list(map(printable, lines))


def _runs(row: Example, tokenizer: Any) -> list[tuple[str, bool]]:
    is_target = [False, *(row.labels[1:] != IGNORED).tolist()]
    ids = row.input_ids.tolist()
    runs = []
    start = 0

    def decoded(begin: int, end: int) -> str:
        return tokenizer.decode(ids[begin:end], skip_special_tokens=False, clean_up_tokenization_spaces=False)

    for is_trained, run in groupby(is_target):
        end = start + len(list(run))
        # Decode from one token earlier and cut that off, since a decoder drops the space that a text starts with.
        before = decoded(max(start - 1, 0), start)
        text = decoded(max(start - 1, 0), end)
        text = text[len(before) :] if text.startswith(before) else decoded(start, end)
        hidden = len(text) - _SHOWN_CHARACTERS
        if hidden > 100:
            half = _SHOWN_CHARACTERS // 2
            text = f"{text[:half]} [... {hidden:,} more characters ...] {text[-half:]}"
        runs.append((printable(text), is_trained))
        start = end
    return runs
