"""Maps a row's columns to the standard names, and tells from those its shape: conversation, pair, text and so on."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from engine.config.values import COLUMN_NAMES
from engine.data.reading.cells import is_blank
from engine.data.reading.formatted import RowFormat
from engine.data.reading.record import plain_name
from engine.errors import InputError


class ShapeColumns(NamedTuple):
    required: tuple[str, ...]
    optional: tuple[str, ...]


TOKEN_MASKS = ("assistant_masks", "completion_mask", "loss_mask")
_CHAT = ("system", "tools", "chat_template_kwargs")
# The first shape that matches a row wins.
SHAPES = {
    "tokens": ShapeColumns(("input_ids",), ("labels", "attention_mask", "seq_lengths", "position_ids", *TOKEN_MASKS)),
    "pair": ShapeColumns(("chosen", "rejected"), ("prompt", "messages", "instruction", "input", "history", *_CHAT)),
    "conversation": ShapeColumns(("messages",), _CHAT),
    "completion": ShapeColumns(("prompt", "completion"), _CHAT),
    "instruction": ShapeColumns(("instruction", "output"), ("input", "history", *_CHAT)),
    "text": ShapeColumns(("text",), ()),
}
_ALIASES = {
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
# A key that matches may say which tokens to train on, so it is never ignored silently.
SELECTS_TOKENS = re.compile(r"(?!special_tokens_mask$).*(mask|loss|weight|train|learn)")
# The column in which KTO's data marks an answer as good or bad. In a row's standard values it is a bool, or absent.
RATING = "label"
_KTO_LABELS = (RATING, "kto_tag")
_IS_GOOD = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_MOST_LISTED = 1000  # columns whose use is kept track of
# Starts the key of a column that a format has made, which is then mapped as if `columns` had named it.
_MADE = "<formatted> "
# The key of the empty answer that a prompt gets. It reads as `output`, and its space tells it from a row's own.
_NO_ANSWER = "output\N{NO-BREAK SPACE}"
_KNOWN = {*COLUMN_NAMES, *(name for names in _ALIASES.values() for name in names)} - {RATING}
# A format takes the place of its side of the row. The other side may still come from these columns.
_PROMPT_COLUMNS = {"instruction", "input", "prompt", "history", "text", *_ALIASES["instruction"], *_ALIASES["input"]}
_ANSWER_COLUMNS = {"output", "completion", "chosen", "rejected", *_ALIASES["output"]}


class _Layout(NamedTuple):
    """How to read rows that have a certain set of columns."""

    shape: str
    keys: dict[str, str]  # for each standard name, the row's own key
    kto_labels: list[str]  # the row's keys that are one of _KTO_LABELS


class Columns:
    def __init__(
        self,
        mapping: Sequence[str] = (),
        is_pretraining: bool = False,
        prompt_format: str | None = None,
        answer_format: str | None = None,
        reads_ratings: bool = False,
    ) -> None:
        """`mapping` is the config's `columns`, with items such as "instruction=my_question"."""
        self.is_pretraining = is_pretraining
        self.reads_ratings = reads_ratings
        self.notes: set[str] = set()  # what the file readers want the user to know
        # For each name that the user has mapped, the standard name.
        self.renamed = {plain_name(own): standard for standard, _, own in (item.partition("=") for item in mapping)}
        self.seen: dict[str, bool] = {}  # each column so far, and whether some row has used it
        self._cached_layout = functools.lru_cache(1024)(self._find_layout)
        self.formats: dict[str, RowFormat] = {}  # by the standard column that each makes
        if prompt_format:
            self.formats["instruction"] = RowFormat.of("prompt_format", prompt_format)
        if answer_format:
            self.formats["output"] = RowFormat.of("answer_format", answer_format)
        self.renamed |= {plain_name(_MADE + column): column for column in self.formats}
        self._in_formats = {name for each in self.formats.values() for name in each.names.values()}
        for each in self.formats.values():
            if "\\n" in each.text:
                self.notes.add(f"The \\n in {each.setting} stays text. For a line break in bash, write $'...\\n...'.")

    def knows_any(self, names: Iterable[str]) -> bool:
        return any(
            name in _KNOWN or name in self._in_formats or self.renamed.get(name) in COLUMN_NAMES
            for name in map(plain_name, names)
        )

    def remedy_for_unknown(self) -> str:
        if self.formats:
            names = ", ".join(sorted(self._in_formats))[:200]
            return f"None of them is one of the formats' columns, which are: {names}. Fix the formats or the header."
        return (
            "Make conversations of any columns with --prompt_format '{THIS} {THAT}' --answer_format '{OTHER}', or map "
            "them with --columns instruction=YOURS,output=YOURS, or text=YOURS."
        )

    def shape_of(self, row: dict[str, Any], place: str, needs_answer: bool = True) -> tuple[str, dict[str, Any]]:
        """The row's shape, and its values under the standard names. A required column may still be null."""
        if self.formats:
            row = self._formatted(row, place, needs_answer)
        try:
            return self._shape_of(row, place, needs_answer)
        except InputError:
            if needs_answer or "output" in map(plain_name, row):
                raise
        return self._shape_of(row | {_NO_ANSWER: ""}, place, needs_answer)

    def _formatted(self, row: dict[str, Any], place: str, needs_answer: bool) -> dict[str, Any]:
        """What the formats make of the row, with those of its other columns that still have a meaning."""
        names = {key: plain_name(key) for key in row}
        standard = {key: self.renamed.get(name, name) for key, name in names.items()}
        is_conversation = not {"messages", *_ALIASES["messages"]}.isdisjoint(standard.values())
        if is_conversation and self._in_formats.isdisjoint(names.values()):
            return row
        meaningful = {*_CHAT, *_ALIASES["system"], *_KTO_LABELS}
        if "instruction" not in self.formats:
            meaningful |= _PROMPT_COLUMNS
        if "output" not in self.formats:
            meaningful |= _ANSWER_COLUMNS
        result = {}
        for key, name in names.items():
            if name in self._in_formats:
                self.seen[name] = True
            elif standard[key] in meaningful or self.renamed.get(name) == "history":
                result[key] = row[key]
            elif len(self.seen) < _MOST_LISTED:
                self.seen.setdefault(name, False)
        for column, each in self.formats.items():
            if needs_answer or column == "instruction" or each.has_any(row):
                result[_MADE + column] = each.fill(row, place)
        return result

    def _shape_of(self, row: dict[str, Any], place: str, needs_answer: bool) -> tuple[str, dict[str, Any]]:
        try:
            # A column that the user has named counts even when empty, or another would silently take its place.
            filled = tuple(k for k, value in row.items() if value not in (None, []) or plain_name(k) in self.renamed)
            layout = self._cached_layout(filled, True) or self._cached_layout(tuple(row), False)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        assert layout
        values = {name: row[key] for name, key in layout.keys.items()}
        for key in layout.kto_labels:
            if self.reads_ratings and not is_blank(row[key]):
                values[RATING] = _is_good(row[key], key, place)
            elif needs_answer and _is_bad(row[key], layout.shape, RATING in self.renamed.values()):
                raise InputError(
                    f"{place}: {key} is {row[key]}, which marks a bad answer, and SFT would learn it. Set "
                    "objective: kto, remove such rows, or rename the column if it means something else."
                )
        return layout.shape, values

    def check_all_found(self, source: str, needs_answer: bool = True) -> None:
        """After all rows have been read, refuse a mapping of a column that none of them had."""
        for own, standard in self.renamed.items():
            is_needed = standard in COLUMN_NAMES and (needs_answer or standard not in (*_ANSWER_COLUMNS, RATING))
            if is_needed and standard != own and own not in self.seen and not own.startswith(_MADE):
                raise InputError(
                    f"columns: no row of {source} has {own!r}. Its columns are {', '.join(list(self.seen)[:20])}."
                )

    def _find_layout(self, row_keys: tuple[str, ...], filled_only: bool) -> _Layout | None:
        """The layout of rows with these keys.

        A row is first tried with `filled_only`, on its non-empty columns. If those give no complete shape, the result
        is None, and the row is tried again with all its columns, where that is an error.
        """
        keys: dict[str, str] = {}
        for key in row_keys:
            if keys.setdefault(plain_name(key), key) != key:
                raise InputError(f"{keys[plain_name(key)]!r} and {key!r} count as one column. Remove one.")
        columns = self._rename(keys)
        shape = self._shape(columns, {self.renamed.get(name) for name in keys})
        missing = [name for name in SHAPES[shape].required if name not in columns] if shape else []
        if filled_only and (missing or not shape):
            return None
        if self.formats and (missing or not shape):
            side = "answer" if "instruction" in self.formats else "prompt"
            raise InputError(f"no column holds the {side}. Name it with --{side}_format '{{YOURS}}'.")
        if not shape and _NO_ANSWER in row_keys:
            raise InputError(
                f"cannot tell which of the keys {sorted(set(row_keys) - {_NO_ANSWER})[:10]} holds the prompt. A row "
                "needs prompt, instruction, messages, text or input_ids. Make a prompt of any columns with "
                "--prompt_format '{THIS} {THAT}', or name one with --columns prompt=YOURS."
            )
        if not shape:
            raise InputError(
                f"cannot tell what to train on from the keys {sorted(row_keys)[:10]}. A row needs instruction and "
                "output, prompt and completion, messages, text, chosen and rejected, or input_ids. "
                + self.remedy_for_unknown()
            )
        if missing:
            raise InputError(f"{missing[0]} is missing. Add it, or name its column with --columns {missing[0]}=YOURS.")
        media = sorted(columns.keys() & _MEDIA)
        if filled_only and shape != "text" and media:
            raise InputError(f"it has {media[0]}, but only text is trained on. Remove such rows, or the column.")
        used = {name: columns[name] for names in SHAPES[shape] for name in names if name in columns}
        if shape == "pair" and "instruction" in used:
            used.pop("prompt", None)
        unused = {name: key for name, key in keys.items() if key not in used.values()}
        self._refuse_ambiguous(shape, unused)
        kto_labels = [] if shape in ("text", "pair") else self._kto_labels(columns)
        read_keys = [*used.values(), *(kto_labels if self.reads_ratings else ())]
        for name, key in keys.items():
            if key != _NO_ANSWER and (name in self.seen or len(self.seen) < _MOST_LISTED):
                self.seen[name] = self.seen.get(name, False) or key in read_keys
        return _Layout(shape, used, kto_labels)

    def _kto_labels(self, columns: dict[str, str]) -> list[str]:
        if RATING in self.renamed.values():
            return [key for key in columns.values() if self.renamed.get(plain_name(key)) == RATING]
        found = [columns[name] for name in _KTO_LABELS if name in columns]
        if self.reads_ratings and len(found) > 1:
            raise InputError(f"{found[0]} or {found[1]} could be the label. Choose with --columns label={found[1]}.")
        return found

    def _refuse_ambiguous(self, shape: str, unused: dict[str, str]) -> None:
        """Refuse a column that would be left out, although it may say what to train on."""
        for name, key in unused.items():
            if shape == "tokens" and SELECTS_TOKENS.match(name):
                raise InputError(
                    f"{key} may say which tokens to train on. If it has a 1 for those, pass --columns "
                    f"loss_mask={key}; otherwise remove it."
                )
            if shape != "text" or self.is_pretraining or "text" in self.renamed.values():
                continue
            if name in _PROMPT_FOR_TEXT or _ANSWER_TO_TEXT.fullmatch(name):
                mapping = f"{key},output=text" if name in _PROMPT_FOR_TEXT else f"text,output={key}"
                raise InputError(
                    f"text beside {key} can be read in two ways. To learn to answer the one with the other, pass "
                    f"--columns instruction={mapping}. To learn to continue the text, pass --columns text=text."
                )

    def _rename(self, keys: dict[str, str]) -> dict[str, str]:
        """Apply the user's mapping and then the aliases. Returns the row's own key for each resulting name."""
        mapped = [name for name in keys if self.renamed.get(name) in COLUMN_NAMES]
        columns = {name: key for name, key in keys.items() if name not in mapped}
        columns |= {self.renamed[name]: keys[name] for name in mapped}

        def use_alias(standard: str, aliases: Sequence[str]) -> None:
            found = [name for name in aliases if name in columns]
            if standard not in columns and len(found) > 1:
                raise InputError(
                    f"{found[0]} or {found[1]} could be the {standard}. Choose with --columns {standard}={found[0]}."
                )
            if standard not in columns and found:
                columns[standard] = columns.pop(found[0])

        use_alias("messages", _ALIASES["messages"])
        use_alias("system", _ALIASES["system"])
        user_mapped = {self.renamed[name] for name in mapped}
        has_other_shape = columns.keys() & {"input_ids", "messages"} or "text" in user_mapped
        if not has_other_shape or user_mapped & {"instruction", "output"}:
            for standard in ("instruction", "output", "input"):
                use_alias(standard, _ALIASES[standard])
            if "instruction" in columns:
                use_alias("output", ["completion"])
            elif "output" in columns and "completion" not in columns:
                use_alias("instruction", ["prompt"])
            if "prompt" not in columns and columns.keys() & {"output", "chosen"}:
                use_alias("instruction", ["input"])
            if "output" in self.formats:
                use_alias("instruction", ["text"])
        return columns

    @staticmethod
    def _shape(columns: dict[str, str], user_mapped: set[str | None]) -> str | None:
        """Prefer a shape whose columns the user has mapped, then a complete one, then one that lacks a column.

        A row with `chosen` or `rejected` is a pair, even if its prompt would be a complete shape on its own.
        """
        complete = [shape for shape, (required, _) in SHAPES.items() if columns.keys() >= set(required)]
        asked = [shape for shape in complete if user_mapped & set(SHAPES[shape].required)]
        if "tokens" not in complete and "text" not in asked and columns.keys() & {"chosen", "rejected"}:
            return "pair"
        incomplete = [shape for shape, (required, _) in SHAPES.items() if required[0] in columns]
        return next(iter([*asked, *complete, *incomplete]), None)


def _is_good(kto_label: Any, key: str, place: str) -> bool:
    word = str(kto_label).strip().lower()
    if word not in _IS_GOOD:
        raise InputError(
            f"{place}: {key} is {str(kto_label)[:40]!r}. Give true or 1 for a good answer, false or 0 for a bad one."
        )
    return _IS_GOOD[word]


def _is_bad(kto_label: Any, shape: str, is_mapped: bool) -> bool:
    """Whether the label marks a bad answer. In a row with an instruction, 0 is more likely the number of a class."""
    word = str(kto_label).strip().lower()
    return word == "false" or (_IS_GOOD.get(word) is False and (is_mapped or shape in ("completion", "conversation")))
