"""The manual's plots, drawn from its own tables."""

import re
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

_BLUE, _ORANGE, _GREY = "#1f6fb4", "#d9730d", "#8a8a8a"
_LABELLED_ON_THE_LEFT = "Q4_0_ROCMFP4_COHERENT", "ROCmFP4, --calibrate", "Q3_0_ROCMFPX", "Q8_0_ROCMFPX"


def _rows(page: str, first_heading: str) -> list[list[str]]:
    tables = re.findall(rf"^\| {first_heading} \|.*\n.*\n((?:\|.*\n)+)", page, re.MULTILINE)
    lines = "".join(tables).replace("`", "").splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def _number(cell: str) -> float:
    return float(re.search(r"[\d.]+", cell.replace(",", ""))[0])


def _save(axes: Axes, path: Path) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.savefig(path, bbox_inches="tight", dpi=90)


def draw_quality(page: str, path: Path) -> None:
    axes = Figure(figsize=(9, 6.5)).subplots()
    presets = [(row[0], _number(row[1]) / 1e6, *map(_number, row[3:])) for row in _rows(page, "Preset")]
    files = [(row[0], _number(row[1]) / 1e6, _number(row[2])) for row in _rows(page, "File")]
    calibrated = [file for file in files if file[0].endswith(("--calibrate", "MB"))]
    axes.plot([p[1] for p in presets], [p[2] for p in presets], "x", color=_GREY, label="Preset")
    axes.plot([p[1] for p in presets], [p[3] for p in presets], "o", color=_BLUE, label="With an imatrix")
    axes.plot([f[1] for f in calibrated], [f[2] for f in calibrated], "s", color=_ORANGE, label="Calibrated")
    for _, size, plain, weighted in presets:
        axes.plot([size, size], [plain, weighted], color=_GREY, linewidth=0.5, zorder=0)
    for name, size, *_, kld in (*presets, *calibrated):
        offset, side = ((-6, -3), "right") if name in _LABELLED_ON_THE_LEFT else ((6, -3), "left")
        axes.annotate(name, (size, kld), offset, textcoords="offset points", ha=side, fontsize=8)
    axes.set(yscale="log", xlabel="File size (MB)", ylabel="Mean KL divergence from BF16 (lower is better)")
    axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.set_title("SmolLM2-135M-Instruct: quality against size", loc="left")
    axes.grid(alpha=0.2)
    axes.legend(frameon=False)
    _save(axes, path)


def draw_speed(page: str, path: Path) -> None:
    """Every row whose target is a least speed-up."""
    rows = [row for row in _rows(page, "What") if row[4].startswith("≥")]
    axes, places = Figure(figsize=(6, 0.2 * len(rows) + 1)).subplots(), range(len(rows))
    ratios = [_number(row[3]) for row in rows]
    colours = [_BLUE if row[5] == "yes" else _ORANGE for row in rows]
    axes.barh(places, [ratio - 1 for ratio in ratios], left=1, color=colours, height=0.7)
    axes.plot([_number(row[4]) for row in rows], places, "|", color="black", markersize=11)
    axes.set_yticks(places, [re.sub(r" \(.*\)", "", row[0]) for row in rows], fontsize=8)
    axes.set(xscale="log", ylim=(len(rows), -1), xlabel="Times the peer's speed")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_title("A tick marks the target; orange misses it", loc="left")
    axes.grid(axis="x", alpha=0.2)
    _save(axes, path)
