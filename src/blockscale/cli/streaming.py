"""What `run` and `chat` share: loading a model, and showing its text as it comes."""

import re
import sys
from typing import Any

from blockscale.cli.progress import shown_progress
from blockscale.cli.text import printable, say
from blockscale.runtime.engine import load_engine
from blockscale.runtime.generation import Generation
from blockscale.runtime.language_model import LanguageModel
from blockscale.runtime.sampling import Sampling

# Control characters but for tab and line feed, and the marks that reorder text.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def load_model(
    source: str, *, revision: str | None, context: int | None, threads: int | None, **options: Any
) -> tuple[LanguageModel, dict[str, Any]]:
    """The model, and the keywords for generating, which are checked before the wait."""
    options = {name: value for name, value in options.items() if value is not None}
    Sampling(**{name: value for name, value in options.items() if name not in ("max_tokens", "stop")})
    with shown_progress(quiet_seconds=1) as observer:
        model = LanguageModel(
            load_engine(source, revision=revision, threads=threads, observer=observer), context
        )
    for note in model.notes:
        say(f"note: {note}", err=True)
    return model, options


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
