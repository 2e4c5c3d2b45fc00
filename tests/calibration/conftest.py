import pytest
from calibrating import tiny_gguf, write_text


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return tiny_gguf("llama", tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("text"))


@pytest.fixture
def without_refitting(monkeypatch):
    """A block keeps the units that its levels were chosen under."""
    monkeypatch.setattr("blockscale.calibration.fitting.units._refitted", lambda outcome, *_: outcome)
