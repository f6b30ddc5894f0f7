"""The ways in which rows write a conversation -> messages with a role and a content."""

from typing import Any

from engine.data.chat import Message
from engine.errors import InputError, suggest

_ROLES = ("system", "user", "assistant", "tool", "developer")
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def prompt_of(row: dict[str, Any], place: str) -> list[Message]:
    """The conversation of a row with `messages`, `conversations` or `instruction`; for the last, without its answer."""
    system = [{"role": "system", "content": text_of(row, "system", place)}] if row.get("system") else []
    if key := next((key for key in ("messages", "conversations") if key in row), None):
        messages = as_messages(row[key], place, key)
        return messages if messages[0]["role"] == "system" else system + messages
    history = row.get("history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise InputError(f"{place}: history should be a list of [question, answer] pairs. Mend the row.")
    turns = [turn for question, answer in history for turn in (("user", question), ("assistant", answer))]
    parts = [text_of(row, key, place) for key in ("instruction", "input") if key in row]
    turns.append(("user", "\n\n".join(part for part in parts if part.strip())))
    return system + as_messages([{"role": role, "content": content} for role, content in turns], place, "history")


def as_messages(messages: Any, place: str, key: str) -> list[Message]:
    if not isinstance(messages, list) or not messages or not all(isinstance(m, dict) for m in messages):
        raise InputError(f'{place}: {key} should be a list of {{"role": ..., "content": ...}}. Mend the row.')
    checked = []
    for number, message in enumerate(messages, start=1):
        where = f"{place}, message {number}"
        if "role" not in message:
            message = {_SHAREGPT_KEYS.get(name, name): value for name, value in message.items()}
        role = text_of(message, "role", where).strip().lower()
        if (role := _SHAREGPT_ROLES.get(role, role)) not in _ROLES:
            raise InputError(f"{where}: unknown role {role!r}.{suggest(role, _ROLES)} Use one of {', '.join(_ROLES)}.")
        if message.get("tool_calls"):
            raise InputError(f"{where}: tool_calls are not supported. Write the call into the message's content.")
        checked.append({**message, "role": role, "content": text_of(message, "content", where)})
    return checked


def text_of(row: dict[str, Any], key: str, place: str) -> str:
    value = row.get(key)
    if isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str):
        problem = "is missing" if value is None else f"is a {type(value).__name__}, not text"
        raise InputError(f"{place}: {key} {problem}. Mend or remove the row.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{place}: {key} has half a Unicode character at {error.start}. Remove it.") from None
    return value
