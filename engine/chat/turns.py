"""Messages as the rows have them -> the form in which one template prints them whole."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

from engine.chat import fallbacks
from engine.chat.fallbacks import REASONING_KEYS, Message
from engine.chat.template import REASONING_TAGS, Template

# A key of an answer that no template sees. With false, the answer is only read.
TRAINED = "Trained"  # the keys of a row's turns are in lower case
_KNOWN_KEYS = {"role", "content", "tool_calls", "tool_call_id", TRAINED}


def needs_of(messages: list[Message], tools: Any) -> frozenset[str]:
    """What a template has to print for this conversation, by the names that the fallbacks have for it.

    Reasoning inside an answer's text goes by its closing tag.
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
                notes.add(f"The key {key[:40]!r} of a turn of the {role} is not used.")
    formed = [
        _answer(message, template, end_tokens, notes) if message["role"] == "assistant" else dict(message)
        for message in messages
    ]
    if any(len(message.get("tool_calls") or ()) > 1 for message in formed) and not template.prints_several_calls:
        notes.add("The chat template has one tool call in a turn, so each call gets a turn, followed by its result.")
        return list(_one_call_a_turn(formed))
    return formed


def _answer(given: Message, template: Template, end_tokens: Sequence[str], notes: set[str]) -> Message:
    answer = {key: value for key, value in given.items() if key not in REASONING_KEYS}
    answer["content"] = _without_end_token(given["content"], end_tokens)
    reasoning = _reasoning_of(given)
    inline = template.tags.reasoning_in(answer["content"])
    if (reasoning or inline) and template.shuts_out_reasoning:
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
    """The template writes it."""
    for token in end_tokens:
        is_html = token.startswith("</") and token.replace("/", "", 1) in content
        if content.rstrip().endswith(token) and not is_html:
            return content.rstrip().removesuffix(token)
    return content


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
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
        results.sort(key=lambda result: order.index(id_) if (id_ := result.get("tool_call_id")) in order else 0)
        for number, call in enumerate(calls):
            rest = message if number == 0 else {"role": "assistant", "content": "", TRAINED: message.get(TRAINED, True)}
            yield rest | {"tool_calls": [call]}
            yield from results[number : number + 1]
