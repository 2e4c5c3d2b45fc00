import os
from pathlib import Path

import pytest

from blockscale.simd.isa import host_isas

# Kernels compiled by the tests stay out of the user's own cache.
os.environ.setdefault("BLOCKSCALE_CACHE_DIR", str(Path(__file__).parent.parent / "build" / "kernel-cache"))


@pytest.fixture(params=list(host_isas()))
def isa(request, monkeypatch):
    """Runs a test on every path that this CPU has."""
    monkeypatch.setenv("BLOCKSCALE_ISA", request.param)
    return host_isas()[request.param]
