"""`blockscale bench`."""

import click

from blockscale.cli.options import (
    COUNT,
    POSITIVE,
    json_option,
    loading_options,
)
from blockscale.cli.repeats import WarnsOfRepeats
from blockscale.cli.text import require_stdout, say, say_json
from blockscale.words import counted


@click.command(cls=WarnsOfRepeats, context_settings={"show_default": True})
@click.argument("source", metavar="MODEL")
@click.option("-p", "--prompt-tokens", type=COUNT, metavar="N", default=128, help="Tokens to prefill.")
@click.option(
    "-n", "--decode-tokens", type=COUNT, metavar="N", default=32, help="Tokens to decode one by one."
)
@click.option(
    "-r", "--repetitions", type=POSITIVE, metavar="N", default=5, help="Runs to take the median of."
)
@json_option
@loading_options
def command(
    source: str,
    prompt_tokens: int,
    decode_tokens: int,
    repetitions: int,
    as_json: bool,
    revision: str | None,
    threads: int | None,
) -> None:
    """Measure MODEL's tokens per second in prefill and in decoding. A count of 0 skips that test."""
    from blockscale.cli.progress import shown_progress
    from blockscale.cli.streaming import show_remarks
    from blockscale.runtime.engine import load_engine
    from blockscale.runtime.speed import tokens_per_second
    from blockscale.simd.threads import thread_count

    require_stdout()
    threads = thread_count(threads)
    tests = {"prefill": (prompt_tokens, prompt_tokens), "decode": (decode_tokens, 1)}
    result: dict[str, object] = {"model": source, "threads": threads}
    with shown_progress(quiet_seconds=1) as observer:
        engine = load_engine(source, revision=revision, threads=threads, observer=observer)
        observer.close()
        show_remarks([*engine.model.notes, *engine.model.warnings], engine.model)
        for name, (count, batch) in tests.items():
            rate = tokens_per_second(engine, count, batch, repetitions) if count else None
            result |= {f"{name}_tokens": count, f"{name}_tps": rate}
            if rate and not as_json:
                say(
                    f"{name} of {counted(count, 'token')}: {rate:,.1f} tokens/s, {counted(threads, 'thread')}"
                )
    if as_json:
        say_json(result)
