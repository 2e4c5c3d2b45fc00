"""`blockscale export`."""

from typing import Any

import click

from blockscale.cli.options import PATH, force_option, json_option, threads_option
from blockscale.cli.repeats import WarnsOfRepeats
from blockscale.cli.text import say
from blockscale.words import format_size


@click.command(cls=WarnsOfRepeats)
@click.argument("source", metavar="FILE", type=PATH)
@click.option("-o", "--output", metavar="PATH", help="A file or a folder.  [default: NAME-TO.gguf here]")
@click.option(
    "--to",
    type=click.Choice(["stock", "rocmfpx", "turboquant", "rocmfpx111"]),
    default="stock",
    show_default=True,
    help="Stock llama.cpp's types, or the same types under that fork's ids.",
)
@threads_option
@click.option("--dry-run", is_flag=True, help="Show each tensor's type and size, and write nothing.")
@json_option
@force_option
def command(as_json: bool, **options: Any) -> None:
    """Rewrite the GGUF FILE for stock llama.cpp or for another fork, with no change to any weight.

    For stock llama.cpp, each ROCm tensor goes to the smallest type that holds its values exactly.
    """
    from blockscale.cli.progress import shown_progress
    from blockscale.cli.summary import show_result
    from blockscale.jobs.export import export_model

    with shown_progress() as observer:
        result = export_model(**options, observer=observer)
    show_result(result, observer.warnings_shown, as_json)
    if not as_json:
        growth = result.size / result.source_size - 1
        cost = f"{abs(growth):.1%} {'larger' if growth > 0 else 'smaller'} than"
        outcome = (
            "No weight would change. The file would be"
            if result.dry_run
            else "No weight has changed. The file is"
        )
        say(
            f"{outcome} {cost if round(growth, 3) else 'as large as'} its source "
            f"({format_size(result.source_size)}, {result.source_bits_per_weight:.2f} bits per weight)."
        )
