"""Name what a file really is, when it is not the GGUF that its name promises."""

from pathlib import Path

from blockscale.errors import BlockscaleError

SNIFF_BYTES = 512
_PICKLE = "pickles can run code and are never opened, so use the model's safetensors or GGUF files"


def _placeholder(start: bytes) -> tuple[str, str] | None:
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        return "a git-lfs pointer", "fetch the real file with `git lfs pull`"
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        return "a web page", "download it again from the file's direct link, signed in if it is gated"
    return None


def refuse_placeholder(path: Path, start: bytes) -> None:
    """Recognise what a failed download leaves under any file's name."""
    if found := _placeholder(start):
        kind, remedy = found
        raise BlockscaleError(f"{path} is {kind}, not the file itself; {remedy}")


def foreign_kind(start: bytes) -> tuple[str, str] | None:
    """What a file with these first bytes is, and the remedy."""
    if not start:
        return "empty", "download it again"
    if found := _placeholder(start):
        return found
    if start[8:10] in (b'{"', b"{ ", b"{\n") and start[4:8] == bytes(4):
        return "a safetensors file", "give the folder that holds it and its config.json"
    if start.startswith(b"PK\x03\x04"):
        return "a zip archive or a pickled PyTorch checkpoint", f"unpack an archive; {_PICKLE}"
    if len(start) > 3 and start[0] == 0x80 and 2 <= start[1] <= 5 and start[2:4] != bytes(2):
        return "a Python pickle", _PICKLE
    if start.startswith((b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ")):
        return "a compressed file", "unpack it first"
    if start.startswith((b"lmgg", b"fmgg", b"tjgg")):
        return "in the old GGML format", "convert the original model again"
    if not start.strip(b"\0"):
        return "only zeros at its start, like an unfinished download", "download it again"
    if all(byte >= 32 or byte in b"\t\r\n" for byte in start):
        quoted = start.decode(errors="replace").strip()[:60]
        return f"text that begins {quoted!r}", "check the path, or download it again"
    return None


def not_gguf(path: Path, start: bytes) -> BlockscaleError:
    unknown = f"something that begins with the bytes {start[:4].hex(' ')}", "check the path"
    kind, remedy = foreign_kind(start) or unknown
    return BlockscaleError(f"{path} is not a GGUF file: it is {kind}; {remedy}")
