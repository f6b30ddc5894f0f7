import os
import re

import pytest

from tests.support.manual import PAGES, prose_of
from tests.support.ranks import ROOT


def links_of(page):
    """Each local link, as a path from the repository's root and an anchor."""
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page)):
        path, _, anchor = target.partition("#")
        yield os.path.relpath((ROOT / page).parent / path, ROOT) if path else page, anchor


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)$", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def exists(path, anchor):
    return (ROOT / path).exists() and (not anchor or anchor in anchors_of(path))


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    assert [link for link in links_of(page) if not exists(*link)] == []


def test_the_readme_links_to_every_page():
    assert set(PAGES) - {path for path, _ in links_of("README.md")} == {"README.md"}


def test_pages_that_the_code_names_exist():
    named = {
        link
        for folder in ("engine", "benchmarks", "examples")
        for file in (ROOT / folder).rglob("*.py")
        for link in re.findall(r"(docs/[\w-]+\.md)#?([\w-]*)", file.read_text())
    }
    assert named
    assert [link for link in named if not exists(*link)] == []
