"""Converts conversations (ShareGPT, Alpaca and others) to OpenAI-style messages, which chat templates take."""

import json
from collections.abc import Mapping
from typing import Any

from engine.chat.fallbacks import REASONING_KEYS, Message
from engine.chat.turns import TRAINED
from engine.data.reading.cells import is_blank, text_of, with_floats
from engine.data.reading.columns import SELECTS_TOKENS
from engine.data.reading.json_rows import decode
from engine.errors import InputError, suggest

_ROLES = ("system", "user", "assistant", "tool", "developer", "function_call")
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_OTHER_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "chatgpt": "assistant",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
    "ipython": "tool",
}
# Keys of a message that can exclude it from training. OpenAI's files use `weight`, and other tools the rest.
_TRAINING_SWITCHES = ("weight", "loss_weight", "loss", "train", "training")


class MessageParser:
    def __init__(self, renamed: Mapping[str, str], system_prompt: str | None = None) -> None:
        """`renamed` maps the data's own keys and roles to the standard ones, as the config's `columns` asks."""
        self.system_prompt = system_prompt
        self.keys = {theirs: ours for theirs, ours in renamed.items() if ours in ("role", "content")}
        self.roles = _OTHER_ROLES | {theirs: ours for theirs, ours in renamed.items() if ours in _ROLES}

    def prompt_of(self, row: dict[str, Any], place: str) -> list[Message]:
        """The conversation of a row with `messages` or `instruction`; for the latter, without its answer."""
        return self.with_system(row, self.turns_of(row, place), place)

    def turns_of(self, row: dict[str, Any], place: str) -> list[Message]:
        """As `prompt_of`, but without the `system` column or system_prompt."""
        if "messages" in row:
            return self.parse(row["messages"], place, "messages")
        if _is_list_of_messages(row.get("instruction")) and is_blank(row.get("input")):
            return self.parse(row["instruction"], place, "the prompt")
        history = structure_of(row.get("history") or [], place, "history")
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise InputError(f"{place}: history should be a list of [question, answer] pairs. Fix the row.")
        earlier = []
        for pair in history:
            exchange = dict(zip(("user", "assistant"), pair, strict=True))
            earlier += [{"role": role, "content": text_of(exchange, role, f"{place}, history")} for role in exchange]
        parts = [text_of(row, key, place) for key in ("instruction", "input") if row.get(key) is not None]
        question = {"role": "user", "content": "\n\n".join(part for part in parts if part.strip())}
        return [*earlier, question]

    def with_system(self, row: dict[str, Any], messages: list[Message], place: str) -> list[Message]:
        """Put the row's `system` column at the start of the conversation, unless its text is there already.

        system_prompt is for conversations that have neither that column nor a system message.
        """
        has_system_message = messages[0]["role"] in ("system", "developer")
        system = self.system_of(row, place, use_default=not has_system_message)
        if not system.strip():
            return messages
        if messages[0]["role"] != "system":
            return [{"role": "system", "content": system}, *messages]
        if system.strip() in messages[0]["content"]:
            return messages
        return [messages[0] | {"content": f"{system}\n\n{messages[0]['content']}".rstrip()}, *messages[1:]]

    def system_of(self, row: dict[str, Any], place: str, use_default: bool = True) -> str:
        own = text_of(row, "system", place) if row.get("system") else ""
        if self.system_prompt and use_default and not own.strip():
            return self.system_prompt
        return own

    def parse(self, value: Any, place: str, key: str) -> list[Message]:
        """The messages in the value of the column `key`."""
        raw = _objects(value, place, key)
        if not raw:
            raise InputError(f'{place}: {key} should be a list of {{"role": ..., "content": ...}}. Fix the row.')
        messages = [self._message(each, f"{place}, message {number}") for number, each in enumerate(raw, start=1)]
        _link_calls(messages)
        return messages

    def _message(self, raw: Message, place: str) -> Message:
        message = {key.strip().lower(): value for key, value in raw.items() if value is not None}
        names = self.keys if "role" in message else _SHAREGPT_KEYS | self.keys
        message |= {ours: message.pop(theirs) for theirs, ours in names.items() if theirs in message}
        role = text_of(message, "role", place).strip().lower()
        role = self.roles.get(role, role)
        if role not in _ROLES:
            raise InputError(
                f"{place}: unknown role {role[:40]!r}.{suggest(role[:40], _ROLES)} Use system, user, assistant or "
                "tool, or map it with --columns user=YOURS,assistant=YOURS."
            )
        calls = [message.pop(key, None) for key in ("tool_calls", "function_call")]
        if role == "function_call":
            role = "assistant"
            calls = [message.pop("content", None) or "null"]
        if role == "assistant" and any(calls):
            listed = _objects(next(filter(None, calls)), place, "a tool call") or [{}]
            message = {"content": ""} | message | {"tool_calls": [_tool_call(call, place) for call in listed]}
        message |= {key: text_of(message, key, place) for key in REASONING_KEYS if key in message}
        message |= {"role": role, "content": _content(message, role, place)}
        return _apply_training_switch(message, place)


