"""A conversation -> the texts to train on, with the spans that the model must write.

A text is the generation prompt of its last answer, as a server builds it, and then that answer. Where the template
strips an earlier answer's reasoning from that prompt, the earlier answer gets a text of its own.
"""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from engine.chat.fallbacks import Message
from engine.chat.rendering import Rendering, Span
from engine.chat.template import Template
from engine.chat.tokens import shared_text

_PART_NAMES = {"text": "the text", "reasoning": "the reasoning", "inline": "the reasoning"}


class AnswerNotFound(Exception):
    pass


class Piece(NamedTuple):
    text: str
    spans: list[Span]


class Splitter:
    def __init__(self, template: Template, messages: list[Message], tools: Any, notes: set[str]) -> None:
        """What cannot be kept is added to `notes`."""
        self.template = template
        self.messages = messages
        self.tools = tools
        self.notes = notes

    def pieces(self, answers: Collection[int], may_split: bool) -> list[Piece]:
        """`answers` are the indices of the messages to train on."""
        pieces: list[Piece] = []
        waiting = set(answers)
        while waiting:
            piece = self._piece(waiting, may_split)
            pieces.append(piece)
            waiting -= {span.message for span in piece.spans}
            if not may_split:
                break
        if not pieces:
            return [Piece(self.template.render(self.messages, self.tools), [])]
        pieces[0] = self._with_later_turns(pieces[0])
        return pieces[::-1]

    def _piece(self, answers: set[int], may_split: bool) -> Piece:
        last = max(answers)
        # Gemma 4 prints a call's results inside the answer.
        end = next((at for at in range(last + 1, len(self.messages)) if self.messages[at]["role"] != "tool"), None)
        whole = Rendering(self.template, self.messages[:end], self.tools)
        prompt = Rendering(self.template, self.messages[:last], self.tools, prompt_of=whole.text) if last else None
        if prompt and (span := self._plain_answer(prompt, whole)):
            earlier = self._history(prompt, answers - {last}, may_split) if prompt.needs_marks else []
            return Piece(whole.text, [*earlier, span])

        own = [span for span in whole.spans() if span.message == last]
        if not own:
            raise AnswerNotFound
        head, begin, history = self._head(prompt, whole, own[0].begin)
        opening, begin = self._reasoning(head, whole, begin, last)
        shift = len(head) + len(opening) - begin
        spans = [Span(last, span.begin + shift, span.end + shift) for span in own]
        spans[0] = spans[0]._replace(begin=len(head))
        self._note_lost(last, [kind for kind in whole.lost(last) if kind not in ("reasoning", "inline")])
        for at in range(len(history.messages), len(whole.messages)):
            if at != last:
                self._note_lost(at, whole.lost(at))
        earlier = self._history(history, answers - {last}, may_split)
        return Piece(head + opening + whole.text[begin:], [*earlier, *spans])

    def _plain_answer(self, prompt: Rendering, whole: Rendering) -> Span | None:
        """The usual last answer, which needs no marks: only text, right after the generation prompt."""
        answer = whole.messages[-1]
        is_plain = answer.keys() == {"role", "content"} and self.template.tags.closing not in answer["content"]
        if not is_plain or answer["role"] != "assistant" or prompt.messages[-1]["role"] == "assistant":
            return None
        begin = len(prompt.text)
        if not whole.text.startswith(prompt.text) or whole.text.find(answer["content"].strip(), begin) < 0:
            return None
        stops = list(self.template.turn_end.finditer(whole.text, begin))
        return Span(len(prompt.messages), begin, stops[-1].end()) if stops else None

    def _head(self, prompt: Rendering | None, whole: Rendering, begin: int) -> tuple[str, int, Rendering]:
        """The text before the last answer, where that answer starts in `whole`, and which of the two shows the rest."""
        if prompt is None:
            return whole.text[:begin], begin, whole
        if whole.text.startswith(prompt.text):
            return prompt.text, len(prompt.text), whole
        # After the model's own text, a template builds no prompt that a server would send.
        if not prompt.ends or self.messages[next(reversed(prompt.ends)).message]["role"] == "assistant":
            return whole.text[:begin], begin, whole
        return prompt.text, begin, prompt

    def _reasoning(self, head: str, whole: Rendering, begin: int, last: int) -> tuple[str, int]:
        """What to put before the answer, and where to go on in `whole`.

        That is reasoning which the template strips even from the last answer, or the end of an empty block that the
        generation prompt has opened.
        """
        tags = self.template.tags
        answer = self.messages[last]
        lost = whole.lost(last)
        is_open = head.rstrip().endswith(tags.opening.strip())
        if "reasoning" in lost:
            block = f"{tags.opening}{answer['reasoning'].strip()}\n{tags.closing}{tags.after}"
        elif "inline" in lost:
            block = tags.reasoning_in(answer["content"]).lstrip() + tags.after
        elif is_open and tags.closing not in whole.text[begin:] and not answer.get("reasoning"):
            block = f"{tags.opening}\n{tags.closing}{tags.after}"
        else:
            return "", begin
        if is_open:
            block = block[shared_text(head[head.rindex(tags.opening.strip()) :], block) :]
        empty_block = re.compile(rf"(\s*({re.escape(tags.opening.strip())})?\s*{re.escape(tags.closing)})?\s*")
        skipped = empty_block.match(whole.text, begin)
        return block, skipped.end() if skipped else begin

    def _history(self, history: Rendering, answers: set[int], may_split: bool) -> list[Span]:
        """The spans of the earlier answers that need no piece of their own."""
        for at, message in enumerate(history.messages):
            if message["role"] != "assistant":
                self._note_lost(at, history.lost(at))
        kept = set()
        for at in answers:
            lost = history.lost(at)
            is_never_printed = lost == ["text"] and self.messages[at].get("tool_calls")
            if not lost or not may_split or (is_never_printed and not self.template.prints_text_beside_call):
                self._note_lost(at, lost)
                kept.add(at)
        return [span for span in history.spans() if span.message in kept] if kept else []

    def _with_later_turns(self, piece: Piece) -> Piece:
        """Turns after the last answer change no label. They stay if the template leaves the rest as it is."""
        if all(message["role"] == "tool" for message in self.messages[piece.spans[-1].message + 1 :]):
            return piece
        text = self.template.render(self.messages, self.tools)
        if text.startswith(piece.text[: piece.spans[-1].end]):
            return piece._replace(text=text)
        self.notes.add("The turns after the last answer are left out, as they would change how it is printed.")
        return piece

    def _note_lost(self, at: int, kinds: list[str]) -> None:
        message = self.messages[at]
        where = "beside a tool call" if message.get("tool_calls") else f"of a turn of the {message['role']}"
        for kind in kinds:
            self.notes.add(f"The chat template leaves out {_PART_NAMES.get(kind, 'a call')} {where}.")
