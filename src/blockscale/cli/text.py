"""Text for terminals. Names and values come from people's files, so nothing in them may act as a control."""

import json
import sys
from collections.abc import Collection, Sequence
from typing import Any

import click

from blockscale.errors import BlockscaleError
from blockscale.words import printable


def say(line: object = "", *, err: bool = False) -> None:
    """Print one line, even where the terminal's encoding lacks some of its characters."""
    encoding = getattr(sys.stderr if err else sys.stdout, "encoding", None) or "utf-8"
    click.echo(printable(line).encode(encoding, "backslashreplace").decode(encoding), err=err)


def require_stdout() -> None:
    """For a command whose only result goes there."""
    if sys.stdout is None:
        raise BlockscaleError(
            "stdout is closed, so the result would be lost; send it to a file or a terminal"
        )


def warn(message: object) -> None:
    say(f"warning: {message}", err=True)


def say_json(document: Any) -> None:
    """One line of ASCII."""
    click.echo(json.dumps(document, allow_nan=False))


def _columns(text: str) -> int:
    """Chinese takes two for each character, and an accent none."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len  # slow to import

    return cell_len(text)


def say_table(
    rows: Sequence[Sequence[object]], *, right: Collection[int] = (), indent: int = 2, fit: int | None = None
) -> None:
    """Aligned columns; those whose index is in `right` are flush right.

    Where the table would be wider than `fit`, a long first cell stands above the rest of its row.
    """
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_columns, column)) for column in zip(*cells, strict=True)]
    if fit and (surplus := indent + sum(widths) + 2 * (len(widths) - 1) - fit) > 0:
        widths[0] = max(0, widths[0] - surplus)
    for row in cells:
        if fit and _columns(row[0]) > widths[0]:
            from rich.cells import chop_cells

            for line in chop_cells(row[0], fit - indent):
                say(" " * indent + line)
            row[0] = ""
        gaps = (" " * (width - _columns(cell)) for cell, width in zip(row, widths, strict=True))
        padded = (gap + row[i] if i in right else row[i] + gap for i, gap in enumerate(gaps))
        say((" " * indent + "  ".join(padded)).rstrip())
