import pytest
from peers import missing

from blockscale import BlockscaleError
from blockscale.files.hub import resolve_source


@pytest.fixture(scope="session")
def smollm():
    """The hub id of a small real model, which is then in the cache."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        resolve_source(name)
    except BlockscaleError as error:
        missing(str(error))
    return name
