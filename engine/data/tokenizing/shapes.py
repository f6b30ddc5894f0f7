"""A row of each shape -> token ids and labels."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from engine.chat.encoder import ChatEncoder, Conversation, Tokens
from engine.chat.fallbacks import Message
from engine.chat.turns import TRAINED
from engine.config.values import as_variables
from engine.data.example import IGNORED, Example
from engine.data.reading.columns import TOKEN_MASKS
from engine.data.tokenizing.messages import Messages, structure_of, text_of, tools_of, with_system
from engine.errors import InputError

Row = dict[str, Any]


class Encoded(NamedTuple):
    parts: list[Tokens]  # a pair's two sides, a conversation's pieces, or the documents of a row of tokens
    prompt_form: str | None = None  # how a server has to build its prompts: "chat" or "completion"
    needs: frozenset[str] = frozenset()  # of the chat template
    notes: frozenset[str] = frozenset()
    is_cut: bool = False


class Labeller:
    def __init__(self, chat: ChatEncoder, messages: Messages, max_length: int, chosen_only: bool) -> None:
        self.chat = chat
        self.messages = messages
        self.max_length = max_length
        self.pair_sides = ("chosen",) if chosen_only else ("chosen", "rejected")

    def label(self, shape: str, row: Row, place: str) -> Encoded:
        if shape == "tokens":
            return Encoded(_from_ids(row, place))
        if shape == "text":
            ids = self.chat.encode_text(text_of(row, "text", place), place)
            return Encoded([(ids, ids)])
        if shape == "conversation":
            return self._chat([], [self.messages.prompt_of(row, place)], row, place)
        if shape == "instruction":
            answer = {"role": "assistant", "content": text_of(row, "output", place)}
            return self._chat([], [[*self.messages.prompt_of(row, place), answer]], row, place)
        sides = ("chosen", "rejected") if shape == "pair" else ("completion",)
        row = row | {key: _as_messages_if_json(row[key], place, key) for key in ("prompt", *sides) if key in row}
        has_turns = any(isinstance(row.get(key), list | dict) for key in ("prompt", *sides))
        if has_turns or row.keys() & {"messages", "instruction"} or tools_of(row, place) or row.get("history"):
            prompt, answers = self._prompt_and_answers(row, sides, place)
            return self._chat(prompt, answers[: len(self.pair_sides)], row, place)
        plain = self._plain(row, sides, place)
        return plain._replace(parts=plain.parts[: len(self.pair_sides)])

    def _chat(self, prompt: list[Message], endings: list[list[Message]], row: Row, place: str) -> Encoded:
        """Only the answers in the endings are trained on."""
        prompt = [message | {TRAINED: False} for message in prompt]
        tools = tools_of(row, place)
        variables = _variables_of(row, place)
        conversations = [Conversation([*prompt, *ending], tools, variables) for ending in endings]
        sides = [self.chat.encode(each, place, self.max_length, may_split=len(endings) == 1) for each in conversations]
        parts = [piece for side in sides for piece in side.pieces]
        return Encoded(
            _from_the_same_token(parts) if len(sides) > 1 else parts,
            "chat",
            frozenset().union(*(side.needs for side in sides)),
            frozenset().union(*(side.notes for side in sides)),
            any(side.is_cut for side in sides),
        )

    def _prompt_and_answers(
        self, row: Row, sides: Sequence[str], place: str
    ) -> tuple[list[Message], list[list[Message]]]:
        answers = [
            self.messages.of(row[side], place, side)
            if isinstance(row[side], list | dict)
            else [{"role": "assistant", "content": text_of(row, side, place)}]
            for side in sides
        ]
        if isinstance(row.get("prompt"), list):
            row = row | {"messages": row["prompt"]}
        elif "prompt" in row and "instruction" not in row:
            row = row | {"instruction": text_of(row, "prompt", place)}
        has_prompt = bool(row.keys() & {"messages", "instruction"})
        if len(sides) > 1 and all(answer[0]["role"] != "assistant" for answer in answers):
            # Each side is a whole conversation, so the prompt is what they share.
            said = "".join(message["content"] for answer in answers for message in answer)
            given = self.messages.prompt_of(row | {"system": None}, place) if has_prompt else []
            if all(message["content"].strip() in said for message in given):
                answers = [with_system(row, answer, place) for answer in answers]
                shared = _shared_start([answer[:-1] for answer in answers])
                return answers[0][:shared], [answer[shared:] for answer in answers]
            if given[-1]["role"] == "user":
                raise InputError(f"{place}: its prompt is not the one that chosen and rejected start with. Remove one.")
        if not has_prompt:
            raise InputError(f"{place}: prompt is missing. Fix or remove the row.")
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
        shared = _shared_start(starts)
        parts = [(ids, [IGNORED] * shared + ids[shared:]) for ids in whole]
        if not prompt:
            return Encoded(parts)
        return Encoded(parts, "chat" if self.chat.has_been_through_template(prompt) else "completion")


def _shared_start(sequences: Sequence[Sequence[Any]]) -> int:
    columns = enumerate(zip(*sequences, strict=False))
    return next((at for at, (first, *rest) in columns if rest != [first] * len(rest)), min(map(len, sequences)))


def _from_the_same_token(sides: list[Tokens]) -> list[Tokens]:
    """The prompt's last token may have merged with the start of only one side's answer."""
    firsts = [next((at for at, label in enumerate(labels) if label != IGNORED), None) for _, labels in sides]
    if firsts[0] is None or firsts[1] is None or abs(firsts[0] - firsts[1]) != 1:
        return sides
    first = min(firsts[0], firsts[1])
    if sides[0][0][:first] == sides[1][0][:first]:
        for ids, labels in sides:
            labels[first] = ids[first]
    return sides


def _variables_of(row: Row, place: str) -> dict[str, Any]:
    try:
        return as_variables(row["chat_template_kwargs"]) if row.get("chat_template_kwargs") else {}
    except ValueError as error:
        raise InputError(f"{place}: chat_template_kwargs: {error}.") from None


def _as_messages_if_json(value: Any, place: str, key: str) -> Any:
    is_json = isinstance(value, str) and value.lstrip("[ \n").startswith(('{"role":', '{"from":', '{"content":'))
    return structure_of(value, place, key) if is_json and value.startswith("[") else value


def _from_ids(row: Row, place: str) -> list[Tokens]:
    """One part for each document."""
    row = {key: structure_of(value, place, key) for key, value in row.items()}
    example = Example(row["input_ids"], row.get("labels"), place)
    labels = example.labels
    for key in TOKEN_MASKS:
        labels = np.where(_mask(row, key, place), labels, IGNORED)
    is_real = _mask(row, "attention_mask", place)
    if not is_real.any():
        raise InputError(f"{place}: attention_mask should hold a 1 for some token. Fix it or leave it out.")
    documents = [np.flatnonzero(is_real[start:end]) + start for start, end in pairwise(_document_starts(row, place))]
    return [(example.input_ids[real].tolist(), labels[real].tolist()) for real in documents if len(real)]


def _mask(row: Row, key: str, place: str) -> Any:
    mask = row.get(key) or [1] * len(row["input_ids"])
    if not isinstance(mask, list) or len(mask) != len(row["input_ids"]) or any(each not in (0, 1) for each in mask):
        raise InputError(f"{place}: {key} should hold a 0 or a 1 for each token. Fix it or leave it out.")
    return np.array(mask, dtype=bool)


def _document_starts(row: Row, place: str) -> list[int]:
    """With the row's length at the end."""
    length = len(row["input_ids"])
    if lengths := row.get("seq_lengths"):
        are_counts = isinstance(lengths, list) and all(isinstance(each, int) and each > 0 for each in lengths)
        if not are_counts or sum(lengths) != length:
            raise InputError(f"{place}: seq_lengths should add up to its {length} tokens. Fix it or leave it out.")
        return [0, *accumulate(lengths)]
    positions = row.get("position_ids") or range(length)
    if not isinstance(positions, list | range) or len(positions) != length:
        raise InputError(f"{place}: position_ids should hold a number for each token. Fix it or leave it out.")
    return [0, *(at for at, position in enumerate(positions) if at and position == 0), length]
