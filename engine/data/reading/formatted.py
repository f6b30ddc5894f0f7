"""Makes an instruction and an output of any columns, as prompt_format and answer_format say."""

from collections.abc import Collection
from typing import Any, NamedTuple

from engine.config.formats import columns_in, filled
from engine.data.reading.cells import is_blank, text_for_format
from engine.data.reading.record import MOST_CHARACTERS, plain_name, too_large
from engine.errors import InputError, suggest


class RowFormat(NamedTuple):
    setting: str  # prompt_format or answer_format
    text: str
    names: dict[str, str]  # for each column as the format writes it, its plain name

    @classmethod
    def of(cls, setting: str, text: str) -> "RowFormat":
        return cls(setting, text, {name: plain_name(name) for name in columns_in(text)})

    def has_any(self, row_keys: Collection[str]) -> bool:
        return any(plain_name(key) in self.names.values() for key in row_keys)

    def fill(self, row: dict[str, Any], place: str) -> str:
        """The format with the row's cells. It is empty if they all are, so that such a row is dropped and counted."""
        keys = {name: self._key_of(name, row, place) for name in self.names}
        cells = {name: text_for_format(row, key, place) for name, key in keys.items()}
        if all(map(is_blank, cells.values())):
            return ""
        if sum(len(cell) * self.text.count(f"{{{name}}}") for name, cell in cells.items()) > MOST_CHARACTERS:
            raise too_large(place)
        return filled(self.text, cells)

    def _key_of(self, name: str, row: dict[str, Any], place: str) -> str:
        if name in row:
            return name
        matches = [key for key in row if plain_name(key) == self.names[name]]
        if len(matches) > 1:
            raise InputError(f"{place}: {matches[0]!r} and {matches[1]!r} count as one column. Remove one.")
        if not matches:
            raise InputError(
                f"{place}: {self.setting} has {{{name[:80]}}}, but the row has no such column."
                f"{suggest(name[:80], row)} Its columns are {', '.join(row)[:200]}. Fix the row or --{self.setting}, "
                "in which a brace that is text is written twice."
            )
        return matches[0]
