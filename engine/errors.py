"""The two failures that users are told about in one message, without a traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Something the user gave is wrong. The message names the cause, the place and the remedy."""


class TrainingError(RuntimeError):
    """The run cannot go on, although its input was accepted."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest choice, or nothing."""
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""


def first_line(error: BaseException) -> str:
    """A library's message, cut down to fit inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".")[:300] if lines else type(error).__name__
