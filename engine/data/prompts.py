"""Reads rows as prompts for the model to answer. The rows need no answers, but those that they have are kept."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from engine.chat.encoder import ChatEncoder, Conversation
from engine.chat.fallbacks import Message
from engine.chat.turns import TRAINED
from engine.data.example import Example, last_answer
from engine.data.reading.cells import is_blank, with_floats
from engine.data.reading.columns import RATING
from engine.data.reading.record import no_rows, place_of, plain_name
from engine.data.reading.sources import DataSource
from engine.data.tokenizing.messages import MessageParser
from engine.data.tokenizing.prepare import Recipe
from engine.data.tokenizing.shapes import RowTokenizer, as_messages_if_json
from engine.errors import InputError

# For each shape that has one, the column with the answer.
_ANSWER_COLUMN = {"instruction": "output", "completion": "completion", "pair": "chosen"}
# Under GRPO, as in TRL, these are only for the reward functions if the row has a `prompt`.
_BESIDE_PROMPT = {
    *("instruction", "question", "query", "problem", "input", "context", "history", "text", "input_ids"),
    *("messages", "conversations", "conversation", "chosen", "rejected"),
}


class Question(NamedTuple):
    """A row that the model answers, with all that a reward function gets of it."""

    place: str
    ids: list[int]
    prompt: str | list[Message] | None  # None in a row of tokens
    expected_ids: list[int]  # of the row's own answer; empty if it has none
    cells: dict[str, Any]


class PromptRow(NamedTuple):
    place: str
    shape: str
    values: dict[str, Any]  # under the standard names
    cells: dict[str, Any]  # under the file's own names
    source: Conversation | str | None  # what the model continues; None in a row of tokens

    @property
    def prompt(self) -> str | list[Message] | None:
        """A list of messages if the row has one or has earlier turns, and else the text without the system message."""
        if not isinstance(self.source, Conversation):
            return self.source
        messages = [{key: value for key, value in each.items() if key != TRAINED} for each in self.source.messages]
        has_list = any(isinstance(self.values.get(key), list) for key in ("prompt", "instruction", "chosen"))
        if self.question is None or has_list or "messages" in self.values:
            return messages
        return self.question

    @property
    def has_prompt(self) -> bool:
        """Plain text has none. A row of tokens may have one."""
        return self.shape != "text" and (self.question is None or not is_blank(self.question))

    @property
    def question(self) -> str | None:
        """The user's text, if nothing but a system message comes before it."""
        if not isinstance(self.source, Conversation):
            return self.source
        roles = [message["role"] for message in self.source.messages]
        return self.source.messages[-1]["content"] if roles in (["user"], ["system", "user"]) else None


