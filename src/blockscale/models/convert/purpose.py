"""Checkpoints that are for something other than writing text: embedding, ranking and classifying."""

import re
from collections.abc import Collection
from pathlib import Path

from blockscale.errors import BlockscaleError
from blockscale.files.checkpoint_text import read_json, read_json_value
from blockscale.files.safetensors.checkpoint import MODULES
from blockscale.models.convert.config import Config

_POOLING_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}  # llama.cpp's numbers
_OWN_HEAD = re.compile(r"For(\w+Classification|QuestionAnswering|\w*Reward\w*)$")
_USE_LLAMA_CPP = "convert it with llama.cpp's convert_hf_to_gguf.py, then quantize that GGUF"


def pooling_type(folder: Path) -> int | None:
    """Of a sentence-transformers model."""
    path = folder / MODULES
    modules = read_json_value(path) if path.exists() else []
    found = None
    for module in modules if isinstance(modules, list) else [modules]:
        match module:
            case {"type": str(kind)} if kind.endswith((".Transformer", ".Normalize")):
                pass
            case {"type": str(kind), "path": str(place)} if kind.endswith(".Pooling") and place.isprintable():
                found = _pooling_mode(folder / Path(place).name / "config.json")
            case {"type": str(kind)}:
                raise BlockscaleError(
                    f"{path}: this embedding model or reranker has a {kind[-80:]} module, which "
                    f"cannot be converted; {_USE_LLAMA_CPP}"
                )
            case _:
                raise BlockscaleError(f"{path} is not a list of modules; download it again")
    return found


def _pooling_mode(path: Path) -> int:
    settings = read_json(path)
    modes = [
        key.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
        for key, is_on in settings.items()
        if key.startswith("pooling_mode_") and is_on
    ]
    match modes or settings.get("pooling_mode"):
        case str(mode) | [str(mode)] if mode in _POOLING_TYPES:
            return _POOLING_TYPES[mode]
        case other:
            raise BlockscaleError(
                f"{path}: llama.cpp has no pooling by {other!r:.60}; "
                f"an embedding model must use one of {', '.join(_POOLING_TYPES)}"
            )


def refuse_other_heads(config: Config, tensors: Collection[str] = ()) -> None:
    match config.get("architectures"):
        case [str(kind), *_] if kind.endswith(("ForCausalLM", "LMHeadModel")):
            return
        case [str(kind), *_] if _OWN_HEAD.search(kind):
            evidence = kind[:80]
        case _ if "score.weight" in tensors:
            evidence = "score.weight"
        case _:
            return
    raise BlockscaleError(
        f"{config.path.parent} is a classifier or reranker ({evidence}), whose head (score.weight) "
        f"cannot be converted; {_USE_LLAMA_CPP}"
    )


def reranker_warnings(name: str, tags: Collection[str]) -> list[str]:
    """Some rank by a language model's logits for "yes" and "no", which only their name or card shows."""
    if "reranker" not in name.lower() and "text-ranking" not in tags:
        return []
    return [
        f"a reranker is written as a plain language model; for llama.cpp to rank with it, {_USE_LLAMA_CPP}"
    ]
