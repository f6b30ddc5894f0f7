"""Tokenizes conversations and plain texts, and labels the tokens that are trained on.

Those are exactly the tokens that the model must write after a generation prompt, up to and including its stop token.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

from engine.chat import choice
from engine.chat.control_tokens import IGNORED, REASONING_OR_TOOL_TAG, ControlTokens
from engine.chat.fallbacks import Message
from engine.chat.splitting import AnswerNotFound, ConversationSplitter, Piece
from engine.chat.template import Template, TemplateRefused
from engine.chat.turns import TRAINED, in_template_form, needs_of
from engine.errors import InputError

# A conversation of more turns than this is checked against max_length before all of it is rendered.
_TURNS_RENDERED_AT_ONCE = 64

Tokens = tuple[list[int], list[int]]  # ids and labels


class Conversation(NamedTuple):
    messages: list[Message]  # an answer whose TRAINED key is false is context, and is not trained on
    tools: Any = None
    variables: Mapping[str, Any] = {}  # the row's own chat_template_kwargs


class EncodedConversation(NamedTuple):
    pieces: list[Tokens]  # one, unless the conversation was split (see splitting.py)
    needs: frozenset[str]  # what the template had to print, for `ChatEncoder.save_template`
    notes: set[str]  # what had to be changed or left out, for the user
    is_cut: bool  # whether turns beyond max_length were left out


class ChatEncoder:
    def __init__(self, tokenizer: Any, variables: Mapping[str, Any] | None = None) -> None:
        """`variables` are the config's chat_template_kwargs."""
        self.tokenizer = tokenizer
        self.variables = dict(variables or {})
        self.tokens = ControlTokens(tokenizer)
        self._bos = tokenizer.bos_token_id
        self._eos = tokenizer.eos_token_id
        self._adds_eos = tokenizer("a")["input_ids"][-1] == self._eos
        self._templates: dict[str, Template] = {}

    def encode(
        self, conversation: Conversation, place: str, max_length: int, may_split: bool = True
    ) -> EncodedConversation:
        notes: set[str] = set()
        needs = needs_of(conversation.messages, conversation.tools)
        with _errors_at(place):
            template = self._template(bool(conversation.tools), conversation.variables).with_fallbacks(needs)
            messages = in_template_form(conversation.messages, template, self._end_tokens, notes)
            trained = [message.pop(TRAINED, True) and message["role"] == "assistant" for message in messages]
            messages, tools = self._escaped([messages, conversation.tools], notes)
            count = self._turns_within(max_length, template, messages, tools, place)
            answers = [at for at in range(count) if trained[at]]
            pieces = ConversationSplitter(template, messages[:count], tools, notes).pieces(answers, may_split)
        tokens = [self._with_labels(piece, place) for piece in pieces]
        return EncodedConversation(tokens, needs, notes.union(template.notes), count < len(messages))

    def encode_prompt(
        self, messages: list[Message], place: str, tools: Any = None, variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The generation prompt for these messages, with the same ids as it would have in training."""
        source = self.tokenizer.get_chat_template(None, [] if tools else None)
        system_prompt = choice.default_system(source)
        if system_prompt and messages[0]["role"] not in ("system", "developer"):
            # The template would add it too, but control tokens that it mentions would not stay text.
            messages = [{"role": "system", "content": system_prompt}, *messages]
        source = choice.without_default_system(source)
        with _errors_at(place):
            if source == choice.for_conversations(self.tokenizer, bool(tools)):
                template = self._template(bool(tools), variables).with_fallbacks(needs_of(messages, tools))
                messages = [message | {"content": message.get("content") or ""} for message in messages]
                messages = in_template_form(messages, template, self._end_tokens, set())
                messages, tools = self._escaped([messages, tools], set())
            else:
                template = Template(self.tokens, source, self.variables)
            messages = [{key: value for key, value in each.items() if key != TRAINED} for each in messages]
            text = template.render(messages, tools, generation_prompt=True)
        return self.tokens.encode(_valid_unicode(text, place)).ids

    def encode_text(self, text: str, place: str, end: bool = True) -> list[int]:
        """Tokenize without a template. The result has one BOS if the tokenizer adds any, and with `end` one EOS."""
        ids = self.tokenizer(_valid_unicode(text, place), return_attention_mask=False, verbose=False)["input_ids"]
        if ids[:2] == [self._bos, self._bos]:
            ids = ids[1:]
        if self._adds_eos:
            ids = ids[:-1]
        has_end = text.rstrip().endswith(self._end_tokens)
        if end and not has_end and self._eos is not None:
            return [*ids, self._eos]
        return ids

    def has_been_through_template(self, text: str) -> bool:
        """Whether the text has the template's turn tokens, as it does if the user has applied the template."""
        found = self.tokens.find(text)
        return bool(found) and not self._turn_tokens.isdisjoint(set(found) - {self.tokenizer.bos_token})

    def stop_ids(self) -> list[int]:
        return [self.tokens.ids[token] for token in self._stop_tokens]

    def final_text(self, answer: str) -> str:
        return self._template().final_text(answer)

    def invites_reasoning(self) -> bool:
        return self._template().invites_reasoning

    def save_template(self, needs: Collection[str]) -> None:
        """Set the tokenizer's template to one that gives the tokens of conversations with these needs."""
        choice.rewrite_template(
            self.tokenizer, lambda tools: self._template(tools).with_fallbacks(frozenset(needs)).source
        )

    def save_completion_template(self) -> None:
        """Set the tokenizer's template to one that gives the tokens of prompt and completion rows."""
        choice.rewrite_template(
            self.tokenizer, lambda tools: choice.as_completion(self.tokenizer, self._template(tools).source)
        )

    def _template(self, has_tools: bool = False, variables: Mapping[str, Any] | None = None) -> Template:
        key = f"{has_tools} {variables or ''}"
        if key not in self._templates:
            source = choice.for_conversations(self.tokenizer, has_tools) or choice.ALPACA
            self._templates[key] = Template(self.tokens, source, self.variables | dict(variables or {}))
        return self._templates[key]

    @cached_property
    def _stop_tokens(self) -> list[str]:
        return self._template().stop_tokens

    @cached_property
    def _turn_tokens(self) -> set[str]:
        return self._template().turn_tokens

    @cached_property
    def _end_tokens(self) -> tuple[str, ...]:
        return tuple(token for token in (self.tokenizer.eos_token, *self._stop_tokens) if token)

    @cached_property
    def _kept_as_text(self) -> set[str]:
        """The control tokens that are tokenized as plain text when a message mentions them.

        A token from add_tokens is not special, so it stays a token unless the template puts it around turns.
        """
        return {token for token in self.tokens.special | self._turn_tokens if not REASONING_OR_TOOL_TAG.search(token)}

    def _escaped(self, value: Any, notes: set[str]) -> Any:
        def note(token: str) -> None:
            notes.add("A message mentions a control token, which stays text. To mean the token, list it in add_tokens.")

        return self.tokens.escape(value, self._kept_as_text, note)

    def _turns_within(
        self, max_length: int, template: Template, messages: list[Message], tools: Any, place: str
    ) -> int:
        """How many messages to render. Templates take quadratic time, and what is beyond max_length is cut anyway."""
        next_check = _TURNS_RENDERED_AT_ONCE
        for at in range(next_check, len(messages) - 1):
            if at >= next_check and messages[at]["role"] == "assistant":
                text = _valid_unicode(template.render(messages[:at], tools, generation_prompt=True), place)
                if len(text) > max_length and len(self.tokens.encode(text)) > max_length:
                    return at + 1
                next_check = 2 * at
        return len(messages)

    def _with_labels(self, piece: Piece, place: str) -> Tokens:
        encoding = self.tokens.encode(_valid_unicode(piece.text, place))
        ids = encoding.ids
        labels = [IGNORED] * len(ids)
        character_range: Any = encoding.token_to_chars
        for span in piece.spans:
            # A token that straddles the prompt's end belongs to the answer, unless it is a control token of the prompt
            # that has only absorbed the answer's leading spaces.
            first = bisect_right(range(len(ids)), span.begin, key=lambda token: character_range(token)[1])
            if first < len(ids) and piece.text[character_range(first)[0] : span.begin].strip() in self.tokens.ids:
                first += 1
            last = bisect_left(range(len(ids)), span.end, key=lambda token: character_range(token)[0])
            labels[first:last] = ids[first:last]
        return ids, labels


@contextmanager
def _errors_at(place: str) -> Iterator[None]:
    try:
        yield
    except TemplateRefused as error:
        raise InputError(
            f"{place}: the chat template refuses this row ({error}). Fix the row, or set chat_template."
        ) from None
    except AnswerNotFound:
        raise InputError(
            f"{place}: the chat template drops or rewrites an answer, so its tokens cannot be found. "
            "Set chat_template to one that prints each answer, or give input_ids and labels."
        ) from None


def _valid_unicode(text: str, place: str) -> str:
    """Return the text, or refuse it if it has a lone surrogate, on which the tokenizer would fail obscurely."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        shown = ascii(text[max(error.start - 20, 0) : error.end])
        raise InputError(f"{place}: it has half a Unicode character, at the end of {shown}. Remove it.") from None
    return text
