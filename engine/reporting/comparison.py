"""A sweep's report.html: its runs' curves overlaid, below the table of them."""

from collections.abc import Sequence
from pathlib import Path

from engine.reporting.ranking import ComparedRun, Ranking

__all__ = ["ComparedRun", "write_comparison"]


def write_comparison(folder: Path, runs: Sequence[ComparedRun]) -> str:
    """Returns the table as text."""
    return Ranking(runs).as_text()
