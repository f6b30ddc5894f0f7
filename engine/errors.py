"""The two failures that users are told about in one message, without a traceback."""

import difflib
import re
from collections.abc import Iterable

# The driver, cuBLAS and Triton allocate beside torch, and report it in their own words.
_OUT_OF_MEMORY = re.compile("out of memory|_STATUS_ALLOC_FAILED|can't allocate memory")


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


def memory_shortage(error: BaseException | None) -> str | None:
    """What a library said, if this error or its cause is about memory running out."""
    if not isinstance(error, RuntimeError) or isinstance(error, TrainingError):
        return None
    if _OUT_OF_MEMORY.search(str(error)):
        return first_line(error).split(". GPU ")[0]
    return memory_shortage(error.__cause__)
