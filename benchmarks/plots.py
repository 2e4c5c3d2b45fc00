"""The manual's plots of quality, drawn from its own tables."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter
from page import number, rows

_BLUE, _ORANGE, _GREY = "#1f6fb4", "#d9730d", "#8a8a8a"
_LABELLED_ON_THE_LEFT = "Q4_0_ROCMFP4_COHERENT", "ROCmFP4, --calibrate", "Q3_0_ROCMFPX", "Q8_0_ROCMFPX"


def draw_quality(page: str, path: Path) -> None:
    axes = Figure(figsize=(9, 6.5)).subplots()
    presets = [(row[0], number(row[1]) / 1e6, *map(number, row[3:])) for row in rows(page, "Preset")]
    files = [(row[0], number(row[1]) / 1e6, number(row[2])) for row in rows(page, "File")]
    calibrated = [file for file in files if file[0].endswith(("--calibrate", "MB"))]
    axes.plot([p[1] for p in presets], [p[2] for p in presets], "x", color=_GREY, label="Preset")
    axes.plot([p[1] for p in presets], [p[3] for p in presets], "o", color=_BLUE, label="With an imatrix")
    axes.plot([f[1] for f in calibrated], [f[2] for f in calibrated], "s", color=_ORANGE, label="Calibrated")
    for _, size, plain, weighted in presets:
        axes.plot([size, size], [plain, weighted], color=_GREY, linewidth=0.5, zorder=0)
    for name, size, *_, kld in (*presets, *calibrated):
        offset, side = ((-6, -3), "right") if name in _LABELLED_ON_THE_LEFT else ((6, -3), "left")
        axes.annotate(name, (size, kld), offset, textcoords="offset points", ha=side, fontsize=8)
    _finish(axes, "SmolLM2-135M-Instruct", path)


def draw_stock_quality(page: str, path: Path) -> None:
    axes, table = Figure(figsize=(9, 6.5)).subplots(), rows(page, "Stock preset")
    for way, label, style, color in (
        ("imatrix", "llama-quantize, with an imatrix", "o-", _GREY),
        ("--calibrate", "blockscale --calibrate, the same preset", "s-", _BLUE),
        ("--for stock, that size", "blockscale --for stock --target-size", "D-", _ORANGE),
    ):
        points = [(number(row[2]) / 1e6, number(row[3])) for row in table if row[1] == way]
        axes.plot(*zip(*points, strict=True), style, color=color, label=label, linewidth=1)
    for name, _, size, kld, *_ in (row for row in table if row[1] == "imatrix"):
        axes.annotate(name, (number(size) / 1e6, number(kld)), (6, 4), textcoords="offset points", fontsize=8)
    _finish(axes, "granite-4.0-350m in stock llama.cpp, on prose", path)


def _finish(axes: Axes, subject: str, path: Path) -> None:
    axes.set(yscale="log", xlabel="File size (MB)", ylabel="Mean KL divergence from BF16 (lower is better)")
    axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.set_title(f"{subject}: quality against size", loc="left")
    axes.grid(alpha=0.2)
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.savefig(path, bbox_inches="tight", dpi=90)
