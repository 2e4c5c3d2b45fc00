"""`blockscale build-c-library`."""

from pathlib import Path

import click

from blockscale.cli.repeats import WarnsOfRepeats
from blockscale.cli.text import say


@click.command(cls=WarnsOfRepeats)
@click.option(
    "-o",
    "--output",
    metavar="FOLDER",
    type=click.Path(path_type=Path, file_okay=False),
    required=True,
    help="Where to put the header and the library.",
)
@click.option("--force", is_flag=True, help="Replace them if they exist.")
def command(output: Path, force: bool) -> None:
    """Build blockscale.h and a shared library with the MXFP8 and ROCmFP4 kernels.

    The library needs no Python, and runs on any CPU of this architecture. Building it needs a C compiler:
    cc, or the one that CC names.
    """
    from blockscale.capi.build import build_library

    paths = build_library(
        output, force=force, starting=lambda isa: say(f"note: compiling for {isa}", err=True)
    )
    for path in paths:
        say(f"Wrote {path}")
