"""`blockscale imatrix`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from blockscale.cli.options import (
    COUNT,
    PATH,
    chunk_options,
    device_option,
    force_option,
    json_option,
    loading_options,
)
from blockscale.cli.repeats import WarnsOfRepeats
from blockscale.cli.text import say, say_json, say_table, warn
from blockscale.words import counted

if TYPE_CHECKING:
    import numpy as np


@click.command(cls=WarnsOfRepeats)
@click.argument("source", metavar="[MODEL]", required=False)
@click.option("--text", type=PATH, metavar="FILE", help="The calibration text; - is stdin.")
@click.option(
    "-o",
    "--output",
    type=PATH,
    metavar="OUT",
    default="imatrix.gguf",
    show_default=True,
    help="The file to write.",
)
@click.option(
    "--output-format", type=click.Choice(["gguf", "dat"]), help="[default: dat if OUT ends in .dat]"
)
@click.option(
    "--in-file",
    "in_files",
    type=PATH,
    metavar="FILE",
    multiple=True,
    help="Add this imatrix. May be repeated.",
)
@chunk_options(smallest=1)
@click.option("--from-chunk", type=COUNT, metavar="N", default=0, help="Skip the first N chunks.")
@click.option("--parse-special", is_flag=True, help="Recognise control tokens in the text.")
@click.option("--process-output", is_flag=True, help="Also collect for the output head.")
@json_option
@force_option
@device_option
@loading_options
def command(output: Path, output_format: str | None, as_json: bool, **options: Any) -> None:
    """Collect an importance matrix by running MODEL over a text, or merge existing ones.

    MODEL is a GGUF, a checkpoint folder or a hub id. It is read a layer at a time.
    """
    from blockscale.cli.progress import shown_progress
    from blockscale.jobs.imatrix import make_imatrix

    if bool(options["source"]) != bool(options["text"]) or not (options["source"] or options["in_files"]):
        raise click.UsageError("give a MODEL with --text FILE, or files to merge with --in-file, or both")
    legacy = output_format == "dat" if output_format else output.suffix.lower() == ".dat"
    with shown_progress(quiet_seconds=1) as observer:
        totals = make_imatrix(output=output, legacy=legacy, **options, observer=observer)
    experts = {name: counts.astype(int) for name, counts in totals.counts.items() if len(counts) > 1}
    if as_json:
        summary = {"output": str(output), "entries": len(totals.sums), "chunks": totals.chunk_count}
        say_json(summary | {"expert_counts": {name: counts.tolist() for name, counts in experts.items()}})
    else:
        _show_coverage(experts)
        tensors = counted(len(totals.sums), "tensor")
        say(f"Wrote {output}: {tensors}, from {counted(totals.chunk_count, 'chunk')}")
    if partial := sum(not counts.all() for counts in experts.values()):
        warn(
            f"no token reached some experts of {counted(partial, 'tensor')}, and those will be quantized "
            "without weighting; use a longer or more varied text"
        )


def _show_coverage(experts: "dict[str, np.ndarray]") -> None:
    """A layer's expert tensors share their routing, and so a line."""
    layers = {(name.rsplit(".", 2)[0], *sorted(counts.tolist())) for name, counts in experts.items()}
    rows = [
        [
            layer,
            f"{sum(map(bool, counts))} of {len(counts)}",
            *(f"{counts[i]:,}" for i in (0, len(counts) // 2, -1)),
        ]
        for layer, *counts in sorted(layers, key=lambda row: (len(row[0]), row))
    ]
    if rows:
        say_table([["layer", "experts reached", "fewest tokens", "median", "most"], *rows], right=range(1, 5))
