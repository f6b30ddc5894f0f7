"""The errors that users see as one message without a traceback, and helpers for writing those messages."""

import difflib
import re
import threading
from collections.abc import Callable, Iterable

# The driver, cuBLAS and Triton allocate outside torch, and report it in their own words.
_OUT_OF_MEMORY = re.compile("out of memory|_STATUS_ALLOC_FAILED|can't allocate memory")


class InputError(ValueError):
    """Something the user gave is wrong. The message names the cause, the place and the remedy."""


class RewardError(InputError):
    """A user's reward function has failed. The model is unharmed, so a run can save itself first."""


class TrainingError(RuntimeError):
    """The run cannot go on, although its input was accepted."""


class Stopped(SystemExit):
    """A signal has ended the run early, and the same command will go on with it."""

    STATUS = 75  # sysexits' "temporary failure"

    def __init__(self, message: str) -> None:
        super().__init__(self.STATUS)
        self.message = message


class VitalThread(threading.Thread):
    """A daemon thread whose exception ends the command, as if the main thread had raised it."""

    def __init__(self, target: Callable[[], object]) -> None:
        super().__init__(target=target, daemon=True)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the closest choice, or nothing."""
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""


def first_line(error: BaseException) -> str:
    """A library's message, cut down to fit inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".")[:300] if lines else type(error).__name__


def memory_shortage(error: BaseException | None) -> str | None:
    """The library's message if this error, or its cause, is about running out of memory; otherwise None."""
    if not isinstance(error, RuntimeError) or isinstance(error, TrainingError):
        return None
    if _OUT_OF_MEMORY.search(str(error)):
        return first_line(error).split(". GPU ")[0]
    return memory_shortage(error.__cause__)
