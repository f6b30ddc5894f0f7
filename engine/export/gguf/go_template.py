"""A chat template as the Go template that Ollama needs. No template is known by name.

Conversations of marks are rendered with the Jinja template. The text between the marks is what the Go template prints
between the messages. It covers a leading system message, and turns of the user and the assistant.
"""

import re
from typing import NamedTuple

from engine.chat.fallbacks import MARKER, turn
from engine.chat.template import Template, TemplateRefused

_SYSTEM = f"{MARKER}S"
_TURN = re.compile(rf"{MARKER}T\d+Z")
_WHITE_SPACE = r'" " "\n" "\t" "\r" "\v" "\f"'
_ROLES = ("system", "user", "assistant")
# Ollama's templates cannot trim or subtract. `len (slice . 1)` is the index of the last byte.
# For each end of a text: the byte there, and the text without that byte.
_ENDS = {
    "start": ("(slice . 0 1)", "(slice . 1)"),
    "end": ("(slice . (len (slice . 1)))", "(slice . 0 (len (slice . 1)))"),
}


class NotExpressible(Exception):
    """No Modelfile makes Ollama build the prompts of training. The text says why."""


class _Texts(NamedTuple):
    """What stands around the messages. A question is a message of the user. Any of these may hold the system mark."""

    before_only_question: str
    before_first_question: str
    before_answer: str
    before_middle_question: str
    before_last_question: str
    generation_prompt: str

    def around(self, questions: int) -> list[str]:
        if questions == 1:
            return [self.before_only_question, self.generation_prompt]
        middle = [self.before_answer, self.before_middle_question] * (questions - 2)
        end = [self.before_answer, self.before_last_question, self.generation_prompt]
        return [self.before_first_question, *middle, *end]


def go_template(template: Template, without_start: str) -> str:
    """`without_start` is left out at the prompt's start: the BOS, if Ollama adds it by itself."""
    try:
        trimmed = _trimmed_ends(template)
        with_system, without_system = (_find_texts(template, has_system, without_start) for has_system in (True, False))
    except TemplateRefused as error:
        raise NotExpressible(f"the chat template refuses a plain conversation ({error})") from None
    lines = [
        *(line for ends in sorted(set(trimmed.values())) if ends for line in _define_trim(ends)),
        "{{- $started := false }}",
        "{{- if .System }}",
        *_loop(with_system, trimmed),
        "{{- else }}",
        *_loop(without_system, trimmed),
        "{{- end }}",
    ]
    return "\n".join(lines)


def _find_texts(template: Template, has_system: bool, without_start: str) -> _Texts:
    found = {}
    for questions in (1, 2, 3, 4):
        marks = [f"{MARKER}T{number}Z" for number in range(2 * questions - 1)]
        messages = [turn("system", _SYSTEM)] if has_system else []
        messages += [turn("assistant" if number % 2 else "user", mark) for number, mark in enumerate(marks)]
        text = template.render(messages, generation_prompt=True).removeprefix(without_start)
        if _TURN.findall(text) != marks:
            raise NotExpressible("the chat template drops, repeats or rewrites messages")
        found[questions] = _TURN.split(text)
    first, before_answer, middle, _, last, generation_prompt = found[3]
    texts = _Texts(found[1][0], first, before_answer, middle, last, generation_prompt)
    if any(texts.around(questions) != expected for questions, expected in found.items()):
        raise NotExpressible("the chat template changes the text between turns from turn to turn")
    return texts


def _trimmed_ends(template: Template) -> dict[str, tuple[str, ...]]:
    """For each role, the ends at which its messages lose their white space."""
    messages = [turn(role, f"\t{MARKER}{role}\t") for role in _ROLES]
    text = template.render([*messages, turn("user")], generation_prompt=True)
    trimmed = {}
    for role in _ROLES:
        if_kept = {"start": f"\t{MARKER}{role}", "end": f"{MARKER}{role}\t"}
        trimmed[role] = tuple(end for end in _ENDS if if_kept[end] not in text)
    return trimmed


def _trim_name(ends: tuple[str, ...]) -> str:
    return '"trim ' + " and ".join(ends) + '"'


def _define_trim(ends: tuple[str, ...]) -> list[str]:
    """A template that prints a text without the white space at these ends. It calls itself for each such byte."""
    name = _trim_name(ends)
    lines = [f"{{{{- define {name} }}}}", "  {{- if not . }}"]
    for byte, rest in (_ENDS[end] for end in ends):
        lines.append(f"  {{{{- else if eq {byte} {_WHITE_SPACE} }}}}")
        lines.append(f"    {{{{- template {name} {rest} }}}}")
    return [*lines, "  {{- else }}{{ . }}", "  {{- end }}", "{{- end }}"]


def _loop(texts: _Texts, trimmed: dict[str, tuple[str, ...]]) -> list[str]:
    def message(role: str, field: str = ".Content") -> str:
        return f"{{{{ template {_trim_name(trimmed[role])} {field} }}}}" if trimmed[role] else f"{{{{ {field} }}}}"

    def printed(text: str) -> str:
        return message("system", "$.System").join(map(_constant, text.split(_SYSTEM)))

    def by_place(if_last: str, otherwise: str) -> str:
        if if_last == otherwise:
            return printed(if_last)
        return f"{{{{ if $last }}}}{printed(if_last)}{{{{ else }}}}{printed(otherwise)}{{{{ end }}}}"

    generation_prompt = printed(texts.generation_prompt)
    return [
        "  {{- range $i, $_ := .Messages }}",
        "    {{- $last := eq (len (slice $.Messages $i)) 1 }}",
        '    {{- if eq .Role "system" }}',
        # An answer that comes last is one that the model is to continue.
        '    {{- else if eq .Role "assistant" }}',
        f"      {{{{- if not $started }}}}{printed(texts.before_first_question)}{{{{ $started = true }}}}{{{{ end }}}}",
        f"      {{{{- if $last }}}}{generation_prompt}{{{{ .Content }}}}",
        f"      {{{{- else }}}}{printed(texts.before_answer)}{message('assistant')}",
        "      {{- end }}",
        "    {{- else }}",
        f"      {{{{- if $started }}}}{by_place(texts.before_last_question, texts.before_middle_question)}",
        f"      {{{{- else }}}}{by_place(texts.before_only_question, texts.before_first_question)}",
        f"      {{{{- end }}}}{message('user')}{{{{ $started = true }}}}",
        f"      {{{{- if $last }}}}{generation_prompt}{{{{ end }}}}",
        "    {{- end }}",
        "  {{- end }}",
    ]


def _constant(text: str) -> str:
    """An action that prints the text, which can then be read neither as Go's syntax nor as the Modelfile's.

    A Modelfile has no escapes of its own. Three quotes would end the template, and unprintable characters are dropped.
    """
    escaped = "".join(map(_escaped, text))
    return f'{{{{ "{escaped}" }}}}' if text else ""


def _escaped(character: str) -> str:
    if character == "\n":
        return r"\n"
    if " " <= character <= "~" and character not in '"\\':
        return character
    code = ord(character)
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"
