"""Qwen3.5 and 3.6: gated delta nets, with gated full attention in every n-th layer, and an MTP head."""

from collections.abc import Iterator
from typing import ClassVar

from blockscale.models.convert.base import Hyperparameters
from blockscale.models.convert.config import Config
from blockscale.models.convert.decoder import Block, Decoder
from blockscale.models.convert.mapping import AnyRule, Rule
from blockscale.models.convert.steps import AddOne, DropMiddleAxis, NegatedExp, Regroup
from blockscale.models.network import Network
from blockscale.models.ops import History, Memory, Ops, Sublayer, Value
from blockscale.models.parameters import Parameters
from blockscale.models.settings import Settings

MTP_NORMS = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "shared_head_norm": "norm"}
_MOST_TAPS = 16  # the kernel is unrolled over them


class Qwen35Network(Network):
    """On text, all sections of its multimodal rotation have the same position, so that is a plain one."""

    ffn_norm = "post_attention_norm"

    def __init__(self, settings: Settings, parameters: Parameters) -> None:
        super().__init__(settings, parameters)
        self.period = settings.count("full_attention_interval", 4)
        self.taps = settings.count("ssm.conv_kernel")
        self.key_heads, self.key_size = settings.count("ssm.group_count"), settings.count("ssm.state_size")
        self.value_heads = settings.count("ssm.time_step_rank")
        self.value_size = settings.count("ssm.inner_size") // self.value_heads
        if self.taps > _MOST_TAPS:
            raise settings.invalid("ssm.conv_kernel", f"at most {_MOST_TAPS}")

    def sublayers(self, layer: int) -> list[Sublayer]:
        if layer >= self.layers or (layer + 1) % self.period == 0:
            return super().sublayers(layer)
        channels = 2 * self.key_heads * self.key_size + self.value_heads * self.value_size
        caches = History(channels, self.taps), Memory(self.value_heads, self.key_size, self.value_size)
        return [Sublayer(self.delta_net, layer, caches), Sublayer(self.feed_forward, layer)]

    def mtp_sublayers(self, layer: int) -> list[Sublayer]:
        return [Sublayer(self.mtp_input, layer), *self.sublayers(layer)]

    def attend(self, ops: Ops, at: Sublayer, x: Value) -> Value:
        name, size = f"{at.block}.attn_q", self.head_size
        both = self.linear(ops, x, name, 2 * self.heads * size)
        queries, gates = (ops.take(both, start, size, self.heads) for start in (0, size))
        return ops.gate(self.answer(ops, at, x, self.norm_heads(ops, queries, name)), gates, "sigmoid")

    def delta_net(self, ops: Ops, at: Sublayer, x: Value) -> Value:
        block, (history, memory) = at.block, at.caches
        qk_size, v_size = 2 * self.key_heads * self.key_size, self.value_heads * self.value_size
        normed = self.norm(ops, x, f"{block}.attn_norm")
        qkv = self.linear(ops, normed, f"{block}.attn_qkv", history.channels)
        gates = self.linear(ops, normed, f"{block}.attn_gate", v_size)
        alphas = self.linear(ops, normed, f"{block}.ssm_alpha", self.value_heads, f"{block}.ssm_dt.bias")
        betas = self.linear(ops, normed, f"{block}.ssm_beta", self.value_heads)
        taps = self.parameters.find(f"{block}.ssm_conv1d.weight", history.channels, self.taps)
        rates = self.parameters.find(f"{block}.ssm_a", self.value_heads)

        qkv = ops.convolve(qkv, taps, history)
        qk, v = ops.take(qkv, 0, qk_size), ops.take(qkv, qk_size, v_size)
        answers = ops.scan(qk, v, alphas, betas, rates, memory)
        gated = ops.gate(self.norm(ops, answers, f"{block}.ssm_norm", self.value_size), gates, "silu")
        return ops.add(x, self.linear(ops, gated, f"{block}.ssm_out", self.width))

    def mtp_input(self, ops: Ops, at: Sublayer, x: Value) -> Value:
        """A new residual stream, from the next token's embedding and the final hidden state."""
        embedded = self.norm(ops, self.embed(ops, at), f"{at.block}.nextn.enorm")
        hidden = self.norm(ops, self.norm(ops, x, "output_norm"), f"{at.block}.nextn.hnorm")
        return self.linear(ops, ops.join(embedded, hidden), f"{at.block}.nextn.eh_proj", self.width)


