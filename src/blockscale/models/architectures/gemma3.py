"""Gemma 3: norms before and after each sub-layer, and sliding windows between full-attention layers."""

import math
from collections.abc import Iterator
from typing import ClassVar

from blockscale.models.convert.base import Hyperparameters
from blockscale.models.convert.config import Config
from blockscale.models.convert.decoder import Block, Decoder
from blockscale.models.convert.mapping import AnyRule
from blockscale.models.convert.steps import AddOne, Multiply
from blockscale.models.network import Network
from blockscale.models.ops import Ops, Rotation, Sublayer, Value
from blockscale.models.parameters import Parameters
from blockscale.models.rotation import frequencies_of
from blockscale.models.settings import Settings

USUAL_PERIOD = 6
LAYERS_OF_27B = 62


class SandwichNetwork(Network):
    """A norm follows each sublayer too, and the logits may be capped."""

    post_epsilon: ClassVar[float | None] = None

    def __init__(self, settings: Settings, parameters: Parameters) -> None:
        super().__init__(settings, parameters)
        self.logit_cap = settings.real("final_logit_softcapping", 0.0)

    def updated(self, ops: Ops, x: Value, update: Value, norm: str) -> Value:
        return ops.add(x, self.norm(ops, update, norm, epsilon=self.post_epsilon))

    def head(self, ops: Ops, at: Sublayer, x: Value, *_: Value) -> Value:
        logits = super().head(ops, at, x)
        return ops.cap(logits, self.logit_cap) if self.logit_cap else logits


class Gemma3Network(SandwichNetwork):
    activation = "gelu"

    def __init__(self, settings: Settings, parameters: Parameters) -> None:
        super().__init__(settings, parameters)
        self.window = settings.count("attention.sliding_window", 0, least=0)
        self.period = settings.count("attention.sliding_window_pattern", USUAL_PERIOD) if self.window else 1
        self.local_rotation = Rotation(frequencies_of(settings, "rope.freq_base_swa", self.head_size))
        self.scale = (self.width // self.heads[0] if self.layers == LAYERS_OF_27B else self.head_size) ** -0.5

    def embed(self, ops: Ops, at: Sublayer) -> Value:
        return ops.scale(super().embed(ops, at), math.sqrt(self.width))

    def attention_options(self, at: Sublayer) -> tuple[Rotation, float, int | None]:
        if (at.layer + 1) % self.period:
            return self.local_rotation, self.scale, self.window
        return self.rotation, self.scale, None


class Gemma3(Decoder):
    name = "gemma3"
    network = Gemma3Network
    model_types = ("gemma3", "gemma3_text")
    writes_safetensors = True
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
        "tie_word_embeddings": True,
    }
    # transformers never applies the cap, and has no use for a window without layers that slide.
    harmless_keys = (*Decoder.harmless_keys, "attn_logit_softcapping", "sliding_window")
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
        self.period = self.full_attention_period(
            self.config.count("sliding_window_pattern"), "sliding_attention"
        )
        self.local_rope = config.section("rope_parameters").section("sliding_attention")
        self.local_rope.require("rope_type", "default")
        config.require("use_bidirectional_attention", False)
        if config.outside and config.get("final_logit_softcapping"):
            self.warnings.append(
                "obeyed final_logit_softcapping, which transformers' multimodal class ignores"
            )
        if "type" in (scaling := config.section("rope_scaling")) and "rope_type" not in scaling:
            self.warnings.append(
                "obeyed the type in rope_scaling, which transformers reads only as rope_type"
            )

    def hyperparameters(self) -> Hyperparameters:
        self.config.require("is_causal", True)  # llama.cpp's window would look only backwards
        if self.period != 1 and self.rope.extra_gain != 1:  # it would also apply in the window's layers
            raise self.rope.settings.invalid("attention_factor", "left to YaRN's default, as must mscale")
        keys = super().hyperparameters()
        keys["rope.freq_base_swa"] = self.local_rope.real(
            "rope_theta", self.config.real("rope_local_base_freq")
        )
        keys["attention.sliding_window"] = 0 if self.period == 1 else self.config.count("sliding_window")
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
