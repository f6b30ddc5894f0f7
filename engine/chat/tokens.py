"""A tokenizer's control tokens, and tokenizing text in which some of them are only mentioned."""

import copy
import re
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Encoding, normalizers

from engine.chat.fallbacks import SIGN
from engine.errors import InputError

IGNORED = -100  # the label of a token that is not trained on

_TAG = r"<[^<>\s]{1,80}>|\[[^\[\]\s]{1,80}\]"
_UNIT = re.compile(f"{_TAG}|.", re.DOTALL)
# Models write these inside their answers, so they keep their meaning in a message.
REASONING_OR_TOOL_TAG = re.compile(r"think|thought|reason|tool|function|arg_|python_tag|<\|channel>|<channel\|>", re.I)
# Put inside a token's text, it keeps the tokenizer from seeing the token. A normalizer then takes it out.
_BREAK = f"{SIGN}Br"


class ControlTokens:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = {id_: token for id_, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        self.ids = {token.content: id_ for id_, token in added.items()}
        self.special = {token.content for token in added.values() if token.special}
        # Some tokenizers have thousands, so those that look like tags are found by their form.
        others = sorted((text for text in self.ids if not re.fullmatch(_TAG, text)), key=len, reverse=True)
        self._candidate = re.compile("|".join([*map(re.escape, others), _TAG]))
        tokenizer("")  # which clears the truncation and padding that an earlier call has left in its state

    def find(self, text: str) -> list[str]:
        return [found for found in self._candidate.findall(text) if found in self.ids]

    def escape(self, value: Any, tokens: Collection[str], on_found: Callable[[str], object]) -> Any:
        """The same data, in whose texts `encode` will read these tokens as their characters."""

        def broken(found: re.Match[str]) -> str:
            if found[0] in tokens:
                on_found(found[0])
            elif found[0] in self.ids:
                return found[0]
            # One tag may stand inside what looks like another, as in [</s>].
            inside = self._candidate.sub(broken, found[0][1:])
            return found[0][0] + (_BREAK if found[0] in tokens else "") + inside

        def escaped(item: Any) -> Any:
            if isinstance(item, str):
                return self._candidate.sub(broken, item)
            if isinstance(item, dict):
                return {escaped(key): escaped(each) for key, each in item.items()}
            return list(map(escaped, item)) if isinstance(item, list) else item

        return escaped(value)

    def encode(self, text: str) -> Encoding:
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise InputError("model: its tokenizer cannot map tokens to text. Add a tokenizer.json to its folder.")
        core = self._unbreaking if _BREAK in text else self.tokenizer.backend_tokenizer
        return core.encode(text, add_special_tokens=False)

    @cached_property
    def _unbreaking(self) -> Any:
        core = copy.deepcopy(self.tokenizer.backend_tokenizer)
        for token in core.get_added_tokens_decoder().values():
            # It would be looked for after the normalizer, which has made it whole again.
            if token.normalized and token.content.strip():
                core.add_tokens([AddedToken(**token.__getstate__() | {"normalized": False})])
        steps = [normalizers.Replace(_BREAK, "")]
        core.normalizer = normalizers.Sequence([*steps, core.normalizer] if core.normalizer else steps)
        return core


def shared_text(first: str, second: str, start: int = 0) -> int:
    """How many characters `second` has in common with `first` from `start` on. It never ends inside a tag."""
    if second.startswith(first, start):
        return len(first)
    length = 0
    for unit in _UNIT.finditer(first):
        if not second.startswith(unit[0], start + length):
            break
        length = unit.end()
    return length
