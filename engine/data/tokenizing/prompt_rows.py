"""Tokenizes rows as GRPO's prompts. No token of them is trained on."""

import json
from collections.abc import Sequence
from typing import Any

from engine.chat.encoder import Conversation
from engine.chat.turns import needs_of
from engine.data.example import IGNORED
from engine.data.prompts import PromptReader, PromptRow
from engine.data.reading.sources import DataSource
from engine.data.tokenizing.counts import Counts
from engine.data.tokenizing.prepare import KeptRow, Preparation, Recipe, SourceRow


class PromptPreparation(Preparation):
    needs_answers = False

    def __init__(self, source_lists: Sequence[Sequence[DataSource]], tokenizer: Any, recipe: Recipe) -> None:
        super().__init__(source_lists, tokenizer, recipe)
        self._reader = PromptReader(tokenizer, recipe)
        self.columns = self._reader.columns

    def shape_of(self, cells: dict[str, Any], place: str) -> tuple[str, dict[str, Any]]:
        return self._reader.shape_of(cells, place)

    def examples_of(self, row: SourceRow, counts: Counts) -> list[KeptRow]:
        reader = self._reader
        prompt_row = reader.row_of(row.place, row.shape, row.values, row.cells)
        if not prompt_row.has_prompt:
            counts.drop("had an empty prompt", row.origin)
            return []
        question = reader.question_of(prompt_row)
        # A prompt is never cut, since its end is what the model answers.
        if len(question.ids) + self.recipe.max_new_tokens > self.recipe.max_length:
            reason = f"left no room for max_new_tokens {self.recipe.max_new_tokens} in max_length"
            self._drop_long(reason, row.place, row.origin, counts)
            return []
        counts.shapes[row.shape] = counts.shapes.get(row.shape, 0) + 1
        self._note_form(prompt_row, row, counts)
        attachment = json.dumps([question.prompt, question.expected_ids, question.cells]).encode()
        return [KeptRow(row.origin, [(question.ids, [IGNORED] * len(question.ids))], attachment=attachment)]

    def _note_form(self, prompt_row: PromptRow, row: SourceRow, counts: Counts) -> None:
        """Record in `counts` how a server has to build such a prompt."""
        source = prompt_row.source
        chat = self._reader.chat
        if source is None:
            return
        if isinstance(source, Conversation) and chat.tokenizer.chat_template:
            form = "chat"
            counts.template_needs += needs_of(source.messages, source.tools).difference(counts.template_needs)
            if isinstance(row.cells.get("prompt"), str):
                counts.note(
                    "A prompt that is text gets the chat template, as the user's message. To continue it as it is, "
                    "as TRL does, pass --columns text=prompt.",
                    row.origin,
                )
        elif isinstance(source, str) and chat.has_been_through_template(source):
            form = "chat"
        else:
            form = "completion"
        if form not in counts.prompt_forms:
            counts.prompt_forms.append(form)
