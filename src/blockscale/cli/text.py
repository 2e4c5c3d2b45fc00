"""Text for terminals. Names and values come from people's files, so nothing in them may act as a control."""

import json
import sys
from collections.abc import Collection, Sequence
from typing import Any

import click


def printable(text: object) -> str:
    """One line, with control characters, direction overrides and stray bytes as visible escapes."""
    return "".join(char if char.isprintable() else _escape(char) for char in str(text))


def _escape(char: str) -> str:
    if "\udc80" <= char <= "\udcff":  # how Python carries a byte that is not UTF-8
        return f"\\x{ord(char) - 0xDC00:02x}"
    return char.encode("unicode_escape").decode()


def say(line: object = "", *, err: bool = False) -> None:
    """Print one line, even where the terminal's encoding lacks some of its characters."""
    encoding = getattr(sys.stderr if err else sys.stdout, "encoding", None) or "utf-8"
    click.echo(printable(line).encode(encoding, "backslashreplace").decode(encoding), err=err)


def warn(message: object) -> None:
    say(f"warning: {message}", err=True)


def say_json(document: Any) -> None:
    """One line of ASCII."""
    click.echo(json.dumps(document, allow_nan=False))


def say_table(rows: Sequence[Sequence[object]], *, right: Collection[int] = (), indent: int = 2) -> None:
    """Aligned columns; those whose index is in `right` are flush right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (
            cell.rjust(widths[i]) if i in right else cell.ljust(widths[i]) for i, cell in enumerate(row)
        )
        say((" " * indent + "  ".join(padded)).rstrip())
