"""Choosing the chat template, and giving it conversations in a form that it prints whole."""

import datetime
import json
import logging
import os
import re
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from engine.data.messages import Message
from engine.errors import InputError, first_line
from engine.text import read_text

log = logging.getLogger(__name__)

# For base models. It is saved with the adapter's tokenizer, so that prompts are later built the same way.
DEFAULT_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{% if message.role == 'assistant' %}{{ '### Response:\n' + message.content + eos_token }}"
    "{% elif message.role == 'system' %}{{ message.content + '\n\n' }}"
    "{% else %}{{ '### Instruction:\n' + message.content + '\n\n' }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}{{ '### Response:\n' }}{% endif %}"
)
_CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
# How a template of each family is known. Other tools choose theirs by such names.
_FAMILY_MARKS = {
    "chatml|qwen": "<|im_start|>",
    "llama_?3": "<|start_header_id|>",
    "gemma[23]?$": "<start_of_turn>",
    "mistral|llama_?2": "[INST]",
}
_SIGN = "q7zx3"


def set_template(tokenizer: Any, template: str) -> None:
    """`template` is Jinja text, the path of a file of it, or a name."""
    if "{{" in template or "{%" in template:
        tokenizer.chat_template = template
    elif os.path.isfile(template) or not re.fullmatch(r"[\w-]+", template):
        tokenizer.chat_template = read_text(Path(template).expanduser())
    elif template in ("alpaca", "default"):
        tokenizer.chat_template = DEFAULT_TEMPLATE
    else:
        _follow_name(tokenizer, template)


def _follow_name(tokenizer: Any, name: str) -> None:
    own = str(tokenizer.chat_template or "")
    mark = next((mark for family, mark in _FAMILY_MARKS.items() if re.match(family, name)), None)
    if mark and mark in own:
        return
    remedy = "give a Jinja file, such as the chat_template.jinja of that family's instruct model"
    if name == "chatml" or (name.startswith("qwen") and not own):
        tokenizer.chat_template = _CHATML
    elif own:
        log.warning("chat_template: %s is no file, so the model's own template is used. For another, %s.", name, remedy)
    else:
        raise InputError(f"chat_template: {name} is no file, and the model has no template. Leave it out, or {remedy}.")


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.notes: dict[str, None] = {}  # how conversations had to be changed, in order

    def render(self, messages: list[Message], tools: Any, place: str) -> str:
        try:
            template = _undated(self.tokenizer.get_chat_template(None, tools))
            return self.tokenizer.apply_chat_template(messages, tools=tools, chat_template=template, tokenize=False)
        except Exception as error:  # a template is a program, which may raise anything
            raise InputError(
                f"{place}: the chat template refuses this row ({first_line(error)}). "
                "Mend the row, or set chat_template."
            ) from None

    def fit(self, messages: list[Message], tools: Any) -> tuple[list[Message], Any]:
        """What the template would refuse or silently leave out is written into turns that it prints."""
        if not self.tokenizer.chat_template:
            self.tokenizer.chat_template = DEFAULT_TEMPLATE
        messages = [self._fit_message(message) for message in messages]
        if tools and not self._prints_tools:
            self.notes["The chat template has no place for tools, so they are listed in the system message."] = None
            listed = "<tools>\n" + "".join(f"{_json(tool)}\n" for tool in tools) + "</tools>"
            messages, tools = _joined([{"role": "system", "content": listed}, *messages], "system", "system"), None
        if any(message["role"] in ("system", "result") for message in messages):
            messages = self._fit_turns(messages)
        return messages, tools

    def _fit_message(self, message: Message) -> Message:
        role, calls = message["role"], message.get("tool_calls")
        if calls and self._call_form == "text":
            as_text = [{**call["function"], "arguments": _json(call["function"]["arguments"])} for call in calls]
            return message | {"tool_calls": [call | {"function": f} for call, f in zip(calls, as_text, strict=True)]}
        if calls and not self._call_form:
            self.notes["The chat template has no tool calls, so they are written into the answer, in <tool_call>."] = (
                None
            )
            written = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in calls]
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            return rest | {"content": "\n".join(filter(None, [message["content"], *written]))}
        if role == "tool" and not self._prints_results:
            self.notes["The chat template has no tool turns, so results are the user's, in <tool_response>."] = None
            return {"role": "result", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        return message | {"role": "system"} if role == "developer" and not self._prints_developer else message

    def _fit_turns(self, messages: list[Message]) -> list[Message]:
        messages = _joined(_joined(messages, "result", "result"), "result", "user")
        messages = [message | {"role": "user"} if message["role"] == "result" else message for message in messages]
        if any(message["role"] == "system" for message in messages) and not self._prints_system:
            self.notes["The chat template has no system turn, so that text opens the user's."] = None
            return _joined(messages, "system", "user")
        return messages

    @cached_property
    def _prints_system(self) -> bool:
        return self._prints([_turn("system", _SIGN), _turn("user"), _turn("assistant")])

    @cached_property
    def _prints_developer(self) -> bool:
        return self._prints([_turn("developer", _SIGN), _turn("user"), _turn("assistant")])

    @cached_property
    def _prints_tools(self) -> bool:
        parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}, "required": []}
        tool = {"type": "function", "function": {"name": _SIGN, "description": "a", "parameters": parameters}}
        return self._prints([_turn("user"), _turn("assistant")], [tool])

    @cached_property
    def _call_form(self) -> str | None:
        """How the template takes a call's arguments."""
        forms = {"object": {"a": _SIGN}, "text": _json({"a": _SIGN})}
        return next((form for form, given in forms.items() if self._prints([_turn("user"), _calling(given)])), None)

    @cached_property
    def _prints_results(self) -> bool:
        call = _calling("{}" if self._call_form == "text" else {}) if self._call_form else _turn("assistant")
        result = _turn("tool", _SIGN) | {"tool_call_id": "call00001"}
        # The default would take it for an instruction.
        is_default = self.tokenizer.chat_template == DEFAULT_TEMPLATE
        return not is_default and self._prints([_turn("user"), call, result, _turn("assistant")])

    def _prints(self, messages: list[Message], tools: Any = None) -> bool:
        try:
            return _SIGN in self.render(messages, tools, "")
        except InputError:
            return False


@lru_cache
def _undated(template: str) -> str:
    """A template that prints today's date would give other tokens tomorrow, and a run could not go on."""
    day = datetime.datetime(2024, 7, 26)
    return re.sub(r"""strftime_now\((['"])(.*?)\1\)""", lambda call: repr(day.strftime(call[2])), template)


def _turn(role: str, content: str = "a") -> Message:
    return {"role": role, "content": content}


def _calling(arguments: Any) -> Message:
    call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return _turn("assistant", "") | {"tool_calls": [call]}


def _joined(messages: list[Message], first: str, second: str) -> list[Message]:
    """A turn of the role `first` opens the next one, if that is of the role `second`."""
    joined: list[Message] = []
    for message in messages:
        if joined and (joined[-1]["role"], message["role"]) == (first, second):
            message = message | {"content": f"{joined.pop()['content']}\n\n{message['content']}"}
        joined.append(message)
    return joined


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
