"""llama-quantize's argument syntax."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from blockscale.errors import BlockscaleError
from blockscale.files.model import Value, ValueType
from blockscale.jobs.llama_quantize import LlamaRequest
from blockscale.planning.gguf.metadata import LONGEST_TEXT, u32
from blockscale.planning.job import Destination
from blockscale.planning.presets import find_preset, is_preset_word
from blockscale.planning.recipe import Override, Recipe, optional_format, parse_override, read_overrides

_SWITCHES = ("--pure", "--leave-output-tensor", "--allow-requantize", "--keep-split", "--dry-run")
_VALUED = (
    *("--imatrix", "--include-weights", "--exclude-weights"),
    *("--output-tensor-type", "--token-embedding-type", "--tensor-type", "--tensor-type-file"),
    *("--prune-layers", "--override-kv"),
)


class UsageError(BlockscaleError):
    """The words do not form a command, so the usage is worth showing."""


def parse_arguments(words: Sequence[str]) -> LlamaRequest:
    flags, positionals = _split_flags(words)
    given: defaultdict[str, list[str]] = defaultdict(list)
    overrides: list[Override] = []
    for flag, value in flags:
        given[flag].append(value)
        if flag == "--tensor-type":
            overrides.append(parse_override(value))
        elif flag == "--tensor-type-file":
            overrides += read_overrides(value)
    last = dict(flags)
    if "--include-weights" in last and "--exclude-weights" in last:
        raise UsageError("--include-weights and --exclude-weights cannot be used together")

    source, output, type_word, threads = _parse_positionals(positionals)
    preset = find_preset(type_word)
    return LlamaRequest(
        source=source,
        destination=Destination(
            output or source.with_name(f"ggml-model-{_name_in_output(type_word, preset.name)}.gguf"),
            keep_split="--keep-split" in last,
        ),
        recipe=Recipe(
            preset=preset,
            pure="--pure" in last,
            overrides=tuple(overrides),
            token_embedding_type=optional_format(last.get("--token-embedding-type")),
            output_tensor_type=optional_format(last.get("--output-tensor-type")),
            leave_output_tensor="--leave-output-tensor" in last,
            allow_requantize="--allow-requantize" in last,
            as_llama_quantize=True,
        ),
        imatrix=last.get("--imatrix"),
        include_weights=given["--include-weights"],
        exclude_weights=given["--exclude-weights"],
        prune_layers={layer for text in given["--prune-layers"] for layer in _parse_layers(text)},
        metadata_overrides=[_parse_metadata(text) for text in given["--override-kv"]],
        threads=threads,
        dry_run="--dry-run" in last,
    )


def _split_flags(words: Sequence[str]) -> tuple[list[tuple[str, str]], list[str]]:
    flags, rest = [], list(words)
    while rest and rest[0].startswith("--"):
        flag = rest.pop(0)
        if flag not in _SWITCHES + _VALUED:
            raise UsageError(f"unknown flag {flag}")
        if flag in _VALUED and not rest:
            raise UsageError(f"{flag} needs a value")
        flags.append((flag, rest.pop(0) if flag in _VALUED else ""))
    for word in rest:
        if word.startswith("--"):
            raise UsageError(f"{word} comes after the input; put every flag first")
    return flags, rest


def _parse_positionals(words: list[str]) -> tuple[Path, Path | None, str, int | None]:
    if len(words) < 2 or not Path(words[0]).name:
        raise UsageError("give an input file and a TYPE")
    source, *rest = words
    # A lone word that is no preset is more likely a misspelt TYPE than an output, unless it looks like one.
    has_output = not is_preset_word(rest[0]) and (len(rest) > 1 or rest[0].endswith(".gguf"))
    output = Path(rest.pop(0)) if has_output else None
    if not rest:
        raise UsageError(f"give a TYPE after {output}")
    if len(rest) > 2:
        raise UsageError(f"unexpected argument {rest[2]!r}")
    if len(rest) == 2 and not re.fullmatch(r"[-+]?[0-9]{1,9}", rest[1]):
        raise UsageError(f"THREADS must be a number, not {rest[1]!r}")
    threads = int(rest[1]) if len(rest) == 2 else 0
    return Path(source), output, rest[0], threads if threads > 0 else None


def _name_in_output(type_word: str, preset_name: str) -> str:
    """An alias keeps its own spelling."""
    return preset_name if type_word.isdigit() else type_word.upper()


def _parse_layers(text: str) -> list[int]:
    if not re.fullmatch(r" *[0-9]{1,9} *(, *[0-9]{1,9} *)*,?", text):
        raise UsageError(f"--prune-layers takes layer numbers such as 20,21, not {text!r}")
    return [int(word) for word in text.split(",") if word]


def _parse_metadata(text: str) -> tuple[str, Value]:
    key, _, typed = text.partition("=")
    kind, colon, word = typed.partition(":")
    try:
        if not key or not colon:
            raise ValueError("write KEY=KIND:VALUE")
        if key.startswith("split."):
            raise ValueError("the split keys follow from the shards")
        if max(len(key.encode()), len(word.encode())) > LONGEST_TEXT:
            raise ValueError(f"keys and values have at most {LONGEST_TEXT} bytes")
        return key, _parse_value(kind, word)
    except ValueError as error:
        raise UsageError(f"bad --override-kv {text!r}: {error}") from None


def _parse_value(kind: str, word: str) -> Value:
    if kind == "int":
        return u32(abs(int(word)))
    if kind == "float":
        return Value(ValueType.FLOAT32, float(word))
    if kind == "bool" and word in ("true", "false"):
        return Value(ValueType.BOOL, word == "true")
    if kind == "str":
        return Value(ValueType.STRING, word)
    raise ValueError("KIND is int, float, str, or bool with true or false")
