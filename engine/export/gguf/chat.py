"""How a GGUF file must build prompts and end answers, so that a server gives the model the tokens of training."""

from dataclasses import dataclass
from typing import Any

from engine.chat.choice import without_default_system
from engine.chat.control_tokens import ControlTokens
from engine.chat.fallbacks import turn
from engine.chat.template import Template, TemplateRefused
from engine.data.saved_settings import saved_settings
from engine.errors import InputError
from engine.export.gguf.jinja import string_literal, without_needing_dict
from engine.export.gguf.renderers import ignores_template
from engine.export.result import TrainedAdapter
from engine.families.served.white_space import SPACE, has_space_only_at_start

# llama.cpp passes these to every template, unasked. They would win over the values that training had.
_SET_BY_SERVER = {"enable_thinking": True, "date_string": "01 Jan 2000", "datetime": "Jan 01 2000"}


@dataclass(frozen=True)
class ServedChat:
    template: Template | None  # None for a model that continues plain text
    stop_tokens: list[str]  # the first is the file's EOS
    may_add_bos: bool

    @classmethod
    def of(cls, result: TrainedAdapter) -> "ServedChat":
        tokenizer = result.tokenizer
        stop_ids = [id_ for id_ in result.generation_config()["eos_token_id"] or () if id_ < len(tokenizer)]
        stop_tokens = tokenizer.convert_ids_to_tokens(stop_ids)
        if not tokenizer.chat_template:
            return cls(None, _unique([tokenizer.eos_token, *stop_tokens]), may_add_bos=True)

        template = Template(ControlTokens(tokenizer), without_default_system(tokenizer.get_chat_template()), {})
        # A GGUF file has one EOS. It must be the token that ended the answers, which a base model's is not.
        stop_tokens = _unique([*template.stop_tokens, tokenizer.eos_token, *stop_tokens])
        try:
            template = _for_server(template, saved_settings(tokenizer).system_prompt, stop_tokens)
            prompt = template.render([turn("user")], generation_prompt=True)
        except TemplateRefused as error:
            raise InputError(
                f"{result.folder}: its chat template refuses a user's message ({error}). Fix chat_template.jinja."
            ) from None
        # A server adds BOS to a chat too, whereas training has only the one that the template prints.
        starts_with_bos = bool(tokenizer.bos_token) and prompt.startswith(tokenizer.bos_token)
        # Ollama's own renderers print a BOS, and it would add the file's before that.
        is_printed_anyway = ignores_template(result.definition.config.model_type)
        return cls(template, stop_tokens, may_add_bos=starts_with_bos and not is_printed_anyway)


def _for_server(template: Template, system_prompt: str | None, stop_tokens: list[str]) -> Template:
    tokenizer = template.tokens.tokenizer
    source = template.with_fallbacks(frozenset({"system"})).source
    lines = [f"{{%- set {name} = not_defined -%}}" for name in _changed_by_server(tokenizer, source)]
    if "tools" in source:
        lines.append("{%- if tools is not defined -%}{%- set tools = none -%}{%- endif -%}")  # as transformers does
    if tokenizer.eos_token and stop_tokens[0] != tokenizer.eos_token and "eos_token" in source:
        lines.append(f"{{%- set eos_token = {string_literal(tokenizer.eos_token)} -%}}")
    if system_prompt:
        message = f"{{'role': 'system', 'content': {string_literal(system_prompt)}}}"
        lines.append("{%- if messages[0].role not in ['system', 'developer'] -%}")
        lines.append(f"{{%- set messages = [{message}] + messages -%}}")
        lines.append("{%- endif -%}")
    # The last line's `-%}` would also strip any white space that the template starts with.
    start = "\n".join(lines) + "{{ '' }}" if lines else ""
    served = Template(template.tokens, start + without_needing_dict(source), {})
    if has_space_only_at_start(tokenizer) and _gets_leading_space(served):
        return Template(template.tokens, "{{ ' ' }}" + served.source, {})
    return served


def _gets_leading_space(template: Template) -> bool:
    """The tokenizer puts a space before a prompt, unless that starts with one or with a control token."""
    prompt = template.render([turn("user")], generation_prompt=True)
    return not prompt.startswith(" ") and template.tokens.tokenizer.tokenize(prompt)[0].startswith(SPACE)


def _changed_by_server(tokenizer: Any, source: str) -> list[str]:
    """The variables that llama.cpp sets, and that change this template's prompt."""

    def prompt(**variables: Any) -> str:
        return tokenizer.apply_chat_template(
            [turn("user")], chat_template=source, add_generation_prompt=True, tokenize=False, **variables
        )

    return [name for name, value in _SET_BY_SERVER.items() if name in source and prompt(**{name: value}) != prompt()]


def _unique(tokens: list[str | None]) -> list[str]:
    return list(dict.fromkeys(token for token in tokens if token))
