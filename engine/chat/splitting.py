"""Renders a conversation as the text to train on, and splits it into several *pieces* if one text cannot hold it.

A piece is the generation prompt of its last answer, as a server builds it, followed by that answer. Usually one piece
covers all answers. But if the template strips an earlier answer's reasoning from that prompt, the earlier answer gets a
piece of its own, in which it is the last.
"""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from engine.chat.control_tokens import shared_prefix_length
from engine.chat.fallbacks import Message
from engine.chat.rendering import Rendering, Span
from engine.chat.template import Template

_PART_NAMES = {"text": "the text", "reasoning": "the reasoning", "inline": "the reasoning"}


class AnswerNotFound(Exception):
    """The template has left an answer out of its text, or changed it beyond recognition."""


class Piece(NamedTuple):
    text: str
    spans: list[Span]  # what the model must write


class ConversationSplitter:
    def __init__(self, template: Template, messages: list[Message], tools: Any, notes: set[str]) -> None:
        """What cannot be kept is added to `notes`."""
        self.template = template
        self.messages = messages
        self.tools = tools
        self.notes = notes

    def pieces(self, answers: Collection[int], may_split: bool) -> list[Piece]:
        """`answers` are the indices of the messages to train on."""
        pieces: list[Piece] = []
        remaining = set(answers)
        while remaining:
            piece = self._piece(remaining, may_split)
            pieces.append(piece)
            remaining -= {span.message for span in piece.spans}
            if not may_split:
                break
        if not pieces:
            return [Piece(self.template.render(self.messages, self.tools), [])]
        pieces[0] = self._with_later_turns(pieces[0])
        return pieces[::-1]

    def _piece(self, answers: set[int], may_split: bool) -> Piece:
        """The piece that ends with the last of `answers`, with the spans of all earlier ones that it holds intact."""
        last = max(answers)
        # The tool results after the answer are rendered too, because some templates print them inside the answer.
        end = next((at for at in range(last + 1, len(self.messages)) if self.messages[at]["role"] != "tool"), None)
        whole = Rendering(self.template, self.messages[:end], self.tools)
        prompt = Rendering(self.template, self.messages[:last], self.tools, prompt_of=whole.text) if last else None
        span = self._plain_answer(prompt, whole) if prompt else None
        if prompt and span:
            earlier = self._earlier_spans(prompt, answers - {last}, may_split) if prompt.needs_marks else []
            return Piece(whole.text, [*earlier, span])

        last_spans = [span for span in whole.spans() if span.message == last]
        if not last_spans:
            raise AnswerNotFound
        before_answer, begin, history = self._before_answer(prompt, whole, last_spans[0].begin)
        restored, begin = self._restored_reasoning(before_answer, whole, begin, last)
        shift = len(before_answer) + len(restored) - begin
        spans = [Span(last, span.begin + shift, span.end + shift) for span in last_spans]
        spans[0] = spans[0]._replace(begin=len(before_answer))
        self._note_lost(last, [kind for kind in whole.lost(last) if kind not in ("reasoning", "inline")])
        for at in range(len(history.messages), len(whole.messages)):
            if at != last:
                self._note_lost(at, whole.lost(at))
        earlier = self._earlier_spans(history, answers - {last}, may_split)
        return Piece(before_answer + restored + whole.text[begin:], [*earlier, *spans])

    def _plain_answer(self, prompt: Rendering, whole: Rendering) -> Span | None:
        """The last answer's span in the usual case, which needs no marks: plain text, right after the prompt."""
        answer = whole.messages[-1]
        is_plain = answer.keys() == {"role", "content"} and self.template.tags.closing not in answer["content"]
        if not is_plain or answer["role"] != "assistant" or prompt.messages[-1]["role"] == "assistant":
            return None
        begin = len(prompt.text)
        if not whole.text.startswith(prompt.text) or whole.text.find(answer["content"].strip(), begin) < 0:
            return None
        stops = list(self.template.turn_end.finditer(whole.text, begin))
        return Span(len(prompt.messages), begin, stops[-1].end()) if stops else None

    def _before_answer(self, prompt: Rendering | None, whole: Rendering, begin: int) -> tuple[str, int, Rendering]:
        """The text before the last answer, the answer's start in `whole`, and the rendering that this text is from."""
        if prompt is None:
            return whole.text[:begin], begin, whole
        if whole.text.startswith(prompt.text):
            return prompt.text, len(prompt.text), whole
        # A server never builds a generation prompt right after an answer, so there is none to match.
        if not prompt.ends or self.messages[next(reversed(prompt.ends)).message]["role"] == "assistant":
            return whole.text[:begin], begin, whole
        return prompt.text, begin, prompt

    def _restored_reasoning(self, before_answer: str, whole: Rendering, begin: int, last: int) -> tuple[str, int]:
        """The text to insert before the last answer, and the position in `whole` from which to continue after it.

        That is reasoning which the template strips even from the last answer, or the end of an empty block that the
        generation prompt has opened.
        """
        tags = self.template.tags
        answer = self.messages[last]
        lost = whole.lost(last)
        is_open = before_answer.rstrip().endswith(tags.opening.strip())
        if "reasoning" in lost:
            block = f"{tags.opening}{answer['reasoning'].strip()}\n{tags.closing}{tags.after}"
        elif "inline" in lost:
            block = tags.reasoning_in(answer["content"]).lstrip() + tags.after
        elif is_open and tags.closing not in whole.text[begin:] and not answer.get("reasoning"):
            block = f"{tags.opening}\n{tags.closing}{tags.after}"
        else:
            return "", begin
        if is_open:
            block = block[shared_prefix_length(before_answer[before_answer.rindex(tags.opening.strip()) :], block) :]
        empty_block = re.compile(rf"(\s*({re.escape(tags.opening.strip())})?\s*{re.escape(tags.closing)})?\s*")
        skipped = empty_block.match(whole.text, begin)
        return block, skipped.end() if skipped else begin

    def _earlier_spans(self, history: Rendering, answers: set[int], may_split: bool) -> list[Span]:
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
        """Append the turns after the last answer, unless they make the template print the earlier text differently."""
        if all(message["role"] == "tool" for message in self.messages[piece.spans[-1].message + 1 :]):
            return piece
        text = self.template.render(self.messages, self.tools)
        if text.startswith(piece.text[: piece.spans[-1].end]):
            return piece._replace(text=text)
        self.notes.add("The turns after the last answer are left out, as they would change how it is printed.")
        return piece

    def _note_lost(self, at: int, kinds: list[str]) -> None:
        message = self.messages[at]
        where = "beside a tool call" if message.get("tool_calls") else f"of {message['role']} messages"
        for kind in kinds:
            self.notes.add(f"The chat template leaves out {_PART_NAMES.get(kind, 'a call')} {where}.")
