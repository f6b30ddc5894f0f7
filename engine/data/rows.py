"""Rows of any known shape -> examples."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from engine.data.chat import ChatEncoder, set_template
from engine.data.example import Example
from engine.data.files import read_rows
from engine.data.messages import prompt_of, text_of
from engine.data.packing import Group, rows_of
from engine.data.pairs import encode_pair
from engine.errors import InputError

log = logging.getLogger(__name__)


def read_examples(
    path: str | os.PathLike[str],
    tokenizer: Any,
    max_length: int = 2048,
    *,
    train_on_inputs: bool = False,
    chat_template: str | None = None,
) -> list[Group]:
    """Tokenize a JSON or JSONL file. Rows left with nothing to learn are dropped, and the counts are logged.

    A preference pair becomes a tuple of its chosen and its rejected row.
    The chat template that was used stays on the tokenizer, so that it is saved with the adapter.
    """
    if max_length < 2:
        raise InputError(f"max_length: got {max_length}. A row needs at least 2 tokens.")
    if chat_template:
        set_template(tokenizer, chat_template)
    chat = ChatEncoder(tokenizer)
    examples: list[Group] = []
    rows = cut = cut_to_nothing = unlabelled = 0
    for place, row in read_rows(Path(path)):
        rows += 1
        for group in _encode(row, place, chat, max_length, train_on_inputs):
            if not all(example.target_count for example in rows_of(group)):
                unlabelled += 1
                continue
            if max(map(len, rows_of(group))) > max_length:
                parts = [Example(e.input_ids[:max_length], e.labels[:max_length], place) for e in rows_of(group)]
                if not all(example.target_count for example in parts):
                    cut_to_nothing += 1
                    continue
                group, cut = tuple(parts) if isinstance(group, tuple) else parts[0], cut + 1
            examples.append(group)
    if rows == 0:
        raise InputError(f"{path} has no rows. Give a file with one JSON object a line, or an array of them.")
    dropped = f"{cut_to_nothing} lost every labelled token to max_length {max_length}, {unlabelled} had none"
    if not examples:
        remedy = "Raise max_length." if cut_to_nothing else "Give rows with an answer or a text."
        raise InputError(f"{path}: none of the {rows} rows can be trained on: {dropped}. {remedy}")
    if cut or cut_to_nothing or unlabelled:
        log.warning("%s: of %d rows, %d were cut short. Dropped: %s.", path, rows, cut, dropped)
    return examples


def _encode(row: dict[str, Any], place: str, chat: ChatEncoder, max_length: int, label_all: bool) -> Iterator[Group]:
    row = {key.strip().lower(): value for key, value in row.items() if value is not None}
    if "input_ids" in row:
        yield _from_ids(row, place)
    elif row.keys() & {"chosen", "rejected"}:
        yield encode_pair(row, place, chat, label_all)
    elif row.keys() & {"messages", "conversations", "instruction"}:
        messages = prompt_of(row, place)
        if not row.keys() & {"messages", "conversations"}:
            messages.append({"role": "assistant", "content": text_of(row, "output", place)})
        ids, labels = chat.encode(messages, row.get("tools") or None, place)
        yield Example(ids, None if label_all else labels, place)
    elif "text" in row:
        # One token has no target, so a blank row is counted as dropped.
        ids = chat.encode_text(text) if (text := text_of(row, "text", place)).strip() else [0]
        # Pieces overlap by one token, so that each token after the first is a target once.
        for start in range(0, max(len(ids) - 1, 1), max_length - 1):
            yield Example(ids[start : start + max_length], None, place)
    else:
        raise InputError(
            f"{place}: cannot tell what to train on from the keys {sorted(row)[:10]}. "
            "A row needs instruction and output, messages, text, chosen and rejected, or input_ids."
        )


def _from_ids(row: dict[str, Any], place: str) -> Example:
    example = Example(row["input_ids"], row.get("labels"), place)
    if "attention_mask" not in row:
        return example
    mask = row["attention_mask"]
    if not isinstance(mask, list) or len(mask) != len(example) or 1 not in mask or any(m not in (0, 1) for m in mask):
        raise InputError(f"{place}: attention_mask should hold a 0 or a 1 for each token. Mend it or leave it out.")
    real = np.flatnonzero(mask)
    return Example(example.input_ids[real], example.labels[real], place)
