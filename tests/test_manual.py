"""The manual's examples run, its links lead somewhere, and the public names are the promised ones."""

import re
import runpy
from pathlib import Path

import pytest

import blockscale

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("page", ["README.md", "docs/formats.md", "docs/matmul.md", "docs/reductions.md"])
def test_examples(page, tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    for number, example in enumerate(examples):
        (tmp_path / f"{number}.py").write_text(example)
        runpy.run_path(str(tmp_path / f"{number}.py"))


def test_links():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_public_names():
    promised = """BlockscaleError LanguageModel QuantizedTensor cumsum decode encode layer_norm linear
    load log_softmax logsumexp matmul mean pack quantize_model rms_norm row_kernel softmax sum var"""
    assert sorted(blockscale.__all__) == promised.split()
    assert all(callable(getattr(blockscale, name)) for name in blockscale.__all__)
    assert blockscale.tiling.__all__ == ["Plan", "Prepared", "plan", "prepare", "tune"]
