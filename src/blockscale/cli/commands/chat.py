"""`blockscale chat`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any

import click

from blockscale.cli.options import generation_options
from blockscale.cli.text import say
from blockscale.errors import BlockscaleError


@click.command()
@click.argument("source", metavar="MODEL")
@click.option("--system", metavar="TEXT", help="The system message.  [default: the template's own]")
@generation_options
def command(source: str, system: str | None, **options: Any) -> None:
    """Talk to MODEL: a GGUF, a checkpoint folder or a hub id.

    Each line is a message; end one with a backslash to go on. /clear starts afresh, and /exit leaves.
    """
    from blockscale.cli.streaming import load_model, show

    model, options = load_model(source, **options)
    opening = [] if system is None else [{"role": "system", "content": system}]
    model.chat([*opening, {"role": "user", "content": "Hi"}], **options)  # a bad template shows at once
    interactive = sys.stdin.isatty()
    if interactive:
        say("/clear starts afresh, Ctrl-C stops a reply, and /exit or Ctrl-D leaves.", err=True)
    messages = opening
    for text in _messages(interactive):
        if text.strip() == "/exit":
            return
        if text.strip() == "/clear":
            messages = opening
            continue
        asked, reply = [*messages, {"role": "user", "content": text}], []
        try:
            generation = model.chat(asked, **options)
            show(generation, model.context)
            reply = [{"role": "assistant", "content": generation.text}]
        except BlockscaleError as error:
            if not interactive:
                raise
            say(f"error: {error}; /clear starts afresh", err=True)
        except KeyboardInterrupt:
            if not interactive:
                raise
        if reply:
            messages = asked + reply


def _messages(interactive: bool) -> Iterator[str]:
    prompted = interactive and sys.stdout.isatty()
    if prompted:
        with suppress(ImportError):
            import_module("readline")  # gives input() editing and history
    lines: list[str] = []
    while True:
        try:
            line = (
                input(("  " if lines else "> ") if prompted else "").removeprefix("\ufeff").removesuffix("\r")
            )
        except UnicodeDecodeError:
            raise BlockscaleError(f"the input is not {sys.stdin.encoding} text; convert it first") from None
        except KeyboardInterrupt:
            if not interactive:
                raise
            say(err=True)
            lines = []
            continue
        except EOFError:
            break
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            text, lines = "\n".join(lines), []
            if text.strip():
                yield text
    if lines:
        yield "\n".join(lines)
