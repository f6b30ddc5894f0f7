"""One chat template, and what probe conversations show of its behaviour. No template is known by name."""

import datetime
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from engine.chat import fallbacks
from engine.chat.control_tokens import ControlTokens, shared_prefix_length
from engine.chat.fallbacks import FALLBACKS, MARKER, Fallback, Message, answer_with_calls, tool_result, turn
from engine.errors import InputError, first_line

# Templates get this fixed date. Today's would give a resumed run, or a server, other tokens than training had.
_DATE = datetime.datetime(2024, 7, 26)
_PRINTS_DATE = re.compile(r"""strftime_now\((['"])(.*?)\1\)""")
_USER = turn("user")


class TemplateRefused(Exception):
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
# In gpt-oss's format, this ends the message with the reasoning and starts that with the answer or the call.
_NEXT_MESSAGE = "<|end|><|start|>assistant"


class AnswerEnding(NamedTuple):
    """The tokens that end one kind of answer."""

    last: str | None  # at the end of a conversation
    earlier: str | None  # when more turns follow


class Template:
    def __init__(
        self, tokens: ControlTokens, source: str, variables: Mapping[str, Any], notes: Sequence[str] = ()
    ) -> None:
        """`variables` are the chat_template_kwargs. `notes` say which fallbacks `source` has been given."""
        self.tokens = tokens
        self.variables = variables
        self.notes = notes
        self._body = _PRINTS_DATE.sub(lambda call: repr(_DATE.strftime(call[2])), source)
        self.source = self._body
        if not source.startswith(fallbacks.defaults(variables)):
            self.source = fallbacks.defaults(variables) + self._body
        self._with_fallbacks: dict[frozenset[str], Template] = {}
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
            raise TemplateRefused(first_line(error)) from None

    def with_fallbacks(self, needs: frozenset[str]) -> "Template":
        """This template with the fallbacks that it lacks for `needs`. It renders other conversations as before."""
        if needs not in self._with_fallbacks:
            template = self._with_fallback_for("text")._with_end_token()
            for need in dict.fromkeys(fallback.need for fallback in FALLBACKS):
                if need in needs:
                    template = template._with_fallback_for(need)
            if needs & {"reasoning", self.tags.closing}:
                template = template._with_thinking_on()
            self._with_fallbacks[needs] = template
        return self._with_fallbacks[needs]

    @cached_property
    def tags(self) -> ReasoningTags:
        return next((tags for tags in REASONING_TAGS if tags.closing in self.source), REASONING_TAGS[0])

    @cached_property
    def disables_reasoning(self) -> bool:
        """Whether the generation prompt has closed the reasoning before the model can write any."""
        return (self.prompt_end("user") or "").rstrip().endswith(self.tags.closing)

    @cached_property
    def invites_reasoning(self) -> bool:
        """Whether the model may reason before it answers."""
        with_reasoning = [_USER, turn("assistant") | fallbacks.reasoning(MARKER)]
        knows_reasoning = self.tags.closing in self.source or self._prints(with_reasoning)
        return knows_reasoning and not self.disables_reasoning

    @cached_property
    def reads_inline_reasoning(self) -> bool:
        """Whether it recognizes reasoning at the start of an answer's text, and adds no empty block before it."""
        answer = turn("assistant", f"{self.tags.opening}a{self.tags.closing}a")
        return (self._text_after_marker([turn("user", MARKER), answer]) or "").count(self.tags.closing) < 2

    @cached_property
    def prints_several_calls(self) -> bool:
        return self._prints([_USER, answer_with_calls(MARKER, MARKER)])

    @cached_property
    def prints_text_beside_call(self) -> bool:
        return self._prints([_USER, answer_with_calls("a", content=MARKER)])

    @cached_property
    def takes_text_and_reasoning_beside_call(self) -> bool:
        return (
            self._text_after_marker([_USER, answer_with_calls(MARKER, content="a") | fallbacks.reasoning("a")])
            is not None
        )

    @cached_property
    def text_ending(self) -> AnswerEnding:
        return self._ending(turn("assistant", MARKER), [_USER, turn("assistant")])

    @cached_property
    def call_ending(self) -> AnswerEnding:
        return self._ending(answer_with_calls(MARKER), [tool_result("a"), turn("assistant")])

    @cached_property
    def turn_end(self) -> re.Pattern[str]:
        """Matches any token that ends an answer."""
        before_system = self._ending(turn("assistant", MARKER), [turn("system"), _USER, turn("assistant")])
        ends = {*self.text_ending, *self.call_ending, before_system.earlier}
        return re.compile("|".join(re.escape(end) for end in ends if end) or "(?!)")

    @cached_property
    def stop_tokens(self) -> list[str]:
        """The tokens at which generation stops. A token that ends only earlier answers may not be one of them."""
        stops = (ending.last or ending.earlier for ending in (self.text_ending, self.call_ending))
        return list(dict.fromkeys(stop for stop in stops if stop))

    @cached_property
    def turn_tokens(self) -> set[str]:
        """The control tokens that stand around plain turns."""
        return set(self.tokens.find(self._try_render([_USER, turn("assistant"), _USER], generation_prompt=True) or ""))

    def final_text(self, answer: str) -> str:
        """What the model has written, without its reasoning, the template's tags around the rest, or outer whitespace.

        The prompt may have opened the reasoning, so only its end is looked for.
        """
        opening, closing = self._around_text
        for before in filter(None, [*(tags.closing for tags in REASONING_TAGS), _NEXT_MESSAGE, opening]):
            answer = answer.rpartition(before)[2]
        return answer.strip().removesuffix(closing).rstrip()

    @cached_property
    def _around_text(self) -> tuple[str, str]:
        """The tags that the model writes before a plain answer's text, and between that and the stop token."""
        prompt = self._try_render([_USER], generation_prompt=True) or ""
        before, _, after = (self._try_render([_USER, turn("assistant", MARKER)]) or "").partition(MARKER)
        opening = before[len(prompt) :].strip() if before.startswith(prompt) else ""
        closing = after.rpartition(self.text_ending.last)[0].strip() if self.text_ending.last else ""
        return opening if self.tokens.find(opening) else "", closing if self.tokens.find(closing) else ""

    def prompt_end(self, role: str) -> str | None:
        """The text between a turn of this role and the first thing that the model writes."""
        if role not in self._prompt_ends:
            before = {"tool": [_USER, answer_with_calls("a")], "assistant": [_USER]}.get(role, [])
            marked = tool_result(MARKER) if role == "tool" else turn(role, MARKER)
            self._prompt_ends[role] = self._text_after_marker([*before, marked], generation_prompt=True)
        return self._prompt_ends[role]

    def ignores(self, role: str, key: str, value: Any) -> bool:
        """Whether the template prints a message of this role the same with and without this key."""
        if (role, key) not in self._ignored_keys:
            turns = [turn("system"), _USER, turn("assistant")] if role == "system" else [_USER, turn("assistant")]
            if role == "tool":
                turns = [_USER, answer_with_calls("a"), tool_result("a")]
            changed = [each | {key: value} if each["role"] == role else each for each in turns]
            self._ignored_keys[role, key] = self._try_render(changed) == self._try_render(turns)
        return self._ignored_keys[role, key]

    def _with_fallback_for(self, need: str) -> "Template":
        for fallback in FALLBACKS:
            if fallback.need == need and self._needs_fallback(fallback):
                inner = self
                for other in fallback.relies_on:
                    inner = inner._with_fallback_for(other)
                # It may have lacked only what this one relies on.
                if not inner._needs_fallback(fallback):
                    return inner
                changed = inner._prefixed(fallback.jinja, fallback.note)
                if changed._prints(fallback.probe, fallback.tools):
                    return changed
        return self

    def _needs_fallback(self, fallback: Fallback) -> bool:
        if fallback.need == "reasoning" and self.tags.closing in self.source:
            # The template handles reasoning itself. What it strips from the last answer, splitting.py puts back.
            return False
        if fallback.need == "tool":
            # Some print a role that they do not know as if it were the user.
            as_user = [
                message | {"role": "user"} if message["role"] == "tool" else message for message in fallback.probe
            ]
            if self._try_render(as_user) == self._try_render(fallback.probe):
                return True
        return not self._prints(fallback.probe, fallback.tools)

    def _with_end_token(self) -> "Template":
        """Make sure that answers end with a token. A model that is trained without one never stops."""
        closing = self._text_after_marker([_USER, turn("assistant", MARKER)])
        if closing is None or self.text_ending.last:
            return self
        if tag := re.match(r"\s*(<[^<>\s]+>)", closing):
            raise InputError(
                f"chat_template: it ends answers with {tag[1]}, which is not a token of this tokenizer, so the model "
                "could not stop. List the template's tags in add_tokens, or use chat_template: alpaca."
            )
        if self.text_ending.earlier or not self.tokens.tokenizer.eos_token:
            return self
        return self._prefixed(
            fallbacks.EOS_AFTER_ANSWERS, "The chat template ends answers with no token, so they get the EOS."
        )

    def _with_thinking_on(self) -> "Template":
        if not self.disables_reasoning or self.variables.keys() & {"enable_thinking", "thinking"}:
            return self
        note = "The rows have reasoning, so the chat template gets enable_thinking: true for them, and is saved so."
        changed = self._prefixed(fallbacks.THINKING_ON, note)
        return self if changed.disables_reasoning else changed

    def _prefixed(self, jinja: str, note: str) -> "Template":
        return Template(self.tokens, jinja + self._body, self.variables, [*self.notes, note] if note else self.notes)

    def _ending(self, answer: Message, following: list[Message]) -> AnswerEnding:
        """Find an answer's end tokens by comparing what follows it at the conversation's end and before more turns."""
        at_end = self._text_after_marker([_USER, answer]) or ""
        within = self._text_after_marker([_USER, answer, *following]) or at_end
        # Some templates add the generation prompt without being asked.
        if self._try_render([_USER, answer]) == self._try_render([_USER, answer], generation_prompt=True):
            at_end = self._without_header(at_end)
        shared = shared_prefix_length(at_end, within)
        last = self.tokens.find(at_end[shared:])[:1]
        earlier = self.tokens.find(within[shared:])[:1]
        in_both = self.tokens.find(at_end[:shared])
        # Some templates close no turn: the model stops by opening the next one.
        is_open = not self.text_ending.last if answer.get("tool_calls") else not (in_both or last)
        if is_open:
            is_adjacent = earlier and within[shared:].lstrip().startswith(earlier[0])
            return AnswerEnding(None, earlier[0] if is_adjacent else None)
        if in_both and not (last and answer.get("tool_calls") and in_both[-1] not in self.text_ending):
            return AnswerEnding(in_both[-1], in_both[-1])
        return AnswerEnding(next(iter(last), None), next(iter(earlier), None))

    def _without_header(self, text: str) -> str:
        """Remove an unasked generation prompt: what follows the end token when a user's turn comes before an answer."""
        header = self.prompt_end("user") or ""
        if control_tokens := self.tokens.find(header):
            return text.removesuffix(header.partition(control_tokens[0])[2])
        return text

    def _prints(self, messages: list[Message], tools: Any = None) -> bool:
        return (self._try_render(messages, tools) or "").count(MARKER) >= _count_markers(messages, tools)

    def _text_after_marker(self, messages: list[Message], generation_prompt: bool = False) -> str | None:
        _, marker, after = (self._try_render(messages, None, generation_prompt) or "").partition(MARKER)
        return after if marker else None

    def _try_render(self, messages: list[Message], tools: Any = None, generation_prompt: bool = False) -> str | None:
        try:
            return self.render(messages, tools, generation_prompt)
        except TemplateRefused:
            return None


def _count_markers(messages: list[Message], tools: Any) -> int:
    """How many markers a template should print. Reasoning is repeated under several keys, but counts once."""
    once = [{**message, **dict.fromkeys(fallbacks.REASONING_KEYS[1:])} for message in messages]
    return str([once, tools]).count(MARKER)
