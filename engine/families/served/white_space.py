"""What a tokenizer does to white space beside its control tokens, and how llama.cpp is brought to do the same."""

import re
from collections.abc import Iterator
from typing import Any

SPACE = "\u2581"  # as SentencePiece writes it
# llama.cpp drops white space after control tokens if the name in the file matches this, whatever the model is.
_PHI_3 = re.compile("(phi)-?3", re.IGNORECASE)
# It then fails to load a file without these.
_PHI_3_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}


def has_space_only_at_start(tokenizer: Any) -> bool:
    """Whether SentencePiece's leading space is left out after a control token.

    llama.cpp puts it there too, or nowhere. So a chat's file says nowhere, and its template prints the first.
    """
    at_start = tokenizer.tokenize("a")[0]
    after_control_token = tokenizer.tokenize(f"{tokenizer.eos_token}a")[1:]
    return at_start.startswith(SPACE) and after_control_token == ["a"]


def name_in_file(name: str, tokenizer: Any) -> str:
    name = _PHI_3.sub(r"\1 3", name)
    return f"{name} with Phi-3's tokenizer" if _strips_as_phi_3(tokenizer) else name


def tokenizer_differences(tokenizer: Any, template: str) -> Iterator[str]:
    if _strips_as_phi_3(tokenizer):
        return
    for token in tokenizer.added_tokens_decoder.values():
        if (token.lstrip or token.rstrip) and token.content in template:
            yield (
                f"Training dropped white space next to {token.content!r}, but llama.cpp and Ollama keep it. "
                "Send messages with none at their ends."
            )
            return


def _strips_as_phi_3(tokenizer: Any) -> bool:
    tokens = tokenizer.added_tokens_decoder.values()
    return {token.content for token in tokens} >= _PHI_3_TOKENS and any(token.rstrip for token in tokens)
