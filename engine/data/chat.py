"""Conversations -> token ids and labels, through the model's own chat template.

Templates trim, wrap and rewrite turns, and treat the last one differently, so rendering prefixes or searching for
the answer's text both go wrong. Instead the conversation is rendered twice: as it is, and with a marker after each
answer. The markers say where answers end.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple

from engine.data.example import IGNORED
from engine.data.messages import Message
from engine.data.template import Template
from engine.errors import InputError

_MARKER = "\U0010fffd\ufdd0"  # a private-use character and a noncharacter
_BARE_ANSWER = {"role": "assistant", "content": _MARKER}
_REASONING = ("reasoning_content", "reasoning", "thinking")

Labelled = tuple[list[int], list[int]]  # ids and labels


class Span(NamedTuple):
    begin: int
    end: int
    is_closed: bool = False  # whether it has its end-of-turn token already


class ChatEncoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.template = tokenizer, Template(tokenizer)
        self.control_tokens = {id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        self.bos, self.eos = tokenizer.bos_token_id, tokenizer.eos_token_id

    def encode(self, messages: list[Message], tools: Any = None, place: str = "", start: int = 0) -> Labelled:
        """The ids are apply_chat_template's. Labelled: each answer from message `start` on, with its end token."""
        skipped = sum(message["role"] == "assistant" for message in messages[:start])
        messages, tools = self.template.fit(messages, tools)
        answers = [at for at, message in enumerate(messages) if message["role"] == "assistant"][skipped:]
        conversation = _Conversation(self.template, messages, tools, place)
        encoded = self._tokenize(conversation.text, place, add_special_tokens=False)
        if not encoded.encodings:
            raise InputError("model: its tokenizer cannot map tokens to text. Add a tokenizer.json to its folder.")
        ids, reach = encoded["input_ids"], encoded.encodings[0].token_to_chars
        labels, tokens = [IGNORED] * len(ids), range(len(ids))
        for span in conversation.spans([at for at in answers if _is_learned(messages[at])]):
            first = bisect_right(tokens, span.begin, key=lambda token: reach(token)[1])
            last = bisect_left(tokens, span.end, key=lambda token: reach(token)[0])
            for index in () if span.is_closed else tokens[last:]:
                if ids[index] in self.control_tokens:
                    last = index + 1
                    break
                if conversation.text[slice(*reach(index))].strip():
                    break
            labels[first:last] = ids[first:last]
        return ids, labels

    def encode_text(self, text: str, place: str, end: bool = True) -> list[int]:
        """No template: one BOS if the tokenizer adds any, and with `end` one end token."""
        ids = self._tokenize(text, place, add_special_tokens=True)["input_ids"]
        if ids[:2] == [self.bos] * 2:
            ids = ids[1:]
        if not end:
            return ids[:-1] if ids[-1:] == [self.eos] else ids
        return ids if self.eos in (None, *ids[-1:]) else [*ids, self.eos]

    def _tokenize(self, text: str, place: str, add_special_tokens: bool) -> Any:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            shown = ascii(text[max(error.start - 20, 0) : error.end])
            raise InputError(f"{place}: it has half a Unicode character, at the end of {shown}. Remove it.") from None
        return self.tokenizer(text, add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False)


class _Conversation:
    def __init__(self, template: Template, messages: list[Message], tools: Any, place: str) -> None:
        self.template, self.messages, self.tools, self.place = template, messages, tools, place
        self.text = self._render({})

    def spans(self, answers: list[int]) -> list[Span]:
        spoken = [at for at in answers if not self.messages[at].get("tool_calls")]
        pieces = self._marked(spoken) if spoken else [""]
        if len(pieces) != len(spoken) + 1:
            raise self._lost()
        spans, end = [self._call_span(at) for at in answers if self.messages[at].get("tool_calls")], 0
        for at, piece in zip(spoken, pieces, strict=False):
            end, body = end + len(piece), self.messages[at]["content"].rstrip()
            shown = body if piece.endswith(body) else body.lstrip()
            if piece.endswith(shown) and not any(map(self.messages[at].get, _REASONING)):
                spans.append(Span(end - len(shown), end))
            else:
                # The template adds, cuts or rewrites the reasoning. The answer starts where a bare one would.
                spans.append(Span(shared_start([self.text[:end], self._render({at: _BARE_ANSWER})]), end))
        return spans

    def _call_span(self, at: int) -> Span:
        """As the last turn, beside a bare answer, the call shows its extent. A marker in its name shows its place."""
        anchor = len(self._marked([at])[0])
        opening, _, closing = self._render({at: _BARE_ANSWER}, at + 1).partition(_MARKER)
        before, _, after = self._render({at: _with_marker(self.messages[at])}, at + 1).partition(_MARKER)
        before, is_closed = before[shared_start([opening, before]) :], not after.endswith(closing)
        after = after.rstrip() if is_closed else after.removesuffix(closing)
        lead = self.text[anchor - shared_start([before[::-1], self.text[:anchor][::-1]]) : anchor]
        trail = shared_start([after.replace(_MARKER, ""), self.text[anchor:]])
        return Span(anchor - len(lead if lead == before else lead.lstrip()), anchor + trail, is_closed)

    def _marked(self, answers: list[int]) -> list[str]:
        pieces = self._render({at: _with_marker(self.messages[at]) for at in answers}).split(_MARKER)
        if len(pieces) == 1 or "".join(pieces) != self.text:
            raise self._lost()
        return pieces

    def _render(self, changed: dict[int, Message], count: int | None = None) -> str:
        messages = [changed.get(at, message) for at, message in enumerate(self.messages[:count])]
        return self.template.render(messages, self.tools, self.place)

    def _lost(self) -> InputError:
        return InputError(
            f"{self.place}: the chat template drops or rewrites an answer, so its tokens cannot be found. "
            "Set chat_template to one that prints each answer, or give input_ids and labels."
        )


def shared_start(sequences: Sequence[Sequence[Any]]) -> int:
    columns = enumerate(zip(*sequences, strict=False))
    return next((at for at, (first, *rest) in columns if rest != [first] * len(rest)), min(map(len, sequences)))


def _is_learned(answer: Message) -> bool:
    """OpenAI's files leave an answer out with its weight, and Axolotl's with a flag."""
    return answer.get("weight") not in (0, "0.0") and False not in (answer.get("train"), answer.get("training"))


def _with_marker(message: Message) -> Message:
    if calls := message.get("tool_calls"):
        function = calls[0]["function"] | {"name": calls[0]["function"]["name"] + _MARKER}
        return message | {"tool_calls": [calls[0] | {"function": function}, *calls[1:]]}
    # It goes before trailing spaces, which a template may trim.
    body = message["content"].rstrip()
    return message | {"content": body + _MARKER + message["content"][len(body) :]}
