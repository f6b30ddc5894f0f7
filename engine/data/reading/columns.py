"""A row's columns under our names, and the shape that they give it."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from engine.config.values import COLUMN_NAMES
from engine.errors import InputError

TOKEN_MASKS = ("assistant_masks", "completion_mask", "loss_mask")
_CHAT = ("system", "tools", "chat_template_kwargs")
# For each shape, the columns that it needs and those that it may have. The first shape that matches wins.
SHAPES = {
    "tokens": (("input_ids",), ("labels", "attention_mask", "seq_lengths", "position_ids", *TOKEN_MASKS)),
    "pair": (("chosen", "rejected"), ("prompt", "messages", "instruction", "input", "history", *_CHAT)),
    "conversation": (("messages",), _CHAT),
    "completion": (("prompt", "completion"), _CHAT),
    "instruction": (("instruction", "output"), ("input", "history", *_CHAT)),
    "text": (("text",), ()),
}
_ALSO_CALLED = {
    "messages": ("conversations", "conversation"),
    "system": ("system_prompt",),
    "instruction": ("question", "query", "problem"),
    "output": ("response", "answer", "solution"),
    "input": ("context", "question", "query"),
}
_MEDIA = {"image", "images", "video", "videos", "audio", "audios"}
# Beside `text`, such a column may be the answer to it, or the prompt for it.
_ANSWER_TO_TEXT = re.compile(
    r"(.*[_ -])?(labels?|targets?|class|classes|category|categories|sentiment|intent|emotion|topic|summary|translation"
    r"|output|response|answer|solution|completion|rating|spam)([_ -].*)?|y"
)
_PROMPT_FOR_TEXT = ("instruction", "prompt", "question", "query", "problem", "input")
# Such a key may say which tokens to train on.
SELECTS_TOKENS = re.compile(r"(?!special_tokens_mask$).*(mask|loss|weight|train|learn)")
_VERDICTS = ("label", "kto_tag")
_KNOWN = {*COLUMN_NAMES, *(name for names in _ALSO_CALLED.values() for name in names)}


class Reading(NamedTuple):
    shape: str
    keys: dict[str, str]  # for each of our names, the row's
    verdict: str | None  # the column in which KTO's data marks bad answers


def plain_name(name: str) -> str:
    return name[:100].strip().strip("\ufeff").lower()


class Columns:
    def __init__(self, mapping: Sequence[str] = (), is_pretraining: bool = False) -> None:
        """`mapping` is the key `columns`, with items such as "instruction=my_question"."""
        self.is_pretraining = is_pretraining
        self.notes: set[str] = set()  # of the readers
        self.ours = {plain_name(theirs): ours for ours, _, theirs in (item.partition("=") for item in mapping)}
        self.seen: dict[str, bool] = {}  # each column so far, and whether some row has used it
        self._read = functools.lru_cache(1024)(self._reading)

    def knows_any(self, names: Iterable[str]) -> bool:
        return any(name in _KNOWN or self.ours.get(name) in COLUMN_NAMES for name in map(plain_name, names))

    def shape_of(self, row: dict[str, Any], place: str) -> tuple[str, dict[str, Any]]:
        """The shape, and the row under our names. A column that the shape needs may be null."""
        try:
            # A column that the user has named counts even when empty, or another would silently take its place.
            filled = tuple(k for k, value in row.items() if value not in (None, []) or plain_name(k) in self.ours)
            reading = self._read(filled, True) or self._read(tuple(row), False)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        assert reading
        if reading.verdict and _is_bad(row[reading.verdict], reading.shape):
            raise InputError(
                f"{place}: {reading.verdict} is {row[reading.verdict]}, which marks a bad answer in KTO's data, and "
                "SFT would learn it. Remove such rows, or rename the column if it means something else."
            )
        return reading.shape, {name: row[key] for name, key in reading.keys.items()}

    def check_all_found(self, source: str) -> None:
        for theirs, ours in self.ours.items():
            if ours in COLUMN_NAMES and ours != theirs and theirs not in self.seen:
                raise InputError(
                    f"columns: no row of {source} has {theirs!r}. Its columns are {', '.join(list(self.seen)[:20])}."
                )

    def _reading(self, given: tuple[str, ...], may_fail: bool) -> Reading | None:
        keys: dict[str, str] = {}
        for key in given:
            if keys.setdefault(plain_name(key), key) != key:
                raise InputError(f"{keys[plain_name(key)]!r} and {key!r} count as one column. Remove one.")
        named = self._rename(keys)
        shape = self._shape(named, {self.ours.get(name) for name in keys})
        missing = [name for name in SHAPES[shape][0] if name not in named] if shape else []
        if may_fail and (missing or not shape):
            return None
        if not shape:
            raise InputError(
                f"cannot tell what to train on from the keys {sorted(given)[:10]}. A row needs instruction and output, "
                "prompt and completion, messages, text, chosen and rejected, or input_ids. Map other names with "
                "--columns instruction=YOURS,output=YOURS."
            )
        if missing:
            raise InputError(f"{missing[0]} is missing. Add it, or name its column with --columns {missing[0]}=YOURS.")
        if may_fail and shape != "text" and (media := sorted(named.keys() & _MEDIA)):
            raise InputError(f"it has {media[0]}, but only text is trained on. Remove such rows, or the column.")
        used = {name: named[name] for names in SHAPES[shape] for name in names if name in named}
        if shape == "pair" and "instruction" in used:
            used.pop("prompt", None)
        unused = {name: key for name, key in keys.items() if key not in used.values()}
        self._refuse_doubt(shape, unused)
        for name, key in keys.items():
            if name in self.seen or len(self.seen) < 1000:
                self.seen[name] = self.seen.get(name, False) or key in used.values()
        verdicts = [unused[name] for name in _VERDICTS if name in unused and shape not in ("text", "pair")]
        return Reading(shape, used, verdicts[0] if verdicts else None)

    def _refuse_doubt(self, shape: str, unused: dict[str, str]) -> None:
        """For a column that would be left out, although it may say what to train on."""
        for name, key in unused.items():
            if shape == "tokens" and SELECTS_TOKENS.match(name):
                raise InputError(
                    f"{key} may say which tokens to train on. If it has a 1 for those, pass --columns "
                    f"loss_mask={key}; otherwise remove it."
                )
            if shape != "text" or self.is_pretraining or "text" in self.ours.values():
                continue
            if name in _PROMPT_FOR_TEXT or _ANSWER_TO_TEXT.fullmatch(name):
                mapping = f"{key},output=text" if name in _PROMPT_FOR_TEXT else f"text,output={key}"
                raise InputError(
                    f"text beside {key} can be read in two ways. To learn to answer the one with the other, pass "
                    f"--columns instruction={mapping}. To learn to continue the text, pass --columns text=text."
                )

    def _rename(self, keys: dict[str, str]) -> dict[str, str]:
        mapped = [name for name in keys if self.ours.get(name) in COLUMN_NAMES]
        named = {name: key for name, key in keys.items() if name not in mapped}
        named |= {self.ours[name]: keys[name] for name in mapped}

        def take(ours: str, others: Sequence[str]) -> None:
            found = [name for name in others if name in named]
            if ours not in named and len(found) > 1:
                raise InputError(
                    f"{found[0]} or {found[1]} could be the {ours}. Choose with --columns {ours}={found[0]}."
                )
            if ours not in named and found:
                named[ours] = named.pop(found[0])

        take("messages", _ALSO_CALLED["messages"])
        take("system", _ALSO_CALLED["system"])
        chosen = {self.ours[name] for name in mapped}
        if not (named.keys() & {"input_ids", "messages"} or "text" in chosen) or chosen & {"instruction", "output"}:
            for ours in ("instruction", "output", "input"):
                take(ours, _ALSO_CALLED[ours])
            if "instruction" in named:
                take("output", ["completion"])
            elif "output" in named and "completion" not in named:
                take("instruction", ["prompt"])
            if "prompt" not in named and named.keys() & {"output", "chosen"}:
                take("instruction", ["input"])
        return named

    @staticmethod
    def _shape(named: dict[str, str], chosen: set[str | None]) -> str | None:
        """A shape whose columns the user has named comes first, but a pair's prompt makes no other shape."""
        whole = [shape for shape, (needed, _) in SHAPES.items() if named.keys() >= set(needed)]
        asked = [shape for shape in whole if chosen & set(SHAPES[shape][0])]
        if "tokens" not in whole and "text" not in asked and named.keys() & {"chosen", "rejected"}:
            return "pair"
        begun = [shape for shape, (needed, _) in SHAPES.items() if needed[0] in named]
        return next(iter([*asked, *whole, *begun]), None)


def _is_bad(verdict: Any, shape: str) -> bool:
    """Beside an instruction, 0 is more likely the number of a class."""
    word = str(verdict).strip().lower()
    return word == "false" or (word in ("0", "0.0") and shape in ("completion", "conversation"))