def tools_of(row: dict[str, Any], place: str) -> list[dict[str, Any]] | None:
    tools = _objects(row.get("tools") or [], place, "tools")
    if tools is None:
        raise InputError(f"{place}: tools should be a list of functions' JSON schemas. Fix the row.")
    return [
        with_floats(tool if "function" in tool else {"type": "function", "function": tool}) for tool in tools
    ] or None


def structure_of(value: Any, place: str, key: str) -> Any:
    """Decode a value that is JSON text, which is how a CSV cell holds a list or an object."""
    if not isinstance(value, str):
        return value
    try:
        return decode(value.strip() or "[]", place)
    except json.JSONDecodeError as error:
        raise InputError(f"{place}: {key} should be JSON, but is not ({error.msg}). Fix the row.") from None


def _apply_training_switch(message: Message, place: str) -> Message:
    """Follow any key that says whether to train on this message, or refuse it. Ignoring one would train wrongly."""
    for key in [key for key in message if SELECTS_TOKENS.match(key)]:
        word = str(message[key]).strip().lower()
        is_on = word in ("true", "1", "1.0")
        if key not in _TRAINING_SWITCHES or not (is_on or word in ("false", "0", "0.0")):
            raise InputError(
                f"{place}: {key} is {str(message[key])[:40]}, which is not supported and could change what is trained "
                "on. Use weight: 0 to leave a whole message out of the loss."
            )
        # Only answers are trained on. A switch that is on in another message stays, and is later reported as unused.
        if message["role"] == "assistant" or not is_on:
            del message[key]
        if message["role"] == "assistant" and not is_on:
            message[TRAINED] = False
    return message


def _is_list_of_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and "role" in value[0]


def _objects(value: Any, place: str, key: str) -> list[dict[str, Any]] | None:
    """The value as a list of dicts, or None if it is neither that nor one dict."""
    found = structure_of(value, place, key)
    items = [structure_of(item, place, key) for item in found] if isinstance(found, list) else [found]
    return items if all(isinstance(item, dict) for item in items) else None


def _content(message: Message, role: str, place: str) -> str:
    """The message's content as one string. It may be given as a list of typed parts, or by a tool as JSON."""
    content = message.get("content")
    is_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    if role == "tool" and isinstance(content, dict | list) and not is_parts:
        return json.dumps(with_floats(content), ensure_ascii=False)
    if not isinstance(content, list):
        return text_of(message, "content", place)
    parts = [part if isinstance(part, dict) else {"text": part} for part in content]
    for part in parts:
        if part.get("type", "text") not in ("text", "input_text", "output_text"):
            raise InputError(f"{place}: it has a part of type {part['type']}, but only text is trained on. Remove it.")
    return "".join(text_of(part, "text", place) for part in parts)


def _tool_call(raw: dict[str, Any], place: str) -> dict[str, Any]:
    """A tool call with its arguments as a dict, which templates expect. OpenAI's files have them as JSON text."""
    function = raw["function"] if isinstance(raw.get("function"), dict) else raw
    arguments = structure_of(function.get("arguments", function.get("parameters")) or {}, place, "a call's arguments")
    name = text_of(function, "name", f"{place}, tool call")
    call = {"type": "function", "function": {"name": name, "arguments": with_floats(arguments)}}
    return call if raw.get("id") is None else {"id": text_of(raw, "id", place), **call}


def _link_calls(messages: list[Message]) -> None:
    """Give ids to tool calls and results that have none. Some templates require ids of nine letters or digits."""
    waiting: list[str] = []
    for number, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            waiting = [call.setdefault("id", f"c{number:05}{at:03}") for at, call in enumerate(calls)]
        elif message["role"] == "tool" and waiting:
            message.setdefault("tool_call_id", waiting.pop(0))
