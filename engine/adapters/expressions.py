"""Matching a user's regular expression with modules' names, within a time limit."""

import re
import time
from collections.abc import Mapping

import regex

_MOST_SECONDS = 2  # some regular expressions would backtrack for years


def full_matches(expression: str, names: Mapping[str, str], as_written: str = "") -> list[str]:
    """The keys of `names` whose value fully matches. Raises ValueError if the expression is invalid or too slow."""
    shown = (as_written or expression)[:80]
    try:
        re.compile(expression)  # PEFT uses `re`, which accepts less than `regex` but has no time limit
        compiled = regex.compile(expression)
        deadline = time.thread_time() + _MOST_SECONDS
        return [
            key
            for key, name in names.items()
            if compiled.fullmatch(name, timeout=max(deadline - time.thread_time(), 0))
        ]
    except (re.error, regex.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{shown!r} is not a regular expression ({error})") from None
    except TimeoutError:
        raise ValueError(f"the regular expression {shown!r} takes too long to match") from None
