"""A tokenizer's control tokens. When a message only mentions one, it is escaped and tokenized as plain text."""

import copy
import re
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Encoding, normalizers

from engine.chat.fallbacks import MARKER
from engine.errors import InputError

IGNORED = -100  # the label of a token that is not trained on

_TAG = r"<[^<>\s]{1,80}>|\[[^\[\]\s]{1,80}\]"
_TAG_OR_CHARACTER = re.compile(f"{_TAG}|.", re.DOTALL)
# Models write these inside their answers, so they keep their meaning in a message.
REASONING_OR_TOOL_TAG = re.compile(r"think|thought|reason|tool|function|arg_|python_tag|<\|channel>|<channel\|>", re.I)
# Put inside a control token's text, this keeps the tokenizer from recognizing it. A normalizer then removes it.
_ESCAPE = f"{MARKER}Br"


class ControlTokens:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = {id_: token for id_, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        self.ids = {token.content: id_ for id_, token in added.items()}
        self.special = {token.content for token in added.values() if token.special}
        # Some tokenizers have thousands of added tokens, so one pattern stands for all those that look like tags.
        others = sorted((text for text in self.ids if not re.fullmatch(_TAG, text)), key=len, reverse=True)
        self._candidate = re.compile("|".join([*map(re.escape, others), _TAG]))
        tokenizer("")  # clears the truncation and padding that an earlier call has left in its state

    def find(self, text: str) -> list[str]:
        return [found for found in self._candidate.findall(text) if found in self.ids]

    def escape(self, value: Any, tokens: Collection[str], on_found: Callable[[str], object]) -> Any:
        """A copy of `value` (text, or lists and dicts of it) in which `encode` treats `tokens` as plain text."""

        def escape_match(found: re.Match[str]) -> str:
            if found[0] in tokens:
                on_found(found[0])
            elif found[0] in self.ids:
                return found[0]
            # One tag may stand inside what looks like another, as in [</s>].
            inside = self._candidate.sub(escape_match, found[0][1:])
            return found[0][0] + (_ESCAPE if found[0] in tokens else "") + inside

        def escaped(item: Any) -> Any:
            if isinstance(item, str):
                return self._candidate.sub(escape_match, item)
            if isinstance(item, dict):
                return {escaped(key): escaped(each) for key, each in item.items()}
            return list(map(escaped, item)) if isinstance(item, list) else item

        return escaped(value)

    def encode(self, text: str) -> Encoding:
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise InputError("model: its tokenizer cannot map tokens to text. Add a tokenizer.json to its folder.")
        backend = self._unescaping_tokenizer if _ESCAPE in text else self.tokenizer.backend_tokenizer
        return backend.encode(text, add_special_tokens=False)

    @cached_property
    def _unescaping_tokenizer(self) -> Any:
        backend = copy.deepcopy(self.tokenizer.backend_tokenizer)
        for token in backend.get_added_tokens_decoder().values():
            # A normalized token is matched after the normalizer has removed the escape, so match it before instead.
            if token.normalized and token.content.strip():
                backend.add_tokens([AddedToken(**token.__getstate__() | {"normalized": False})])
        steps = [normalizers.Replace(_ESCAPE, "")]
        backend.normalizer = normalizers.Sequence([*steps, backend.normalizer] if backend.normalizer else steps)
        return backend


def shared_prefix_length(first: str, second: str, start: int = 0) -> int:
    """The length of the common prefix of `first` and `second[start:]`. That prefix never ends inside a tag."""
    if second.startswith(first, start):
        return len(first)
    length = 0
    for unit in _TAG_OR_CHARACTER.finditer(first):
        if not second.startswith(unit[0], start + length):
            break
        length = unit.end()
    return length
