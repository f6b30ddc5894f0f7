"""Rewrites a row's messages into the form in which a chat template prints them without loss."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

from engine.chat import fallbacks
from engine.chat.fallbacks import REASONING_KEYS, Message
from engine.chat.template import REASONING_TAGS, Template

# An answer with this key set to false is not trained on. No template sees the key. It is capitalized so that it cannot
# collide with a row's own keys, which are made lower case.
TRAINED = "Trained"
_KNOWN_KEYS = {"role", "content", "tool_calls", "tool_call_id", TRAINED}


def needs_of(messages: list[Message], tools: Any) -> frozenset[str]:
    """What a template has to print for this conversation, named as in `Fallback.need`.

    Reasoning inside an answer's text is named by its closing tag.
    """
    needs = {message["role"] for message in messages} - {"user", "assistant"}
    if tools:
        needs.add("tools")
    for at, message in enumerate(messages):
        if message["role"] in ("system", "developer") and at > 0:
            needs.add("later system")
        if message.get("tool_calls"):
            needs.add("calls")
        if message["role"] == "assistant":
            needs.update(tags.closing for tags in REASONING_TAGS if tags.reasoning_in(message["content"]))
            if _reasoning_of(message):
                needs.add("reasoning")
    return frozenset(needs)


def in_template_form(
    messages: list[Message], template: Template, end_tokens: Sequence[str], notes: set[str]
) -> list[Message]:
    """Returns new messages. What cannot be kept is added to `notes`."""
    for message in messages:
        role = message["role"]
        known = {"assistant": REASONING_KEYS, "tool": ["name"]}.get(role, ())
        for key in message.keys() - _KNOWN_KEYS:
            if key not in known and template.ignores(role, key, message[key]):
                notes.add(f"The key {key[:40]!r} in {role} messages is not used by the chat template.")
    rewritten = [
        _answer(message, template, end_tokens, notes) if message["role"] == "assistant" else dict(message)
        for message in messages
    ]
    if any(len(message.get("tool_calls") or ()) > 1 for message in rewritten) and not template.prints_several_calls:
        notes.add("The chat template has one tool call in a turn, so each call gets a turn, followed by its result.")
        return list(_one_call_per_turn(rewritten))
    return rewritten


def _answer(original: Message, template: Template, end_tokens: Sequence[str], notes: set[str]) -> Message:
    """The answer with its reasoning where this template looks for it, and without an end token of its own."""
    answer = {key: value for key, value in original.items() if key not in REASONING_KEYS}
    answer["content"] = _without_end_token(original["content"], end_tokens)
    reasoning = _reasoning_of(original)
    inline = template.tags.reasoning_in(answer["content"])
    if (reasoning or inline) and template.disables_reasoning:
        notes.add("The reasoning is left out, as chat_template_kwargs or the chat template turns thinking off.")
        return answer | {"content": answer["content"].removeprefix(inline).lstrip("\n")}
    if inline and not reasoning and not template.reads_inline_reasoning:
        answer["content"] = answer["content"].removeprefix(inline).lstrip("\n")
        reasoning = inline.replace(template.tags.opening.strip(), "", 1).removesuffix(template.tags.closing).strip()
    if not reasoning:
        return answer
    if answer.get("tool_calls") and answer["content"] and not template.takes_text_and_reasoning_beside_call:
        return answer | {"content": ""} | fallbacks.reasoning(f"{reasoning}\n\n{answer['content']}")
    return answer | fallbacks.reasoning(reasoning)


def _reasoning_of(answer: Message) -> str:
    texts = (answer[key] for key in REASONING_KEYS if key in answer)
    return "\n\n".join(dict.fromkeys(text for text in texts if text.strip()))


def _without_end_token(content: str, end_tokens: Sequence[str]) -> str:
    """The template writes the end token, so one in the data would be doubled. A closing HTML tag like </s> stays."""
    for token in end_tokens:
        is_html = token.startswith("</") and token.replace("/", "", 1) in content
        if content.rstrip().endswith(token) and not is_html:
            return content.rstrip().removesuffix(token)
    return content


def _one_call_per_turn(messages: list[Message]) -> Iterator[Message]:
    at = 0
    while at < len(messages):
        message = messages[at]
        at += 1
        calls = message.get("tool_calls") or []
        if len(calls) < 2:
            yield message
            continue
        results = list(takewhile(lambda later: later["role"] == "tool", messages[at : at + len(calls)]))
        at += len(results)
        order = [call["id"] for call in calls]
        results.sort(
            key=lambda result: order.index(result["tool_call_id"]) if result.get("tool_call_id") in order else 0
        )
        for number, call in enumerate(calls):
            rest = message if number == 0 else {"role": "assistant", "content": "", TRAINED: message.get(TRAINED, True)}
            yield rest | {"tool_calls": [call]}
            yield from results[number : number + 1]
