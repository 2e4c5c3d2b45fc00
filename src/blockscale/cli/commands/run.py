"""`blockscale run`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from blockscale.cli.options import PATH, generation_options
from blockscale.cli.repeats import WarnsOfRepeats
from blockscale.cli.text import require_stdout, say

if TYPE_CHECKING:
    from blockscale.files.model import Model


@click.command(cls=WarnsOfRepeats)
@click.argument("source", metavar="MODEL")
@click.option("-p", "--prompt", metavar="TEXT", help="The text to continue.")
@click.option("-f", "--file", type=PATH, metavar="FILE", help="Read the prompt from a text file; - is stdin.")
@click.option("--parse-special", is_flag=True, help="Recognise control tokens in the prompt.")
@generation_options
def command(
    source: str,
    prompt: str | None,
    file: Path | None,
    parse_special: bool,
    revision: str | None,
    context: int | None,
    threads: int | None,
    **options: Any,
) -> None:
    """Continue a text with MODEL: a GGUF, a checkpoint folder or a hub id.

    The continuation alone goes to stdout.
    """
    from blockscale.cli.streaming import generation_keywords, load_model, show
    from blockscale.files.plain_text import checked_text
    from blockscale.models.source import open_model
    from blockscale.tokenizer.chat_template import KEY

    if (prompt is None) == (file is None):
        raise click.UsageError("give the prompt with either -p TEXT or -f FILE")
    require_stdout()
    file, options = file and checked_text(file), generation_keywords(options)
    opened = open_model(source, revision)
    tokens = _file_tokens(opened, file, parse_special, context) if file else None
    model = load_model(opened, context, threads)
    generation = model.generate(prompt or tokens or "", special=parse_special, **options)
    show(generation, model.context)
    is_empty = generation.stop_reason == "end" and not generation.text.strip()
    is_question = (prompt or model.detokenize((tokens or [])[-8:])).rstrip().endswith(("?", "\uff1f"))
    if KEY in opened.metadata and not parse_special and (is_empty or is_question):
        say("note: `run` only continues a text; to get an answer, use `blockscale chat`", err=True)
    elif is_empty:
        say("note: the model took the text as finished", err=True)


def _file_tokens(model: "Model", path: Path, special: bool, context: int | None) -> list[int]:
    """Before any weight is loaded, since a file may well be too long."""
    from blockscale.cli.progress import TerminalObserver
    from blockscale.files.plain_text import text_blocks
    from blockscale.models.architecture import network_for
    from blockscale.runtime.prompts import encode_prompt
    from blockscale.tokenizer.tokenizer import Tokenizer

    longest = context or network_for(model).context_length
    return encode_prompt(Tokenizer(model), text_blocks(path, TerminalObserver()), special, longest, path)
