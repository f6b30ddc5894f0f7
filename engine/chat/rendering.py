"""A rendered conversation, and the spans of its text that the model must write.

Templates trim, wrap, move and drop parts of messages, so searching for an answer's text goes wrong. Rendering each
prefix would take quadratic time. So the conversation is rendered a second time, with a *mark* at the end of each part
of each message: a short string that names the message and the part.
"""

import re
from bisect import bisect_right
from difflib import SequenceMatcher
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any, NamedTuple

from engine.chat import fallbacks
from engine.chat.control_tokens import shared_prefix_length
from engine.chat.fallbacks import MARKER, Message
from engine.chat.template import Template

_MARK = re.compile(rf"{MARKER}(\d+)([a-z]+\d*)Z")
# Some templates check whether a message ends with this tag, so its mark goes before the tag, as before trailing spaces.
_RESULT_END = "</tool_response>"


class MessagePart(NamedTuple):
    message: int
    kind: str  # text, reasoning, inline (reasoning inside the text), or call0, call1 and so on


class Span(NamedTuple):
    """Characters of the rendered text that belong to one answer."""

    message: int
    begin: int
    end: int


class _MarkedText(NamedTuple):
    texts: list[str]  # between the marks
    messages: list[str]  # the number of each mark's message
    kinds: list[str]  # each mark's kind of part


