"""Matrices that llama.cpp's converter stacks because they read the same input, taken apart again."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from blockscale.files.gguf.tensor_lists import with_renamed_tensors
from blockscale.files.lazy_array import pieces
from blockscale.files.model import LazyTensor, Model
from blockscale.formats import FloatFormat
from blockscale.models.blocks import BLOCK_PREFIX, architecture_of, hyperparameter
from blockscale.words import some_of

# In the order of their rows.
_PARTS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
UNKNOWN_TO_FORKS = ("attn_qkv_gate", "ssm_beta_alpha")
# Many others have only the merged form.
_TAKE_THE_PARTS = ("gemma3", "llama", "qwen2", "qwen3", "qwen3moe", "qwen35", "qwen35moe")


class _Part(LazyTensor):
    """A run of the rows of each matrix, or of the values of a vector."""

    def __init__(self, name: str, whole: LazyTensor, first: int, size: int) -> None:
        is_vector = len(whole.shape) == 1
        super().__init__(
            name, (size,) if is_vector else (*whole.shape[:-2], size, whole.columns), whole.format
        )
        self._whole, self._first = whole, first
        self.shard, self.offset = getattr(whole, "shard", 0), getattr(whole, "offset", None)

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.format.typed(self.read_for_kernels(start, stop).view(np.uint8))

    def read_for_kernels(self, start: int, stop: int) -> np.ndarray:
        read, first = self._whole.read_for_kernels, self._first
        if len(self.shape) == 1:
            return read(start, stop)[:, first : first + self.columns].copy()
        height = self._whole.shape[-2]
        slabs = [
            read(matrix * height + first + low, matrix * height + first + high)
            for matrix, low, high in pieces(start, stop, self.shape[-2])
        ]
        return slabs[0] if len(slabs) == 1 else np.concatenate(slabs or [read(0, 0)])


def part_names(name: str) -> list[str]:
    """Those that a tensor of this name would be split into."""
    block = BLOCK_PREFIX.match(name)
    kind, _, suffix = name[block.end() :].partition(".") if block else ("", "", "")
    return [f"{block[0]}{part}.{suffix}" for part in _PARTS.get(kind, ())] if block else []


def unmerged(model: Model, kinds: Collection[str] = tuple(_PARTS)) -> Model:
    """A matrix that does not fit the model's settings stays whole, for whoever runs it to refuse."""
    entry = model.metadata.get("general.architecture")
    if entry is None or entry.value not in _TAKE_THE_PARTS:
        return model
    tensors = {tensor.name: tensor for tensor in model.tensors}
    parts: dict[str, list[LazyTensor]] = {}
    split = set()
    for name, weight in tensors.items():
        if name.endswith(".weight") and part_names(name) and (kind := name.split(".")[2]) in kinds:
            found = _split(model, kind, weight, tensors)
            parts |= found
            split |= {kind} if found else set()
    if not parts:
        return model
    return replace(
        model,
        metadata=with_renamed_tensors(
            model.metadata, lambda name: part_names(name) if name in parts else [name]
        ),
        tensors=[part for name, tensor in tensors.items() for part in parts.get(name, [tensor])],
        notes=[
            *model.notes,
            f"split merged matrices into their parts: {some_of(sorted(split), len(_PARTS))}",
        ],
    )


def _split(
    model: Model, kind: str, weight: LazyTensor, tensors: dict[str, LazyTensor]
) -> dict[str, list[LazyTensor]]:
    """The parts of the weight, and of its bias and scales. Nothing, unless all of them can be split."""
    stem = weight.name.removesuffix("weight")
    is_delta_net = f"{stem.removesuffix(f'{kind}.')}ssm_out.weight" in tensors
    if len(weight.shape) < 2 or (kind == "attn_qkv" and is_delta_net):
        return {}
    rows = weight.shape[-2]
    sizes = _sizes(model, kind, rows)
    if min(sizes) < 1 or sum(sizes) != rows:
        return {}
    runs = [(sum(sizes[:index]), size) for index, size in enumerate(sizes)]
    parts: dict[str, list[LazyTensor]] = {}
    for suffix in ("weight", "bias", "scale", "input_scale"):
        if (whole := tensors.get(stem + suffix)) is None:
            continue
        is_vector = len(whole.shape) == 1 and isinstance(whole.format, FloatFormat)
        if whole is weight or (suffix == "bias" and is_vector and whole.columns == rows):
            own_runs = runs
        elif suffix != "bias" and is_vector and whole.columns in (1, weight.matrices):
            own_runs = [(0, whole.columns)] * len(runs)
        else:
            return {}
        names = part_names(whole.name)
        if any(name in tensors for name in names):
            return {}
        parts[whole.name] = [_Part(name, whole, *run) for name, run in zip(names, own_runs, strict=True)]
    return parts


def _sizes(model: Model, kind: str, rows: int) -> tuple[int, ...]:
    if kind == "attn_qkv_gate":
        gates = hyperparameter(model, "ssm.inner_size")
        return rows - gates, gates
    if kind != "attn_qkv":
        return rows // 2, rows // 2
    heads = hyperparameter(model, "attention.head_count")
    kv_heads = hyperparameter(model, "attention.head_count_kv") or heads
    usual = hyperparameter(model, "embedding_length") // max(heads, 1)
    key = hyperparameter(model, "attention.key_length") or usual
    value = hyperparameter(model, "attention.value_length") or key
    gated = architecture_of(model).startswith("qwen35")  # each head's query is followed by its gate
    return heads * key * (1 + gated), kv_heads * key, kv_heads * value
