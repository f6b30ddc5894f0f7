"""From prompts as users pass them to token ids, and the tokens at which answers stop."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.chat.encoder import ChatEncoder
from engine.data.example import Example
from engine.data.tokenizing.messages import MessageParser
from engine.errors import InputError
from engine.model.definition import ModelDefinition
from engine.text import read_json_object

_FORMS = "A prompt is a list of messages, a text, or a list of token ids."


def place_of(prompt: int) -> str:
    return f"prompts[{prompt}]"


def generation_config(definition: ModelDefinition, tokenizer: Any) -> dict[str, Any]:
    """The base's, but it also stops at the token that ended the answers in training. A base model's would not."""
    path = definition.source.folder / "generation_config.json"
    if path.exists():
        config = read_json_object(path)
    else:
        text = definition.config.get_text_config()
        config = {name: getattr(text, name, None) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    config.pop("_from_model_config", None)
    in_base = config.get("eos_token_id")
    stop_ids = list(in_base) if isinstance(in_base, list) else [in_base]
    stop_ids.append(tokenizer.eos_token_id)
    if tokenizer.chat_template:
        # A template that cannot end an answer is refused at the first chat. Plain text does not need it.
        with suppress(InputError):
            stop_ids += ChatEncoder(tokenizer).stop_ids()
    return config | {"eos_token_id": list(dict.fromkeys(id_ for id_ in stop_ids if id_ is not None)) or None}


class PromptEncoder:
    """It uses the template that the tokenizer has now, which `read_examples` may have changed."""

    def __init__(self, definition: ModelDefinition) -> None:
        self._tokenizer = definition.tokenizer
        self._spec = definition.spec

    def encode_all(self, prompts: Any) -> list[NDArray[np.int32]]:
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise InputError(f"prompts: got a {type(prompts).__name__}. Pass a list of prompts, even for one.")
        return [self._checked(prompt, place_of(number)) for number, prompt in enumerate(prompts)]

    @cached_property
    def _encoder(self) -> ChatEncoder:
        return ChatEncoder(self._tokenizer)

    def _checked(self, prompt: Any, place: str) -> NDArray[np.int32]:
        ids = self._ids_of(prompt, place)
        if len(ids) == 0:
            raise InputError(f"{place}: it has no tokens, so there is nothing to continue. Give it some text.")
        try:
            row = Example(ids, place=place)
        except InputError:
            raise InputError(f"{place}: it holds values that are neither messages nor token ids. {_FORMS}") from None
        row.check_vocabulary(self._spec.vocab)
        positions = self._spec.positions
        if positions and len(row) >= positions:
            raise InputError(f"{place}: it has {len(row)} tokens, and the model only {positions} positions. Cut it.")
        return row.input_ids

    def _ids_of(self, prompt: Any, place: str) -> Any:
        if isinstance(prompt, str):
            return self._encoder.encode_text(prompt, place, end=False)
        is_sequence = isinstance(prompt, Sequence) or getattr(prompt, "ndim", 0) > 0
        if isinstance(prompt, bytes) or not is_sequence:
            raise InputError(f"{place}: got a {type(prompt).__name__}. {_FORMS} Pass a list of them, even for one.")
        if len(prompt) == 0 or not all(isinstance(message, Mapping) for message in prompt):
            return prompt
        if not self._tokenizer.chat_template:
            raise InputError(f"{place}: it is a list of messages, but the model has no chat template. Pass a text.")
        # As in a row of the data, so that the prompt has the tokens that it would have in training.
        messages = MessageParser({}).parse([dict(message) for message in prompt], place, "the prompt")
        return self._encoder.encode_prompt(messages, place)
