"""What became of the rows that were read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from engine.data.record import place_of

TRUNCATED = "lost every labelled token to max_length"

Origin = tuple[int, int, int]  # source, row and line


@dataclass
class Counts:
    """It holds only what JSON can, and no path, since it is cached with the tokens."""

    max_length: int
    rows: int = 0
    shapes: dict[str, int] = field(default_factory=dict)
    cut: int = 0
    split: int = 0
    dropped: dict[str, list[int]] = field(default_factory=dict)  # the count, then the first's source, row and line
    unused_columns: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    uses_template: bool = False
    template_tokens: list[int] = field(default_factory=list)  # the added tokens in rows that the template made

    def drop(self, reason: str, origin: Origin) -> None:
        self.dropped.setdefault(reason, [0, *origin])[0] += 1

    def add(self, later: "Counts") -> None:
        self.rows, self.cut, self.split = self.rows + later.rows, self.cut + later.cut, self.split + later.split
        for shape, count in later.shapes.items():
            self.shapes[shape] = self.shapes.get(shape, 0) + count
        for reason, (count, *origin) in later.dropped.items():
            self.dropped.setdefault(reason, [0, *origin])[0] += count
        self.notes = list(dict.fromkeys(self.notes + later.notes))
        self.uses_template |= later.uses_template
        self.template_tokens = sorted({*self.template_tokens, *later.template_tokens})

    def why_dropped(self, sources: Sequence[str]) -> str:
        return ", ".join(
            f"{count:,} {reason}{f' {self.max_length}' * (reason == TRUNCATED)} (first {place_of(sources[at], *where)})"
            for reason, (count, at, *where) in self.dropped.items()
        )

    def losses(self, sources: Sequence[str]) -> str | None:
        if not self.cut and not self.dropped:
            return None
        return f"of {self.rows:,} rows, {self.cut:,} were cut short. Dropped: {self.why_dropped(sources) or 'none'}."

    def remarks(self) -> Iterator[str]:
        yield from self.notes
        if self.split:
            yield f"{self.split:,} long texts were split into several rows."
        if self.unused_columns:
            yield f"Columns that are not used: {', '.join(self.unused_columns[:20])}."
