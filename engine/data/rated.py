"""Answers that are rated good or bad, as KTO takes them, and the mismatched rows that it makes of them."""

from collections.abc import Sequence

import numpy as np

from engine.data.example import IGNORED, Example, Pair
from engine.data.packing import Group, rows_of
from engine.data.token_file import BAD, GOOD, Position, Rows, StoredExample
from engine.errors import InputError


class RatedExample(StoredExample):
    __slots__ = ("is_good", "is_rejected")

    def __init__(self, row: Example, is_rejected: bool) -> None:
        assert isinstance(row, StoredExample)
        super().__init__(*row.position)
        self.is_rejected = is_rejected  # whether it is the second side of a pair
        self.is_good = not is_rejected and not is_bad(row)


def is_bad(group: Group) -> bool:
    """Whether it is an answer whose label is false."""
    return isinstance(group, StoredExample) and group.rating == BAD


def rated_answers(batch: Sequence[Group]) -> list[RatedExample]:
    """A pair gives a good answer and a bad one. They stay next to each other, so that they share their prompt."""
    return [
        RatedExample(row, isinstance(group, Pair) and side == 1)
        for group in batch
        for side, row in enumerate(rows_of(group))
    ]


def count_ratings(rows: Rows) -> tuple[int, int]:
    """The numbers of good and of bad answers. Raises InputError for a row that is neither."""
    ratings = rows.of_rows("rating")
    for group in rows[(ratings == 0) & ~rows.is_pair]:
        raise InputError(
            f"{rows_of(group)[0].place}: it has no label, but objective is kto. Give each answer a label of true or "
            "false, name that column with --columns label=YOURS, or give chosen and rejected."
        )
    pairs = int(rows.is_pair.sum())
    return pairs + int((ratings == GOOD).sum()), pairs + int((ratings == BAD).sum())


class MismatchedRows:
    """A prompt keeps the mismatched answer from its first batch, so the reference model has to score it only once."""

    def __init__(self) -> None:
        self._partners: dict[Position, Position] = {}

    def of(self, batch: Sequence[Group]) -> list[Example]:
        answers = rated_answers(batch)
        self._partners.update(
            (row, partner) for row, partner in _partners_within(answers).items() if row not in self._partners
        )
        return [_mismatched(row, self._partners[row.position]) for row in answers]


def mismatched_within(batch: Sequence[Group]) -> list[Example]:
    """Each prompt with another of this batch's answers."""
    answers = rated_answers(batch)
    partners = _partners_within(answers)
    return [_mismatched(row, partners[row.position]) for row in answers]


def longest_mismatched(rows: Rows) -> int:
    """An upper bound, since the longest prompt may be paired with the longest answer."""
    answers = rows.of_examples("targets")
    prompts = rows.of_examples("length") - answers
    return min(int(prompts.max(initial=0) + answers.max(initial=0)), rows.token_file.counts.max_length)


def _partners_within(answers: Sequence[RatedExample]) -> dict[Position, Position]:
    """As in TRL, each prompt gets the previous row's answer, and chosen sides come before all rejected ones."""
    positions = [row.position for row in sorted(answers, key=lambda row: row.is_rejected)]
    return {position: positions[at - 1] for at, position in enumerate(positions)}


def _mismatched(row: StoredExample, partner: Position) -> Example:
    """The row's prompt with the partner's answer, cut at max_length. The prompt alone is always shorter than that."""
    other = StoredExample(*partner)
    prompt = slice(_prompt_length(row))
    answer = slice(_prompt_length(other), None)
    max_length = partner.token_file.counts.max_length
    ids = np.concatenate([row.input_ids[prompt], other.input_ids[answer]])
    labels = np.concatenate([row.labels[prompt], other.labels[answer]])
    return Example(ids[:max_length], labels[:max_length], row.place)


def _prompt_length(row: Example) -> int:
    """The first token is never scored, so it always belongs to the prompt."""
    return 1 + int(np.argmax(row.labels[1:] != IGNORED))
