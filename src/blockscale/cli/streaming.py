"""What the commands that run a model share: loading it, and showing its text as it comes."""

import re
import sys
from collections.abc import Iterable
from typing import Any

from blockscale.backends.cpu.device import Cpu
from blockscale.cli.progress import shown_progress
from blockscale.cli.text import say, warn
from blockscale.files.model import Model
from blockscale.runtime.engine import Engine
from blockscale.runtime.generation import Generation
from blockscale.runtime.language_model import LanguageModel
from blockscale.runtime.sampling import Sampling
from blockscale.simd.threads import thread_count
from blockscale.words import printable

# Control characters but for tab and line feed, and the marks that reorder text.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def generation_keywords(options: dict[str, Any]) -> dict[str, Any]:
    """Those that were given, checked before the wait."""
    given = {name: value for name, value in options.items() if value is not None}
    Sampling(**{name: value for name, value in given.items() if name not in ("max_tokens", "stop")})
    return given


def load_model(opened: Model, context: int | None, threads: int | None) -> LanguageModel:
    with shown_progress(quiet_seconds=1) as observer:
        model = LanguageModel(Engine(opened, Cpu(thread_count(threads)), observer), context)
    show_remarks(model.notes, opened)
    return model


def show_remarks(remarks: Iterable[str], model: Model) -> None:
    for remark in remarks:
        if remark in model.warnings:
            warn(remark)
        else:
            say(f"note: {remark}", err=True)


def show(generation: Generation, context: int) -> None:
    """A pipe gets the text as it is, and a terminal gets escapes in place of controls."""
    encoding, terminal = sys.stdout.encoding or "utf-8", sys.stdout.isatty()
    try:
        for piece in generation:
            if terminal:
                piece = _UNSAFE.sub(lambda match: printable(match[0]), piece)
            print(piece.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    finally:
        print(flush=True)
    if generation.stop_reason == "context":
        say(f"note: stopped because the context of {context:,} tokens is full; -c raises it", err=True)
