"""The picture that `eval --plot` draws."""

import io
import warnings
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from blockscale.cli.text import printable
from blockscale.words import axis_unit

_MARKERS = "osD^vP<X>"


def draw(rows: list[dict[str, Any]], file_format: str) -> bytes:
    """Mean KLD against size, or perplexity where there is no base. A legend keeps the names apart."""
    key = "kld" if "kld" in rows[0] else "ppl"
    unit, scale = axis_unit(max(row["size"] for row in rows))
    names = [Path(row["model"]).name for row in rows]
    if len(set(names)) < len(names):
        names = [row["model"] for row in rows]

    figure = Figure(figsize=(7, 4.5), dpi=150)
    axes = figure.subplots()
    points = [
        axes.errorbar(
            row["size"] / scale, row[key], row[f"{key}_error"], fmt=_MARKERS[index % len(_MARKERS)], capsize=3
        )
        for index, row in enumerate(rows)
    ]
    values = [row[key] for row in rows]
    if 0 < 10 * min(values) < max(values):
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    elif key == "kld":
        axes.set_ylim(bottom=0)
    measure = (
        f"Mean KL divergence from {_literal(Path(rows[0]['base']).name)}" if key == "kld" else "Perplexity"
    )
    axes.set_title(measure, loc="left")
    axes.set_xlabel(f"Size of the weights ({unit})")
    axes.set_ylabel("Lower is better; bars are standard errors")
    axes.margins(x=0.08)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(
        points, [_literal(name) for name in names], loc="upper left", bbox_to_anchor=(1, 1), frameon=False
    )
    picture = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(picture, format=file_format, bbox_inches="tight")
    return picture.getvalue()


def _literal(name: str) -> str:
    return printable(name).replace("$", r"\$")
