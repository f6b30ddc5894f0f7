"""The ways in which rows write a conversation -> messages as OpenAI's API and chat templates have them."""

import datetime
import decimal
import json
from collections.abc import Mapping
from typing import Any

from engine.chat.fallbacks import REASONING_KEYS, Message
from engine.chat.turns import TRAINED
from engine.data.reading.columns import SELECTS_TOKENS
from engine.data.reading.json_rows import decode
from engine.data.reading.record import Written
from engine.errors import InputError, suggest

_ROLES = ("system", "user", "assistant", "tool", "developer", "function_call")
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_OTHER_ROLES = {
    "human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "chatgpt": "assistant",
    "observation": "tool", "function": "tool", "function_response": "tool", "ipython": "tool",
}  # fmt: skip
# OpenAI's files leave an answer out with its weight, and other tools' with these.
_SWITCHES = ("weight", "loss_weight", "loss", "train", "training")


class Messages:
    def __init__(self, renamed: Mapping[str, str]) -> None:
        """`renamed` gives our name for some of the data's own keys and roles."""
        self.keys = {theirs: ours for theirs, ours in renamed.items() if ours in ("role", "content")}
        self.roles = _OTHER_ROLES | {theirs: ours for theirs, ours in renamed.items() if ours in _ROLES}

    def prompt_of(self, row: dict[str, Any], place: str) -> list[Message]:
        """The conversation of a row with `messages` or `instruction`; for the latter, without its answer."""
        if "messages" in row:
            return with_system(row, self.of(row["messages"], place, "messages"), place)
        history = structure_of(row.get("history") or [], place, "history")
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise InputError(f"{place}: history should be a list of [question, answer] pairs. Fix the row.")
        turns = [dict(zip(("user", "assistant"), pair, strict=True)) for pair in history]
        earlier = [
            {"role": role, "content": text_of(turn, role, f"{place}, history")} for turn in turns for role in turn
        ]
        parts = [text_of(row, key, place) for key in ("instruction", "input") if row.get(key) is not None]
        question = {"role": "user", "content": "\n\n".join(part for part in parts if part.strip())}
        return with_system(row, [*earlier, question], place)

    def of(self, value: Any, place: str, key: str) -> list[Message]:
        given = _objects(value, place, key)
        if not given:
            raise InputError(f'{place}: {key} should be a list of {{"role": ..., "content": ...}}. Fix the row.')
        messages = [self._message(each, f"{place}, message {number}") for number, each in enumerate(given, start=1)]
        _link_calls(messages)
        return messages

    def _message(self, given: Message, place: str) -> Message:
        message = {key.strip().lower(): value for key, value in given.items() if value is not None}
        names = self.keys if "role" in message else _SHAREGPT_KEYS | self.keys
        message |= {ours: message.pop(theirs) for theirs, ours in names.items() if theirs in message}
        role = text_of(message, "role", place).strip().lower()
        if (role := self.roles.get(role, role)) not in _ROLES:
            raise InputError(
                f"{place}: unknown role {role[:40]!r}.{suggest(role[:40], _ROLES)} Use system, user, assistant or "
                "tool, or map it with --columns user=YOURS,assistant=YOURS."
            )
        calls = [message.pop(key, None) for key in ("tool_calls", "function_call")]
        if role == "function_call":
            role, calls = "assistant", [message.pop("content", None) or "null"]
        if role == "assistant" and any(calls):
            listed = _objects(next(filter(None, calls)), place, "a tool call") or [{}]
            message = {"content": ""} | message | {"tool_calls": [_call(call, place) for call in listed]}
        message |= {key: text_of(message, key, place) for key in REASONING_KEYS if key in message}
        return _with_switch(message | {"role": role, "content": _content(message, role, place)}, place)


def with_system(row: dict[str, Any], messages: list[Message], place: str) -> list[Message]:
    """The row's `system` column opens the conversation, unless that has the same text already."""
    system = text_of(row, "system", place) if row.get("system") else ""
    if not system.strip():
        return messages
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": system}, *messages]
    if system.strip() in messages[0]["content"]:
        return messages
    return [messages[0] | {"content": f"{system}\n\n{messages[0]['content']}".rstrip()}, *messages[1:]]