class Rendering:
    def __init__(self, template: Template, messages: list[Message], tools: Any, prompt_of: str | None = None) -> None:
        """With `prompt_of`, this renders a generation prompt. `prompt_of` is then the text with the answer after it."""
        self.template = template
        self.messages = messages
        self.tools = tools
        self.prompt_of = prompt_of
        # Some templates close no turn. Their last answer gets the token that would open the next, as its stop token.
        self.closing = ""
        if messages[-1]["role"] == "assistant" and prompt_of is None and not template.text_ending.last:
            ending = template.call_ending if messages[-1].get("tool_calls") else template.text_ending
            self.closing = ending.earlier or ""

    @cached_property
    def text(self) -> str:
        # If the marks have changed nothing, one rendering gives both the text and where its parts end.
        if self.prompt_of and self.needs_marks:
            unmarked = "".join(self._split_at_marks.texts)
            if self.prompt_of.startswith(unmarked):
                return unmarked
        return self._render(self.messages) + self.closing

    @property
    def needs_marks(self) -> bool:
        """A single question needs no marks, since the probes have shown that the template prints it."""
        return [message["role"] for message in self.messages] not in (["user"], ["system", "user"])

    @cached_property
    def ends(self) -> dict[MessagePart, int]:
        """Where each part that the template prints ends, in the text's order."""
        texts, messages, kinds = self._split_at_marks
        positions = list(accumulate(map(len, texts)))
        unmarked = "".join(texts) + self.closing
        if unmarked != self.text:
            positions = _aligned(positions, unmarked, self.text)
        ends: dict[MessagePart, int] = {}
        for at, kind, position in zip(messages, kinds, positions, strict=False):
            # The first occurrence counts, since a call's name may be printed again with its result.
            ends.setdefault(MessagePart(int(at), kind), position)
        return ends

    def lost(self, at: int) -> list[str]:
        """The kinds of a message's parts that are not in the text."""
        kinds = [kind for _, kind in _MARK.findall(str(self._marked(at, self.messages[at])))]
        return [kind for kind in dict.fromkeys(kinds) if MessagePart(at, kind) not in self.ends]

    def spans(self) -> list[Span]:
        """What the model writes: from the end of each generation prompt through the token that ends the answer."""
        runs = [(at, list(parts)) for at, parts in groupby(self.ends, key=lambda part: part.message)]
        spans: list[Span] = []
        for number, (at, parts) in enumerate(runs):
            if self.messages[at]["role"] != "assistant":
                continue
            if number == 0:
                begin = self._start_of(parts[0], 0)
            elif self.messages[runs[number - 1][0]]["role"] == "assistant":
                begin = self._after_answer(spans[-1].end, parts[0])
            else:
                begin = self._after_input(runs[number - 1][1][-1], parts[0])
            limit = self.ends[runs[number + 1][1][0]] if number + 1 < len(runs) else len(self.text)
            stop = self.template.turn_end.search(self.text, self.ends[parts[-1]], limit)
            spans.append(Span(at, begin, stop.end() if stop else self.ends[parts[-1]]))
        return spans

    @cached_property
    def _split_at_marks(self) -> _MarkedText:
        marked = [self._marked(at, message) for at, message in enumerate(self.messages)]
        fields = _MARK.split(self._render(marked))
        return _MarkedText(fields[::3], fields[1::3], fields[2::3])

    def _render(self, messages: list[Message]) -> str:
        return self.template.render(messages, self.tools, generation_prompt=self.prompt_of is not None)

    def _after_input(self, before: MessagePart, first: MessagePart) -> int:
        """Where an answer starts that follows a user, system or tool message. `first` is the answer's first part."""
        position = self.ends[before]
        expected = self.template.prompt_end(self.messages[before.message]["role"])
        if expected is None:
            return self._start_of(first, position)
        # What precedes the first control token may depend on the turn, as a result's id does.
        if control_tokens := self.template.tokens.find(expected):
            token = control_tokens[0]
            found = self.text.find(token, position, self.ends[first])
            if found >= 0 and not re.search("think|thought", token, re.IGNORECASE):
                position = found
                expected = expected[expected.index(token) :]
        if self.text.startswith(_RESULT_END, position) and not expected.startswith(_RESULT_END):
            position += len(_RESULT_END)
        return min(position + shared_prefix_length(expected, self.text, position), self.ends[first])

    def _after_answer(self, position: int, first: MessagePart) -> int:
        """Where an answer starts that follows another. Between them is some suffix of the usual generation prompt."""
        header = self.template.prompt_end("user") or ""
        starts = [0, *(header.index(token) + len(token) for token in self.template.tokens.find(header))]
        position += max(shared_prefix_length(header[start:], self.text, position) for start in starts)
        return min(position, self.ends[first])

    def _start_of(self, part: MessagePart, earliest: int) -> int:
        """Where an answer starts that no generation prompt leads up to, such as an opening greeting."""
        found = self.text.rfind(self.messages[part.message]["content"].strip(), earliest, self.ends[part])
        return found if found >= 0 else self.ends[part]

    def _marked(self, at: int, message: Message) -> Message:
        def with_mark(text: str, kind: str) -> str:
            body = text.rstrip().removesuffix(_RESULT_END if message["role"] == "user" else "")
            return f"{body}{MARKER}{at}{kind}Z{text[len(body) :]}"

        if message["role"] != "assistant":
            return message | {"content": with_mark(message["content"], "text")}
        calls = message.get("tool_calls") or []
        before, closing, after = message["content"].rpartition(self.template.tags.closing)
        if self.template.tags.reasoning_in(message["content"]):
            before = with_mark(before, "inline")
        if after.strip() or not calls:
            after = with_mark(after, "text")
        marked = message | {"content": before + closing + after}
        if message.get("reasoning"):
            marked |= fallbacks.reasoning(with_mark(message["reasoning"], "reasoning"))
        if calls:
            marked["tool_calls"] = [
                call | {"function": call["function"] | {"name": with_mark(call["function"]["name"], f"call{number}")}}
                for number, call in enumerate(calls)
            ]
        return marked


def _aligned(positions: list[int], source: str, target: str) -> list[int]:
    """Map positions in `source` to `target`. They differ a little if the marks changed what the template did."""
    words = [re.findall(r"\w+|\W", text) for text in (source, target)]
    source_starts, target_starts = ([0, *accumulate(map(len, each))] for each in words)
    blocks = SequenceMatcher(None, words[0], words[1]).get_matching_blocks()
    block_starts = [source_starts[block.a] for block in blocks]
    aligned = []
    for position in positions:
        block = blocks[max(bisect_right(block_starts, position - 1) - 1, 0)]
        shift = min(position, source_starts[block.a + block.size]) - source_starts[block.a]
        aligned.append(max(target_starts[block.b] + shift, 0))
    return aligned
