"""Tokenizes and labels one row, according to its shape (see `SHAPES` in reading/columns.py)."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from engine.chat.encoder import ChatEncoder, Conversation, Tokens
from engine.chat.fallbacks import Message
from engine.chat.turns import TRAINED
from engine.config.values import as_variables
from engine.data.example import IGNORED, Example
from engine.data.reading.cells import text_of
from engine.data.reading.columns import RATING, TOKEN_MASKS
from engine.data.tokenizing.messages import MessageParser, structure_of, tools_of
from engine.errors import InputError

RowValues = dict[str, Any]


class TokenizedRow(NamedTuple):
    parts: list[Tokens]  # a pair's two sides, a conversation's pieces, or the documents of a row of tokens
    prompt_form: str | None = None  # how a server has to build its prompts: "chat" or "completion"
    needs: frozenset[str] = frozenset()  # what the chat template must be able to print
    notes: frozenset[str] = frozenset()
    is_cut: bool = False  # whether turns beyond max_length were left out


class RowTokenizer:
    def __init__(
        self, chat: ChatEncoder, messages: MessageParser, max_length: int, chosen_only: bool, aligns_sides: bool = True
    ) -> None:
        """With `aligns_sides`, a pair's answers start at the same token, even if only one merges with the prompt."""
        self.aligns_sides = aligns_sides
        self.chat = chat
        self.messages = messages
        self.max_length = max_length
        self.pair_sides = ("chosen",) if chosen_only else ("chosen", "rejected")

    def tokenize(self, shape: str, row: RowValues, place: str) -> TokenizedRow:
        if shape == "tokens":
            return TokenizedRow(_from_ids(row, place))
        if shape == "text":
            ids = self.chat.encode_text(text_of(row, "text", place), place)
            return TokenizedRow([(ids, ids)])
        if shape == "conversation":
            return self._conversation(self.messages.prompt_of(row, place), row, place)
        if shape == "instruction":
            answer = {"role": "assistant", "content": text_of(row, "output", place)}
            return self._conversation([*self.messages.prompt_of(row, place), answer], row, place)
        sides = _sides_of(shape)
        row = _with_json_decoded(row, sides, place)
        if _is_chat(row, sides, place):
            prompt, answers = self._prompt_and_answers(row, sides, place)
            return self._chat(prompt, answers[: len(self.pair_sides)], row, place)
        plain = self._plain(row, sides, place)
        return plain._replace(parts=plain.parts[: len(self.pair_sides)])

    def prompt_of(self, shape: str, row: RowValues, place: str) -> Conversation | str | None:
        """What comes before the row's last answer, which may be missing. None if only its tokens can tell."""
        if shape == "tokens":
            return None
        if shape == "text":
            return text_of(row, "text", place)
        if shape in ("conversation", "instruction"):
            messages = self.messages.prompt_of(row, place)
        else:
            sides = _sides_of(shape)
            row = _with_json_decoded(row | {side: row[side] or "" for side in sides}, sides, place)
            if not _is_chat(row, sides, place):
                return None if row.get("prompt") is None else self._plain_prompt(row, place)
            prompt, answers = self._prompt_and_answers(row, sides, place)
            messages = [*prompt, *answers[0]]
        if messages[-1]["role"] == "assistant":
            messages = messages[:-1]
        if not messages:
            raise InputError(f"{place}: no message comes before the answer. Fix or remove the row.")
        return Conversation(messages, tools_of(row, place), _variables_of(row, place))

    def _conversation(self, messages: list[Message], row: RowValues, place: str) -> TokenizedRow:
        """A rating is of the last answer, so the earlier ones are then part of the prompt."""
        if RATING not in row:
            return self._chat([], [messages], row, place)
        if messages[-1]["role"] != "assistant":
            raise InputError(
                f"{place}: its label rates the last message, which is not the assistant's. Fix or remove the row."
            )
        return self._chat(messages[:-1], [messages[-1:]], row, place)

    def _chat(self, prompt: list[Message], endings: list[list[Message]], row: RowValues, place: str) -> TokenizedRow:
        """Tokenize the prompt followed by each ending. Only the answers in the endings are trained on."""
        prompt = [message | {TRAINED: False} for message in prompt]
        tools = tools_of(row, place)
        variables = _variables_of(row, place)
        conversations = [Conversation([*prompt, *ending], tools, variables) for ending in endings]
        may_split = len(endings) == 1 and RATING not in row  # a loss of whole answers needs them in one piece
        sides = [self.chat.encode(each, place, self.max_length, may_split) for each in conversations]
        parts = [piece for side in sides for piece in side.pieces]
        return TokenizedRow(
            _align_first_labels(parts) if len(sides) > 1 and self.aligns_sides else parts,
            "chat",
            frozenset().union(*(side.needs for side in sides)),
            frozenset().union(*(side.notes for side in sides)),
            any(side.is_cut for side in sides),
        )

    def _prompt_and_answers(
        self, row: RowValues, sides: Sequence[str], place: str
    ) -> tuple[list[Message], list[list[Message]]]:
        """The prompt's messages, and for each of the columns `sides` the messages that follow it."""
        answers = [self._answer(row, side, place) for side in sides]
        if isinstance(row.get("prompt"), list):
            row = row | {"messages": row["prompt"]}
        elif "prompt" in row and "instruction" not in row:
            row = row | {"instruction": text_of(row, "prompt", place)}
        has_prompt = bool(row.keys() & {"messages", "instruction"})
        if len(sides) > 1 and all(answer[0]["role"] != "assistant" for answer in answers):
            # Each side is a whole conversation, so the prompt is what they share.
            all_text = "".join(message["content"] for answer in answers for message in answer)
            own_prompt = self.messages.turns_of(row, place) if has_prompt else []
            if all(message["content"].strip() in all_text for message in own_prompt):
                answers = [self.messages.with_system(row, answer, place) for answer in answers]
                shared = _common_prefix_length([answer[:-1] for answer in answers])
                return answers[0][:shared], [answer[shared:] for answer in answers]
            if own_prompt[-1]["role"] == "user":
                raise InputError(f"{place}: its prompt is not the one that chosen and rejected start with. Remove one.")
        if not has_prompt:
            raise InputError(f"{place}: prompt is missing. Fix or remove the row.")
        return self.messages.prompt_of(row, place), answers

    def _answer(self, row: RowValues, column: str, place: str) -> list[Message]:
        if isinstance(row[column], list | dict):
            return self.messages.parse(row[column], place, column)
        return [{"role": "assistant", "content": text_of(row, column, place)}]

    def _plain(self, row: RowValues, sides: Sequence[str], place: str) -> TokenizedRow:
        """Plain text gets no template. Without a prompt, the tokens that both sides start with are the prompt."""
        has_prompt = row.get("prompt") is not None
        prompt = self._plain_prompt(row, place)
        whole = [self.chat.encode_text(prompt + text_of(row, side, place), place) for side in sides]
        # The prompt's last token may have merged with an answer's first, and then counts as the answer's.
        if has_prompt:
            prompt_ids = self.chat.encode_text(prompt, place, end=False)
            starts = [_common_prefix_length([ids, prompt_ids]) for ids in whole]
        else:
            starts = [_common_prefix_length([ids[:-1] for ids in whole])] * len(whole)
        if self.aligns_sides:
            starts = [min(starts)] * len(whole)
        parts = [(ids, [IGNORED] * start + ids[start:]) for ids, start in zip(whole, starts, strict=True)]
        if not prompt:
            return TokenizedRow(parts)
        return TokenizedRow(parts, "chat" if self.chat.has_been_through_template(prompt) else "completion")

    def _plain_prompt(self, row: RowValues, place: str) -> str:
        if "input" in row:
            raise InputError(f"{place}: cannot tell how prompt and input join. Call the prompt instruction.")
        prompt = "" if row.get("prompt") is None else text_of(row, "prompt", place)
        system = self.messages.system_of(row, place)
        return f"{system}\n\n{prompt}" if system else prompt


