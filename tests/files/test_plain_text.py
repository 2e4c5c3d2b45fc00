import gzip

import pytest

from blockscale import BlockscaleError
from blockscale.files.plain_text import text_blocks

TEXT = "Größere Mühlen € mahlen\n\n" * 9000


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_every_way_of_saving_gives_the_text_less_its_last_newline(tmp_path, encoding, newline):
    (tmp_path / "text").write_text(TEXT, encoding, newline=newline)
    warnings = []
    assert "".join(text_blocks(tmp_path / "text", warnings.append)) == TEXT[:-1]
    assert len(warnings) == (encoding == "cp1252")


@pytest.mark.parametrize(
    "data", [gzip.compress(TEXT.encode(), mtime=0), TEXT.encode("utf-16")[:-1]], ids=["gz", "cut"]
)
def test_other_files_are_refused(tmp_path, data):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(BlockscaleError, match="text is not plain text"):
        list(text_blocks(tmp_path / "text", print))
