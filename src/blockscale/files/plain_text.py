"""Text files as people save them, read in blocks."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from blockscale.errors import BlockscaleError
from blockscale.files.gguf.cursor import open_input

_BLOCK = 2**16
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_WINDOWS_1252 = {0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(0x80, 0x100)}


def text_blocks(path: Path, warn: Callable[[str], None]) -> Iterator[str]:
    """With no byte order mark, "\\n" for every line ending, and no line ending at the very end."""
    not_text = BlockscaleError(f"{path} is not plain text; unpack it, or save it as UTF-8")
    with open_input(path) as file:
        encoding = _encoding(file.read(_BLOCK))
        file.seek(0)
        errors = "surrogateescape" if encoding == "utf-8-sig" else "strict"
        held, warned = "", False
        with io.TextIOWrapper(file, encoding, errors) as reader:
            try:
                while block := reader.read(_BLOCK):
                    if "\0" in block:
                        raise not_text
                    if _STRAY_BYTE.search(block):
                        if not warned:
                            warn(f"{path} is not all UTF-8; the other bytes are read as Windows-1252")
                        block, warned = block.translate(_WINDOWS_1252), True
                    yield held + block.removesuffix("\n")
                    held = "\n" if block.endswith("\n") else ""
            except UnicodeError:
                raise not_text from None


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    # UTF-16 without a mark shows in the zero half of its ASCII characters.
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(len(start) // 20, 10 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"
