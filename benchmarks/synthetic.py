"""Checkpoints of any size with random weights, for benchmarks that a small model would flatter."""

import json
import math
import shutil
import struct
from pathlib import Path

import ml_dtypes
import numpy as np
from measuring import WORK
from tokenizers import Tokenizer

import blockscale
from blockscale.files.hub import resolve_source
from blockscale.models.architecture import architecture_for
from blockscale.models.convert.config import Config
from blockscale.models.convert.mapping import ExpertsRule
from blockscale.models.source import open_model

SMALL, MEDIUM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"

_COMMON = {"vocab_size": 49152, "max_position_embeddings": 8192, "tie_word_embeddings": True}
_LLAMA = _COMMON | {"model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192}
_LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8}
_NARROW = _COMMON | {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_attention_heads": 4,
}
_QWEN35_27B = (
    _COMMON
    | {"model_type": "qwen3_5_text", "hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64}
    | {"num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48}
    | {"vocab_size": 248320, "tie_word_embeddings": False}
)
CONFIGS = {
    "shallow-llama": _NARROW | {"num_hidden_layers": 6},
    "deep-llama": _NARROW | {"num_hidden_layers": 60},
    "wide-llama": _LLAMA | {"num_hidden_layers": 16},  # 1.1 billion weights
    "large-llama": _LLAMA | {"num_hidden_layers": 58},  # ten times SmolLM2-360M
    "large-moe": _COMMON  # 7 GB
    | {"model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 11, "head_dim": 128}
    | {"num_attention_heads": 16, "num_key_value_heads": 4, "norm_topk_prob": True}
    | {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "wide-qwen35": _COMMON  # 2 GB in 4 bits
    | {"model_type": "qwen3_5_text", "hidden_size": 2560, "intermediate_size": 9216, "num_hidden_layers": 32}
    | {"num_attention_heads": 16, "num_key_value_heads": 4},
    "narrow-qwen35": _NARROW | {"model_type": "qwen3_5_text", "num_hidden_layers": 4, "vocab_size": 512},
    "qwen35-27b": _QWEN35_27B,  # only ever hollow
    "qwen35-27b-sixteenth": _QWEN35_27B | {"num_hidden_layers": 4, "vocab_size": 15 * 1024},
}


def checkpoint(name: str, hollow: bool = False, tokenizer: Tokenizer | None = None) -> Path:
    """A folder for a name in CONFIGS, or for a hub id. Hollow weights are zeros that take no disk space.

    Without a tokenizer, SMALL's is downloaded.
    """
    if name not in CONFIGS:
        return resolve_source(name)
    folder = WORK / name
    if not (folder / "model.safetensors").exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
        if tokenizer:
            tokenizer.save(str(folder / "tokenizer.json"))
        for file in () if tokenizer else ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(resolve_source(SMALL) / file, folder / file)
        _write_weights(folder / "draft", _shapes(Config(folder / "config.json", CONFIGS[name])), hollow)
        (folder / "draft").rename(folder / "model.safetensors")
    return folder


def gguf(name: str, preset: str, **options: object) -> Path:
    path = WORK / f"{name.rpartition('/')[2]}-{preset}.gguf"
    if not path.exists():
        WORK.mkdir(parents=True, exist_ok=True)
        blockscale.quantize_model(checkpoint(name), path, preset, **options)
    return path


def weights_in(source: Path) -> int:
    return sum(math.prod(tensor.shape) for tensor in open_model(source).tensors)


def _shapes(config: Config) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for rule in architecture_for(config)(config).rules():
        if isinstance(rule, ExpertsRule):
            shapes |= {rule.source.format(expert): rule.shape[1:] for expert in range(rule.shape[0])}
        elif not rule.optional:
            shapes[rule.source] = rule.shape
    return shapes


def _write_weights(path: Path, shapes: dict[str, tuple[int, ...]], hollow: bool) -> None:
    header, offset = {}, 0
    for name, shape in shapes.items():
        header[name] = {
            "dtype": "BF16",
            "shape": shape,
            "data_offsets": [offset, offset := offset + 2 * math.prod(shape)],
        }
    encoded = json.dumps(header).encode()
    # Heavy tails, as trained weights have: the scale search works harder on them.
    noise = (
        (np.random.default_rng(0).standard_t(8, 2**24 + 43) * 0.02).astype(ml_dtypes.bfloat16).view(np.uint16)
    )
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        if hollow:
            file.truncate(file.tell() + offset)
            return
        for number, (name, shape) in enumerate(shapes.items()):
            count = math.prod(shape)
            if name.endswith("norm.weight"):
                file.write(np.ones(count, ml_dtypes.bfloat16).tobytes())
                continue
            run = noise[number * 1009 % 2**23 :]
            for start in range(0, count, len(run)):
                file.write(run[: count - start].data)
