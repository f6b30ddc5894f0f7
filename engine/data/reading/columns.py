"""Maps a row's columns to the standard names, and tells from those its shape: conversation, pair, text and so on."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from engine.config.values import COLUMN_NAMES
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
# Columns in which KTO's data marks an answer as good or bad.
_KTO_LABELS = ("label", "kto_tag")
_KNOWN = {*COLUMN_NAMES, *(name for names in _ALIASES.values() for name in names)}


class _Layout(NamedTuple):
    """How to read rows that have a certain set of columns."""

    shape: str
    keys: dict[str, str]  # for each standard name, the row's own key
    kto_label: str | None  # the row's key that is one of _KTO_LABELS


def plain_name(name: str) -> str:
    """A column's name as it is compared: without case, surrounding spaces or a byte-order mark."""
    return name[:100].strip().strip("\ufeff").lower()


class Columns:
    def __init__(self, mapping: Sequence[str] = (), is_pretraining: bool = False) -> None:
        """`mapping` is the config's `columns`, with items such as "instruction=my_question"."""
        self.is_pretraining = is_pretraining
        self.notes: set[str] = set()  # what the file readers want the user to know
        # For each name that the user has mapped, the standard name.
        self.renamed = {plain_name(own): standard for standard, _, own in (item.partition("=") for item in mapping)}
        self.seen: dict[str, bool] = {}  # each column so far, and whether some row has used it
        self._cached_layout = functools.lru_cache(1024)(self._find_layout)

    def knows_any(self, names: Iterable[str]) -> bool:
        return any(name in _KNOWN or self.renamed.get(name) in COLUMN_NAMES for name in map(plain_name, names))

    def shape_of(self, row: dict[str, Any], place: str) -> tuple[str, dict[str, Any]]:
        """The row's shape, and its values under the standard names. A required column may still be null."""
        try:
            # A column that the user has named counts even when empty, or another would silently take its place.
            filled = tuple(k for k, value in row.items() if value not in (None, []) or plain_name(k) in self.renamed)
            layout = self._cached_layout(filled, True) or self._cached_layout(tuple(row), False)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        assert layout
        if layout.kto_label and _is_bad(row[layout.kto_label], layout.shape):
            raise InputError(
                f"{place}: {layout.kto_label} is {row[layout.kto_label]}, which marks a bad answer in KTO's data, and "
                "SFT would learn it. Remove such rows, or rename the column if it means something else."
            )
        return layout.shape, {name: row[key] for name, key in layout.keys.items()}

    def check_all_found(self, source: str) -> None:
        """After all rows have been read, refuse a mapping of a column that none of them had."""
        for own, standard in self.renamed.items():
            if standard in COLUMN_NAMES and standard != own and own not in self.seen:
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
        if not shape:
            raise InputError(
                f"cannot tell what to train on from the keys {sorted(row_keys)[:10]}. A row needs instruction and "
                "output, prompt and completion, messages, text, chosen and rejected, or input_ids. Map other names "
                "with --columns instruction=YOURS,output=YOURS."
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
        for name, key in keys.items():
            if name in self.seen or len(self.seen) < 1000:
                self.seen[name] = self.seen.get(name, False) or key in used.values()
        kto_labels = [unused[name] for name in _KTO_LABELS if name in unused and shape not in ("text", "pair")]
        return _Layout(shape, used, kto_labels[0] if kto_labels else None)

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


def _is_bad(kto_label: Any, shape: str) -> bool:
    """Whether the label marks a bad answer. In a row with an instruction, 0 is more likely the number of a class."""
    word = str(kto_label).strip().lower()
    return word == "false" or (word in ("0", "0.0") and shape in ("completion", "conversation"))
