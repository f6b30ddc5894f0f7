"""A row of each shape -> token ids and labels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from engine.data.chat import ChatEncoder, Labelled, shared_start
from engine.data.example import IGNORED, Example
from engine.data.messages import Message, Messages, structure_of, text_of, tools_of
from engine.errors import InputError

Row = dict[str, Any]


class Encoded(NamedTuple):
    sides: list[Labelled]  # one for a row, and two for a pair
    is_chat: bool = False


class Labeller:
    def __init__(self, chat: ChatEncoder, messages: Messages) -> None:
        self.chat, self.messages = chat, messages

    def label(self, shape: str, row: Row, place: str) -> Encoded:
        if shape == "tokens":
            return Encoded([_from_ids(row, place)])
        if shape == "text":
            return Encoded([(ids := self.chat.encode_text(text_of(row, "text", place), place), ids)])
        if shape == "conversation":
            return self._chat([], [self.messages.prompt_of(row, place)], row, place)
        if shape == "instruction":
            answer = {"role": "assistant", "content": text_of(row, "output", place)}
            return self._chat([], [[*self.messages.prompt_of(row, place), answer]], row, place)
        sides = ("chosen", "rejected") if shape == "pair" else ("completion",)
        row = row | {key: _as_messages_if_json(row[key], place, key) for key in ("prompt", *sides) if key in row}
        if row.keys() & {"messages", "instruction"} or any(
            isinstance(row.get(k), list | dict) for k in ("prompt", *sides)
        ):
            return self._chat(*self._prompt_and_answers(row, sides, place), row, place)
        return self._plain(row, sides, place)

    def _chat(self, prompt: list[Message], endings: list[list[Message]], row: Row, place: str) -> Encoded:
        """Only the answers in the endings are labelled."""
        tools = tools_of(row, place)
        return Encoded([self.chat.encode([*prompt, *ending], tools, place, len(prompt)) for ending in endings], True)

    def _prompt_and_answers(
        self, row: Row, sides: Sequence[str], place: str
    ) -> tuple[list[Message], list[list[Message]]]:
        answers = [
            self.messages.of(row[side], place, side)
            if isinstance(row[side], list | dict)
            else [{"role": "assistant", "content": text_of(row, side, place)}]
            for side in sides
        ]
        if all(answer[0]["role"] != "assistant" for answer in answers) and len(sides) > 1:
            # Each side is a whole conversation, so the prompt is what they share. Any `prompt` only repeats it.
            shared = shared_start([answer[:-1] for answer in answers])
            return answers[0][:shared], [answer[shared:] for answer in answers]
        if isinstance(row.get("prompt"), list):
            row = row | {"messages": row["prompt"]}
        elif not row.keys() & {"messages", "instruction"}:
            row = row | {"instruction": text_of(row, "prompt", place)}
        return self.messages.prompt_of(row, place), answers

    def _plain(self, row: Row, sides: Sequence[str], place: str) -> Encoded:
        """Plain text gets no template. Without a prompt, the tokens that both sides start with are the prompt."""
        if "input" in row:
            raise InputError(f"{place}: cannot tell how prompt and input join. Call the prompt instruction.")
        has_prompt = row.get("prompt") is not None
        prompt = text_of(row, "prompt", place) if has_prompt else ""
        prompt = f"{text_of(row, 'system', place)}\n\n{prompt}" if row.get("system") else prompt
        whole = [self.chat.encode_text(prompt + text_of(row, side, place), place) for side in sides]
        # The prompt's last token may have merged with an answer's first, and then counts as the answer's.
        starts = (
            [*whole, self.chat.encode_text(prompt, place, end=False)] if has_prompt else [ids[:-1] for ids in whole]
        )
        shared = shared_start(starts)
        return Encoded([(ids, [IGNORED] * shared + ids[shared:]) for ids in whole])


def _as_messages_if_json(value: Any, place: str, key: str) -> Any:
    is_json = isinstance(value, str) and value.lstrip("[ \n").startswith(('{"role":', '{"from":', '{"content":'))
    return structure_of(value, place, key) if is_json and value.startswith("[") else value


def _from_ids(row: Row, place: str) -> Labelled:
    row = {key: structure_of(value, place, key) for key, value in row.items()}
    example = Example(row["input_ids"], row.get("labels"), place)
    mask = row.get("attention_mask") or [1] * len(example)
    if not isinstance(mask, list) or len(mask) != len(example) or 1 not in mask or any(m not in (0, 1) for m in mask):
        raise InputError(f"{place}: attention_mask should hold a 0 or a 1 for each token. Mend it or leave it out.")
    real = np.flatnonzero(mask)
    return example.input_ids[real].tolist(), example.labels[real].tolist()
