"""Every relative link in the docs leads to a file, and every anchor to a heading."""

import re
from pathlib import Path
from urllib.parse import urlsplit

import pytest

ROOT = Path(__file__).resolve().parents[2]
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL]


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """The ids that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def links(page):
    """Yields the file and the anchor of each relative link and image."""
    for target in map(urlsplit, re.findall(r"\]\(([^)\s]+)\)", prose(page))):
        if not target.scheme:
            yield (page.parent / (target.path or page.name)).resolve(), target.fragment


def broken_links(page):
    """An anchor that two headings share counts as broken, since it may lead to the wrong one."""
    return [
        f"{file.name}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchors(file).count(anchor) != 1)
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_anchors_resolve(page):
    assert broken_links(page) == []


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# It's `here`\n```\n# Code\n```\n[a](#its-here) [b](#code) ![c](b.svg)\n")
    assert broken_links(page) == ["a.md#code", "b.svg#"]


def test_readme_links_to_every_page():
    assert set(MANUAL) - {file for file, _ in links(ROOT / "README.md")} == set()


def test_pages_that_the_code_names_exist():
    files = [ROOT / "Makefile"]
    for folder in ("src", "tests", "benchmarks"):
        files += (ROOT / folder).rglob("*.py")
    named = {name for file in files for name in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert named
    assert {name for name in named if not (ROOT / name).exists()} == set()