def tools_of(row: dict[str, Any], place: str) -> list[dict[str, Any]] | None:
    tools = _objects(row.get("tools") or [], place, "tools")
    if tools is None:
        raise InputError(f"{place}: tools should be a list of functions' JSON schemas. Fix the row.")
    return [_as_data(tool if "function" in tool else {"type": "function", "function": tool}) for tool in tools] or None


def text_of(row: dict[str, Any], key: str, place: str) -> str:
    value = row.get(key)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float | decimal.Decimal | datetime.date):
        return str(value)
    if not isinstance(value, str):
        problem = "is missing" if value is None else f"is a {type(value).__name__}, not text"
        raise InputError(f"{place}: {key} {problem}. Fix or remove the row.")
    return str(value)


def structure_of(value: Any, place: str, key: str) -> Any:
    """A table's cell holds a list or an object as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return decode(value.strip() or "[]", place)
    except json.JSONDecodeError as error:
        raise InputError(f"{place}: {key} should be JSON, but is not ({error.msg}). Fix the row.") from None


def _with_switch(message: Message, place: str) -> Message:
    """Any key that says whether to train on a turn is followed or refused."""
    for key in [key for key in message if SELECTS_TOKENS.match(key)]:
        word = str(message[key]).strip().lower()
        is_on = word in ("true", "1", "1.0")
        if key not in _SWITCHES or not (is_on or word in ("false", "0", "0.0")):
            raise InputError(
                f"{place}: {key} is {str(message[key])[:40]}, which is not supported and could change what is trained "
                "on. A turn is trained on whole, or with weight: 0 not at all."
            )
        # On a turn of the user it stays, and is named as unused.
        if message["role"] == "assistant" or not is_on:
            del message[key]
        if message["role"] == "assistant" and not is_on:
            message[TRAINED] = False
    return message


def _objects(value: Any, place: str, key: str) -> list[dict[str, Any]] | None:
    found = structure_of(value, place, key)
    items = [structure_of(item, place, key) for item in found] if isinstance(found, list) else [found]
    return items if all(isinstance(item, dict) for item in items) else None


def _content(message: Message, role: str, place: str) -> str:
    content = message.get("content")
    is_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    if role == "tool" and isinstance(content, dict | list) and not is_parts:
        return json.dumps(_as_data(content), ensure_ascii=False)
    if not isinstance(content, list):
        return text_of(message, "content", place)
    parts = [part if isinstance(part, dict) else {"text": part} for part in content]
    for part in parts:
        if part.get("type", "text") not in ("text", "input_text", "output_text"):
            raise InputError(f"{place}: it has a part of type {part['type']}, but only text is trained on. Remove it.")
    return "".join(text_of(part, "text", place) for part in parts)


def _call(given: dict[str, Any], place: str) -> dict[str, Any]:
    """Templates take the arguments as an object, where OpenAI's files have JSON text."""
    function = given["function"] if isinstance(given.get("function"), dict) else given
    arguments = structure_of(function.get("arguments", function.get("parameters")) or {}, place, "a call's arguments")
    name = text_of(function, "name", f"{place}, tool call")
    call = {"type": "function", "function": {"name": name, "arguments": _as_data(arguments)}}
    return call if given.get("id") is None else {"id": text_of(given, "id", place), **call}


def _link_calls(messages: list[Message]) -> None:
    """ShareGPT has no ids, and Mistral's template wants nine letters or digits."""
    waiting: list[str] = []
    for number, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            waiting = [call.setdefault("id", f"c{number:05}{at:03}") for at, call in enumerate(calls)]
        elif message["role"] == "tool" and waiting:
            message.setdefault("tool_call_id", waiting.pop(0))


def _as_data(value: Any) -> Any:
    """With its decimals as numbers again, for a template to print as JSON."""
    if isinstance(value, dict):
        return {key: _as_data(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_as_data, value))
    if isinstance(value, Written | decimal.Decimal):
        return float(value)
    return value if isinstance(value, str | int | float | None) else str(value)
