"""LFM2 and its mixture: gated short convolutions, with attention in a few layers."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from blockscale.files.lazy_array import InMemory, LazyArray
from blockscale.models.convert.base import Hyperparameters
from blockscale.models.convert.config import Config
from blockscale.models.convert.decoder import Block, Decoder
from blockscale.models.convert.mapping import AnyRule, Rule
from blockscale.models.network import parts
from blockscale.models.ops import Cache, History, Ops, Sublayer, Value
from blockscale.models.parameters import Parameters
from blockscale.models.settings import Settings
from blockscale.models.sparse import GATING_FUNCTIONS, SparseNetwork

_FFN = "w1", "w3", "w2"


class Lfm2Network(SparseNetwork):
    output_norm = "token_embd_norm"
    least_kv_heads = 0
    always_normalizes = True

    def __init__(self, settings: Settings, parameters: Parameters) -> None:
        super().__init__(settings, parameters)
        self.conv_taps = self.taps("shortconv.l_cache")

    def caches(self, layer: int) -> tuple[Cache, ...]:
        return super().caches(layer) if self.kv_heads[layer] else (History(self.width, self.conv_taps),)

    def token_mixer(self, ops: Ops, at: Sublayer, x: Value) -> Value:
        if self.kv_heads[at.layer]:
            return super().token_mixer(ops, at, x)
        name, (history,) = f"{at.block}.shortconv", at.caches
        before, after, x = parts(
            ops, self.linear(ops, x, f"{name}.in_proj", 3 * self.width), *[self.width] * 3
        )
        mixed = ops.convolve(
            ops.gate(before, x, "identity"), self.kernel(f"{name}.conv", history), history, "identity"
        )
        return self.linear(ops, ops.gate(after, mixed, "identity"), f"{name}.out_proj", self.width)


class Lfm2(Decoder):
    name = "lfm2"
    network = Lfm2Network
    model_types = ("lfm2",)
    defaults = Decoder.defaults | {
        "vocab_size": 65536,
        "hidden_size": 2560,
        "intermediate_size": 12288,
        "num_key_value_heads": 8,
        "max_position_embeddings": 128000,
        "rope_theta": 1e6,
        "norm_eps": 1e-5,
        "conv_L_cache": 3,
        "tie_word_embeddings": True,
        "block_multiple_of": 256,
        "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": True,
    }
    # Liquid's own names for what other keys say, and how it initializes the weights.
    harmless_keys = (
        *Decoder.harmless_keys,
        *("block_dim", "block_norm_eps", "conv_dim", "conv_dim_out", "num_heads", "full_attn_idxs"),
        *("block_mlp_init_scale", "block_out_init_scale", "block_use_xavier_init", "conv_use_xavier_init"),
        *("block_multiple_of", "block_ffn_dim_multiplier", "theta"),
    )
    reads_mlx = False  # MLX turns its convolutions
    has_attention_bias = False
    epsilon_key = "norm_eps"
    block_norms: ClassVar = {"attn_norm": "operator_norm", "ffn_norm": "ffn_norm"}

    def __init__(self, config: Config, mtp_layers: int = 0) -> None:
        super().__init__(config, mtp_layers)
        config = self.config
        for key, value in {"conv_bias": False, "block_use_swiglu": True, "use_pos_enc": True}.items():
            config.require(key, value)
        self.is_tied, self.taps = (
            config.flag("tie_embedding", self.is_tied),
            config.count("conv_L_cache", least=2),
        )
        if not isinstance(listed := config.get("full_attn_idxs", range(self.layers)), list | range):
            raise config.invalid("full_attn_idxs", "a list of layers")
        self.attends = self.for_each_layer(
            "layer_types", listed.__contains__, {"full_attention": True, "conv": False}
        )

    @property
    def ffn_size(self) -> int:
        config = self.config
        size = config.count("block_ff_dim", config.count("intermediate_size"))
        if not config.flag("block_auto_adjust_ff_dim"):
            return size
        if "block_ffn_dim_multiplier" not in config:
            return 2 * size // 3
        unit = config.count("block_multiple_of")
        return -(-int(2 * size // 3 * config.real("block_ffn_dim_multiplier")) // unit) * unit

    def hyperparameters(self) -> Hyperparameters:
        return super().hyperparameters() | {
            "feed_forward_length": self.ffn_size,
            "attention.head_count_kv": [self.kv_heads * attends for attends in self.attends],
            "vocab_size": self.vocab_size,
            "shortconv.l_cache": self.taps,
        }

    def outer_rules(self) -> Iterator[AnyRule]:
        yield from (rule for rule in super().outer_rules() if rule.name != "output_norm.weight")
        yield Rule("token_embd_norm.weight", "model.embedding_norm.weight", (self.width,))

    def attention(self, block: Block) -> Iterator[AnyRule]:
        if self.attends[block.index]:
            yield from self.projections(block, output="out_proj")
            yield from self.qk_norms(block, module="layernorm")
            return
        yield block.weight("shortconv.in_proj", "conv.in_proj", (3 * self.width, self.width))
        yield block.kernel("shortconv.conv", "conv.conv", self.width, self.taps)
        yield block.weight("shortconv.out_proj", "conv.out_proj", (self.width, self.width))

    def feed_forward(self, block: Block) -> Iterator[AnyRule]:
        return self.gated_ffn(block, "feed_forward", self.ffn_size, projections=_FFN)


class Lfm2Moe(Lfm2):
    name = "lfm2moe"
    model_types = ("lfm2_moe",)
    defaults = Lfm2.defaults | {
        "hidden_size": 2048,
        "intermediate_size": 7168,
        "moe_intermediate_size": 1792,
        "num_dense_layers": 2,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "use_expert_bias": True,
        "norm_topk_prob": True,
    }
    expert_keys = ("num_experts",)

    def __init__(self, config: Config, mtp_layers: int = 0) -> None:
        super().__init__(config, mtp_layers)
        config = self.config
        self.dense_layers, self.has_bias = (
            config.count("num_dense_layers", least=0),
            config.flag("use_expert_bias"),
        )
        self.expert_size = config.count("moe_intermediate_size")
        config.require("routed_scaling_factor", 1)
        if not config.flag("norm_topk_prob"):
            raise config.invalid("norm_topk_prob", "true, since llama.cpp always normalizes the router")

    @property
    def ffn_size(self) -> int:
        return self.config.count("intermediate_size")

    def hyperparameters(self) -> Hyperparameters:
        return (
            super().hyperparameters()
            | self.expert_hyperparameters()
            | {
                "expert_feed_forward_length": self.expert_size,
                "leading_dense_block_count": self.dense_layers,
                "expert_gating_func": GATING_FUNCTIONS["sigmoid"],
            }
        )

    def computed_tensors(self) -> dict[str, LazyArray]:
        """llama.cpp wants a bias for every router."""
        lacking = () if self.has_bias else range(self.dense_layers, self.layers)
        return {
            f"blk.{layer}.exp_probs_b.bias": InMemory(np.zeros(self.experts, np.float32)) for layer in lacking
        }

    def feed_forward(self, block: Block) -> Iterator[AnyRule]:
        if block.index < self.dense_layers:
            yield from super().feed_forward(block)
            return
        yield from self.routed_ffn(block, "feed_forward", self.expert_size, _FFN)
        if self.has_bias:
            yield block.plain("exp_probs_b.bias", "feed_forward.expert_bias", (self.experts,))