def _sides_of(shape: str) -> tuple[str, ...]:
    """The columns that follow the prompt in a pair or a completion."""
    return ("chosen", "rejected") if shape == "pair" else ("completion",)


def _with_json_decoded(row: RowValues, sides: Sequence[str], place: str) -> RowValues:
    return row | {key: as_messages_if_json(row[key], place, key) for key in ("prompt", *sides) if key in row}


def _is_chat(row: RowValues, sides: Sequence[str], place: str) -> bool:
    """Whether a pair or a completion gets the chat template."""
    has_turns = any(isinstance(row.get(key), list | dict) for key in ("prompt", *sides))
    return bool(has_turns or row.keys() & {"messages", "instruction"} or tools_of(row, place) or row.get("history"))


def _common_prefix_length(sequences: Sequence[Sequence[Any]]) -> int:
    """The length of the sequences' common prefix."""
    for position, items in enumerate(zip(*sequences, strict=False)):
        if items.count(items[0]) < len(items):
            return position
    return min(map(len, sequences))


def _align_first_labels(sides: list[Tokens]) -> list[Tokens]:
    """Make both sides of a pair start their labels at the same position.

    They differ by one if the prompt's last token has merged with the start of only one side's answer.
    """
    firsts = [next((at for at, label in enumerate(labels) if label != IGNORED), None) for _, labels in sides]
    if firsts[0] is None or firsts[1] is None or abs(firsts[0] - firsts[1]) != 1:
        return sides
    first = min(firsts[0], firsts[1])
    (chosen_ids, _), (rejected_ids, _) = sides
    if chosen_ids[:first] == rejected_ids[:first]:
        for ids, labels in sides:
            labels[first] = ids[first]
    return sides


def _variables_of(row: RowValues, place: str) -> dict[str, Any]:
    try:
        return as_variables(row["chat_template_kwargs"]) if row.get("chat_template_kwargs") else {}
    except ValueError as error:
        raise InputError(f"{place}: chat_template_kwargs: {error}.") from None


def as_messages_if_json(value: Any, place: str, key: str) -> Any:
    """Decode text that is a JSON list of messages. Any other text stays text, even if it is valid JSON."""
    is_json = isinstance(value, str) and value.lstrip("[ \n").startswith(('{"role":', '{"from":', '{"content":'))
    return structure_of(value, place, key) if is_json and value.startswith("[") else value


def _from_ids(row: RowValues, place: str) -> list[Tokens]:
    """The ids and labels of each document in a row that is tokenized already, without its padding."""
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


def _mask(row: RowValues, key: str, place: str) -> Any:
    mask = row.get(key) or [1] * len(row["input_ids"])
    if not isinstance(mask, list) or len(mask) != len(row["input_ids"]) or any(each not in (0, 1) for each in mask):
        raise InputError(f"{place}: {key} should hold a 0 or a 1 for each token. Fix it or leave it out.")
    return np.array(mask, dtype=bool)


def _document_starts(row: RowValues, place: str) -> list[int]:
    """Where each packed document starts, followed by the row's length."""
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
