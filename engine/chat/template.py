"""One chat template, and what small probe conversations show of it. No family is known by name."""

import datetime
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from engine.chat import fallbacks
from engine.chat.fallbacks import FALLBACKS, SIGN, Fallback, Message, calling, tool_result, turn
from engine.chat.tokens import ControlTokens, shared_text
from engine.errors import InputError, first_line

# A template that prints today's date would give other tokens tomorrow, to a resumed run and to a server.
_DATE = datetime.datetime(2024, 7, 26)
_PRINTS_DATE = re.compile(r"""strftime_now\((['"])(.*?)\1\)""")
_USER = turn("user")


class Refused(Exception):
    """The template raised an error for a conversation."""


class ReasoningTags(NamedTuple):
    opening: str
    closing: str
    after: str  # what stands between the closing tag and the answer

    def reasoning_in(self, text: str) -> str:
        """The reasoning that opens an answer's text, with its tags. An empty block counts as none."""
        before, closing, _ = text.rpartition(self.closing)
        return before + closing if before.replace(self.opening.strip(), "", 1).strip() else ""


REASONING_TAGS = (
    ReasoningTags("<think>\n", "</think>", "\n\n"),
    ReasoningTags("<|channel>thought\n", "<channel|>", ""),
    ReasoningTags("[THINK]", "[/THINK]", ""),
)


class Ending(NamedTuple):
    """The tokens that end one kind of answer."""

    last: str | None  # at the end of a conversation
    earlier: str | None  # when more turns follow


