"""Gemma 4: two sizes of head, shared keys and values, embeddings per layer, and experts beside the FFN."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from blockscale.files.lazy_array import InMemory, LazyArray
from blockscale.models.architectures.gemma3 import USUAL_PERIOD, Gemma3, SandwichNetwork
from blockscale.models.convert.base import Hyperparameters
from blockscale.models.convert.config import Config
from blockscale.models.convert.decoder import Block, Decoder
from blockscale.models.convert.mapping import AnyRule, Either, Joined, Rule
from blockscale.models.ops import Cache, KeyValues, Ops, Rotation, Sublayer, Value
from blockscale.models.parameters import Parameters
from blockscale.models.rotation import frequencies_of
from blockscale.models.settings import Settings

_NEVER_TURNS = 1e30  # as a divisor of a frequency
_MIXTURE_NORMS = {
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}


def owners_of_keys(is_sliding: list[bool], sharing: int) -> list[int] | None:
    """Each of the last layers uses the keys and values of the last earlier one of its kind, if any."""
    owning = len(is_sliding) - sharing
    last = {kind: layer for layer, kind in enumerate(is_sliding[: max(owning, 0)])}
    if set(is_sliding) - last.keys():
        return None
    return [*range(owning), *(last[kind] for kind in is_sliding[owning:])]


class Gemma4Network(SandwichNetwork):
    """Its streams are the residual, any inputs of the layers to come, and then shared keys and values."""

    activation = "gelu"

    def __init__(self, settings: Settings, parameters: Parameters) -> None:
        super().__init__(settings, parameters)
        self.window, self.is_sliding = (
            settings.count("attention.sliding_window"),
            self.sliding_layers(USUAL_PERIOD),
        )
        local_size = self.size("attention.key_length_swa")
        settings.get("attention.value_length_swa")  # the tensors' shapes say as much
        self.sizes = [local_size if is_sliding else self.head_size for is_sliding in self.is_sliding]
        self.local_rotation = Rotation(
            frequencies_of(settings, "rope.freq_base_swa", local_size, "rope.dimension_count_swa")
        )
        self.input_size = settings.count("embedding_length_per_layer_input", 0, least=0)
        owners = owners_of_keys(self.is_sliding, settings.count("attention.shared_kv_layers", 0, least=0))
        if owners is None:
            raise settings.invalid(
                "attention.shared_kv_layers", "an earlier layer of each kind to share from"
            )
        self.owners, self.lenders = owners, sorted({own for layer, own in enumerate(owners) if own != layer})
        self._caches = [
            KeyValues(heads, size, size) for heads, size in zip(self.kv_heads, self.sizes, strict=True)
        ]

    def embed(self, ops: Ops, at: Sublayer) -> Value | tuple[Value, ...]:
        x = ops.scale(super().embed(ops, at), math.sqrt(self.width))
        if not (size := self.input_size):
            return x
        table = self.parameters.find("per_layer_token_embd.weight", self.vocabulary_size, self.layers * size)
        projected = ops.scale(self.linear(ops, x, "per_layer_model_proj", table.shape[1]), self.width**-0.5)
        normed = self.norm(ops, projected, "per_layer_proj_norm", size)
        return x, ops.scale(ops.add(normed, ops.scale(ops.embed(table), math.sqrt(size))), math.sqrt(0.5))

    def sublayers(self, layer: int) -> list[Sublayer]:
        return super().sublayers(layer) + [Sublayer(self.own_input, layer)] * bool(self.input_size)

    def caches(self, layer: int) -> tuple[Cache, ...]:
        return (self._caches[self.owners[layer]],)

    def attention(self, ops: Ops, at: Sublayer, x: Value, *others: Value) -> tuple[Value, ...]:
        block, owner, cache = at.block, self.owners[at.layer], at.caches[0]
        normed, queries = self.norm(ops, x, f"{block}.attn_norm"), self.heads[at.layer] * cache.key_size
        if owner == at.layer:
            q, k, v = self.projections(ops, at, normed, queries, cache.heads * cache.key_size)
            v = ops.normalize(v, self.epsilon, cache.value_size)
            k = self.norm(ops, k, f"{block}.attn_k_norm", cache.key_size)
            others += (k, v) if owner in self.lenders else ()
        else:  # checkpoints hold the tensors that such a layer does not use
            self.parameters.found |= {f"{block}.attn_{part}.weight" for part in ("k", "v", "k_norm")}
            q = self.linear(ops, normed, f"{block}.attn_q", queries)
            k, v = others[bool(self.input_size) + 2 * self.lenders.index(owner) :][:2]
        rotation, window = (
            (self.local_rotation, self.window) if self.is_sliding[at.layer] else (self.rotation, None)
        )
        mixed = ops.attend(
            self.norm(ops, q, f"{block}.attn_q_norm", cache.key_size), k, v, cache, rotation, 1.0, window
        )
        update = self.linear(ops, mixed, f"{block}.attn_output", self.width)
        return self.updated(ops, x, update, f"{block}.post_attention_norm"), *others

    def projections(self, ops: Ops, at: Sublayer, x: Value, queries: int, keys: int) -> list[Value]:
        """Without a matrix of their own, the values are made from the keys."""
        if any(f"{at.block}.attn_{name}.weight" in self.parameters for name in ("v", "qkv")):
            return super().projections(ops, at, x, queries, keys)
        q, k = (
            self.linear(ops, x, f"{at.block}.attn_q", queries),
            self.linear(ops, x, f"{at.block}.attn_k", keys),
        )
        return [q, k, k]

    def feed_forward(self, ops: Ops, at: Sublayer, x: Value, *others: Value) -> tuple[Value, ...]:
        block = at.block
        update = self.gated_ffn(ops, at, self.norm(ops, x, f"{block}.ffn_norm"))
        if f"{block}.ffn_gate_inp.weight" in self.parameters:
            weight = self.parameters.find(f"{block}.ffn_gate_inp.scale", self.width)
            routing = self.route(
                ops,
                at,
                ops.scale(ops.weigh(ops.normalize(x, self.epsilon, self.width), weight), self.width**-0.5),
            )
            routed = self.mixture(ops, at, self.norm(ops, x, f"{block}.pre_ffw_norm_2"), routing)
            update = ops.add(
                self.norm(ops, update, f"{block}.post_ffw_norm_1"),
                self.norm(ops, routed, f"{block}.post_ffw_norm_2"),
            )
        x = self.updated(ops, x, update, f"{block}.post_ffw_norm")
        return x if self.input_size else self.finished(ops, at, x), *others

    def own_input(self, ops: Ops, at: Sublayer, x: Value, inputs: Value, *others: Value) -> tuple[Value, ...]:
        block, size = at.block, self.input_size
        gated = ops.gate(ops.take(inputs, 0, size), self.linear(ops, x, f"{block}.inp_gate", size), "gelu")
        x = self.updated(ops, x, self.linear(ops, gated, f"{block}.proj", self.width), f"{block}.post_norm")
        left = inputs.shape[-1] - size
        return self.finished(ops, at, x), *((ops.take(inputs, size, left), *others) if left else ())

    def finished(self, ops: Ops, at: Sublayer, x: Value) -> Value:
        factor = self.parameters.optional(f"{at.block}.layer_output_scale.weight", 1)
        return ops.weigh(x, factor) if factor else x


class Gemma4Unified(Decoder):
    name = "gemma4"
    network = Gemma4Network
    model_types = ("gemma4_unified", "gemma4_unified_text")
    defaults: ClassVar[dict[str, Any]] = {
        **{
            key: Gemma3.defaults[key]
            for key in ("hidden_size", "intermediate_size", "head_dim", "rms_norm_eps")
        },
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "global_head_dim": 512,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "sliding_attention": {"rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    }
    harmless_keys = (
        *Decoder.harmless_keys,
        "vocab_size_per_layer_input",
        "global_head_dim",
        "num_global_key_value_heads",
    )
    idle_values: ClassVar = {"enable_moe_block": False, "hidden_size_per_layer_input": 0}
    space_prefix = False
    reads_per_layer_config = True
    activation_key, activations, block_norms = Gemma3.activation_key, Gemma3.activations, Gemma3.block_norms
    rope_types = ("proportional", "default")
    input_size = 0  # of each layer's own embedding

    def __init__(self, config: Config, mtp_layers: int = 0) -> None:
        super().__init__(config, mtp_layers)
        config = self.config
        config.require("use_bidirectional_attention", "vision")
        config.require("attention_bias", False)
        # transformers gives the last layer full attention, whatever the list says.
        self.is_sliding = [*self.sliding_layers(lambda layer: (layer + 1) % USUAL_PERIOD != 0)[:-1], False]
        self.values_are_keys = config.flag("attention_k_eq_v")
        self.full_size, self.full_kv_heads = self._full_attention_sizes()
        self.sharing = config.count("num_kv_shared_layers", 0, least=0)
        self.owning = self.layers - self.sharing
        widens = config.flag("use_double_wide_mlp")
        self.ffn_sizes = [
            config.count("intermediate_size") * (1 + (widens and layer >= self.owning))
            for layer in range(self.layers)
        ]
        if (owners := owners_of_keys(self.is_sliding, self.sharing)) is None:
            raise config.invalid("num_kv_shared_layers", "few enough to leave an earlier layer of each kind")
        assumed = [self.owning - 1 - is_sliding for is_sliding in self.is_sliding[self.owning :]]
        if owners[self.owning :] != assumed or self.owning < 2:
            raise config.invalid(
                "num_kv_shared_layers",
                "such that a sliding and then a full layer come just before the shared ones, for llama.cpp",
            )

    def _full_attention_sizes(self) -> tuple[int, int]:
        """Of a head, and the number of key heads."""
        config = self.config
        if "per_layer_config" not in config:
            has_own_heads = self.values_are_keys and "num_global_key_value_heads" in config
            return config.count("global_head_dim"), config.count(
                "num_global_key_value_heads"
            ) if has_own_heads else self.kv_heads
        listed = config.section("per_layer_config")
        given = {int(key): listed.section(key) for key in listed.values if key.isdecimal()}
        last = given.get(self.layers - 1, replace(config, values={}))
        usual = {"head_dim": self.head_size, "num_key_value_heads": self.kv_heads}
        for layer, is_sliding in enumerate(self.is_sliding):
            own = usual | (given[layer].values if layer in given else {})
            if own != (usual if is_sliding else usual | last.values) or own.keys() != usual.keys():
                raise config.invalid(
                    "per_layer_config", f"the same {' and '.join(usual)} for each full layer, and no more"
                )
        return last.count("head_dim", self.head_size), last.count("num_key_value_heads", self.kv_heads)

    def hyperparameters(self) -> Hyperparameters:
        config, local_rope = self.config, self.config.section("rope_parameters").section("sliding_attention")
        config.require("is_causal", True)
        local_rope.require("rope_type", "default")
        keys: Hyperparameters = {
            **super().hyperparameters(),
            "attention.key_length": self.full_size,
            "attention.value_length": self.full_size,
            "attention.key_length_swa": self.head_size,
            "attention.value_length_swa": self.head_size,
            "rope.dimension_count": self.full_size,
            "rope.dimension_count_swa": self.head_size,
            "rope.freq_base_swa": local_rope.real("rope_theta"),
            "attention.sliding_window": config.count("sliding_window"),
            "attention.sliding_window_pattern": self.is_sliding,
            "attention.shared_kv_layers": self.sharing,
            "embedding_length_per_layer_input": self.input_size,
            # Without the key, llama.cpp would cap them at 30.
            "final_logit_softcapping": config.real("final_logit_softcapping")
            if "final_logit_softcapping" in config
            else 0.0,
        }
        if self.full_kv_heads != self.kv_heads:
            keys["attention.head_count_kv"] = [
                self.kv_heads if own else self.full_kv_heads for own in self.is_sliding
            ]
        if len(set(self.ffn_sizes)) > 1:
            keys["feed_forward_length"] = self.ffn_sizes
        return keys

    def computed_tensors(self) -> dict[str, LazyArray]:
        """Proportional rope has the frequencies of a whole head, and turns only the fastest pairs."""
        rope, divisors = self.rope.settings, np.ones(self.full_size // 2, np.float32)
        if self.rope.kind == "proportional":
            divisors *= rope.real("factor", 1)
            divisors[int(rope.real("partial_rotary_factor", 1) * self.full_size // 2) :] = _NEVER_TURNS
        return {"rope_freqs.weight": InMemory(divisors)}

    def attention_sizes(self, layer: int) -> tuple[int, int, int]:
        if self.is_sliding[layer]:
            return super().attention_sizes(layer)
        return self.heads * self.full_size, self.full_kv_heads * self.full_size, self.full_size

    def attention(self, block: Block) -> Iterator[AnyRule]:
        for rule in (*self.projections(block), *self.qk_norms(block)):
            part = rule.name.split(".")[2]
            if not (part == "attn_v" and self.values_are_keys and not self.is_sliding[block.index]):
                yield replace(
                    rule, optional=block.index >= self.owning and part.startswith(("attn_k", "attn_v"))
                )

    def feed_forward(self, block: Block) -> Iterator[AnyRule]:
        yield from self.gated_ffn(block, "mlp", self.ffn_sizes[block.index])
        yield block.plain("layer_output_scale.weight", "layer_scalar", (1,))


class Gemma4(Gemma4Unified):
    model_types = ("gemma4", "gemma4_text")
    defaults = Gemma4Unified.defaults | {
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "vocab_size_per_layer_input": 262144,
        "hidden_size_per_layer_input": 256,
    }
    expert_keys, used_experts_key = ("num_experts",), "top_k_experts"
    harmless_keys = (*Gemma4Unified.harmless_keys, *expert_keys, used_experts_key, "moe_intermediate_size")

    def __init__(self, config: Config, mtp_layers: int = 0) -> None:
        super().__init__(config, mtp_layers)
        self.input_size = self.config.count("hidden_size_per_layer_input", least=0)
        self.expert_size = (
            self.config.count("moe_intermediate_size") if self.config.flag("enable_moe_block") else 0
        )
        if self.input_size:
            self.config.require("vocab_size_per_layer_input", self.vocab_size)

    def hyperparameters(self) -> Hyperparameters:
        keys = super().hyperparameters()
        if self.expert_size:
            keys |= self.expert_hyperparameters() | {"expert_feed_forward_length": self.expert_size}
        return keys

    def outer_rules(self) -> Iterator[AnyRule]:
        yield from super().outer_rules()
        if inputs := self.layers * self.input_size:
            yield Rule(
                "per_layer_token_embd.weight",
                "model.embed_tokens_per_layer.weight",
                (self.vocab_size, inputs),
            )
            yield Rule(
                "per_layer_model_proj.weight", "model.per_layer_model_projection.weight", (inputs, self.width)
            )
            yield Rule(
                "per_layer_proj_norm.weight", "model.per_layer_projection_norm.weight", (self.input_size,)
            )

    def feed_forward(self, block: Block) -> Iterator[AnyRule]:
        yield from super().feed_forward(block)
        if self.expert_size:
            yield from self.mixture(block)
        if self.input_size:
            yield block.weight("inp_gate", "per_layer_input_gate", (self.input_size, self.width))
            yield block.weight("proj", "per_layer_projection", (self.width, self.input_size))
            yield block.weight("post_norm", "post_per_layer_input_norm", (self.width,))

    def mixture(self, block: Block) -> Iterator[AnyRule]:
        size, name = self.expert_size, "ffn_gate_up_exps.weight"
        for norm, module in _MIXTURE_NORMS.items():
            yield block.weight(norm, module, (self.width,))
        yield block.weight("ffn_gate_inp", "router.proj", (self.experts, self.width))
        yield block.plain("ffn_gate_inp.scale", "router.scale", (self.width,))
        yield block.plain("ffn_down_exps.scale", "router.per_expert_scale", (self.experts,))
        gate, up, down = self.routed_experts(block, f"{block.source}.experts", size)
        fused = block.plain(name, "experts.gate_up_proj", (self.experts, 2 * size, self.width))
        yield Either(fused, Joined(block.name(name), (gate, up), (size, size)))
        yield Either(
            block.plain("ffn_down_exps.weight", "experts.down_proj", (self.experts, self.width, size)), down
        )
