"""Counts of the rows that were read, truncated, changed and dropped, and the messages that report them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from engine.data.reading.record import place_of

# Reasons to drop a row. Each completes a sentence such as "3 rows ...".
TRUNCATED = "had no token to train on within max_length"
TOO_LONG = "were over max_length"
SAME_SIDES = "had the same chosen and rejected within max_length"
_MOST_NOTES = 100

# Where a row comes from: the number of its source, its row and its line.
Origin = tuple[int, int, int]
# For each message, the number of rows that it applies to, followed by the first such row's origin.
Tally = dict[str, list[int]]


@dataclass
class Counts:
    """This is cached with the tokens as JSON. It holds no path, since the same data may be read from another one."""

    max_length: int
    rows: int = 0
    shapes: dict[str, int] = field(default_factory=dict)
    cut: int = 0  # rows that were truncated to max_length
    dropped: Tally = field(default_factory=dict)
    notes: Tally = field(default_factory=dict)  # how rows had to be changed, and what of them is not used
    file_notes: list[str] = field(default_factory=list)  # about a whole file or column
    prompt_forms: list[str] = field(default_factory=list)  # "chat", "completion" or both
    template_needs: list[str] = field(default_factory=list)  # see `needs_of` in chat/turns.py

    def drop(self, reason: str, origin: Origin) -> None:
        self.dropped.setdefault(reason, [0, *origin])[0] += 1

    def note(self, text: str, origin: Origin) -> None:
        self.notes.setdefault(text, [0, *origin])[0] += 1

    def add(self, later: "Counts") -> None:
        """Add the counts of a later batch of rows."""
        self.rows += later.rows
        self.cut += later.cut
        for shape, count in later.shapes.items():
            self.shapes[shape] = self.shapes.get(shape, 0) + count
        for ours, theirs in ((self.dropped, later.dropped), (self.notes, later.notes)):
            for text, (count, *origin) in theirs.items():
                if text in ours or len(ours) < _MOST_NOTES:
                    ours.setdefault(text, [0, *origin])[0] += count
        self.prompt_forms = sorted({*self.prompt_forms, *later.prompt_forms})
        self.template_needs = sorted({*self.template_needs, *later.template_needs})

    def why_dropped(self, sources: Sequence[str]) -> str:
        reasons = []
        for reason, (count, source, row, line) in self.dropped.items():
            with_length = reason.replace("max_length", f"max_length {self.max_length}")
            reasons.append(f"{count:,} {with_length} (first {place_of(sources[source], row, line)})")
        return ", ".join(reasons)

    def losses(self, sources: Sequence[str]) -> str | None:
        if not self.cut and not self.dropped:
            return None
        return f"of {self.rows:,} rows, {self.cut:,} were truncated. Dropped: {self.why_dropped(sources) or 'none'}."

    def remarks(self, sources: Sequence[str]) -> Iterator[str]:
        for text, (count, source, row, line) in self.notes.items():
            yield f"{text} ({count:,} of the rows, first {place_of(sources[source], row, line)})"
        yield from self.file_notes
