"""Conversations -> token ids and labels, through the model's own chat template.

Templates trim, wrap and rewrite turns, and treat the last one differently, so rendering prefixes or searching for
the answer's text both go wrong. Instead the conversation is rendered twice: as it is, and with a marker after each
answer. The markers say where answers end.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError

from engine.data.example import IGNORED
from engine.errors import InputError, first_line
from engine.text import read_text

Message = dict[str, Any]

# For base models. It is saved with the adapter's tokenizer, so that prompts are later built the same way.
DEFAULT_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{% if message.role == 'assistant' %}{{ '### Response:\n' + message.content + eos_token }}"
    "{% elif message.role == 'system' %}{{ message.content + '\n\n' }}"
    "{% else %}{{ '### Instruction:\n' + message.content + '\n\n' }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}{{ '### Response:\n' }}{% endif %}"
)
_MARKER = "\U0010fffd\ufdd0"  # a private-use character and a noncharacter


def set_template(tokenizer: Any, template: str) -> None:
    """`template` is Jinja text, or the path of a file of it."""
    tokenizer.chat_template = template if "{{" in template or "{%" in template else read_text(Path(template))


class ChatEncoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.control_tokens = {id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}

    def encode(
        self, messages: Sequence[Message], tools: Any, place: str, start: int = 0
    ) -> tuple[list[int], list[int]]:
        """The ids are apply_chat_template's. Labelled: each answer from message `start` on, with its end token."""
        if not self.tokenizer.chat_template:
            self.tokenizer.chat_template = DEFAULT_TEMPLATE
        text = self._render(messages, tools, place)
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        if "offset_mapping" not in encoded:
            raise InputError("model: its tokenizer cannot map tokens to text. Add a tokenizer.json to its folder.")
        ids, offsets = encoded["input_ids"], np.array(encoded["offset_mapping"]).reshape(-1, 2)
        labels = [IGNORED] * len(ids)
        skipped = sum(message["role"] == "assistant" for message in messages[:start])
        for begin, end in self._answer_spans(messages, tools, text, place)[skipped:]:
            first, last = int((offsets[:, 1] <= begin).sum()), int((offsets[:, 0] < end).sum())
            for index in range(last, len(ids)):
                if ids[index] in self.control_tokens:
                    last = index + 1
                    break
                if text[offsets[index, 0] : offsets[index, 1]].strip():
                    break
            labels[first:last] = ids[first:last]
        return ids, labels

    def encode_text(self, text: str, end: bool = True) -> list[int]:
        """No template: one BOS if the tokenizer adds any, and with `end` one end token."""
        ids, eos = self.tokenizer(text, verbose=False)["input_ids"], self.tokenizer.eos_token_id
        if ids[:2] == [self.tokenizer.bos_token_id] * 2:
            ids = ids[1:]
        if not end:
            return ids[:-1] if ids[-1:] == [eos] else ids
        return ids if eos in (None, *ids[-1:]) else [*ids, eos]

    def _answer_spans(self, messages: Sequence[Message], tools: Any, text: str, place: str) -> list[tuple[int, int]]:
        answers = [message["content"] for message in messages if message["role"] == "assistant"]
        marked = [_with_marker(message) if message["role"] == "assistant" else message for message in messages]
        pieces = self._render(marked, tools, place).split(_MARKER)
        if len(pieces) != len(answers) + 1 or "".join(pieces) != text:
            raise InputError(
                f"{place}: the chat template drops or rewrites an answer, so its tokens cannot be found. "
                "Set chat_template to one that prints each answer, or give input_ids and labels."
            )
        spans, end = [], 0
        for answer, piece in zip(answers, pieces, strict=False):
            end += len(piece)
            # The template may have cut the answer's head off, as those of reasoning models do.
            body = answer.rstrip()
            shown = body if piece.endswith(body) else _common_end(body, piece).lstrip()
            spans.append((end - len(shown), end))
        return spans

    def _render(self, messages: Sequence[Message], tools: Any, place: str) -> str:
        try:
            return self.tokenizer.apply_chat_template(list(messages), tools=tools, tokenize=False)
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(
                f"{place}: the chat template refuses this row ({first_line(error)}). "
                "Mend the row, or set chat_template."
            ) from None


def _with_marker(message: Message) -> Message:
    """The marker goes before trailing spaces, which a template may trim."""
    body = message["content"].rstrip()
    return {**message, "content": body + _MARKER + message["content"][len(body) :]}


def _common_end(first: str, second: str) -> str:
    pairs = zip(reversed(first), reversed(second), strict=False)
    length = next((count for count, (a, b) in enumerate(pairs) if a != b), min(len(first), len(second)))
    return first[len(first) - length :]
