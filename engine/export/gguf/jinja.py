"""Where llama.cpp's own Jinja differs from the one that training ran. The results render alike in both."""

import re
from collections.abc import Sequence

from engine.chat.fallbacks import REASONING_KEYS

_MESSAGE_KEYS = ("role", "content", "name", "tool_call_id", *REASONING_KEYS)
_KEYS = {"message": (*_MESSAGE_KEYS, "tool_calls"), "call.function": ("name", "arguments")}
_CHANGED_COPY = re.compile(r"\{%- set (\w+) = dict\((message|call\.function), (\w+)=(.*?)\) -%\}")
_ESCAPES = str.maketrans({"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r", "\t": "\\t"})


def without_needing_dict(source: str) -> str:
    """llama.cpp has no dict(), with which chat/fallbacks.py copies a message to change it. But it lets keys be set."""

    def rewritten(found: re.Match[str]) -> str:
        name, original, key, value = found.groups()
        return _if_no_dict(found[0], _copy(name, original, _KEYS[original]) + _set(f"{name}.{key}", value))

    source = _CHANGED_COPY.sub(rewritten, source)
    others = {
        _set("made.calls", "made.calls + [dict(call, function=function)]"): (
            _copy("changed", "call", ("id", "type"))
            + _set("changed.function", "function")
            + _set("made.calls", "made.calls + [changed]")
        ),
        _set("new", "dict(message | items | rejectattr('0', 'eq', 'tool_calls'), content=written)"): (
            _copy("new", "message", _MESSAGE_KEYS) + _set("new.content", "written")
        ),
        _set("new", "dict({'is_result': true} if is_result else {}, role='user', content=text)"): (
            _set("new", "{'role': 'user', 'content': text}") + _if("is_result", _set("new.is_result", "true"))
        ),
    }
    for statement, replacement in others.items():
        source = source.replace(statement, _if_no_dict(statement, replacement))
    return source


def string_literal(text: str) -> str:
    """With only the escapes that llama.cpp knows."""
    return f"'{text.translate(_ESCAPES)}'"


def _copy(name: str, original: str, keys: Sequence[str]) -> str:
    copies = (_if(f"'{key}' in {original}", _set(f"{name}.{key}", f"{original}.{key}")) for key in keys)
    return _set(name, "{}") + "".join(copies)


def _set(name: str, value: str) -> str:
    return f"{{%- set {name} = {value} -%}}"


def _if(condition: str, body: str) -> str:
    return f"{{%- if {condition} -%}}{body}{{%- endif -%}}"


def _if_no_dict(statement: str, replacement: str) -> str:
    return _if("dict is defined", statement + "{%- else -%}" + replacement)
