"""The manual's examples run, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest
from quantizing import runnable_model

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    """A page's examples build on each other."""
    monkeypatch.chdir(tmp_path)
    for name in ("model.gguf", "model-BF16.gguf"):
        runnable_model(tmp_path / name)
    source = tmp_path / "example.py"  # Numba wants a file
    source.write_text("\n".join(examples(page)))
    runpy.run_path(str(source))


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {name}#{anchor}"
