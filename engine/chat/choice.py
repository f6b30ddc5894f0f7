"""Chooses a tokenizer's chat template: the model's own, one that the user names, or one for plain completions."""

import json
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from engine.errors import InputError
from engine.text import read_text

log = logging.getLogger(__name__)

# The default for base models, which have no template.
ALPACA = (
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
# What LLaMA-Factory calls `default`.
_HUMAN_ASSISTANT = (
    "{% for message in messages %}"
    "{% if message.role == 'assistant' %}{{ message.content + eos_token + '\n' }}"
    "{% elif message.role == 'system' %}{{ 'System: ' + message.content + eos_token + '\n' }}"
    "{% else %}{{ 'Human: ' + message.content + eos_token + '\nAssistant:' }}{% endif %}"
    "{% endfor %}"
)
_BUILT_IN = {"alpaca": ALPACA, "human_assistant": _HUMAN_ASSISTANT}
# Patterns of the template names in other tools' configs, each with a tag by which that template is recognized.
_TAG_OF_TEMPLATE_NAME = {
    "chatml|qwen": "<|im_start|>",
    "llama_?3": "<|start_header_id|>",
    "gemma[23]?$": "<start_of_turn>",
    "mistral|llama_?2": "[INST]",
}

# Wrapped around a template after training on prompt and completion rows. BOS is a placeholder.
_AS_COMPLETION = (
    "{%- if not use_chat_template -%}{{ BOS }}{%- for message in messages -%}{{ message.content }}"
    "{{ '\n\n' if message.role == 'system' else (eos_token or '') if message.role == 'assistant' else '' }}"
    "{%- endfor -%}{%- else %}"
)
_AFTER_COMPLETION = "{% endif %}"

# Put around a run's system_prompt, at the very start of the template.
_BEFORE_SYSTEM = (
    "{%- if messages and messages[0]['role'] not in ['system', 'developer'] -%}"
    "{%- set messages = [{'role': 'system', 'content': "
)
_AFTER_SYSTEM = " }] + messages -%}{%- endif %}{{ '' }}"
_DEFAULT_SYSTEM = re.compile(rf'^{re.escape(_BEFORE_SYSTEM)}("(?:[^"\\]|\\.)*"){re.escape(_AFTER_SYSTEM)}')


def set_template(tokenizer: Any, template: str) -> None:
    """`template` is Jinja text, the path of a file of it, or a name."""
    if "{{" in template or "{%" in template:
        tokenizer.chat_template = template
    elif os.path.isfile(template) or not re.fullmatch(r"[\w-]+", template):
        tokenizer.chat_template = read_text(Path(template).expanduser())
    elif template in (*_BUILT_IN, "default"):
        tokenizer.chat_template = _BUILT_IN.get(template, ALPACA)
    else:
        _set_by_name(tokenizer, template)


def for_conversations(tokenizer: Any, has_tools: bool = False) -> str | None:
    """The Jinja source for conversations, without what `as_completion` and `set_default_system` have added."""
    if not tokenizer.chat_template:
        return None
    source = without_default_system(tokenizer.get_chat_template(None, [] if has_tools else None))
    if source.startswith(_AS_COMPLETION.partition("BOS")[0]):
        return source.partition("{%- else %}")[2].removesuffix(_AFTER_COMPLETION)
    return source


def default_system(source: str) -> str | None:
    found = _DEFAULT_SYSTEM.match(source)
    return json.loads(found[1]) if found else None


def without_default_system(source: str) -> str:
    return _DEFAULT_SYSTEM.sub("", source)


def set_default_system(tokenizer: Any, system_prompt: str | None) -> None:
    """Make the template give this system message to conversations that have none. None takes an earlier one out."""
    start = _BEFORE_SYSTEM + json.dumps(system_prompt, ensure_ascii=False) + _AFTER_SYSTEM if system_prompt else ""
    templates = tokenizer.chat_template
    if isinstance(templates, dict):
        tokenizer.chat_template = {name: start + without_default_system(each) for name, each in templates.items()}
    elif templates:
        tokenizer.chat_template = start + without_default_system(templates)


def adds_bos(tokenizer: Any) -> bool:
    return tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id


def as_completion(tokenizer: Any, source: str) -> str:
    """A template that joins turns as prompts and completions are joined. `use_chat_template` selects `source`."""
    start = _AS_COMPLETION.replace("BOS", "bos_token" if adds_bos(tokenizer) else "''")
    # Jinja drops the line break that a template ends with.
    return start + source.removesuffix("\n") + _AFTER_COMPLETION


def rewrite_template(tokenizer: Any, rewrite: Callable[[bool], str]) -> None:
    """Replace the template with `rewrite(has_tools)`. Some models have a second template, for rows with tools."""
    templates = tokenizer.chat_template
    if not isinstance(templates, dict):
        tokenizer.chat_template = rewrite(False)
    elif "tool_use" in templates:
        tokenizer.chat_template = templates | {"default": rewrite(False), "tool_use": rewrite(True)}
    else:
        tokenizer.chat_template = templates | {"default": rewrite(False)}


def _set_by_name(tokenizer: Any, name: str) -> None:
    """Follow another tool's name for a template, as far as the model's own template or ChatML can."""
    own = str(tokenizer.chat_template or "")
    tag = next((tag for pattern, tag in _TAG_OF_TEMPLATE_NAME.items() if re.match(pattern, name)), None)
    if tag and tag in own:
        return
    remedy = "give a Jinja file, such as the chat_template.jinja of that family's instruct model"
    if name == "chatml" or (name.startswith("qwen") and not own):
        if not tokenizer.get_added_vocab().keys() >= {"<|im_start|>", "<|im_end|>"}:
            raise InputError(
                f"chat_template: {name} needs the tokens <|im_start|> and <|im_end|>, which this tokenizer lacks. "
                "Add them with --add_tokens '<|im_start|>,<|im_end|>', or use chat_template: alpaca."
            )
        tokenizer.chat_template = _CHATML
    elif own:
        log.warning("chat_template: %s is not a file, so the model's template is used. For another, %s.", name, remedy)
    else:
        raise InputError(f"chat_template: {name} is not a file, and the model has no template. Omit it, or {remedy}.")
