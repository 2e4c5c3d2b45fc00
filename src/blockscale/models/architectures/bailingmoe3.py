"""Ling 3: a mixture with delta nets that forget entry by entry, and gated latent attention in some layers."""

import math
from collections.abc import Iterator
from typing import ClassVar

from blockscale.models.convert.base import Hyperparameters
from blockscale.models.convert.config import FLOAT32_MAX, Config
from blockscale.models.convert.decoder import Block
from blockscale.models.convert.latent import LatentDecoder
from blockscale.models.convert.mapping import AnyRule, Either, Rule
from blockscale.models.convert.steps import Exp, Pick, Reshape
from blockscale.models.latent import LatentNetwork
from blockscale.models.ops import Cache, History, Memory, Ops, Sublayer, Value
from blockscale.models.parameters import Parameters
from blockscale.models.settings import Settings

# For the tensors' suffix: the GGUF's key of each layer's limit, and the config's.
_LIMITS = {
    "_exps": ("swiglu_clamp_exp", "expert_swiglu_limit_list"),
    "_shexp": ("swiglu_clamp_shexp", "share_expert_swiglu_limit_list"),
}
_BOUND = "kda.gate_lower_bound"


class BailingNetwork(LatentNetwork):
    least_kv_heads = 0

    def __init__(self, settings: Settings, parameters: Parameters) -> None:
        super().__init__(settings, parameters)
        self.conv_taps, self.scan_size = self.taps("ssm.conv_kernel"), self.size("kda.head_dim")
        self.limits = {suffix: settings.reals(key, self.blocks, 0.0) for suffix, (key, _) in _LIMITS.items()}
        if not isinstance(bound := settings.get(_BOUND), float) or not -FLOAT32_MAX < bound < 0:
            raise settings.invalid(_BOUND, "a negative number")
        if not settings.flag("kda.safe_gate", True):
            raise settings.invalid("kda.safe_gate", "true")
        self.least_decay = bound

    def caches(self, layer: int) -> tuple[Cache, ...]:
        if self.kv_heads[layer]:
            return super().caches(layer)
        heads, size = self.heads[layer], self.scan_size
        return Memory(heads, size, size), *(History(heads * size, self.conv_taps) for _ in "qkv")

    def attend(self, ops: Ops, at: Sublayer, x: Value) -> Value:
        if not self.kv_heads[at.layer]:
            return self.delta_net(ops, at, x)
        mixed = super().attend(ops, at, x)
        return ops.gate(mixed, self.linear(ops, x, f"{at.block}.attn_gate", self.heads[at.layer]), "sigmoid")

    def delta_net(self, ops: Ops, at: Sublayer, x: Value) -> Value:
        block, (memory, *histories) = at.block, at.caches
        heads, size = memory.heads, memory.heads * memory.key_size
        q, k, v = (
            ops.convolve(own, self.kernel(f"{block}.ssm_conv1d_{part}", history), history)
            for own, part, history in zip(
                self.projections(ops, at, x, size, size), "qkv", histories, strict=True
            )
        )
        steps = ops.shift(
            self.linear(ops, x, f"{block}.ssm_f_a", size), self.parameters.find(f"{block}.ssm_dt.bias", size)
        )
        rates = self.parameters.vector(f"{block}.ssm_a", heads, heads)
        decays = ops.scale(ops.activate(ops.weigh(steps, rates), "sigmoid"), self.least_decay)
        answers = ops.scan(ops.join(q, k), v, decays, self.linear(ops, x, f"{block}.ssm_beta", heads), memory)
        normed = self.norm(ops, answers, f"{block}.ssm_norm", memory.value_size)
        return ops.gate(normed, self.linear(ops, x, f"{block}.ssm_g_a", size), "sigmoid")

    def gated(self, ops: Ops, at: Sublayer, x: Value, gates: Value, suffix: str) -> Value:
        if not (limit := self.limits[suffix][at.layer] if suffix else 0):
            return super().gated(ops, at, x, gates, suffix)
        gates = ops.clamp(ops.activate(gates, "silu"), -math.inf, limit)
        return ops.gate(ops.clamp(x, -limit, limit), gates, "identity")


