"""The contracts in pyproject.toml compare siblings, so they miss a circle through a package's __init__."""

import graphlib
import subprocess
import sys

import grimp


def test_no_module_imports_itself_by_any_path():
    graph = grimp.build_graph("blockscale", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    graphlib.TopologicalSorter(imports).prepare()


def test_a_star_import_leaves_torch_out_and_the_subpackages_are_still_attributes():
    program = """
import sys, blockscale
from blockscale import *
assert "torch" not in sys.modules and "torch" not in dir(blockscale)
blockscale.mx.DType, blockscale.tiling.Plan
"""
    subprocess.run([sys.executable, "-c", program], check=True)
