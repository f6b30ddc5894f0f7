"""What the report shows of single rows once a run has finished, if report_rows asks for it."""

from typing import NamedTuple

from engine.data.preview import Sample


class Answer(NamedTuple):
    """All of it is users' or the model's text."""

    place: str
    prompt: str
    expected: str
    before: str
    after: str


class WorstRow(NamedTuple):
    loss: float
    parts: list[Sample]  # a pair has two


class RowFindings(NamedTuple):
    answers: list[Answer]
    worst: list[WorstRow]
    is_complete: bool = True  # False if working them out has failed
