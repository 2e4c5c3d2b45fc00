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
from blockscale.models.convert.base import Architecture
from blockscale.models.convert.config import Config
from blockscale.models.source import open_model

SMALL, MEDIUM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"  # whose rows split into blocks of 256
PURE = {"pure": True, "token_embedding_type": "q8_0"}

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
# Layers of published widths, with fewer of them and of experts: about a billion weights each.
_WIDE = _COMMON | {
    "tie_word_embeddings": False,
    "hidden_size": 2048,
    "num_hidden_layers": 8,
    "eos_token_id": 2,
}
_SPARSE = {"num_experts_per_tok": 8, "moe_intermediate_size": 512, "num_attention_heads": 16}
_GEMMA4 = _WIDE | {
    "model_type": "gemma4_text",
    "vocab_size_per_layer_input": 49152,
    "tie_word_embeddings": True,
}
FAMILIES = {
    "mamba-2": _WIDE
    | {
        "model_type": "granitemoehybrid",
        "num_hidden_layers": 10,
        "layer_types": ["mamba"] * 5 + ["attention"] + ["mamba"] * 4,
    }
    | {"num_key_value_heads": 8, "num_local_experts": 0, "shared_intermediate_size": 8192}
    | {"mamba_n_heads": 64, "mamba_d_state": 128},
    "qwen4exp": _WIDE
    | {
        "model_type": "qwen4_exp_text",
        "num_experts": 32,
        "output_gate_type": "sigmoid",
        "partial_rotary_factor": 0.25,
    }
    | {"indexer_n_heads": 4, "indexer_head_dim": 128, "indexer_budget": 2048, "indexer_compress_ratio": 4}
    | {"ple_layer_ids": [2], "ngram_vocab_size_base": 2**15},
    "gemma4-shared": _GEMMA4
    | {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 12, "num_key_value_heads": 2}
    | {"num_kv_shared_layers": 6},
    "gemma4-moe": _GEMMA4
    | {
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "num_hidden_layers": 6,
        "hidden_size_per_layer_input": 0,
    }
    | {
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 2,
    }
    | {"enable_moe_block": True, "num_experts": 32, "top_k_experts": 8, "moe_intermediate_size": 704},
    "muse-glimmer": _WIDE
    | {"model_type": "muse_glimmer_text", "hidden_size": 3328, "intermediate_size": 9984},
    "laguna": _WIDE
    | {"model_type": "laguna", "num_experts": 32, "num_attention_heads_per_layer": [48, 64, 64, 64] * 2}
    | {"layer_types": (["full_attention"] + ["sliding_attention"] * 3) * 2},
    "gpt-oss": _WIDE
    | {"model_type": "gpt_oss", "hidden_size": 2880, "num_hidden_layers": 6, "num_local_experts": 8},
    "deepseek": _WIDE
    | _SPARSE
    | {
        "model_type": "deepseek_v3",
        "n_routed_experts": 32,
        "intermediate_size": 10240,
        "first_k_dense_replace": 1,
    },
    "lfm2": _WIDE | {"model_type": "lfm2", "num_hidden_layers": 16, "full_attn_idxs": [2, 5, 8, 10, 12, 14]},
    "ling": _WIDE | _SPARSE | {"model_type": "bailing_hybrid", "num_experts": 32, "layer_group_size": 4},
}
CONFIGS |= FAMILIES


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
        architecture = architecture_for(config := Config(folder / "config.json", CONFIGS[name]))(config)
        integers = _hash_constants(architecture) if "ple_layer_ids" in config else {}
        _write_weights(folder / "draft", integers, _shapes(architecture), hollow)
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


def _shapes(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    rules = (rule for rule in architecture.rules() if not getattr(rule, "optional", False))
    return {name: shape for rule in rules for name, shape in rule.sources.items()}


def _hash_constants(qwen: Architecture) -> dict[str, np.ndarray]:
    constants = {
        "layer_multipliers": np.random.default_rng(0).integers(2**40, size=qwen.ngram_length) | 1,
        "ngram_heads_offsets": np.arange(qwen.ranges) * qwen.range_size,
        "ngram_heads_vocab_sizes": np.full(qwen.ranges, qwen.range_size - 1),
    }
    return {f"{qwen.ngram_source}.ple_embedding.{name}": own for name, own in constants.items()}


def _write_weights(
    path: Path, integers: dict[str, np.ndarray], shapes: dict[str, tuple[int, ...]], hollow: bool
) -> None:
    header, offset = {}, 0
    for name, shape in ({name: own.shape for name, own in integers.items()} | shapes).items():
        dtype, width = ("I64", 8) if name in integers else ("BF16", 2)
        header[name] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [offset, offset := offset + width * math.prod(shape)],
        }
    encoded = json.dumps(header).encode()
    # Heavy tails, as trained weights have: the scale search works harder on them.
    noise = (
        (np.random.default_rng(0).standard_t(8, 2**24 + 43) * 0.02).astype(ml_dtypes.bfloat16).view(np.uint16)
    )
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        file.truncate(file.tell() + offset)
        file.writelines(own.astype("<i8").tobytes() for own in integers.values())
        if hollow:
            return
        for number, (name, shape) in enumerate(shapes.items()):
            count = math.prod(shape)
            if name.endswith("norm.weight"):
                file.write(np.ones(count, ml_dtypes.bfloat16).tobytes())
                continue
            run = noise[number * 1009 % 2**23 :]
            for start in range(0, count, len(run)):
                file.write(run[: count - start].data)
