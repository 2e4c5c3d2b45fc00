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


def _sampling_option(*names: str, help: str, usual: float, **settings: Any) -> Decorator:
    return click.option(*names, help=f"{help}  [default: the model's, or {usual}]", **settings)


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
force_option = click.option("--force", is_flag=True, help="Replace the output if it exists.")
revision_option = click.option(
    "--revision", metavar="REV", help="A branch, tag or commit of a hub repository."
)
_threads_option = partial(click.option, "--threads", metavar="N", help="[default: every available core]")
threads_option = _threads_option(type=int)  # the job checks it
loading_options = _together(revision_option, _threads_option(type=click.IntRange(1, 1024)))
device_option = click.option(
    "--device",
    metavar="NAME",
    default="cpu",
    show_default=True,
    help="Where to run the model: cpu, auto, cuda[:N] (AMD too), mps, xpu or torch.",
)
generation_options = _together(
    click.option("-n", "--max-tokens", type=COUNT, metavar="N", help="[default: until the model stops]"),
    _sampling_option("--temperature", "--temp", type=float, metavar="T", help="0 is greedy.", usual=0.8),
    _sampling_option("--top-k", type=int, metavar="K", help="Keep the K likeliest; 0 keeps all.", usual=40),
    _sampling_option("--top-p", type=float, metavar="P", help="Keep this much probability.", usual=0.95),
    _sampling_option("--min-p", type=float, metavar="P", help="Drop below P times the best.", usual=0.05),
    _sampling_option("--repeat-penalty", type=float, metavar="X", help="Discourage recent tokens.", usual=1),
    _sampling_option("--repeat-last-n", type=int, metavar="N", help="How recent; -1 is all.", usual=64),
    click.option("--seed", type=int, metavar="N", help="[default: random]"),
    click.option("--stop", metavar="TEXT", multiple=True, help="Stop before this text. May be repeated."),
    click.option(
        "-c",
        "--context",
        type=POSITIVE,
        metavar="N",
        help="Tokens in all.  [default: 4096, and more for a long prompt]",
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
