import re
from importlib import import_module
from pathlib import Path

import pytest

from nudgeflow.cli import COMMANDS

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("benchmarks/**/*.md")])
REFERENCE = (ROOT / "docs/reference.md").read_text(encoding="utf-8")


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.S | re.M)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_reference_lists_every_command():
    assert [name for name in COMMANDS if not re.search(rf"`{name}[` ]", REFERENCE)] == []


def test_every_public_python_name_exists():
    table = REFERENCE.partition("## Python names")[2].partition("## ")[0]
    rows = re.findall(r"^\| `([\w.]+)` \| (.*?) \|", table, re.M)
    assert rows
    for module, names in rows:
        for name in re.findall(r"`(\w+)`", names):
            assert hasattr(import_module(f"nudgeflow.{module}"), name), f"{module}.{name}"
