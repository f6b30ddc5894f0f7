"""What became of the rows that were read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from engine.data.reading.record import place_of

TRUNCATED = "lost every token to train on to max_length"
TOO_LONG = "were over max_length"
SAME_SIDES = "had the same chosen and rejected within max_length"
_MOST_NOTES = 100

Origin = tuple[int, int, int]  # source, row and line
Tally = dict[str, list[int]]  # the count of rows, then the first one's origin


@dataclass
class Counts:
    """It holds only what JSON can, and no path, since it is cached with the tokens."""

    max_length: int
    rows: int = 0
    shapes: dict[str, int] = field(default_factory=dict)
    cut: int = 0
    dropped: Tally = field(default_factory=dict)
    notes: Tally = field(default_factory=dict)  # how rows had to be changed, and what of them is not used
    file_notes: list[str] = field(default_factory=list)
    prompt_forms: list[str] = field(default_factory=list)
    template_needs: list[str] = field(default_factory=list)

    def drop(self, reason: str, origin: Origin) -> None:
        self.dropped.setdefault(reason, [0, *origin])[0] += 1

    def note(self, text: str, origin: Origin) -> None:
        self.notes.setdefault(text, [0, *origin])[0] += 1

    def add(self, later: "Counts") -> None:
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
        return ", ".join(
            f"{count:,} {reason.replace('max_length', f'max_length {self.max_length}')} "
            f"(first {place_of(sources[at], *where)})"
            for reason, (count, at, *where) in self.dropped.items()
        )

    def losses(self, sources: Sequence[str]) -> str | None:
        if not self.cut and not self.dropped:
            return None
        return f"of {self.rows:,} rows, {self.cut:,} were cut short. Dropped: {self.why_dropped(sources) or 'none'}."

    def remarks(self, sources: Sequence[str]) -> Iterator[str]:
        for text, (count, at, *where) in self.notes.items():
            yield f"{text} ({count:,} of the rows, first {place_of(sources[at], *where)})"
        yield from self.file_notes
