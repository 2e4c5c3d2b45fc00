"""blockscale llama-quantize"""

from typing import NoReturn

import click

from blockscale.cli.text import say

USAGE = """\
usage: blockscale llama-quantize [FLAG...] INPUT.gguf [OUTPUT.gguf] TYPE [THREADS]

llama.cpp's llama-quantize, with the ROCm types. An existing OUTPUT is replaced.
Without one, the result is ggml-model-TYPE.gguf beside INPUT. Flags come first.

  --pure                       use the base type for every matrix
  --imatrix FILE               weight the errors by an importance matrix
  --include-weights TEXT       use only the imatrix entries whose name contains TEXT (repeatable)
  --exclude-weights TEXT       use all but those (repeatable; not with --include-weights)
  --output-tensor-type T       set the type of the head
  --token-embedding-type T     set the type of the embedding
  --tensor-type REGEX=T        set the type of matching tensors (repeatable; the first match wins)
  --tensor-type-file FILE      more such items, separated by white space; # starts a comment
  --leave-output-tensor        copy output.weight as it is
  --allow-requantize           accept an input that is already quantized
  --prune-layers N,N,...       leave these blocks out, and renumber the rest
  --override-kv KEY=KIND:VALUE set metadata; KIND is int, float, bool or str (repeatable)
  --keep-split                 write the same shards as the input has
  --dry-run                    show each tensor's type and size, and write nothing

TYPE is a preset's name, in any case, or its number:"""


class _Verbatim(click.Command):
    """click's parser would accept other spellings, and exit with other codes, than llama-quantize does."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.params["words"] = args
        return []


@click.command("llama-quantize", cls=_Verbatim)
def command(words: list[str]) -> None:
    if not words or "--help" in words or "-h" in words:
        _exit_with_usage()

    from blockscale.cli.llama_arguments import UsageError, parse_arguments
    from blockscale.cli.progress import shown_progress
    from blockscale.cli.summary import show_result
    from blockscale.jobs.llama_quantize import llama_quantize

    try:
        request = parse_arguments(words)
    except UsageError as error:
        _exit_with_usage(str(error))
    with shown_progress() as observer:
        result = llama_quantize(request, observer)
    show_result(result, observer.warnings_shown)
    # Scripts read these two lines, so they are the original's to the letter.
    for which, size in (("model", result.source_bytes), ("quant", sum(t.size for t in result.tensors))):
        figures = f"{size / 2**20:8.2f} MiB ({8 * size / result.weights:.2f} BPW)"
        say(f"llama_model_quantize_impl: {which} size  = {figures}", err=True)


def _exit_with_usage(complaint: str | None = None) -> NoReturn:
    from blockscale.cli.preset_list import show_presets

    click.echo(USAGE)
    show_presets()
    if complaint:
        say(f"error: {complaint}", err=True)
    raise click.exceptions.Exit(1)
