import grimp
import pytest

from blockscale.simd import sources


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Writes files of a package of our name, and gives the digest of its builder."""

    def forget():
        sources._read.cache_clear()
        sources._source.cache_clear()
        sources._members.cache_clear()

    def write(**files):
        for name, text in files.items():
            path = tmp_path / "blockscale" / "kernels" / f"{name}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        forget()
        return sources.source_digest("blockscale.kernels.builder")

    monkeypatch.setattr(sources, "_ROOT", tmp_path)
    (tmp_path / "blockscale").mkdir()
    (tmp_path / "blockscale" / "__init__.py").touch()
    yield write
    forget()


@pytest.mark.parametrize(
    "spelling",
    [
        "from blockscale.kernels.callee import step",
        "from blockscale.kernels import callee",
        "from blockscale.kernels import (\n    constant,  # (a remark)\n    callee as c,\n)",
        "from blockscale.kernels import constant, \\\n    callee",
        "import numpy, blockscale.kernels.callee as c",
        "import os; import blockscale.kernels.callee",
        "from . import callee",
        "from .callee import *",
        "from ..kernels.callee import step",
        "def build():\n    if True: from .callee import step",
        "# Read from the far end, or from ... import nothing.\nfrom . import callee",
    ],
)
def test_an_import_is_followed_however_it_is_spelled(package, spelling):
    first = package(__init__="", builder=spelling, callee="from . import deep", deep="", other="")
    assert package(other="edited = True") == first
    assert len({first, package(deep="edited = True"), package(__init__="edited = True")}) == 3


def test_no_import_that_the_linter_sees_is_missed():
    graph = grimp.build_graph("blockscale", cache_dir=None)
    for module in graph.modules:
        imported = graph.find_modules_directly_imported_by(module) - {"blockscale"}
        assert imported <= sources._read(module)[1], module
