"""Options that commands share."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

Decorator = Callable[[Any], Any]

PATH = click.Path(path_type=Path, readable=False)
COUNT, POSITIVE = click.IntRange(0), click.IntRange(1)


def _together(*options: Decorator) -> Decorator:
    def decorate(function: Any) -> Any:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
force_option = click.option("--force", is_flag=True, help="Replace the output if it exists.")
revision_option = click.option(
    "--revision", metavar="REV", help="A branch, tag or commit of a hub repository."
)
_threads_option = partial(click.option, "--threads", metavar="N", help="[default: every available core]")
threads_option = _threads_option(type=int)  # the job checks it
loading_options = _together(revision_option, _threads_option(type=click.IntRange(1, 1024)))
generation_options = _together(
    click.option("-n", "--max-tokens", type=COUNT, metavar="N", help="[default: until the model stops]"),
    click.option("--temperature", "--temp", type=float, metavar="T", help="0 is greedy.  [default: 0.8]"),
    click.option("--top-k", type=int, metavar="K", help="Keep the K likeliest; 0 keeps all.  [default: 40]"),
    click.option("--top-p", type=float, metavar="P", help="Keep this much probability.  [default: 0.95]"),
    click.option("--min-p", type=float, metavar="P", help="Drop below P times the best.  [default: 0.05]"),
    click.option("--seed", type=int, metavar="N", help="[default: random]"),
    click.option("--stop", metavar="TEXT", multiple=True, help="Stop before this text. May be repeated."),
    click.option(
        "-c",
        "--context",
        type=POSITIVE,
        metavar="N",
        help="Tokens in all.  [default: the model's, up to 4096]",
    ),
    loading_options,
)


def chunk_options(smallest: int) -> Decorator:
    return _together(
        click.option(
            "-c",
            "--context",
            type=click.IntRange(smallest),
            metavar="N",
            default=512,
            show_default=True,
            help="Tokens per chunk.",
        ),
        click.option("--chunks", type=POSITIVE, metavar="N", help="Use only the first N.  [default: all]"),
    )
