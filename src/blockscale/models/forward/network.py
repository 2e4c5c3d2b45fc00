"""The forward pass of the common decoder. An architecture overrides the parts in which it differs."""

import math
from typing import ClassVar

import numpy as np

from blockscale.models.forward.graph import Graph
from blockscale.models.forward.layers import gated_ffn, linear, mixture, normalize
from blockscale.models.forward.mixers import Rotation, attend
from blockscale.models.forward.settings import Settings
from blockscale.models.forward.weights import Weights

EMBEDDING = "token_embd.weight"
_LARGEST_HEAD = 1024
_YARN_TURNS = 32, 1  # over the original context: faster waves are left alone, slower ones fully stretched


def _count_blocks(settings: Settings, weights: Weights) -> tuple[int, int]:
    """The main blocks and the MTP blocks. Some converters announce an MTP head that they leave out."""
    blocks = settings.count("block_count")
    layers = blocks - settings.count("nextn_predict_layers", 0, least=0)

    def holds(prefix: str) -> bool:
        return any(name.startswith(prefix) for name in weights.tensors)

    if holds(f"blk.{blocks}."):
        raise settings.invalid("block_count", f"a count that includes its blk.{blocks}")
    has_head = holds(f"blk.{layers}.")
    if layers < 1 or (has_head and not holds(f"blk.{layers}.nextn.")):
        raise settings.invalid("nextn_predict_layers", "the number of its MTP blocks")
    return layers, blocks - layers if has_head else 0


