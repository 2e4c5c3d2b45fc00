"""Text files as people save them, read in blocks."""

import codecs
import io
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from blockscale.errors import BlockscaleError
from blockscale.files.piped_text import open_text, rereadable
from blockscale.progress import Observer

_BLOCK = 2**16
# A guess from a file's start cannot foresee a later byte, and makes all of a UTF-8 text Windows-1252 for
# the sake of an early one. So that encoding is not guessed: it is how each byte that is not UTF-8 is read.
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_WINDOWS_1252 = {0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(0x80, 0x100)}


def text_blocks(path: Path, observer: Observer) -> Iterator[str]:
    """With no byte order mark, "\\n" for every line ending, and no line ending at the very end."""
    path = rereadable(path)
    with open_text(path) as file:
        encoding = _encoding(file.read(_BLOCK))
    with open_text(path) as file:
        yield from _decoded(path, file, encoding, observer)


def checked_text(path: Path) -> Path:
    """The path as `rereadable` gives it, once its start has shown that there is text to read."""
    next(text_blocks(path := rereadable(path), Observer()), None)
    return path


def decoded_blocks(path: Path, file: BinaryIO, observer: Observer) -> Iterator[str]:
    """The same, of a file that is open and can seek."""
    encoding = _encoding(file.read(_BLOCK))
    file.seek(0)
    return _decoded(path, file, encoding, observer)


def _decoded(path: Path, file: BinaryIO, encoding: str, observer: Observer) -> Iterator[str]:
    def not_text(cause: str) -> BlockscaleError:
        return BlockscaleError(f"{path} is not plain text, since it {cause}; unpack it, or save it as UTF-8")

    held, warned = "", False
    with io.TextIOWrapper(file, encoding, "surrogateescape" if encoding == "utf_8_sig" else None) as reader:
        try:
            while block := reader.read(_BLOCK):
                if "\0" in block:
                    raise not_text("holds a NUL character")
                if _STRAY_BYTE.search(block):
                    if not warned:
                        observer.warned(f"{path} is not all UTF-8; the other bytes are read as Windows-1252")
                    block, warned = block.translate(_WINDOWS_1252), True
                yield held + block.removesuffix("\n")
                held = "\n" if block.endswith("\n") else ""
        except UnicodeError:
            raise not_text("is neither UTF-8 nor whole UTF-16") from None


def _encoding(start: bytes) -> str:
    from charset_normalizer import from_bytes  # slow to import

    # Left to choose, it takes many a short text for UTF-16, or swaps its bytes. So UTF-16 without a mark
    # is on offer only where the zero halves of ASCII characters show it.
    (few, _), (many, order) = sorted([(start[::2].count(0), "be"), (start[1::2].count(0), "le")])
    unmarked = [f"utf_16_{order}"] if many > max(len(start) // 20, 10 * few) else []
    whole = re.sub(rb"[\xd8-\xdf]", b" ", start)  # it rejects a sample that ends in half a surrogate pair
    found = from_bytes(whole, cp_isolation=["utf_16", "utf_32", *unmarked], threshold=math.inf).best()
    cut_short = start.startswith((codecs.BOM_LE, codecs.BOM_BE))
    return found.encoding if found else "utf_16" if cut_short else "utf_8_sig"
