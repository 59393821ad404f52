"""The manual's examples run, its links lead somewhere, and its reference is complete."""

import inspect
import re
from pathlib import Path

import pytest
from growkit.cli.main import growkit as command

import growkit

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def write_language_model(folder):
    """Stands in for the folder that the guide's first command makes from a model on the hub."""
    from sweep_transformers import tiny
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"?": 3, "model": 4, "learn": 5}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("small")
    tiny("LlamaForCausalLM").save_pretrained("small")
    command(["expand", "small", "--channels", "64", "-o", folder], standalone_mode=False)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page.name == "language-models.md":
        write_language_model("wide")
    namespace = {"__name__": "example"}
    for code in examples(page):
        exec(compile(code, str(page), "exec"), namespace)
    assert "growkit" in namespace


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
