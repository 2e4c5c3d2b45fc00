"""A checkpoint's JSON and text files, whose encoding is never guessed."""

import json
from pathlib import Path
from typing import Any

from blockscale.errors import BlockscaleError, reading
from blockscale.files.gguf.foreign import SNIFF_BYTES, refuse_placeholder

# The largest tokenizer.json files are a sixth of this.
MAX_TEXT_BYTES = 200_000_000


def read_bytes(path: Path) -> bytes:
    with reading(path):
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise BlockscaleError(f"{path} is over {MAX_TEXT_BYTES // 10**6} MB, the limit for such a file")
        data = path.read_bytes()
    refuse_placeholder(path, data[:SNIFF_BYTES])
    return data


def read_text(path: Path) -> str:
    """With any byte-order mark removed, and every line ending a line feed."""
    try:
        return read_bytes(path).decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise _not_utf8(path, error) from error


def read_json_value(path: Path) -> Any:
    data = read_bytes(path)
    try:
        return json.loads(data)
    except UnicodeDecodeError as error:
        raise _not_utf8(path, error) from error
    except (ValueError, RecursionError) as error:
        raise BlockscaleError(f"{path} is not valid JSON ({error}); mend it or download it again") from error


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(content := read_json_value(path), dict):
        raise BlockscaleError(f"{path} does not hold a JSON object; download it again")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def read_generation_config(folder: Path) -> tuple[dict[str, Any] | None, list[str]]:
    """Also gives warnings. As in transformers, one that cannot be read counts as absent."""
    path = folder / "generation_config.json"
    try:
        return read_json(path) if path.exists() else None, []
    except BlockscaleError as error:
        return None, [f"took the end tokens from config.json, and no sampling settings, since {error}"]


def _not_utf8(path: Path, error: UnicodeDecodeError) -> BlockscaleError:
    return BlockscaleError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8")
