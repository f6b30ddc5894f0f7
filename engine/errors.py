"""The errors that users see as one message without a traceback, and helpers for writing those messages."""

import difflib
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

# The driver, cuBLAS and Triton allocate outside torch, and report it in their own words.
_OUT_OF_MEMORY = re.compile("out of memory|_STATUS_ALLOC_FAILED|can't allocate memory")
_MOST_PROBLEMS_SHOWN = 40
# difflib's own 0.6 pairs words that only share some letters, such as fused_attn_kernel and hf_use_auth_token.
_LEAST_SIMILARITY = 0.72
_LEAST_SIMILARITY_OF_A_PART = 0.6


class InputError(ValueError):
    """Something the user gave is wrong. The message names the cause, the place and the remedy."""


class _SeveralProblems(InputError):
    """Its arguments are the problems' messages."""

    def __str__(self) -> str:
        lines = list(self.args[:_MOST_PROBLEMS_SHOWN])
        if len(self.args) > len(lines):
            lines.append(f"And {len(self.args) - len(lines):,} more.")
        return f"There are {len(self.args):,} problems:" + "".join(f"\n  {line}" for line in lines)


class Problems:
    """Gathers InputErrors, so that the user can fix all of them at once."""

    def __init__(self) -> None:
        self._messages: dict[str, None] = {}  # each once, in order

    def __bool__(self) -> bool:
        return bool(self._messages)

    def add(self, error: InputError) -> None:
        self._messages |= dict.fromkeys(error.args if isinstance(error, _SeveralProblems) else [str(error)])

    @contextmanager
    def collect(self) -> Iterator[None]:
        """An InputError ends only the block."""
        try:
            yield
        except InputError as error:
            self.add(error)

    def raise_any(self) -> None:
        if len(self._messages) > 1:
            raise _SeveralProblems(*self._messages)
        if self._messages:
            raise InputError(*self._messages)


class RewardError(InputError):
    """A user's reward function has failed. The model is unharmed, so a run can save itself first."""


class NonFiniteLogits(InputError):
    """The sampler has met NaN or infinity. Every rank raises it, and the base is unharmed."""


class TrainingError(RuntimeError):
    """The run cannot continue, although its input was accepted."""


class Diverged(TrainingError):
    """An adapter's loss or its weights are NaN or infinite. Every rank raises it, and the base is unharmed."""


class Stopped(SystemExit):
    """A signal has ended the run early, and the same command will resume it."""

    STATUS = 75  # sysexits' "temporary failure"

    def __init__(self, message: str) -> None:
        super().__init__(self.STATUS)
        self.message = message


class VitalThread(threading.Thread):
    """A daemon thread whose exception ends the command, as if the main thread had raised it."""

    def __init__(self, target: Callable[[], object]) -> None:
        super().__init__(target=target, daemon=True)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers a close choice, or nothing. Pass only choices that would be accepted."""
    by_lower_case = {
        choice.lower(): choice for choice in choices if choice != word and not _differs_in_a_part(word, choice)
    }
    close = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=_LEAST_SIMILARITY)
    return f" Did you mean '{by_lower_case[close[0]]}'?" if close else ""


def _differs_in_a_part(word: str, choice: str) -> bool:
    """`eval_batch_size` is no misspelling of `global_batch_size`, although most of their letters agree."""
    ours = word.lower().split("_")
    theirs = choice.lower().split("_")
    return len(ours) == len(theirs) and any(
        difflib.SequenceMatcher(None, one, other).ratio() < _LEAST_SIMILARITY_OF_A_PART
        for one, other in zip(ours, theirs, strict=True)
    )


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
