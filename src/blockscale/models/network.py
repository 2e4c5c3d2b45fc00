"""The function of the common decoder. An architecture overrides the parts in which it differs."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from blockscale.errors import BlockscaleError
from blockscale.models.ops import Activation, KeyValues, Ops, Parameter, Rotation, Sublayer, Value
from blockscale.models.parameters import Parameters
from blockscale.models.rotation import scaled_rotation
from blockscale.models.settings import Settings

_EMBEDDING = "token_embd.weight"
_LARGEST_HEAD = 1024
_LONGEST_CONTEXT = 2**24


def _count_blocks(settings: Settings, parameters: Parameters) -> tuple[int, int]:
    """The main blocks and the MTP blocks. Some converters announce an MTP head that they leave out."""
    blocks = settings.count("block_count")
    layers = blocks - settings.count("nextn_predict_layers", 0, least=0)

    def holds(prefix: str) -> bool:
        return any(name.startswith(prefix) for name in parameters.tensors)

    if holds(f"blk.{blocks}."):
        raise settings.invalid("block_count", f"a count that includes its blk.{blocks}")
    has_head = holds(f"blk.{layers}.")
    if layers < 1 or (has_head and not holds(f"blk.{layers}.nextn.")):
        raise settings.invalid("nextn_predict_layers", "the number of its MTP blocks")
    return layers, blocks - layers if has_head else 0


class Network:
    """Names are tensors' names without ".weight". `at` is the sublayer that a method is called for."""

    rotates_neighbours: ClassVar[bool] = False
    epsilon_key: ClassVar[str] = "attention.layer_norm_rms_epsilon"
    ffn_norm: ClassVar[str] = "ffn_norm"
    centres_norms: ClassVar[bool] = False  # layer norms with a bias, in place of RMS norms

    max_context: int | None = None  # where positions are learned

    def __init__(self, settings: Settings, parameters: Parameters) -> None:
        self.settings, self.parameters = settings, parameters
        self.layers, self.mtp_layers = _count_blocks(settings, parameters)
        self.context_length = settings.count("context_length")
        self.width = settings.count("embedding_length")
        self.heads = settings.count("attention.head_count")
        self.kv_heads = settings.count("attention.head_count_kv", self.heads)
        self.head_size = settings.count("attention.key_length", self.width // self.heads)
        self.epsilon = settings.real(self.epsilon_key)
        self.experts = settings.count("expert_count", 0, least=0)
        self.experts_used = settings.count("expert_used_count") if self.experts else 0
        self.vocabulary_size = parameters.rows(_EMBEDDING)
        if (columns := parameters.tensors[_EMBEDDING].columns) != self.width:
            raise settings.invalid("embedding_length", f"the {columns} columns of {_EMBEDDING}")
        if self.heads % self.kv_heads:
            raise settings.invalid("attention.head_count_kv", f"a divisor of the {self.heads} heads")
        if self.head_size > _LARGEST_HEAD:
            raise settings.invalid("attention.key_length", f"at most {_LARGEST_HEAD}")
        if self.experts_used > self.experts:
            raise settings.invalid("expert_used_count", f"at most the {self.experts} experts")
        self.rotation = self.usual_rotation()

    def checked_tokens(self, tokens: Sequence[int] | np.ndarray) -> np.ndarray:
        ids, size = np.asarray(tokens), self.vocabulary_size
        if ids.size and (ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= size):
            raise BlockscaleError(
                f"{self.settings.source}: token ids must be whole numbers from 0 to {size - 1}"
            )
        return ids.astype(np.int64, copy=False)

    def check_context(self, context: int) -> None:
        longest = self.max_context or _LONGEST_CONTEXT
        if not 1 <= context <= longest:
            raise BlockscaleError(
                f"{self.settings.source}: a context of {context} tokens is not possible; "
                f"choose 1 to {longest}"
            )

    # The model: its embedding, the sublayers of each layer, and its head.

    def embed(self, ops: Ops, at: Sublayer) -> Value:
        return ops.embed(self.table(_EMBEDDING))

    def sublayers(self, layer: int) -> list[Sublayer]:
        cache = KeyValues(self.kv_heads, self.head_size, self.head_size)
        return [Sublayer(self.attention, layer, (cache,)), Sublayer(self.feed_forward, layer)]

    def mtp_sublayers(self, layer: int) -> list[Sublayer]:
        raise self.settings.invalid("nextn_predict_layers", "0 in this architecture")

    def head(self, ops: Ops, at: Sublayer, x: Value) -> Value:
        """Its last matrix gives the logits, and no other matrix reads that one's input."""
        table = self.table("output.weight" if "output.weight" in self.parameters else _EMBEDDING)
        bias = self.parameters.optional("output.bias", self.vocabulary_size)
        return ops.linear(self.norm(ops, x, "output_norm"), table, bias)

    def attention(self, ops: Ops, at: Sublayer, x: Value) -> Value:
        mixed = self.attend(ops, at, self.norm(ops, x, f"{at.block}.attn_norm"))
        return ops.add(x, self.linear(ops, mixed, f"{at.block}.attn_output", self.width))

    def feed_forward(self, ops: Ops, at: Sublayer, x: Value) -> Value:
        normed = self.norm(ops, x, f"{at.block}.{self.ffn_norm}")
        return ops.add(x, self.mixture(ops, at, normed) if self.experts else self.gated_ffn(ops, at, normed))

    # The parts of a sublayer.

    def table(self, name: str) -> Parameter:
        return self.parameters.find(name, self.vocabulary_size, self.width)

    def linear(self, ops: Ops, x: Value, name: str, rows: int | None = None, bias: str = "") -> Value:
        """With the bias, if the model has one."""
        rows = rows or self.parameters.rows(f"{name}.weight")
        weight = self.parameters.find(f"{name}.weight", rows, x.shape[-1])
        return ops.linear(x, weight, self.parameters.optional(bias or f"{name}.bias", rows))

    def norm(self, ops: Ops, x: Value, name: str, head_size: int | None = None) -> Value:
        weight = self.parameters.find(f"{name}.weight", head_size or x.shape[-1])
        bias = self.parameters.find(f"{name}.bias", *weight.shape) if self.centres_norms else None
        return ops.norm(x, self.epsilon, weight, bias, self.centres_norms)

    def norm_heads(self, ops: Ops, x: Value, name: str) -> Value:
        """If the model has a norm for this projection."""
        has_norm = f"{name}_norm.weight" in self.parameters
        return self.norm(ops, x, f"{name}_norm", self.head_size) if has_norm else x

    def project_heads(self, ops: Ops, x: Value, name: str, heads: int) -> Value:
        return self.norm_heads(ops, self.linear(ops, x, name, heads * self.head_size), name)

    def attend(self, ops: Ops, at: Sublayer, x: Value) -> Value:
        return self.answer(ops, at, x, self.project_heads(ops, x, f"{at.block}.attn_q", self.heads))

    def answer(self, ops: Ops, at: Sublayer, x: Value, queries: Value) -> Value:
        """Attention to the keys and values of `x`."""
        k, v = (self.project_heads(ops, x, f"{at.block}.attn_{part}", self.kv_heads) for part in "kv")
        return ops.attend(queries, k, v, at.caches[0], *self.attention_options(at))

    def attention_options(self, at: Sublayer) -> tuple[Rotation, float, int | None]:
        """The rotation, the scale of the scores, and the sliding window."""
        return self.rotation, self.head_size**-0.5, None

    def usual_rotation(self) -> Rotation:
        return scaled_rotation(self.settings, self.parameters, self.head_size, self.rotates_neighbours)

    def gated_ffn(
        self, ops: Ops, at: Sublayer, x: Value, function: Activation = "silu", suffix: str = ""
    ) -> Value:
        gates = self.linear(ops, x, f"{at.block}.ffn_gate{suffix}")
        hidden = ops.gate(self.linear(ops, x, f"{at.block}.ffn_up{suffix}", gates.shape[-1]), gates, function)
        return self.linear(ops, hidden, f"{at.block}.ffn_down{suffix}", self.width)

    def mixture(self, ops: Ops, at: Sublayer, x: Value) -> Value:
        routing = ops.route(self.linear(ops, x, f"{at.block}.ffn_gate_inp", self.experts), self.experts_used)

        def experts(x: Value, part: str, rows: int) -> Value:
            weight = self.parameters.find(
                f"{at.block}.ffn_{part}_exps.weight", self.experts, rows, x.shape[-1]
            )
            return ops.experts(x, routing, weight)

        spread, size = ops.spread(x, routing), self.parameters.rows(f"{at.block}.ffn_gate_exps.weight")
        gates = experts(spread, "gate", size)
        return ops.mix(
            experts(ops.gate(experts(spread, "up", size), gates, "silu"), "down", self.width), routing
        )
