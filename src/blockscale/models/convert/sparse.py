"""The decoder of DeepSeek's kind of mixture: dense layers first, a router with a bias, shared experts."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

from blockscale.models.convert.base import Hyperparameters
from blockscale.models.convert.decoder import Block, Decoder
from blockscale.models.convert.mapping import AnyRule
from blockscale.models.ops import Scoring
from blockscale.models.sparse import GATING_FUNCTIONS


class SparseDecoder(Decoder):
    """An MTP head is stored as layers after the last."""

    expert_keys: ClassVar[tuple[str, ...]] = ("num_local_experts", "n_routed_experts")
    scoring: ClassVar[Scoring] = "sigmoid"
    scale_key: ClassVar[str] = "routed_scaling_factor"
    router_bias: ClassVar[str] = "mlp.gate.e_score_correction_bias"
    shared_module: ClassVar[str] = "mlp.shared_experts"
    mtp_norm: ClassVar[tuple[str, str]] = "nextn.shared_head_norm", "shared_head.norm"
    reads_mlx = False  # MLX stacks its experts under other names

    @property
    def expert_size(self) -> int:
        return self.config.count("moe_intermediate_size")

    @property
    def shared_experts(self) -> int:
        return self.config.count("n_shared_experts")

    @property
    def shared_size(self) -> int:
        return self.shared_experts * self.expert_size

    @property
    def dense_layers(self) -> int:
        return self.config.count("first_k_dense_replace", least=0)

    def listed_dense_layers(self, usual: int) -> int:
        dense = self.for_each_layer(
            "mlp_layer_types", lambda layer: layer < usual, {"dense": True, "sparse": False}
        )
        if dense != sorted(dense, reverse=True):
            raise self.config.invalid("mlp_layer_types", "dense only in the first layers, for llama.cpp")
        return sum(dense)

    def normalizes(self) -> bool:
        return self.config.flag("norm_topk_prob")

    def groups(self) -> tuple[int, int]:
        """Of experts, and how many of them a token uses."""
        groups, used = self.config.count("n_group"), self.config.count("topk_group")
        if self.experts % groups or used > groups:
            raise self.config.invalid(
                "n_group", f"a divisor of the {self.experts} experts, and at least topk_group"
            )
        if self.experts // groups * used < self.config.count(self.used_experts_key):
            raise self.config.invalid("topk_group", f"enough groups to hold {self.used_experts_key} experts")
        return (groups, used) if used < groups else (1, 1)

    def hyperparameters(self) -> Hyperparameters:
        for key in (
            "scoring_func",
            "score_function",
        ):  # transformers reads neither, and llama.cpp's converter both
            self.config.require(key, self.scoring)
        groups, groups_used = self.groups()
        keys = super().hyperparameters() | self.expert_hyperparameters()
        keys |= {
            "expert_group_count": groups,
            "expert_group_used_count": groups_used,
            "expert_gating_func": GATING_FUNCTIONS[self.scoring],
            "expert_feed_forward_length": self.expert_size,
            "expert_shared_count": self.shared_experts,
            "expert_weights_scale": self.config.real(self.scale_key),
            "expert_weights_norm": self.normalizes(),
            "leading_dense_block_count": self.dense_layers,
            "vocab_size": self.vocab_size,
        }
        return keys | ({"nextn_predict_layers": self.mtp_layers} if self.mtp_layers else {})

    def layer(self, block: Block) -> Iterator[AnyRule]:
        yield from super().layer(block)
        if block.index < self.layers:
            return
        yield block.weight("nextn.eh_proj", "eh_proj", (self.width, 2 * self.width))
        for name, module in (("nextn.enorm", "enorm"), ("nextn.hnorm", "hnorm"), self.mtp_norm):
            yield block.weight(name, module, (self.width,))
        for name, module in (("embed_tokens", "embed_tokens"), ("shared_head_head", "shared_head.head")):
            yield replace(block.weight(f"nextn.{name}", module, (self.vocab_size, self.width)), optional=True)

    def feed_forward(self, block: Block) -> Iterator[AnyRule]:
        if block.index < self.dense_layers:
            yield from super().feed_forward(block)
            return
        yield from self.routed_ffn(block, "mlp", self.expert_size)
        yield from self.gated_ffn(block, self.shared_module, self.shared_size, "_shexp")
        if self.router_bias:
            yield block.plain("exp_probs_b.bias", self.router_bias, (self.experts,))
