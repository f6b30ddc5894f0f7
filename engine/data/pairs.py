"""Preference pairs -> a chosen and a rejected example, each labelled on its own answer alone."""

from collections.abc import Sequence
from typing import Any

from engine.data.chat import ChatEncoder, Message
from engine.data.example import IGNORED, Example
from engine.data.messages import as_messages, prompt_of, text_of
from engine.errors import InputError

_SIDES = ("chosen", "rejected")


def encode_pair(row: dict[str, Any], place: str, chat: ChatEncoder, label_all: bool) -> tuple[Example, ...]:
    if missing := [side for side in _SIDES if side not in row]:
        raise InputError(f"{place}: {missing[0]} is missing. A pair needs both chosen and rejected.")
    has_conversation = row.keys() & {"messages", "conversations", "instruction"}
    if has_conversation or any(isinstance(row.get(key), list | dict) for key in ("prompt", *_SIDES)):
        prompt, answers = _conversations(row, place, bool(has_conversation))
        encoded = [chat.encode([*prompt, *answer], row.get("tools") or None, place, len(prompt)) for answer in answers]
    else:
        encoded = _texts(row, place, chat)
    return tuple(Example(ids, None if label_all else labels, place) for ids, labels in encoded)


def _conversations(
    row: dict[str, Any], place: str, has_conversation: bool
) -> tuple[list[Message], list[list[Message]]]:
    answers = []
    for side in _SIDES:
        value = (
            row[side]
            if isinstance(row[side], list | dict)
            else {"role": "assistant", "content": text_of(row, side, place)}
        )
        answers.append(as_messages([value] if isinstance(value, dict) else value, place, side))
    if all(answer[0]["role"] != "assistant" for answer in answers):
        # Each side is a whole conversation, so the prompt is what they share. Any `prompt` only repeats it.
        shared = _shared_start([answer[:-1] for answer in answers])
        return answers[0][:shared], [answer[shared:] for answer in answers]
    if isinstance(row.get("prompt"), list):
        return prompt_of(row | {"messages": row["prompt"]}, place), answers
    return prompt_of(row if has_conversation else row | {"instruction": text_of(row, "prompt", place)}, place), answers


def _texts(row: dict[str, Any], place: str, chat: ChatEncoder) -> list[tuple[list[int], list[int]]]:
    """Plain text gets no template. Without a prompt, the tokens that both sides start with are the prompt."""
    if "prompt" not in row and (others := sorted(row.keys() & {"question", "query", "input", "context"})):
        raise InputError(f"{place}: cannot tell whether {others[0]} is the prompt. Name that prompt or instruction.")
    prompt = text_of(row, "prompt", place) if "prompt" in row else ""
    prompt = f"{text_of(row, 'system', place)}\n\n{prompt}" if row.get("system") else prompt
    sides = [chat.encode_text(prompt + text_of(row, side, place)) for side in _SIDES]
    # The prompt's last token may have merged with an answer's first, and then counts as the answer's.
    starts = [*sides, chat.encode_text(prompt, end=False)] if "prompt" in row else [ids[:-1] for ids in sides]
    shared = _shared_start(starts)
    return [(ids, [IGNORED] * shared + ids[shared:]) for ids in sides]


def _shared_start(lists: Sequence[list]) -> int:
    differing = (at for at, (first, *rest) in enumerate(zip(*lists, strict=False)) if rest != [first] * len(rest))
    return next(differing, min(map(len, lists)))
