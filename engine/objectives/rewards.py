"""Reward functions: the built-in `exact_match`, and the user's own, called as TRL's GRPOTrainer calls them."""

import asyncio
import functools
import importlib.util
import inspect
import math
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from transformers import TrainerState

from engine.chat.fallbacks import Message
from engine.errors import InputError, RewardError, first_line, suggest
from engine.text import no_such_file

EXACT_MATCH = "exact_match"

# For each answer, its reward, or None where the function abstains.
Scores = list[float | None]


class Answer(NamedTuple):
    """What the model wrote for one row."""

    place: str  # the row's, for messages
    prompt: str | list[Message]
    text: str
    token_ids: Sequence[int]
    final_text: str  # without reasoning or outer whitespace, as `ChatEncoder.final_text` gives it
    expected: str | None  # the final text of the row's own answer, if it has one
    cells: dict[str, Any]  # the row's columns


@dataclass
class Call:
    """What the functions get beside the answers."""

    state: TrainerState = field(default_factory=TrainerState)
    logged: dict[str, list[float]] = field(default_factory=dict)

    def log_metric(self, name: str, value: float) -> None:
        self.logged.setdefault(str(name), []).append(float(value))


def exact_match(answers: Sequence[Answer], call: Call | None = None) -> Scores:
    return [None if each.expected is None else float(each.final_text == each.expected) for each in answers]


class Reward(NamedTuple):
    name: str  # as the user gave it
    score: Callable[[Sequence[Answer], Call], Scores]  # raises RewardError if the user's function fails


def load_rewards(names: Sequence[str]) -> list[Reward]:
    """Each name is `exact_match` or FILE.py:FUNCTION. This runs those files, each once."""
    modules: dict[Path, ModuleType] = {}
    rewards = []
    for name in names:
        if name == EXACT_MATCH:
            rewards.append(Reward(name, exact_match))
            continue
        file, _, attribute = name.rpartition(":")
        if not file.endswith(".py") or not attribute.isidentifier():
            raise InputError(f"reward: got {name!r}. Write FILE.py:FUNCTION, or {EXACT_MATCH}.")
        path = Path(file).expanduser().resolve()
        if not path.is_file():
            raise InputError(f"reward: {no_such_file(file)}")
        if path not in modules:
            modules[path] = _run_file(path, f"lorafleet_reward_{len(modules)}")
        function = getattr(modules[path], attribute, None)
        if not callable(function):
            hint = suggest(attribute, vars(modules[path]))
            raise InputError(f"reward: {file} has no function {attribute}.{hint} Write FILE.py:FUNCTION.")
        rewards.append(Reward(name, _UserFunction(name, path, modules[path], function).score))
    return rewards


def _run_file(path: Path, module_name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(module_name, path)
    assert spec
    assert spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[module_name] = module  # dataclasses and pickle look a module up by its name
    # It may import its neighbours. They come last, so that they hide no library.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise InputError(f"reward: running {path} raised {_described(error, path)}. Fix that file.") from None
    return module


@dataclass(frozen=True)
class _UserFunction:
    name: str
    path: Path
    module: ModuleType
    function: Callable[..., Any]

    def score(self, answers: Sequence[Answer], call: Call) -> Scores:
        # Each run of a sweep has its own copy of the module, and a process pool pickles functions by their names.
        sys.modules[self.module.__name__] = self.module
        try:
            values = self._call(answers, call)
        except (Exception, SystemExit) as error:
            raise RewardError(
                f"reward: {self.name} raised {_described(error, self.path)}{self._failing_row(answers, call)}. It gets "
                "prompts, completions, completion_ids and the row's columns as keywords, each a list. Fix the function."
            ) from None
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != len(answers):
            found = f"{len(values)} values" if isinstance(values, list | tuple) else f"a {type(values).__name__}"
            raise RewardError(
                f"reward: {self.name} returned {found} for the {len(answers)} answers to {_places(answers)}. "
                "Return a list with one for each."
            )
        return [self._number(value, answer) for value, answer in zip(values, answers, strict=True)]

    def _call(self, answers: Sequence[Answer], call: Call) -> Any:
        keywords = _keywords(answers, call)
        parameters = inspect.signature(self.function).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            keywords = {name: value for name, value in keywords.items() if name in parameters}
        values = self.function(**keywords)
        if not inspect.isawaitable(values):
            return values
        return asyncio.run_coroutine_threadsafe(_awaited(values), _event_loop()).result()

    def _failing_row(self, answers: Sequence[Answer], call: Call) -> str:
        """The function takes all rows at once, so only trying each alone shows which one it fails on."""
        for answer in answers:
            try:
                self._call([answer], call)
            except (Exception, SystemExit):
                return f", first for {answer.place}"
        return f", for the answers to {_places(answers)}"

    def _number(self, value: Any, answer: Answer) -> float | None:
        if value is None:
            return None
        try:
            number = math.nan if isinstance(value, str | bytes) else float(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            number = math.nan
        if not math.isfinite(number):
            raise RewardError(
                f"reward: {self.name} returned {repr(value)[:40]} for {answer.place}. Return a finite number, or None "
                "to abstain."
            )
        return number


def _keywords(answers: Sequence[Answer], call: Call) -> dict[str, Any]:
    """A prompt that is a list of messages has its completion in that form too."""
    names = dict.fromkeys(name for answer in answers for name in answer.cells)
    columns = {name: [answer.cells.get(name) for answer in answers] for name in names}
    return columns | {
        "prompts": [answer.prompt for answer in answers],
        "completions": [
            answer.text if isinstance(answer.prompt, str) else [{"role": "assistant", "content": answer.text}]
            for answer in answers
        ],
        "completion_ids": [list(answer.token_ids) for answer in answers],
        "trainer_state": call.state,
        "log_extra": _ignore,
        "log_metric": call.log_metric,
    }


def _places(answers: Sequence[Answer]) -> str:
    first, *others = dict.fromkeys(answer.place for answer in answers)
    return f"{first} and {len(others)} more rows" if others else first


def _ignore(*arguments: Any, **keywords: Any) -> None:
    return None


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since a client or a semaphore that a user's file keeps is bound to the first that used it.

    It has a thread of its own, because in a notebook the main thread is running another.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


async def _awaited(values: Awaitable[Any]) -> Any:
    try:
        return await values
    except SystemExit as error:  # which would end the loop, and leave its caller waiting
        raise RuntimeError(f"it called sys.exit({error})").with_traceback(error.__traceback__) from None


def _described(error: BaseException, path: Path) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    where = f" in line {lines[-1]}" if lines else ""
    return f"{type(error).__name__}{where} ({first_line(error)})"
