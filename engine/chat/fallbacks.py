"""Fallbacks: Jinja that is put in front of a chat template, to rewrite messages that it would refuse or leave out.

They are Jinja and not Python so that they are saved with the template. A server then builds the same prompts as
in training.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

Message = dict[str, Any]

# Put into a message, so that its place can be found in the rendered text. No Jinja filter changes letters and digits.
MARKER = "Zq7x9Kv"
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def turn(role: str, content: str = "a", **more: Any) -> Message:
    return {"role": role, "content": content, **more}


def answer_with_calls(*arguments: str, content: str = "") -> Message:
    """An answer with one tool call for each argument. Some templates require ids of nine characters."""
    calls = [
        {"id": f"call0000{number}", "type": "function", "function": {"name": "f", "arguments": {"a": argument}}}
        for number, argument in enumerate(arguments)
    ]
    return turn("assistant", content, tool_calls=calls)


def tool_result(content: str) -> Message:
    return turn("tool", content, tool_call_id="call00000")


def reasoning(text: str) -> dict[str, str]:
    """A message's reasoning under every key for it, since templates differ in the one that they read."""
    return dict.fromkeys(REASONING_KEYS, text)


class Fallback(NamedTuple):
    need: str  # the feature of a conversation that this is for; see `needs_of` in turns.py
    probe: list[Message]  # a template that prints each MARKER in this does not need the fallback
    jinja: str
    note: str = ""  # tells the user that the fallback is used
    relies_on: tuple[str, ...] = ()  # the needs of the messages that it produces
    tools: Any = None  # rendered with the probe


def defaults(values: Mapping[str, Any]) -> str:
    """Jinja that sets these variables, unless whoever applies the template passes other values."""
    return "".join(f"{{%- set {name} = {name} | default({value!r}) -%}}" for name, value in values.items())


def _rewriting(condition: str, replacement: str, joins_earlier: bool = False) -> str:
    """Jinja that replaces each message for which `condition` holds with `new`, which `replacement` must set.

    With `joins_earlier`, the message before it is available as `earlier`, and is replaced too.
    """
    # In Jinja's sandbox, reading a namespace's attribute takes most of the time, so it is done once per message.
    set_earlier = "{%- set earlier = done[-1] if done else {'role': ''} -%}\n" if joins_earlier else ""
    kept = "done[:-1]" if joins_earlier else "done"
    return (
        "{%- set fitted = namespace(messages=[]) -%}\n"
        "{%- for message in messages -%}\n"
        "{%- set done = fitted.messages -%}\n"
        f"{set_earlier}"
        f"{{%- if {condition} -%}}\n"
        f"{replacement}\n"
        f"{{%- set fitted.messages = {kept} + [new] -%}}\n"
        "{%- else -%}\n"
        "{%- set fitted.messages = done + [message] -%}\n"
        "{%- endif -%}\n"
        "{%- endfor -%}\n"
        "{%- set messages = fitted.messages -%}\n"
    )


def _becomes(role: str, content: str) -> str:
    return f"{{%- set new = {{'role': {role}, 'content': {content}}} -%}}"


def _joining(condition: str) -> str:
    joined = _becomes("message.role", r"earlier.content + '\n\n' + message.content")
    return _rewriting(condition, joined, joins_earlier=True)


def _system_as_user(is_moved: str) -> str:
    """Jinja that makes system messages part of the next user message, or user messages if none follows.

    `is_moved` is a Jinja condition. Its `{at}` is the loop index at which a leading system message is handled.
    """
    return (
        _joining("earlier.role == 'system' and message.role == 'system'")
        + _joining(f"earlier.role == 'system' and message.role == 'user' and {is_moved.format(at=1)}")
        + _rewriting(f"message.role == 'system' and {is_moved.format(at=0)}", _becomes("'user'", "message.content"))
    )