class PromptReader:
    def __init__(self, tokenizer: Any, recipe: Recipe) -> None:
        self.recipe = recipe
        self.columns = recipe.make_columns()
        self.chat = ChatEncoder(tokenizer, recipe.chat_template_kwargs)
        self._parser = MessageParser(self.columns.renamed, recipe.system_prompt)
        self._rows = RowTokenizer(self.chat, self._parser, recipe.max_length, chosen_only=True)

    def read(self, sources: Sequence[DataSource]) -> list[PromptRow]:
        """The rows of the files behind one name, in their order. Blank ones are skipped."""
        rows = list(islice(self._read(sources), self.recipe.max_rows))
        if not rows:
            raise no_rows(sources[0].name)
        self.columns.check_all_found(sources[0].name, needs_answer=False)
        return rows

    def shape_of(self, cells: dict[str, Any], place: str) -> tuple[str, dict[str, Any]]:
        columns = self.columns
        names = {key: plain_name(key) for key in cells}
        has_prompt = any(name == "prompt" and not is_blank(cells[key]) for key, name in names.items())
        names_another = not {"instruction", "messages", "input_ids"}.isdisjoint(columns.renamed.values())
        if self.recipe.reads_prompts and has_prompt and not names_another and not columns.formats:
            left_out = _BESIDE_PROMPT - columns.renamed.keys()
            cells = {key: value for key, value in cells.items() if names[key] not in left_out}
            # A table holds a list of messages as JSON.
            cells |= {key: as_messages_if_json(cells[key], place, key) for key in cells if names[key] == "prompt"}
        return columns.shape_of(cells, place, needs_answer=False)

    def row_of(self, place: str, shape: str, values: dict[str, Any], cells: dict[str, Any]) -> PromptRow:
        """`shape` and `values` are what `shape_of` has made of `cells`."""
        row = PromptRow(place, shape, values, with_floats(cells), self._rows.prompt_of(shape, values, place))
        if not self.recipe.reads_prompts:
            return row
        text = row.prompt
        if isinstance(text, str) and (shape == "text" or self.chat.has_been_through_template(text)):
            # It is continued as it is, so it must not get the template a second time.
            answer = values.get(_ANSWER_COLUMN.get(shape, ""))
            return row._replace(shape="completion", values={"prompt": text, "completion": answer}, source=text)
        return row

    def has_answer(self, row: PromptRow) -> bool:
        if row.values.get(RATING) is False:
            return False
        if row.shape == "conversation":
            last = self._parser.turns_of(row.values, row.place)[-1]
            return last["role"] == "assistant" and last.get(TRAINED, True)
        if row.shape in _ANSWER_COLUMN:
            return not is_blank(row.values[_ANSWER_COLUMN[row.shape]])
        return row.shape == "tokens"

    def question_of(self, row: PromptRow) -> Question:
        """With the tokens that a server would make of the prompt."""
        expected_ids: list[int] = []
        # An answer that is not text, such as a list of correct ones, only goes to the reward functions.
        with suppress(InputError):
            if self.has_answer(row) and row.source is not None:
                expected_ids = self.as_trained(row)[1]
        return Question(row.place, self.prompt_ids(row), row.prompt, expected_ids, row.cells)

    def as_trained(self, row: PromptRow) -> tuple[list[int], list[int]]:
        """The tokens before the row's last answer, and the answer's own. Both are empty if it is cut or packed."""
        tokenized = self._rows.tokenize(row.shape, row.values, row.place)
        is_packed = row.shape == "tokens" and len(tokenized.parts) > 1
        if tokenized.is_cut or is_packed:
            return [], []
        return last_answer(Example(*tokenized.parts[-1], row.place))

    def prompt_ids(self, row: PromptRow, raw: bool = False) -> list[int]:
        """The tokens that a server would make of the row's prompt."""
        if row.source is None:
            document = Example(*self._rows.tokenize(row.shape, row.values, row.place).parts[-1], row.place)
            return last_answer(document)[0] or document.input_ids.tolist()
        return encode_prompt(self.chat, row.source, row.place, raw)

    def _read(self, sources: Sequence[DataSource]) -> Iterator[PromptRow]:
        for source in sources:
            for number, line, cells in source.records(self.recipe.encoding, self.columns):
                if all(map(is_blank, cells.values())):
                    continue
                place = place_of(source.name, number, line)
                yield self.row_of(place, *self.shape_of(cells, place), cells)


def encode_prompt(chat: ChatEncoder, prompt: Conversation | str, place: str, raw: bool = False) -> list[int]:
    """With `raw`, or without a chat template, the user's message is continued as plain text."""
    if isinstance(prompt, str):
        return chat.encode_text(prompt, place, end=False)
    if chat.tokenizer.chat_template and not raw:
        return chat.encode_prompt(prompt.messages, place, prompt.tools, prompt.variables)
    if [message["role"] for message in prompt.messages] != ["user"]:
        raise InputError(
            f"{place}: a system message or earlier turns need a chat template, and none is in use. Give one text."
        )
    return chat.encode_text(prompt.messages[0]["content"], place, end=False)
