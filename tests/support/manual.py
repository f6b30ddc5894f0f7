"""The manual's pages, and the code in them."""

import re
from typing import NamedTuple

from tests.support.ranks import ROOT

PAGES = ["README.md", "CHANGELOG.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    language: str
    text: str


def blocks_of(page):
    return [Block(*found) for found in _FENCED.findall((ROOT / page).read_text())]


def prose_of(page):
    return _FENCED.sub("", (ROOT / page).read_text())