_TOOLS_IN_SYSTEM = r"""{%- if tools -%}
{%- set listed %}{{ '<tools>\n' }}{% for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}</tools>{% endset -%}
{%- if messages[0].role == 'system' -%}
{%- set messages = [{'role': 'system', 'content': listed + '\n\n' + messages[0].content}] + messages[1:] -%}
{%- else -%}
{%- set messages = [{'role': 'system', 'content': listed}] + messages -%}
{%- endif -%}
{%- endif -%}
{%- set tools = none -%}
"""
_ARGUMENTS_AS_TEXT = r"""{%- set made = namespace(calls=[]) -%}
{%- for call in message.tool_calls -%}
{%- set given = call.function.arguments -%}
{%- set function = dict(call.function, arguments=(given if given is string else given | tojson)) -%}
{%- set made.calls = made.calls + [dict(call, function=function)] -%}
{%- endfor -%}
{%- set new = dict(message, tool_calls=made.calls) -%}"""
_CALLS_AS_TEXT = r"""{%- set written %}{{ message.content or '' }}{% for call in message.tool_calls -%}
{%- set given = call.function.arguments -%}
{{ '\n' if message.content or not loop.first else '' }}{{ '<tool_call>\n{"name": ' }}{{ call.function.name | tojson }}
{{- ', "arguments": ' }}{{ given if given is string else given | tojson }}{{ '}\n</tool_call>' }}
{%- endfor %}{% endset -%}
{%- set new = dict(message | items | rejectattr('0', 'eq', 'tool_calls'), content=written) -%}"""
# Tool results become user messages. Consecutive ones are joined, also with what the user says next.
_TOOL_RESULTS_AS_USER = _rewriting(
    "message.role == 'tool' or (message.role == 'user' and done and 'is_result' in done[-1])",
    r"""{%- set is_result = message.role == 'tool' -%}
{%- set text = '<tool_response>\n' + message.content + '\n</tool_response>' if is_result else message.content -%}
{%- if done and 'is_result' in done[-1] -%}
{%- set text = done[-1].content + '\n\n' + text -%}
{%- set done = done[:-1] -%}
{%- endif -%}
{%- set new = dict({'is_result': true} if is_result else {}, role='user', content=text) -%}""",
)
_ANY_REASONING = " or ".join(f"message.{key}" for key in REASONING_KEYS)
_REASONING_AS_TEXT = (
    rf"{{%- set block = '<think>\n' + ({_ANY_REASONING}) | trim + '\n</think>\n\n' -%}}"
    "{%- set new = dict(message, content=block + (message.content or '')) -%}"
)
_CONTENT_AS_PARTS = "{%- set new = dict(message, content=[{'type': 'text', 'text': message.content}]) -%}"
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}, "required": []}

_USER = turn("user")
_ANSWER = turn("assistant")

# Each goes in front of those before it, so the last one here runs first.
FALLBACKS = [
    Fallback("text", [turn("user", MARKER), _ANSWER], _rewriting("message.content is string", _CONTENT_AS_PARTS)),
    Fallback(
        "system",
        [turn("system", MARKER), _USER, _ANSWER],
        _system_as_user("true"),
        "The chat template has no system turn, so the system message is put at the start of the user's turn.",
    ),
    Fallback(
        "later system",
        [turn("system", MARKER), _USER, _ANSWER, turn("system", MARKER), _USER, _ANSWER],
        _system_as_user("loop.index0 > {at}"),
        "The chat template has only one system turn, so a later one is put at the start of the user's turn.",
        relies_on=("system",),
    ),
    Fallback(
        "tools",
        [_USER, _ANSWER],
        _TOOLS_IN_SYSTEM,
        "The chat template has no place for tools, so they are listed in the system message.",
        relies_on=("system",),
        tools=[{"type": "function", "function": {"name": MARKER, "description": "a", "parameters": _SCHEMA}}],
    ),
    Fallback(
        "developer",
        [turn("developer", MARKER), _USER, _ANSWER],
        _rewriting("message.role == 'developer'", _becomes("'system'", "message.content")),
        relies_on=("system",),
    ),
    Fallback("calls", [_USER, answer_with_calls(MARKER)], _rewriting("message.tool_calls", _ARGUMENTS_AS_TEXT)),
    Fallback(
        "calls",
        [_USER, answer_with_calls(MARKER)],
        _rewriting("message.tool_calls", _CALLS_AS_TEXT),
        "The chat template has no tool calls, so they are written into the answer, in <tool_call>.",
    ),
    Fallback(
        "tool",
        [_USER, answer_with_calls("a"), tool_result(MARKER), _ANSWER],
        _TOOL_RESULTS_AS_USER,
        "The chat template has no tool turns, so tool results become user turns, in <tool_response>.",
        relies_on=("calls",),
    ),
    Fallback(
        "reasoning",
        [_USER, turn("assistant", **reasoning(MARKER))],
        _rewriting(_ANY_REASONING, _REASONING_AS_TEXT),
        "The chat template has no place for reasoning, so it is put at the start of the answer, in <think>.",
    ),
]
EOS_AFTER_ANSWERS = _rewriting(
    "message.role == 'assistant'", "{%- set new = dict(message, content=(message.content or '') + eos_token) -%}"
)
THINKING_ON = defaults({"enable_thinking": True, "thinking": True})
