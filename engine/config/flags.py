"""Config keys as command-line flags. Their values stay text, which the schema checks as it does a file's."""

import argparse
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

from engine.config.manual import describe_keys
from engine.config.other_tools.data import DATA_KEYS
from engine.config.other_tools.keys import COMPUTED, RENAMED
from engine.config.schema import Settings
from engine.config.values import TARGET_KEYS, as_list, as_target_list, is_regex, listed, tokens_to_add
from engine.errors import InputError, Problems

log = logging.getLogger(__name__)

# The keys that take several values, by how the values are joined.
_TOKEN_LISTS = {"add_tokens", *RENAMED["add_tokens"].split()}
_TARGET_LISTS = {name for key in TARGET_KEYS for name in (key, *RENAMED.get(key, "").split())}
_WORD_LISTS = {"gpu_memory", "report_to", *COMPUTED["train_embeddings"].split()}
_ITEM_LISTS = {
    "sweep",
    "columns",
    "chat_template_kwargs",
    "reward",
    *DATA_KEYS,
    *DATA_KEYS["data"],
    *DATA_KEYS["eval_data"],
}
_LISTS = _TOKEN_LISTS | _TARGET_LISTS | _WORD_LISTS | _ITEM_LISTS
_TRUE_WITHOUT_VALUE = ("recompute", "resume")  # besides the keys of type bool


class FlagParser(argparse.ArgumentParser):
    """Raises InputError for bad arguments. With a schema, it takes any `--key value` besides the options added to it.

    Keys outside the schema are other tools' or misspelt, which the translation tells apart.
    """

    def __init__(self, usage: str, description: str = "", schema: type[Settings] | None = None) -> None:
        super().__init__(
            usage=usage,
            description=description,
            formatter_class=_HelpFormatter,
            add_help=False,
            allow_abbrev=False,
        )
        self._schema = schema

    def list_keys_in_help(self) -> None:
        assert self._schema
        group = self.add_argument_group("keys")
        for key in describe_keys(self._schema):
            group.add_argument(f"--{key.name}", action=_CollectKey, nargs="*", help=key.help().replace("%", "%%"))

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        """The options, and in `keys` the value of each config key that is given."""
        if self._schema:
            for flag in {word.partition("=")[0] for word in arguments if word.startswith("--")} - {"--"}:
                with suppress(argparse.ArgumentError):  # the parser has it already
                    self.add_argument(flag, action=_CollectKey, nargs="*", dest="keys", help=argparse.SUPPRESS)
        options, unexpected = self.parse_known_args(_split_list_flags(arguments), argparse.Namespace(keys={}))
        if unexpected:
            self.error(f"{unexpected[0]}: unexpected argument")
        problems = Problems()
        for key, occurrences in options.keys.items():
            with problems.collect():
                options.keys[key] = self._value(key, occurrences)
        problems.raise_any()
        return options

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message.removeprefix('argument ')}. Write `{self.usage}`.")

    def _parse_optional(self, word: str) -> Any:
        """Only two dashes start a flag. argparse would also take values such as `-1e-4` or `->` for flags."""
        return super()._parse_optional(word) if word.startswith("--") else None

    def _value(self, key: str, occurrences: list[list[str]]) -> Any:
        """`occurrences` has the words after each `--key`."""
        values = [self._value_of_words(key, words) for words in occurrences]
        if len(values) == 1 or key not in _LISTS:
            return last_value(f"--{key}", values)
        if key in _TOKEN_LISTS:
            return [token for value in values for token in tokens_to_add(value)]
        if key in _TARGET_LISTS:
            return [name for value in values for name in as_target_list(value)]
        if key in _WORD_LISTS:
            return " ".join(word for value in values for word in as_list(value))
        return [item for value in values for item in listed(value)]

    def _value_of_words(self, key: str, words: list[str]) -> Any:
        assert self._schema
        field = self._schema.model_fields.get(key)
        if not words:
            is_switch = field is None or field.annotation is bool or key in _TRUE_WITHOUT_VALUE
            if key in _LISTS or not is_switch:
                raise InputError(f"--{key}: no value follows. Write --{key} VALUE.")
            return True
        if len(words) == 1:
            return words[0]
        if field and key not in _LISTS:
            raise InputError(f"--{key}: got {len(words)} values. Give one, in quotes if it has spaces.")
        if key in _TARGET_LISTS:
            joined = " ".join(words)
            if not is_regex(joined.removeprefix("[").removesuffix("]")):
                return as_list(joined)  # the shell may have split a list such as [a, b]
            return [name for word in words for name in as_target_list(word)]
        return " ".join(words) if key in _WORD_LISTS else words


def last_value(flag: str, values: Sequence[Any]) -> Any:
    """The value of a flag that takes only one, but may have been given several times."""
    if len(values) > 1:
        log.warning("%s is given %d times, and the last value is used: %s.", flag, len(values), values[-1])
    return values[-1]


def _split_list_flags(arguments: Sequence[str]) -> list[str]:
    """`--columns=a b` gives two values, where argparse would stop after the first."""
    words = []
    for word in arguments:
        flag, _, value = word.partition("=")
        is_list = flag.startswith("--") and _key_of(flag) in _LISTS
        words += [flag, value] if is_list and value and not value.startswith("--") else [word]
    return words


def _key_of(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


class _CollectKey(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        namespace.keys.setdefault(_key_of(option_string), []).append(values)


class _HelpFormatter(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=30, width=120)

    def _format_args(self, action: argparse.Action, default_metavar: str) -> str:
        """argparse would show every key as a list, since every key is declared with nargs="*"."""
        return str(action.metavar or "")
