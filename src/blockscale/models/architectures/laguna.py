"""Laguna: a mixture whose attention is gated, and whose layers differ in their heads and rotations."""

from collections.abc import Iterator
from typing import ClassVar

from blockscale.models.convert.base import Hyperparameters
from blockscale.models.convert.config import Config
from blockscale.models.convert.decoder import Block
from blockscale.models.convert.mapping import AnyRule
from blockscale.models.convert.rope import rotated_part
from blockscale.models.convert.sparse import SparseDecoder
from blockscale.models.ops import Ops, Rotation, Sublayer, Value
from blockscale.models.parameters import Parameters
from blockscale.models.rotation import YARN_TURNS, frequencies_of
from blockscale.models.settings import Settings
from blockscale.models.sparse import SparseNetwork

_PERIOD = 4


class LagunaNetwork(SparseNetwork):
    yarn_keys = tuple(YARN_TURNS)

    def __init__(self, settings: Settings, parameters: Parameters) -> None:
        super().__init__(settings, parameters)
        has_window = settings.peek("attention.sliding_window")
        self.window = settings.count("attention.sliding_window") if has_window else None
        self.is_sliding = (
            self.sliding_layers(_PERIOD, full_first=True) if has_window else [False] * self.blocks
        )
        base = settings.real("rope.freq_base", 1e4)
        key = (
            "rope.dimension_count"
            if settings.peek("rope.dimension_count_swa") is None
            else "rope.dimension_count_swa"
        )
        self.local_rotation = Rotation(
            frequencies_of(settings, "rope.freq_base_swa", self.head_size, key, base)
        )

    def attend(self, ops: Ops, at: Sublayer, x: Value) -> Value:
        """There is a gate for each head, or for each entry."""
        mixed, name, heads = super().attend(ops, at, x), f"{at.block}.attn_gate", self.heads[at.layer]
        gates = heads if self.parameters.rows(f"{name}.weight") == heads else mixed.shape[-1]
        return ops.gate(mixed, self.linear(ops, x, name, gates), "softplus")

    def attention_options(self, at: Sublayer) -> tuple[Rotation, float, int | None]:
        rotation, window = (
            (self.local_rotation, self.window) if self.is_sliding[at.layer] else (self.rotation, None)
        )
        return rotation, self.head_size**-0.5, window


class Laguna(SparseDecoder):
    name = "laguna"
    network = LagunaNetwork
    model_types = ("laguna",)
    defaults = SparseDecoder.defaults | {
        "vocab_size": 100352,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 40,
        "num_attention_heads": 48,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_routed_scaling_factor": 1.0,
        "gating": True,
        "rope_parameters": {
            "full_attention": {"rope_theta": 5e5, "partial_rotary_factor": 0.5},
            "sliding_attention": {"rope_theta": 1e4, "partial_rotary_factor": 1.0},
        },
    }
    # The lists and the tensors' shapes say as much.
    harmless_keys = (
        *SparseDecoder.harmless_keys,
        "sliding_window",
        "gating_types",
        "mlp_only_layers",
        "decoder_sparse_step",
    )
    idle_values: ClassVar = {"swa_attention_sink_enabled": False}
    expert_keys, scale_key, shared_experts = ("num_experts",), "moe_routed_scaling_factor", 1
    router_bias = "mlp.experts.e_score_correction_bias"
    spellings: ClassVar = {".experts.e_score": ".gate.e_score", ".shared_expert.": ".shared_experts."}
    shared_module = "mlp.shared_expert"

    def __init__(self, config: Config, mtp_layers: int = 0) -> None:
        super().__init__(config, mtp_layers)
        config = self.config
        config.require("moe_router_logit_softcapping", 0)
        config.require("moe_apply_router_weight_on_input", False)
        config.require("norm_topk_prob", True)
        self.is_sliding = self.sliding_layers(lambda _: False)
        self.gates_heads = config.get("gating") is True or config.get("gating") == "per-head"
        self.layer_heads = config.get("num_attention_heads_per_layer", [self.heads] * self.layers)
        match self.layer_heads:
            case [*counts] if len(counts) == self.layers and all(
                type(n) is int and 0 < n < 2**31 and n % self.kv_heads == 0 for n in counts
            ):
                pass
            case _:
                raise config.invalid(
                    "num_attention_heads_per_layer", "a multiple of num_key_value_heads for each layer"
                )

    @property
    def shared_size(self) -> int:
        return self.config.count("shared_expert_intermediate_size")

    @property
    def dense_layers(self) -> int:
        return self.listed_dense_layers(1)

    def normalizes(self) -> bool:
        return True

    def groups(self) -> tuple[int, int]:
        return 1, 1

    def hyperparameters(self) -> Hyperparameters:
        local_rope = self.config.section("rope_parameters").section("sliding_attention")
        keys = super().hyperparameters() | {
            "attention.head_count": self.layer_heads,
            "expert_shared_feed_forward_length": self.shared_size,
            "rope.dimension_count": self.rope.rotated(self.head_size),
        }
        if local_rope.values or any(self.is_sliding):
            local_rope.require("rope_type", "default")
            top_level = {"partial_rotary_factor": self.config.get("partial_rotary_factor")}
            keys["rope.freq_base_swa"] = local_rope.real("rope_theta")
            keys["rope.dimension_count_swa"] = rotated_part(local_rope.over(top_level), self.head_size)
        if any(self.is_sliding):
            self.config.require("is_causal", True)
            keys["attention.sliding_window"] = self.config.count("sliding_window")
            if self.is_sliding != [layer % _PERIOD != 0 for layer in range(self.layers)]:
                keys["attention.sliding_window_pattern"] = self.is_sliding
        return keys

    def attention_sizes(self, layer: int) -> tuple[int, int, int]:
        return self.layer_heads[layer] * self.head_size, *super().attention_sizes(layer)[1:]

    def attention(self, block: Block) -> Iterator[AnyRule]:
        yield from self.projections(block)
        yield from self.qk_norms(block)
        gates = self.layer_heads[block.index] * (1 if self.gates_heads else self.head_size)
        yield block.weight("attn_gate", "self_attn.g_proj", (gates, self.width))
