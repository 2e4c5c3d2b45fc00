"""Gemma 3: norms before and after each sub-layer, and sliding windows between full-attention layers."""

import math
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from blockscale.models.architecture import Hyperparameters
from blockscale.models.convert.config import Config
from blockscale.models.convert.mapping import AnyRule
from blockscale.models.convert.steps import AddOne, Multiply
from blockscale.models.decoder import Block, Decoder
from blockscale.models.forward.graph import Graph
from blockscale.models.forward.layers import combine, gated_ffn, linear
from blockscale.models.forward.mixers import Rotation
from blockscale.models.forward.network import Network
from blockscale.models.forward.settings import Settings
from blockscale.models.forward.weights import Weights

USUAL_PERIOD = 6
LAYERS_OF_27B = 62


class Gemma3Network(Network):
    norms_updates = True

    def __init__(self, settings: Settings, weights: Weights) -> None:
        super().__init__(settings, weights)
        self.window = settings.count("attention.sliding_window", 0, least=0)
        self.period = settings.count("attention.sliding_window_pattern", USUAL_PERIOD) if self.window else 1
        self.local_rotation = Rotation(self.frequencies("rope.freq_base_swa"))
        self.scale = (self.width // self.heads if self.layers == LAYERS_OF_27B else self.head_size) ** -0.5
        self.logit_cap = settings.real("final_logit_softcapping", 0.0)

    def embed(self, tokens: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return super().embed(tokens, positions) * math.sqrt(self.width)

    def sublayer(self, g: Graph, index: int, half: int, x: np.ndarray) -> None:
        block = f"blk.{index}"
        with g.scope():
            normed = self.norm(g, x, self.input_norm(index, half))
            if half:
                update = self.norm(g, gated_ffn(g, normed, block, "gelu_gate"), f"{block}.post_ffw_norm")
            else:
                update = linear(g, self.attention(g, index, normed), self.mixer_output(index), self.width)
                update = self.norm(g, update, f"{block}.post_attention_norm")
            combine(g, "add", x, update)

    def attention_options(self, index: int) -> tuple[Rotation, float | None, int | None]:
        if (index + 1) % self.period:
            return self.local_rotation, self.scale, self.window
        return self.rotation, self.scale, None

    def logits(self, hidden: np.ndarray) -> np.ndarray:
        logits = super().logits(hidden)
        return np.tanh(logits / self.logit_cap) * self.logit_cap if self.logit_cap else logits


class Gemma3(Decoder):
    name = "gemma3"
    network = Gemma3Network
    model_types = ("gemma3", "gemma3_text")
    # Google's multimodal checkpoints state only what differs from these.
    defaults: ClassVar = {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": USUAL_PERIOD,
    }
    space_prefix = False
    may_omit_vocab_size = True
    activation_key = "hidden_activation"
    activations = ("gelu_pytorch_tanh", "gelu_new")
    norm_steps = (AddOne(),)
    block_norms: ClassVar = {
        "attn_norm": "input_layernorm",
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }

    def __init__(self, config: Config, mtp_layers: int = 0) -> None:
        super().__init__(config, mtp_layers)
        self.period = self.full_attention_period(self.config.count("sliding_window_pattern"))
        self.local_rope = config.section("rope_parameters").section("sliding_attention")
        self.local_rope.require("rope_type", "default")
        config.require("use_bidirectional_attention", False)

    def hyperparameters(self) -> Hyperparameters:
        keys = super().hyperparameters()
        keys["rope.freq_base_swa"] = self.local_rope.real(
            "rope_theta", self.config.real("rope_local_base_freq")
        )
        if self.period != 1:
            keys["attention.sliding_window"] = self.config.count("sliding_window")
        if self.period not in (1, USUAL_PERIOD):
            keys["attention.sliding_window_pattern"] = self.period
        if self.config.get("final_logit_softcapping"):
            keys["final_logit_softcapping"] = self.config.real("final_logit_softcapping")
        return keys

    def attention(self, block: Block) -> Iterator[AnyRule]:
        # GGUF has no key for the query scale: llama.cpp assumes that of Google's own models.
        # Any other is folded into the query's norm.
        assumed = self.width // self.heads if self.layers == LAYERS_OF_27B else self.head_size
        correction = math.sqrt(assumed / self.config.real("query_pre_attn_scalar"))
        yield from self.projections(block)
        yield from self.qk_norms(block, Multiply(correction))


ARCHITECTURE = Gemma3
