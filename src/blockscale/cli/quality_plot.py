"""The picture that `eval --plot` draws."""

import io
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from matplotlib import font_manager, rc_context, rcParams
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from blockscale.words import axis_unit, printable

_MARKERS = "osD^vP<X>"
_REGULAR = 400  # a font's weight


def draw(rows: list[dict[str, Any]], file_format: str) -> bytes:
    """Mean KLD against size, or perplexity where there is no base. A legend keeps the names apart."""
    names = [Path(row["model"]).name for row in rows]
    if len(set(names)) < len(names):
        names = [row["model"] for row in rows]
    base = Path(rows[0]["base"]).name if "kld" in rows[0] else ""
    families, missing = _fonts_for(map(printable, (base, *names)))
    base, *names = (_literal(name, missing) for name in (base, *names))
    picture = io.BytesIO()
    with rc_context({"font.family": families}):
        _figure(rows, names, base).savefig(picture, format=file_format, bbox_inches="tight")
    return picture.getvalue()


def _figure(rows: list[dict[str, Any]], names: list[str], base: str) -> Figure:
    key = "kld" if "kld" in rows[0] else "ppl"
    unit, scale = axis_unit(max(row["size"] for row in rows))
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
    axes.set_title(f"Mean KL divergence from {base}" if key == "kld" else "Perplexity", loc="left")
    axes.set_xlabel(f"Size of the weights ({unit})")
    axes.set_ylabel("Lower is better; bars are standard errors")
    axes.margins(x=0.08)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(points, names, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure


def _fonts_for(texts: Iterable[str]) -> tuple[list[str], set[str]]:
    """The usual font, then installed ones for what it lacks; and the characters that none has."""
    families = list(rcParams["font.family"])
    missing = set().union(*texts) - _characters_of(font_manager.findfont(font_manager.FontProperties()))
    # matplotlib's own last resort has a box for every character.
    for font in sorted(font_manager.fontManager.ttflist, key=lambda font: font.name):
        is_plain = font.style == "normal" and font.weight == _REGULAR and "Last Resort" not in font.name
        if missing and is_plain and (found := missing & _characters_of(font.fname)):
            families.append(font.name)
            missing -= found
    return families, missing


def _characters_of(font: str) -> set[str]:
    with suppress(OSError, RuntimeError):
        return set(map(chr, font_manager.get_font(font).get_charmap()))
    return set()


def _literal(name: str, missing: set[str]) -> str:
    shown = (ascii(char)[1:-1] if char in missing else char for char in printable(name))
    return "".join(shown).replace("$", r"\$")
