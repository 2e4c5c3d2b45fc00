"""A Hugging Face checkpoint folder: which files hold its weights, and the tensors in them."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from blockscale.errors import BlockscaleError, reading
from blockscale.files.checkpoint_text import read_json
from blockscale.files.lazy_array import LazyArray
from blockscale.words import some_of

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
SHARD = re.compile(r"(?P<stem>.+)-(?P<index>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.\w+)")

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
# Beside the weights, all that a conversion may read or copy.
SIDE_FILES = (
    *PROCESSOR_FILES,
    CONFIG,
    INDEX,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)


@dataclass
class Checkpoint:
    arrays: dict[str, LazyArray]  # by file, then by name
    files: list[Path]
    notes: list[str]


def open_checkpoint(folder: Path) -> Checkpoint:
    from blockscale.files.safetensors.reader import read_safetensors  # its ml_dtypes is slow to import

    names = list_folder(folder)
    weight_map = read_index(folder, names)
    shards = weight_files(str(folder), names, weight_map)

    arrays: dict[str, LazyArray] = {}
    notes = []
    for shard in shards:
        if not (folder / shard).is_file():
            raise BlockscaleError(f"{folder}: the shard {shard} is missing; download it again")
        for name, array in read_safetensors(folder / shard).items():
            if weight_map.get(name, shard) != shard:
                continue
            if name in arrays:
                raise BlockscaleError(f"{folder}: {name} is in {shard} and in another shard; remove one")
            arrays[name] = array
    if absent := [name for name in weight_map if name not in arrays]:
        raise BlockscaleError(
            f"{folder}: {INDEX} places {absent[0]} in {weight_map[absent[0]]}, which lacks it; "
            "download the checkpoint again"
        )
    if spare := [name for name in names if name.endswith(".safetensors") and name not in shards]:
        reason = f"{INDEX} does not list it" if weight_map else f"the weights are in {some_of(shards, 1)}"
        notes.append(f"did not read {some_of(spare)}: {reason}")
    side_files = [path for pattern in SIDE_FILES for path in sorted(folder.glob(pattern))]
    return Checkpoint(arrays, [*(folder / shard for shard in shards), *side_files], notes)


def require_member(path: Path) -> None:
    """A weight file stands for its folder, unless that would convert other weights in its place."""
    folder = path.parent
    names = list_folder(folder)
    if CONFIG not in names:  # the folder is refused when it is opened
        return
    shards = weight_files(str(folder), names, read_index(folder, names))
    if path.name not in shards:
        raise BlockscaleError(
            f"{path} is not part of the checkpoint beside it, whose weights are in {some_of(shards, 1)}; "
            f"name the folder, or put this file in one of its own with {CONFIG} and the tokenizer"
        )


def list_folder(folder: Path) -> list[str]:
    with reading(folder):
        return sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))


def read_index(folder: Path, names: Collection[str]) -> dict[str, str]:
    """Each tensor's file, if the index is among the folder's `names`."""
    if INDEX not in names:
        return {}
    path = folder / INDEX
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
        raise BlockscaleError(f"{path} has no weight_map from tensors to files; download it again")
    for file in set(weight_map.values()):
        if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
            raise BlockscaleError(f"{path} names {file}, which is outside the checkpoint's folder")
    return weight_map


def all_shards(name: str) -> list[str]:
    """Every file of the set that NAME-00001-of-00003.EXT belongs to; any other name stands alone."""
    match = SHARD.fullmatch(name)
    if not match or not 1 <= int(match["index"]) <= int(match["count"]):
        return [name]
    stem, count, suffix = match.group("stem", "count", "suffix")
    return [f"{stem}-{index:05d}-of-{count}{suffix}" for index in range(1, int(count) + 1)]


def weight_files(source: str, names: Collection[str], weight_map: dict[str, str]) -> list[str]:
    """Those that the index lists. Without one: model.safetensors, its shards, or the only candidate."""
    if weight_map:
        return sorted(set(weight_map.values()))
    if "model.safetensors" in names:
        return ["model.safetensors"]
    candidates = _safetensors_among(names)
    candidates = [name for name in candidates if name.startswith("model")] or candidates
    if not candidates or not set(candidates) <= set(all_shards(candidates[0])):
        raise BlockscaleError(
            f"{source} has no {INDEX} to say which files hold the model "
            f"(found: {some_of(candidates) or 'none'}); add it"
        )
    return all_shards(candidates[0])


def require_checkpoint(source: str, names: Collection[str]) -> None:
    """Say what a folder or repository holds instead, if it is not a safetensors checkpoint."""
    has_weights = INDEX in names or _safetensors_among(names)
    if has_weights and CONFIG in names:
        return
    if ggufs := [name for name in names if name.lower().endswith(".gguf")]:
        choices = sorted({f"{source}/{all_shards(name)[0]}" for name in ggufs})
        raise BlockscaleError(
            f"{source} holds GGUF files, not a checkpoint; name one, best BF16 or F16: {some_of(choices, 40)}"
        )
    if "adapter_config.json" in names:
        raise BlockscaleError(f"{source} is an adapter (LoRA); merge it into its base model first")
    if has_weights:
        raise BlockscaleError(f"{source} has no {CONFIG}; put the model's own beside the weights")
    if pickles := [name for name in names if name.endswith(PICKLE_SUFFIXES) and name != "training_args.bin"]:
        raise BlockscaleError(
            f"{source} has only a pickled checkpoint ({pickles[0]}), and loading a pickle can run any code; "
            "if you trust it, save it as safetensors with transformers' save_pretrained"
        )
    raise BlockscaleError(f"{source} holds no model: expected {CONFIG} and .safetensors files, or a GGUF")


def _safetensors_among(names: Collection[str]) -> list[str]:
    return sorted(
        name for name in names if re.fullmatch(r"[^/]+\.safetensors", name) and not name.startswith("adapter")
    )
