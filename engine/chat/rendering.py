"""A rendered conversation, and where in its text the model's own parts are.

Templates trim, wrap, move and drop parts of turns, so searching for an answer's text goes wrong, and rendering each
prefix takes quadratic time. So it is rendered once more, with a mark at the end of each part of each message.
"""

import re
from bisect import bisect_right
from difflib import SequenceMatcher
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any, NamedTuple

from engine.chat import fallbacks
from engine.chat.fallbacks import SIGN, Message
from engine.chat.template import Template
from engine.chat.tokens import shared_text

_MARK = re.compile(rf"{SIGN}(\d+)([a-z]+\d*)Z")
# Templates trim a text's end, and Qwen's look at it for this tag.
_RESULT_END = "</tool_response>"


class Part(NamedTuple):
    message: int
    kind: str  # text, reasoning, inline (reasoning inside the text), or call0, call1 and so on


class Span(NamedTuple):
    message: int
    begin: int
    end: int


class Rendering:
    def __init__(self, template: Template, messages: list[Message], tools: Any, prompt_of: str | None = None) -> None:
        """With `prompt_of`, it is the generation prompt for the last answer of that text."""
        self.template = template
        self.messages = messages
        self.tools = tools
        self.prompt_of = prompt_of
        # GLM closes no turn, so its last answer gets the token that would open the next.
        self.closing = ""
        if messages[-1]["role"] == "assistant" and prompt_of is None and not template.text_ending.last:
            ending = template.call_ending if messages[-1].get("tool_calls") else template.text_ending
            self.closing = ending.earlier or ""

    @cached_property
    def text(self) -> str:
        # If the marks have changed nothing, one rendering gives both the text and where its parts end.
        if self.prompt_of and self.needs_marks and self.prompt_of.startswith(unmarked := "".join(self._pieces[::3])):
            return unmarked
        return self._render(self.messages) + self.closing

    @property
    def needs_marks(self) -> bool:
        """Not for one question, since the probes have shown that the template prints it."""
        return [message["role"] for message in self.messages] not in (["user"], ["system", "user"])

    @cached_property
    def ends(self) -> dict[Part, int]:
        """Where each part that the template prints ends, in the text's order."""
        pieces = self._pieces
        texts = pieces[::3]
        positions = list(accumulate(map(len, texts)))
        if (unmarked := "".join(texts) + self.closing) != self.text:
            positions = _aligned(positions, unmarked, self.text)
        ends: dict[Part, int] = {}
        for at, kind, position in zip(pieces[1::3], pieces[2::3], positions, strict=False):
            ends.setdefault(Part(int(at), kind), position)  # a call's name may be printed again with its result
        return ends

    def lost(self, at: int) -> list[str]:
        """The kinds of a message's parts that are not in the text."""
        kinds = [kind for _, kind in _MARK.findall(str(self._marked(at, self.messages[at])))]
        return [kind for kind in dict.fromkeys(kinds) if Part(at, kind) not in self.ends]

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
    def _pieces(self) -> list[str]:
        """The text between the marks, each followed by its mark's message and kind."""
        return _MARK.split(self._render([self._marked(at, message) for at, message in enumerate(self.messages)]))

    def _render(self, messages: list[Message]) -> str:
        return self.template.render(messages, self.tools, generation_prompt=self.prompt_of is not None)

    def _after_input(self, before: Part, first: Part) -> int:
        position = self.ends[before]
        expected = self.template.prompt_end(self.messages[before.message]["role"])
        if expected is None:
            return self._start_of(first, position)
        # What precedes the first control token may depend on the turn, as a result's id does.
        for token in self.template.tokens.find(expected)[:1]:
            found = self.text.find(token, position, self.ends[first])
            if found >= 0 and not re.search("think|thought", token, re.IGNORECASE):
                position = found
                expected = expected[expected.index(token) :]
        if self.text.startswith(_RESULT_END, position) and not expected.startswith(_RESULT_END):
            position += len(_RESULT_END)
        return min(position + shared_text(expected, self.text, position), self.ends[first])

    def _after_answer(self, position: int, first: Part) -> int:
        """Between two answers stands some end of the header that follows a user's turn."""
        header = self.template.prompt_end("user") or ""
        starts = [0, *(header.index(token) + len(token) for token in self.template.tokens.find(header))]
        position += max(shared_text(header[start:], self.text, position) for start in starts)
        return min(position, self.ends[first])

    def _start_of(self, part: Part, earliest: int) -> int:
        """For an answer that no generation prompt leads up to, such as an opening greeting."""
        found = self.text.rfind(self.messages[part.message]["content"].strip(), earliest, self.ends[part])
        return found if found >= 0 else self.ends[part]

    def _marked(self, at: int, message: Message) -> Message:
        def ended(text: str, kind: str) -> str:
            body = text.rstrip().removesuffix(_RESULT_END if message["role"] == "user" else "")
            return f"{body}{SIGN}{at}{kind}Z{text[len(body) :]}"

        if message["role"] != "assistant":
            return message | {"content": ended(message["content"], "text")}
        calls = message.get("tool_calls") or []
        before, closing, after = message["content"].rpartition(self.template.tags.closing)
        if self.template.tags.reasoning_in(message["content"]):
            before = ended(before, "inline")
        if after.strip() or not calls:
            after = ended(after, "text")
        marked = message | {"content": before + closing + after}
        if message.get("reasoning"):
            marked |= fallbacks.reasoning(ended(message["reasoning"], "reasoning"))
        if calls:
            marked["tool_calls"] = [
                call | {"function": call["function"] | {"name": ended(call["function"]["name"], f"call{number}")}}
                for number, call in enumerate(calls)
            ]
        return marked


def _aligned(positions: list[int], source: str, target: str) -> list[int]:
    """Carries positions over to a text that differs a little, because the template looked at a marked end."""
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