class BailingHybrid(LatentDecoder):
    name = "bailingmoe3"
    network = BailingNetwork
    model_types = ("bailing_hybrid",)
    defaults = LatentDecoder.defaults | {
        "vocab_size": 157184,
        "hidden_size": 2560,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_hidden_layers": 42,
        "max_position_embeddings": 262144,
        "rope_theta": 6e6,
        "n_shared_experts": 1,
        "num_local_experts": 512,
        "num_experts_per_tok": 8,
        "routed_scaling_factor": 2.5,
        "n_group": 8,
        "topk_group": 4,
        "first_k_dense_replace": 2,
        "norm_topk_prob": True,
        "short_conv_kernel_size": 4,
        "layer_group_size": 6,
        "kda_lower_bound": -5.0,
    }
    aliases: ClassVar = {
        "model_max_length": "max_position_embeddings",
        "moe_renormalize": "norm_topk_prob",
        "num_expert_group": "n_group",
        "num_experts": "num_local_experts",
        "num_experts_per_token": "num_experts_per_tok",
        "num_shared_experts": "n_shared_experts",
    }
    # The tensors' shapes say as much.
    harmless_keys = (*LatentDecoder.harmless_keys, "linear_num_heads", "rotary_dim", "max_window_layers")
    idle_values: ClassVar = {
        **dict.fromkeys(("mtp_use_kda", "scale_router_input", "up_proj_norm", "use_bias", "use_nGPT"), False),
        **dict.fromkeys(("use_kda_lora", "use_mla_nope", "use_qkv_bias", "value_norm"), False),
        **dict.fromkeys(("linear_silu", "moe_router_enable_expert_bias", "use_qk_norm"), True),
        "group_norm_size": 1,
        "num_kv_heads_for_linear_attn": 0,
        "partial_rotary_factor": 0.5,
    }
    spellings: ClassVar = {
        "word_embeddings.": "embed_tokens.",
        ".attention.": ".self_attn.",
        ".forget_gate.": ".",
        ".self_attn.dense.": ".self_attn.o_proj.",
        ".expert_bias": ".e_score_correction_bias",
    }
    supports_mtp = True
    router_bias = "mlp.gate.expert_bias"
    attention_module, output_module, mtp_norm = "attention", "dense", ("layer_output_norm", "final_layernorm")

    def __init__(self, config: Config, mtp_layers: int = 0) -> None:
        super().__init__(config, mtp_layers)
        config, period = self.config, self.config.count("layer_group_size")
        if "BailingMoeV2" in str(config.get("architectures")):  # Ling 2.6 and Ring 2.5 share the model_type
            raise config.invalid("architectures", "that of Ling 3, since llama.cpp has no earlier hybrid")
        for key, value in {
            "kda_safe_gate": True,
            "no_kda_lora": True,
            "gated_attention_proj_granularity_type": "head_wise",
            "rope_interleave": True,
            "topk_method": "noaux_tc",
            "moe_shared_expert_intermediate_size": self.expert_size,
        }.items():
            config.require(key, value)
        if self.rope.settings.get("mscale_all_dim"):
            raise self.rope.settings.invalid(
                "mscale_all_dim", "left out, since llama.cpp does not scale the scores by it"
            )
        kinds = {"full_attention": True, "linear_attention": False}
        self.attends = self.for_each_layer("layer_types", lambda layer: (layer + 1) % period == 0, kinds)
        self.attends += [True] * mtp_layers
        self.taps = config.count("linear_conv_kernel_dim", config.count("short_conv_kernel_size"))
        self.scan_size = config.count(
            "linear_head_dim", self.head_size
        )  # transformers saves another head_dim

    @property
    def dense_layers(self) -> int:
        return self.listed_dense_layers(super().dense_layers)

    def hyperparameters(self) -> Hyperparameters:
        config = self.config
        if type(bound := config.get("kda_lower_bound")) not in (int, float) or not -FLOAT32_MAX < bound < 0:
            raise config.invalid("kda_lower_bound", "a negative number")
        keys: Hyperparameters = {
            **super().hyperparameters(),
            "attention.head_count_kv": list(map(int, self.attends)),
            "attention.value_length": self.scan_size,
            "expert_shared_feed_forward_length": self.shared_size,
            "ssm.conv_kernel": self.taps,
            "kda.head_dim": self.scan_size,
            "kda.safe_gate": True,
            _BOUND: float(bound),
        }
        for key, own in _LIMITS.values():
            match config.get(own):
                case None:
                    pass
                case [*limits] if len(limits) >= self.layers and all(
                    type(x or 0) in (int, float) and 0 <= (x or 0) < FLOAT32_MAX for x in limits
                ):
                    keys[key] = [float(x or 0) for x in limits + [0] * self.mtp_layers][: len(self.attends)]
                case _:
                    raise config.invalid(own, "a limit, or 0, for each layer")
        return keys

    def outer_rules(self) -> Iterator[AnyRule]:
        yield Rule("token_embd.weight", "model.word_embeddings.weight", (self.vocab_size, self.width))
        yield from (rule for rule in super().outer_rules() if rule.name != "token_embd.weight")

    def attention(self, block: Block) -> Iterator[AnyRule]:
        if not self.attends[block.index]:
            yield from self.delta_net(block.inside("attention"))
            return
        yield from super().attention(block)
        yield block.weight("attn_gate", "attention.g_proj", (self.heads, self.width))

    def delta_net(self, block: Block) -> Iterator[AnyRule]:
        size, heads = self.heads * self.scan_size, (self.heads,)
        for name, module in {
            "attn_q": "q",
            "attn_k": "k",
            "attn_v": "v",
            "ssm_f_a": "f",
            "ssm_g_a": "g",
        }.items():
            yield block.weight(name, f"{module}_proj", (size, self.width))
        as_stored = Reshape((size, self.taps), (1, size, 1, self.taps))
        for place, part in enumerate("qkv"):
            name, own = f"ssm_conv1d_{part}", Pick(range(place * size, (place + 1) * size), 3 * size)
            alone = block.kernel(name, f"{part}_conv1d", size, self.taps, as_stored)
            yield Either(alone, block.kernel(name, "conv1d", 3 * size, self.taps, own, as_stored))
        yield block.weight("ssm_beta", "b_proj", (self.heads, self.width))
        yield block.plain("ssm_dt.bias", "dt_bias", (size,))
        yield block.plain("ssm_a", "A_log", heads, Exp(), Reshape(heads, (*heads, 1)))
        yield block.weight("ssm_norm", "o_norm", (self.scan_size,))
        yield block.weight("attn_output", "o_proj", (self.width, size))