class Template:
    def __init__(
        self, tokens: ControlTokens, source: str, variables: Mapping[str, Any], notes: Sequence[str] = ()
    ) -> None:
        """`variables` is chat_template_kwargs. `notes` say which fallbacks `source` has been given."""
        self.tokens = tokens
        self.variables = variables
        self.notes = notes
        self._body = _PRINTS_DATE.sub(lambda call: repr(_DATE.strftime(call[2])), source)
        self.source = self._body
        if not source.startswith(fallbacks.defaults(variables)):
            self.source = fallbacks.defaults(variables) + self._body
        self._fitted: dict[frozenset[str], Template] = {}
        self._prompt_ends: dict[str, str | None] = {}
        self._ignored_keys: dict[tuple[str, str], bool] = {}

    def render(self, messages: list[Message], tools: Any = None, generation_prompt: bool = False) -> str:
        try:
            return self.tokens.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self.source,
                add_generation_prompt=generation_prompt,
                tokenize=False,
            )
        except Exception as error:  # a template is a program, which may raise anything
            raise Refused(first_line(error)) from None

    def fitted(self, needs: frozenset[str]) -> "Template":
        """With the fallbacks for conversations that have these roles and parts. It is the same for any others."""
        if needs not in self._fitted:
            template = self._fitted_to("text")._with_end_token()
            for need in dict.fromkeys(fallback.need for fallback in FALLBACKS):
                if need in needs:
                    template = template._fitted_to(need)
            if needs & {"reasoning", self.tags.closing}:
                template = template._with_thinking_on()
            self._fitted[needs] = template
        return self._fitted[needs]

    @cached_property
    def tags(self) -> ReasoningTags:
        return next((tags for tags in REASONING_TAGS if tags.closing in self.source), REASONING_TAGS[0])

    @cached_property
    def shuts_out_reasoning(self) -> bool:
        """Whether the generation prompt has closed the reasoning before the model can write any."""
        return (self.prompt_end("user") or "").rstrip().endswith(self.tags.closing)

    @cached_property
    def reads_inline_reasoning(self) -> bool:
        """If not, it puts an empty block of its own before reasoning that opens an answer's text."""
        answer = turn("assistant", f"{self.tags.opening}a{self.tags.closing}a")
        return (self._after_sign([turn("user", SIGN), answer]) or "").count(self.tags.closing) < 2

    @cached_property
    def prints_several_calls(self) -> bool:
        return self._prints([_USER, calling(SIGN, SIGN)])

    @cached_property
    def prints_text_beside_call(self) -> bool:
        return self._prints([_USER, calling("a", content=SIGN)])

    @cached_property
    def takes_text_and_reasoning_beside_call(self) -> bool:
        return self._after_sign([_USER, calling(SIGN, content="a") | fallbacks.reasoning("a")]) is not None

    @cached_property
    def text_ending(self) -> Ending:
        return self._ending(turn("assistant", SIGN), [_USER, turn("assistant")])

    @cached_property
    def call_ending(self) -> Ending:
        return self._ending(calling(SIGN), [tool_result("a"), turn("assistant")])

    @cached_property
    def turn_end(self) -> re.Pattern[str]:
        """Matches any token that ends an answer."""
        before_system = self._ending(turn("assistant", SIGN), [turn("system"), _USER, turn("assistant")])
        ends = {*self.text_ending, *self.call_ending, before_system.earlier}
        return re.compile("|".join(re.escape(end) for end in ends if end) or "(?!)")

    @cached_property
    def stop_tokens(self) -> list[str]:
        """Those that generation must stop at. gpt-oss ends earlier answers with one that it must not."""
        stops = (ending.last or ending.earlier for ending in (self.text_ending, self.call_ending))
        return list(dict.fromkeys(stop for stop in stops if stop))

    @cached_property
    def turn_tokens(self) -> set[str]:
        """The control tokens that stand around plain turns."""
        return set(self.tokens.find(self._try([_USER, turn("assistant"), _USER], generation_prompt=True) or ""))

    def prompt_end(self, role: str) -> str | None:
        """The text between a turn of this role and the first thing that the model writes."""
        if role not in self._prompt_ends:
            before = {"tool": [_USER, calling("a")], "assistant": [_USER]}.get(role, [])
            signed = tool_result(SIGN) if role == "tool" else turn(role, SIGN)
            self._prompt_ends[role] = self._after_sign([*before, signed], generation_prompt=True)
        return self._prompt_ends[role]

    def ignores(self, role: str, key: str, value: Any) -> bool:
        """Whether a key of a turn changes nothing."""
        if (role, key) not in self._ignored_keys:
            turns = [turn("system"), _USER, turn("assistant")] if role == "system" else [_USER, turn("assistant")]
            if role == "tool":
                turns = [_USER, calling("a"), tool_result("a")]
            changed = [each | {key: value} if each["role"] == role else each for each in turns]
            self._ignored_keys[role, key] = self._try(changed) == self._try(turns)
        return self._ignored_keys[role, key]

    def _fitted_to(self, need: str) -> "Template":
        for fallback in FALLBACKS:
            if fallback.need == need and self._lacks(fallback):
                inner = self
                for other in fallback.relies_on:
                    inner = inner._fitted_to(other)
                # It may have lacked only what this one relies on.
                if not inner._lacks(fallback):
                    return inner
                changed = inner._after(fallback.jinja, fallback.note)
                if changed._prints(fallback.probe, fallback.tools):
                    return changed
        return self

    def _lacks(self, fallback: Fallback) -> bool:
        if fallback.need == "reasoning" and self.tags.closing in self.source:
            return False  # it has its own way, and what that strips is put back for the last answer
        if fallback.need == "tool":
            # Some print a role that they do not know as if it were the user.
            as_user = [
                message | {"role": "user"} if message["role"] == "tool" else message for message in fallback.probe
            ]
            if self._try(as_user) == self._try(fallback.probe):
                return True
        return not self._prints(fallback.probe, fallback.tools)

    def _with_end_token(self) -> "Template":
        """A model that is never shown a token at the end of its answers never stops."""
        closing = self._after_sign([_USER, turn("assistant", SIGN)])
        if closing is None or self.text_ending.last:
            return self
        if tag := re.match(r"\s*(<[^<>\s]+>)", closing):
            raise InputError(
                f"chat_template: it ends answers with {tag[1]}, which is no token of this tokenizer, so the model "
                "could not stop. List the template's tags in add_tokens, or use chat_template: alpaca."
            )
        if self.text_ending.earlier or not self.tokens.tokenizer.eos_token:
            return self
        return self._after(fallbacks.END_TOKEN, "The chat template ends answers with no token, so they get the EOS.")

    def _with_thinking_on(self) -> "Template":
        if not self.shuts_out_reasoning or self.variables.keys() & {"enable_thinking", "thinking"}:
            return self
        note = "The rows have reasoning, so the chat template gets enable_thinking: true for them, and is saved so."
        changed = self._after(fallbacks.THINKING_ON, note)
        return self if changed.shuts_out_reasoning else changed

    def _after(self, jinja: str, note: str) -> "Template":
        return Template(self.tokens, jinja + self._body, self.variables, [*self.notes, note] if note else self.notes)

    def _ending(self, answer: Message, following: list[Message]) -> Ending:
        at_end = self._after_sign([_USER, answer]) or ""
        within = self._after_sign([_USER, answer, *following]) or at_end
        # Some templates add the generation prompt without being asked.
        if self._try([_USER, answer]) == self._try([_USER, answer], generation_prompt=True):
            at_end = self._without_header(at_end)
        shared = shared_text(at_end, within)
        last = self.tokens.find(at_end[shared:])[:1]
        earlier = self.tokens.find(within[shared:])[:1]
        in_both = self.tokens.find(at_end[:shared])
        # GLM closes no turn: the model stops by opening the next one.
        is_open = not self.text_ending.last if answer.get("tool_calls") else not (in_both or last)
        if is_open:
            is_adjacent = earlier and within[shared:].lstrip().startswith(earlier[0])
            return Ending(None, earlier[0] if is_adjacent else None)
        if in_both and not (last and answer.get("tool_calls") and in_both[-1] not in self.text_ending):
            return Ending(in_both[-1], in_both[-1])
        return Ending(next(iter(last), None), next(iter(earlier), None))

    def _without_header(self, text: str) -> str:
        """Cuts off the opening of a further answer, which follows the end token that the user's turn has too."""
        header = self.prompt_end("user") or ""
        for token in self.tokens.find(header)[:1]:
            return text.removesuffix(header.partition(token)[2])
        return text

    def _prints(self, messages: list[Message], tools: Any = None) -> bool:
        return (self._try(messages, tools) or "").count(SIGN) >= _signs_in(messages, tools)

    def _after_sign(self, messages: list[Message], generation_prompt: bool = False) -> str | None:
        _, sign, after = (self._try(messages, None, generation_prompt) or "").partition(SIGN)
        return after if sign else None

    def _try(self, messages: list[Message], tools: Any = None, generation_prompt: bool = False) -> str | None:
        try:
            return self.render(messages, tools, generation_prompt)
        except Refused:
            return None


def _signs_in(messages: list[Message], tools: Any) -> int:
    """The same reasoning stands under several keys."""
    once = [{**message, **dict.fromkeys(fallbacks.REASONING_KEYS[1:])} for message in messages]
    return str([once, tools]).count(SIGN)
