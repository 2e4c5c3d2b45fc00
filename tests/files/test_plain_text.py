import gzip

import pytest
from calibrating import Warnings
from piping import piped

from blockscale import BlockscaleError
from blockscale.files import piped_text
from blockscale.files.plain_text import checked_text, text_blocks

TEXT = "Größere Mühlen € mahlen\n\n" * 9000
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


@pytest.fixture
def heard():
    return Warnings()


@pytest.fixture
def read(tmp_path, heard):
    def read(data):
        (tmp_path / "text").write_bytes(data)
        return "".join(text_blocks(tmp_path / "text", heard))

    return read


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_way_of_saving_gives_the_text_less_its_last_newline(read, heard, encoding, newline):
    assert read(TEXT.replace("\n", newline).encode(encoding)) == TEXT[:-1]
    assert len(heard.messages) == (encoding == "cp1252")


@pytest.mark.parametrize(
    "text", ["", "a", "Hi", "é", "ääliö", "a[i]^=~b;", "\x1b[31mERR\x1b[0m", "charset=cp1251 à"]
)
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_short_text(read, encoding, text):
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize("lead", range(4))
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
def test_a_character_across_the_end_of_a_block(read, encoding, lead):
    text = "a" * lead + "今😀" * 30_000
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize("before", ["", "Größe", "plain " * 20_000, TEXT], ids=len)
def test_a_stray_byte_spoils_nothing_around_it(read, before):
    assert read(before.encode() + b"\x92s " + "Mühle".encode()) == before + "\u2019s Mühle"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_pipe_can_be_read_in_part_and_then_twice(heard, encoding, monkeypatch):
    monkeypatch.setattr(piped_text, "_IN_MEMORY", 100_000)
    with piped(TEXT.encode(encoding)) as path:
        path = checked_text(path)
        assert "".join(text_blocks(path, heard)) == "".join(text_blocks(path, heard)) == TEXT[:-1]


def test_an_endless_pipe_of_something_else_is_refused():
    with piped(bytes(999), endless=True) as path, pytest.raises(BlockscaleError, match="not plain text"):
        checked_text(path)


OTHER_FILES = {
    "gz": gzip.compress(TEXT.encode(), mtime=0),
    "cut": TEXT.encode("utf-16")[:-1],
    "cut, with no zero byte": "สวัสดี".encode("utf-16")[:-1],
    "unmarked, with zeros on both sides": ("こんにちは、世界。\u3000一\u3000\n" * 9000).encode("utf-16-le"),
    "zero": b"One zero byte does not make this line\0 UTF-16.",
}


@pytest.mark.parametrize("name", OTHER_FILES)
def test_other_files_are_refused(read, name):
    with pytest.raises(BlockscaleError, match="text is not plain text"):
        read(OTHER_FILES[name])


@pytest.mark.parametrize(
    ("text", "encoding"), [("Привет", "cp1251"), ("Dobrý večer", "cp1250"), ("今天", "gbk")]
)
def test_another_code_page_is_never_misread_in_silence(read, heard, text, encoding):
    read(text.encode(encoding))
    assert "not all UTF-8" in heard.messages[0]
