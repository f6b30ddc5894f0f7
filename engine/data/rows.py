"""Rows of any known shape -> examples."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from engine.data.chat import ChatEncoder, Message, set_template
from engine.data.example import Example
from engine.data.files import read_rows
from engine.errors import InputError, suggest

log = logging.getLogger(__name__)

_ROLES = ("system", "user", "assistant", "tool", "developer")


def read_examples(
    path: str | os.PathLike[str],
    tokenizer: Any,
    max_length: int = 2048,
    *,
    train_on_inputs: bool = False,
    chat_template: str | None = None,
) -> list[Example]:
    """Tokenize a JSON or JSONL file. Rows left with nothing to learn are dropped, and the counts are logged.

    The chat template that was used stays on the tokenizer, so that it is saved with the adapter.
    """
    if max_length < 2:
        raise InputError(f"max_length: got {max_length}. A row needs at least 2 tokens.")
    if chat_template:
        set_template(tokenizer, chat_template)
    chat = ChatEncoder(tokenizer)
    examples: list[Example] = []
    rows = cut = cut_to_nothing = unlabelled = 0
    for place, row in read_rows(Path(path)):
        rows += 1
        for example in _encode(row, place, chat, max_length, train_on_inputs):
            if example.target_count == 0:
                unlabelled += 1
                continue
            if len(example) > max_length:
                example = Example(example.input_ids[:max_length], example.labels[:max_length], place)
                if example.target_count == 0:
                    cut_to_nothing += 1
                    continue
                cut += 1
            examples.append(example)
    if rows == 0:
        raise InputError(f"{path} has no rows. Give a file with one JSON object a line, or an array of them.")
    dropped = f"{cut_to_nothing} lost every labelled token to max_length {max_length}, {unlabelled} had none"
    if not examples:
        remedy = "Raise max_length." if cut_to_nothing else "Give rows with an answer or a text."
        raise InputError(f"{path}: none of the {rows} rows can be trained on: {dropped}. {remedy}")
    if cut or cut_to_nothing or unlabelled:
        log.warning("%s: of %d rows, %d were cut short. Dropped: %s.", path, rows, cut, dropped)
    return examples


def _encode(row: dict[str, Any], place: str, chat: ChatEncoder, max_length: int, label_all: bool) -> Iterator[Example]:
    row = {key.strip().lower(): value for key, value in row.items() if value is not None}
    if "input_ids" in row:
        yield _from_ids(row, place)
    elif "messages" in row or "instruction" in row:
        messages = _messages(row["messages"], place) if "messages" in row else _alpaca(row, place)
        ids, labels = chat.encode(messages, row.get("tools") or None, place)
        yield Example(ids, None if label_all else labels, place)
    elif "text" in row:
        ids = _text_ids(_text(row, "text", place), chat.tokenizer)
        # Pieces overlap by one token, so that each token after the first is a target once.
        for start in range(0, max(len(ids) - 1, 1), max_length - 1):
            yield Example(ids[start : start + max_length], None, place)
    else:
        raise InputError(
            f"{place}: cannot tell what to train on from the keys {sorted(row)[:10]}. "
            "A row needs instruction and output, messages, text, or input_ids."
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


def _text_ids(text: str, tokenizer: Any) -> list[int]:
    if not text.strip():
        return [0]  # one token has no target, so the row is counted as dropped
    ids = tokenizer(text, verbose=False)["input_ids"]
    if ids[:2] == [tokenizer.bos_token_id] * 2:
        ids = ids[1:]
    return ids if tokenizer.eos_token_id in (None, *ids[-1:]) else [*ids, tokenizer.eos_token_id]


def _alpaca(row: dict[str, Any], place: str) -> list[Message]:
    turns = [("system", _text(row, "system", place))] if row.get("system") else []
    history = row.get("history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise InputError(f"{place}: history should be a list of [question, answer] pairs. Mend the row.")
    for question, answer in history:
        turns += [("user", question), ("assistant", answer)]
    parts = [_text(row, key, place) for key in ("instruction", "input") if key in row]
    turns += [("user", "\n\n".join(part for part in parts if part.strip())), ("assistant", _text(row, "output", place))]
    return _messages([{"role": role, "content": content} for role, content in turns], place)


def _messages(messages: Any, place: str) -> list[Message]:
    if not isinstance(messages, list) or not messages or not all(isinstance(m, dict) for m in messages):
        raise InputError(f'{place}: messages should be a list of {{"role": ..., "content": ...}}. Mend the row.')
    checked = []
    for number, message in enumerate(messages, start=1):
        where = f"{place}, message {number}"
        role = _text(message, "role", where).strip().lower()
        if role not in _ROLES:
            raise InputError(f"{where}: unknown role {role!r}.{suggest(role, _ROLES)} Use one of {', '.join(_ROLES)}.")
        if message.get("tool_calls"):
            raise InputError(f"{where}: tool_calls are not supported. Write the call into the message's content.")
        checked.append({**message, "role": role, "content": _text(message, "content", where)})
    return checked


def _text(row: dict[str, Any], key: str, place: str) -> str:
    value = row.get(key)
    if isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str):
        problem = "is missing" if value is None else f"is a {type(value).__name__}, not text"
        raise InputError(f"{place}: {key} {problem}. Mend or remove the row.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{place}: {key} has half a Unicode character at {error.start}. Remove it.") from None
    return value
