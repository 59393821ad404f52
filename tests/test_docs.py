"""The manual's examples run, its links lead somewhere, and its reference is complete."""

import inspect
import re
from pathlib import Path

import pytest
from growkit.cli.main import growkit as command
from manual import run_page

import growkit

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def unreleased(page):
    """Whether the page shows a program that tests/released does not run already."""
    released = [file.read_text() for file in ROOT.glob(f"tests/released/*/programs/{page.stem}.py")]
    return examples(page) and "\n".join(examples(page)) not in released


@pytest.mark.parametrize("page", [page for page in PAGES if unreleased(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page, "\n".join(examples(page)))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("name", ["expand", "inspect", "verify"])
def test_every_option_is_in_the_reference(name):
    text = (ROOT / "docs" / "cli.md").read_text()
    flags = [flag for option in command.commands[name].params for flag in option.opts if flag.startswith("-")]
    assert [flag for flag in flags if f"`{flag}" not in text] == []


def test_every_public_name_has_a_docstring_and_is_in_the_reference():
    text = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in growkit.__all__ if not getattr(growkit, name).__doc__] == []
    arguments = list(inspect.signature(growkit.expand).parameters)
    assert [name for name in (*growkit.__all__, *arguments) if f"`{name}`" not in text] == []
