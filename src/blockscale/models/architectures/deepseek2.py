"""DeepSeek V2 and V3, and GLM-4.7-Flash, which is built like them: latent attention and grouped experts."""

import math
from dataclasses import replace

from blockscale.models.convert.base import Hyperparameters
from blockscale.models.convert.latent import LatentDecoder
from blockscale.models.latent import LatentNetwork
from blockscale.models.ops import Scoring
from blockscale.models.parameters import Parameters
from blockscale.models.settings import Settings

_GLM_FLASH = ((47, 154880), (48, 154880))  # layers and tokens, by which llama.cpp knows its early files


class Deepseek2Network(LatentNetwork):
    def __init__(self, settings: Settings, parameters: Parameters) -> None:
        super().__init__(settings, parameters)
        slope = settings.real("rope.scaling.yarn_log_multiplier", 0.0)
        if settings.peek("rope.scaling.type") == "yarn":
            # YaRN's gain then applies to a whole head, and not to its rotated part alone.
            stretch = math.log(max(settings.real("rope.scaling.factor", 1.0), 1))
            if slope:
                self.rotation = replace(self.rotation, gain=self.rotation.gain / (1 + 0.1 * stretch))
            self.score_scale *= (self.rotation.gain * (1 + slope * stretch)) ** 2

    def usual_scoring(self) -> Scoring:
        return "sigmoid" if (self.layers, self.vocabulary_size) in _GLM_FLASH else "softmax"


class DeepseekV3(LatentDecoder):
    """As llama.cpp's converter does, this leaves out the MTP head."""

    name = "deepseek2"
    network = Deepseek2Network
    model_types = ("deepseek_v3",)
    defaults = LatentDecoder.defaults | {
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "moe_intermediate_size": 2048,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "max_position_embeddings": 4096,
        "q_lora_rank": 1536,
        "n_shared_experts": 1,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "routed_scaling_factor": 2.5,
        "n_group": 8,
        "topk_group": 4,
        "first_k_dense_replace": 3,
        "norm_topk_prob": True,
    }

    def rotates_neighbours(self) -> bool:
        return self.config.flag("rope_interleave", True)

    def groups(self) -> tuple[int, int]:
        self.config.require("topk_method", "noaux_tc")
        return super().groups()

    def hyperparameters(self) -> Hyperparameters:
        keys, rope = super().hyperparameters(), self.rope.settings
        if self.rope.kind == "yarn":
            if not rope.get("mscale_all_dim"):
                raise rope.invalid("mscale_all_dim", "given, as DeepSeek does, for llama.cpp's YaRN to agree")
            if rope.get("mscale") != rope.real("mscale_all_dim") or rope.real("attention_factor", 1) != 1:
                raise rope.invalid(
                    "mscale", "the same as mscale_all_dim, with no attention_factor, for llama.cpp"
                )
            keys.pop("rope.scaling.attn_factor", None)
            keys["rope.scaling.yarn_log_multiplier"] = 0.1 * rope.real("mscale_all_dim")
        return keys


class DeepseekV2(DeepseekV3):
    model_types = ("deepseek_v2",)
    defaults = LatentDecoder.defaults | {
        "vocab_size": 102400,
        "intermediate_size": 11008,
        "moe_intermediate_size": 1407,
        "max_position_embeddings": 2048,
        "q_lora_rank": 1536,
        "n_shared_experts": 2,
        "n_routed_experts": 64,
        "routed_scaling_factor": 1.0,
        "first_k_dense_replace": 0,
    }
    harmless_keys = (*DeepseekV3.harmless_keys, "n_group", "topk_group")
    expert_keys, scoring, router_bias = ("num_experts", "n_routed_experts"), "softmax", ""

    def rotates_neighbours(self) -> bool:
        return True

    def normalizes(self) -> bool:
        return False

    def groups(self) -> tuple[int, int]:
        self.config.require("mlp_bias", False)
        self.config.require("topk_method", "greedy", "group_limited_greedy")
        groups = (
            LatentDecoder.groups(self) if self.config.get("topk_method", "greedy") != "greedy" else (1, 1)
        )
        if groups[0] > 1:
            self.notes.append(
                "llama.cpp ranks a group of experts by its two best, where this model takes its best alone, "
                "so its results differ from transformers'"
            )
        return groups


class Glm4MoeLite(DeepseekV3):
    model_types = ("glm4_moe_lite",)
    defaults = DeepseekV3.defaults | {
        "vocab_size": 154880,
        "hidden_size": 2048,
        "intermediate_size": 10240,
        "moe_intermediate_size": 1536,
        "num_hidden_layers": 47,
        "num_attention_heads": 20,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "routed_scaling_factor": 1.8,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
    }
    supports_mtp = True

    @property
    def dense_layers(self) -> int:
        return self.listed_dense_layers(super().dense_layers)
