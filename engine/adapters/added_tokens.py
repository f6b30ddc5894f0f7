"""The tokenizer of a run: the base's or init_adapter's, with the tokens of `add_tokens`."""

from pathlib import Path
from typing import Any

from engine.adapters.peft_reader import StoredAdapter
from engine.weights.source import has_tokenizer, read_tokenizer


def extend_tokenizer(base_folder: Path, tokens: list[str], stored: StoredAdapter | None) -> tuple[Any, range]:
    """Returns the tokenizer, and the ids of the tokens that the base's tokenizer lacks."""
    tokenizer = read_tokenizer(base_folder)
    first_new = len(tokenizer)
    if stored and has_tokenizer(stored.folder):
        tokenizer = _as_in_training(tokenizer, stored)
    tokenizer.add_tokens(tokens)
    return tokenizer, range(first_new, len(tokenizer))


def _as_in_training(base_tokenizer: Any, stored: StoredAdapter) -> Any:
    """An adapter's own tokenizer has the chat template and the end token that the adapter was trained with."""
    own = read_tokenizer(stored.folder)
    own.chat_template = own.chat_template or base_tokenizer.chat_template
    if len(own) == len(base_tokenizer) or stored.trained_rows() or stored.count_frozen_rows():
        return own
    # The adapter has no embedding rows for its extra tokens. They were never trained, so they are not taken over.
    base_tokenizer.chat_template = own.chat_template
    if own.eos_token in base_tokenizer.get_vocab():
        base_tokenizer.eos_token = own.eos_token
    return base_tokenizer