class Network:
    rotates_neighbours: ClassVar[bool] = False
    epsilon_key: ClassVar[str] = "attention.layer_norm_rms_epsilon"
    ffn_norm: ClassVar[str] = "ffn_norm"
    norms_updates: ClassVar[bool] = False  # before they are added to the residual stream

    max_context: int | None = None  # where positions are learned

    def __init__(self, settings: Settings, weights: Weights) -> None:
        self.settings, self.weights = settings, weights
        self.layers, self.mtp_layers = _count_blocks(settings, weights)
        self.context_length = settings.count("context_length")
        self.width = settings.count("embedding_length")
        self.heads = settings.count("attention.head_count")
        self.kv_heads = settings.count("attention.head_count_kv", self.heads)
        self.head_size = settings.count("attention.key_length", self.width // self.heads)
        self.epsilon = settings.real(self.epsilon_key)
        self.experts = settings.count("expert_count", 0, least=0)
        self.experts_used = settings.count("expert_used_count") if self.experts else 0
        self.vocabulary_size = weights.rows(EMBEDDING)
        self.head_name = "output.weight" if "output.weight" in weights else EMBEDDING
        if (columns := weights.tensors[EMBEDDING].columns) != self.width:
            raise settings.invalid("embedding_length", f"the {columns} columns of {EMBEDDING}")
        if self.heads % self.kv_heads:
            raise settings.invalid("attention.head_count_kv", f"a divisor of the {self.heads} heads")
        if self.head_size > _LARGEST_HEAD:
            raise settings.invalid("attention.key_length", f"at most {_LARGEST_HEAD}")
        if self.experts_used > self.experts:
            raise settings.invalid("expert_used_count", f"at most the {self.experts} experts")
        self.rotation = self.scaled_rotation()

    def embed(self, tokens: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return self.weights.look_up(EMBEDDING, tokens, self.width)

    def block(self, g: Graph, index: int, x: np.ndarray) -> None:
        """Update the residual stream `x` in place."""
        for half in (0, 1):
            self.sublayer(g, index, half, x)

    def sublayer(self, g: Graph, index: int, half: int, x: np.ndarray) -> None:
        """Half 0 of a block mixes the tokens, and half 1 is its feed-forward network."""
        with g.scope():
            normed = self.norm(g, x, self.input_norm(index, half))
            if half:
                self.feed_forward(g, f"blk.{index}", normed, x)
            else:
                linear(g, self.attention(g, index, normed), self.mixer_output(index), onto=x)

    def input_norm(self, index: int, half: int) -> str:
        return f"blk.{index}.{self.ffn_norm if half else 'attn_norm'}"

    def mtp_input(self, g: Graph, index: int, embedded: np.ndarray, hidden: np.ndarray) -> np.ndarray:
        """The residual stream of an MTP block, from the next token's embedding and the final hidden state."""
        raise self.settings.invalid("nextn_predict_layers", "0 in this architecture")

    def final_norm(self, g: Graph, x: np.ndarray) -> np.ndarray:
        return self.norm(g, x, "output_norm")

    def logits(self, hidden: np.ndarray) -> np.ndarray:
        out = np.empty((len(hidden), self.vocabulary_size), np.float32)
        head = self.weights.matrix(self.head_name, self.vocabulary_size, self.width)
        if len(hidden):
            head.multiply(
                hidden, self.weights.optional("output.bias", self.vocabulary_size), out, self.weights.threads
            )
        return out

    # The parts of a block.

    def norm(self, g: Graph, x: np.ndarray, name: str) -> np.ndarray:
        return normalize(g, x, self.epsilon, self.weights.array(f"{name}.weight", x.shape[-1]))

    def project_heads(self, g: Graph, x: np.ndarray, name: str, heads: int) -> np.ndarray:
        return self.norm_heads(
            g, linear(g, x, name, heads * self.head_size).reshape(g.tokens, heads, -1), name
        )

    def norm_heads(self, g: Graph, heads: np.ndarray, name: str) -> np.ndarray:
        return self.norm(g, heads, f"{name}_norm") if f"{name}_norm.weight" in self.weights else heads

    def keys_and_values(self, g: Graph, x: np.ndarray, block: str) -> list[np.ndarray]:
        return [self.project_heads(g, x, f"{block}.attn_{part}", self.kv_heads) for part in "kv"]

    def attention(self, g: Graph, index: int, x: np.ndarray) -> np.ndarray:
        block = f"blk.{index}"
        q, (k, v) = self.project_heads(g, x, f"{block}.attn_q", self.heads), self.keys_and_values(g, x, block)
        return attend(g, block, q, k, v, *self.attention_options(index))

    def attention_options(self, index: int) -> tuple[Rotation, float | None, int | None]:
        """The rotation, the scale of the scores, and the sliding window."""
        return self.rotation, None, None

    def mixer_output(self, index: int) -> str:
        return f"blk.{index}.attn_output"

    def feed_forward(self, g: Graph, block: str, x: np.ndarray, onto: np.ndarray) -> None:
        if self.experts:
            mixture(g, x, block, self.experts, self.experts_used, onto)
        else:
            gated_ffn(g, x, block, "silu_gate", onto=onto)

    def frequencies(self, base_key: str) -> np.ndarray:
        rotated = self.settings.count("rope.dimension_count", self.head_size)
        if rotated % 2 or rotated > self.head_size:
            raise self.settings.invalid("rope.dimension_count", f"an even number up to {self.head_size}")
        return (self.settings.real(base_key, 10000.0) or 10000.0) ** (-np.arange(0, rotated, 2) / rotated)

    def scaled_rotation(self) -> Rotation:
        settings, frequencies, gain = self.settings, self.frequencies("rope.freq_base"), 1.0
        kind = str(settings.get("rope.scaling.type", "linear"))
        factor = settings.real("rope.scaling.factor", settings.real("rope.scale_linear", 1.0)) or 1.0
        if kind == "linear":
            frequencies = frequencies / factor
        elif kind == "yarn":
            original = settings.count("rope.scaling.original_context_length", self.context_length)
            per_pair = math.log(frequencies[-1]) / max(len(frequencies) - 1, 1) or -1.0
            fast, slow = (
                settings.real(f"rope.scaling.yarn_beta_{name}", turns) or turns
                for name, turns in zip(("fast", "slow"), _YARN_TURNS, strict=True)
            )
            first, last = (math.log(2 * math.pi * turns / original) / per_pair for turns in (fast, slow))
            first, last = max(math.floor(first), 0), min(math.ceil(last), 2 * len(frequencies) - 1)
            stretched = np.clip((np.arange(len(frequencies)) - first) / max(last - first, 1e-3), 0, 1)
            frequencies = frequencies * (1 - stretched + stretched / factor)
            gain = settings.real("rope.scaling.yarn_attn_factor", 1 + 0.1 * math.log(max(factor, 1)))
        elif kind != "none":
            raise settings.invalid("rope.scaling.type", "none, linear or yarn")
        gain *= settings.real("rope.scaling.attn_factor", 1.0)
        divisors = self.weights.optional("rope_freqs.weight", len(frequencies))
        return Rotation(
            frequencies if divisors is None else frequencies / divisors, self.rotates_neighbours, gain
        )