class Qwen35(Decoder):
    name = "qwen35"
    network: ClassVar[type[Network]] = Qwen35Network
    model_types = ("qwen3_5", "qwen3_5_text")
    defaults = Decoder.defaults | {
        "vocab_size": 248320,
        "intermediate_size": 12288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    }
    harmless_keys = (*Decoder.harmless_keys, "mrope_interleaved", "mtp_num_hidden_layers")
    reads_mlx = False  # MLX adds 1 to its norms, and turns its convolutions
    supports_mtp = True
    norm_steps = (AddOne(),)
    block_norms: ClassVar = {
        "attn_norm": "input_layernorm",
        "post_attention_norm": "post_attention_layernorm",
    }

    def __init__(self, config: Config, mtp_layers: int = 0) -> None:
        super().__init__(config, mtp_layers)
        config = self.config
        self.period = self.full_attention_period(config.count("full_attention_interval"), "linear_attention")
        config.require("attn_output_gate", True)
        config.require("output_gate_type", "swish", "silu")
        config.require("mtp_use_dedicated_embeddings", False)
        self.taps = config.count("linear_conv_kernel_dim")
        self.key_heads = config.count("linear_num_key_heads")
        self.key_size = config.count("linear_key_head_dim")
        self.value_heads = config.count("linear_num_value_heads")
        self.value_size = config.count("linear_value_head_dim")
        if self.value_heads % self.key_heads:
            raise config.invalid("linear_num_value_heads", "a multiple of linear_num_key_heads")
        if self.value_size != self.key_size:
            self.notes.append("llama.cpp cannot run a delta net whose key and value heads differ in size")

    def hyperparameters(self) -> Hyperparameters:
        rope = self.rope.settings
        sections = rope.get("mrope_section", [11, 11, 10])
        if not (isinstance(sections, list) and all(type(n) is int and 0 <= n < 2**31 for n in sections)):
            raise rope.invalid("mrope_section", "a list of counts")
        if rope.real("partial_rotary_factor") > 1:
            raise rope.invalid("partial_rotary_factor", "at most 1")
        keys = super().hyperparameters() | {
            "ssm.conv_kernel": self.taps,
            "ssm.state_size": self.key_size,
            "ssm.group_count": self.key_heads,
            "ssm.time_step_rank": self.value_heads,
            "ssm.inner_size": self.value_heads * self.value_size,
            "full_attention_interval": self.period,
            "rope.dimension_count": int(self.head_size * rope.real("partial_rotary_factor")),
        }
        keys["rope.dimension_sections"] = [*sections, 0, 0, 0, 0][:4]
        if self.mtp_layers:
            keys["nextn_predict_layers"] = self.mtp_layers
        return keys

    def block_rules(self, block: int) -> Iterator[AnyRule]:
        if block < self.layers:
            yield from super().block_rules(block)
            return
        yield from self.layer(Block(block, f"mtp.layers.{block - self.layers}"))
        shared = Block(block, "mtp")  # the checkpoint has these once; GGUF, in every MTP block
        yield shared.weight("nextn.eh_proj", "fc", (self.width, 2 * self.width))
        for name, module in MTP_NORMS.items():
            yield shared.weight(f"nextn.{name}", module, (self.width,), *self.norm_steps)

    def attention(self, block: Block) -> Iterator[AnyRule]:
        if block.index < self.layers and (block.index + 1) % self.period:
            yield from self.delta_net(Block(block.index, f"{block.source}.linear_attn"))
        else:
            yield from self.projections(block, gated=True)
            yield from self.qk_norms(block)

    def delta_net(self, block: Block) -> Iterator[Rule]:
        # transformers keeps the value heads of one key head together; llama.cpp cycles through the key heads.
        groups = (self.key_heads, self.value_heads // self.key_heads)
        qk, values = 2 * self.key_heads * self.key_size, self.value_heads * self.value_size
        per_head = Regroup(*groups)
        after_qk = Regroup(*groups, self.value_size, skip=qk)

        yield block.weight("attn_qkv", "in_proj_qkv", (qk + values, self.width), after_qk)
        yield block.weight("attn_gate", "in_proj_z", (values, self.width), Regroup(*groups, self.value_size))
        yield block.weight("ssm_alpha", "in_proj_a", (self.value_heads, self.width), per_head)
        yield block.weight("ssm_beta", "in_proj_b", (self.value_heads, self.width), per_head)
        yield block.weight("ssm_conv1d", "conv1d", (qk + values, 1, self.taps), DropMiddleAxis(), after_qk)
        yield block.weight("ssm_norm", "norm", (self.value_size,))
        yield block.weight(
            "ssm_out", "out_proj", (self.width, values), Regroup(*groups, self.value_size, axis=1)
        )
        yield Rule(block.name("ssm_dt.bias"), f"{block.source}.dt_bias", (self.value_heads,), (per_head,))
        yield Rule(
            block.name("ssm_a"), f"{block.source}.A_log", (self.value_heads,), (per_head, NegatedExp())
        )


ARCHITECTURE = Qwen35
