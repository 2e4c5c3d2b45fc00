"""`blockscale run`."""

from pathlib import Path
from typing import Any

import click

from blockscale.cli.options import PATH, generation_options


@click.command()
@click.argument("source", metavar="MODEL")
@click.option("-p", "--prompt", metavar="TEXT", help="The text to continue.")
@click.option("-f", "--file", type=PATH, metavar="FILE", help="Read the prompt from a text file.")
@click.option("--parse-special", is_flag=True, help="Recognise control tokens in the prompt.")
@generation_options
def command(source: str, prompt: str | None, file: Path | None, parse_special: bool, **options: Any) -> None:
    """Continue a text with MODEL: a GGUF, a checkpoint folder or a hub id.

    The continuation alone goes to stdout.
    """
    from blockscale.cli.progress import TerminalObserver
    from blockscale.cli.streaming import load_model, show
    from blockscale.files.plain_text import text_blocks

    if (prompt is None) == (file is None):
        raise click.UsageError("give the prompt with either -p TEXT or -f FILE")
    text = "".join(text_blocks(file, TerminalObserver())) if file else prompt or ""
    model, options = load_model(source, **options)
    show(model.generate(text, special=parse_special, **options), model.context)
