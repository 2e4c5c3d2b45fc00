"""The decoder that most architectures vary: RMS norms, rotary grouped-query attention, a gated FFN."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from blockscale.models.blocks import MOST_LAYERS
from blockscale.models.convert.base import Architecture, Hyperparameters
from blockscale.models.convert.config import Config
from blockscale.models.convert.mapping import AnyRule, ExpertsRule, Rule
from blockscale.models.convert.rope import Rope
from blockscale.models.convert.steps import Reshape, Step

Kind = TypeVar("Kind")

# For architectures whose GGUF calls the FFN's norm what the checkpoint does.
NORMS_BY_POSITION = {"attn_norm": "input_layernorm", "post_attention_norm": "post_attention_layernorm"}
_PROJECTIONS = "gate_proj", "up_proj", "down_proj"


@dataclass(frozen=True)
class Block:
    """The two prefixes of one block's tensors."""

    index: int
    source: str

    def name(self, name: str) -> str:
        return f"blk.{self.index}.{name}"

    def weight(self, name: str, module: str, shape: tuple[int, ...], *steps: Step) -> Rule:
        return Rule(self.name(f"{name}.weight"), f"{self.source}.{module}.weight", shape, steps)

    def plain(self, name: str, tensor: str, shape: tuple[int, ...], *steps: Step) -> Rule:
        """Both names are whole."""
        return Rule(self.name(name), f"{self.source}.{tensor}", shape, steps)

    def kernel(self, name: str, module: str, channels: int, taps: int, *steps: Step) -> Rule:
        shape = channels, 1, taps
        return self.weight(name, module, shape, Reshape(shape, (channels, taps)), *steps)

    def inside(self, module: str) -> "Block":
        return Block(self.index, f"{self.source}.{module}")

    def bias(self, name: str, module: str, size: int, *steps: Step) -> Rule:
        source = f"{self.source}.{module}.bias"
        return Rule(self.name(f"{name}.bias"), source, (size,), steps, starts_at_zero=True)


class Decoder(Architecture):
    defaults: ClassVar[dict[str, Any]] = {
        "hidden_size": 4096,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "max_position_embeddings": 32768,
    }
    harmless_keys: ClassVar[tuple[str, ...]] = ("finetuned",)  # of YaRN
    loads_attention_bias: ClassVar[bool] = False  # in llama.cpp
    activation_key: ClassVar[str] = "hidden_act"
    activations: ClassVar[tuple[str, ...]] = ("silu", "swish")
    epsilon_key: ClassVar[str] = "rms_norm_eps"
    used_experts_key: ClassVar[str] = "num_experts_per_tok"
    rope_types: ClassVar[tuple[str, ...]] = ("default", "linear", "yarn", "dynamic")
    expert_keys: ClassVar[tuple[str, ...]] = ("num_local_experts", "num_experts")  # the first one given wins
    full_attention_names: ClassVar[tuple[str, ...]] = ()  # others, in layer_types
    norm_steps: ClassVar[tuple[Step, ...]] = ()
    block_norms: ClassVar[dict[str, str]] = {
        "attn_norm": "input_layernorm",
        "ffn_norm": "post_attention_layernorm",
    }

    def __init__(self, config: Config, mtp_layers: int = 0) -> None:
        super().__init__(config, mtp_layers)
        config = self.config
        self.layers = config.count("num_hidden_layers")
        if self.layers > MOST_LAYERS:
            raise config.invalid("num_hidden_layers", f"at most {MOST_LAYERS}")
        self.vocab_size = config.count("vocab_size")
        self.width = config.count("hidden_size")
        self.heads = config.count("num_attention_heads")
        self.kv_heads = config.count("num_key_value_heads", self.heads)
        self.head_size = config.count("head_dim", self.width // self.heads)
        self.rope = Rope(config, self.network.yarn_keys)
        if self.head_size % 2:
            raise config.invalid("head_dim", "even, and by default is hidden_size / num_attention_heads")
        if self.heads % self.kv_heads:
            raise config.invalid("num_key_value_heads", f"a divisor of the {self.heads} attention heads")
        config.require(self.activation_key, *self.activations)
        self.rope.settings.require("rope_type", *self.rope_types)
        self.context = self.rope.context
        self.notes += self.rope.notes()
        self.warnings += self.rope.warnings
        if self.has_attention_bias and not self.loads_attention_bias:
            self.warnings.append(
                f"llama.cpp does not load a {self.name} with attention_bias; blockscale runs the output"
            )

    @property
    def has_attention_bias(self) -> bool:
        return self.config.flag("attention_bias")

    def hyperparameters(self) -> Hyperparameters:
        keys: Hyperparameters = {
            "block_count": self.layers + self.mtp_layers,
            "context_length": self.context,
            "embedding_length": self.width,
        }
        if "intermediate_size" in self.config:
            keys["feed_forward_length"] = self.config.count("intermediate_size")
        return keys | {
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            **self.rope.hyperparameters(),
            "attention.layer_norm_rms_epsilon": self.config.real(self.epsilon_key),
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
        }

    def outer_rules(self) -> Iterator[AnyRule]:
        table = (self.vocab_size, self.width)
        yield Rule("token_embd.weight", "model.embed_tokens.weight", table)
        yield Rule("output_norm.weight", "model.norm.weight", (self.width,), self.norm_steps)
        yield Rule("output.weight", "lm_head.weight", table, optional=self.is_tied)

    def block_rules(self, block: int) -> Iterator[AnyRule]:
        return self.layer(Block(block, f"model.layers.{block}"))

    def layer(self, block: Block) -> Iterator[AnyRule]:
        for name, module in self.block_norms.items():
            yield block.weight(name, module, (self.width,), *self.norm_steps)
        yield from self.attention(block)
        yield from self.feed_forward(block)

    def attention(self, block: Block) -> Iterator[AnyRule]:
        return self.projections(block)

    def feed_forward(self, block: Block) -> Iterator[AnyRule]:
        return self.gated_ffn(block, "mlp", self.config.count("intermediate_size"))

    # The parts from which an architecture builds its attention and FFN.

    def attention_sizes(self, layer: int) -> tuple[int, int, int]:
        """Of all queries, of all keys, and of a head."""
        return self.heads * self.head_size, self.kv_heads * self.head_size, self.head_size

    def projections(
        self, block: Block, *qk_steps: Step, gated: bool = False, output: str = "o_proj"
    ) -> Iterator[Rule]:
        """With `gated`, each head's query is followed by a gate of the same size."""
        queries, keys, _ = self.attention_sizes(block.index)
        yield block.weight("attn_q", "self_attn.q_proj", (queries * (1 + gated), self.width), *qk_steps)
        yield block.weight("attn_k", "self_attn.k_proj", (keys, self.width), *qk_steps)
        yield block.weight("attn_v", "self_attn.v_proj", (keys, self.width))
        yield block.weight("attn_output", f"self_attn.{output}", (self.width, queries))
        if self.has_attention_bias:
            yield from self.qkv_biases(block, *qk_steps, gated=gated)
            yield block.bias("attn_output", "self_attn.o_proj", self.width)

    def qkv_biases(self, block: Block, *qk_steps: Step, gated: bool = False) -> Iterator[Rule]:
        queries, keys, _ = self.attention_sizes(block.index)
        yield block.bias("attn_q", "self_attn.q_proj", queries * (1 + gated), *qk_steps)
        yield block.bias("attn_k", "self_attn.k_proj", keys, *qk_steps)
        yield block.bias("attn_v", "self_attn.v_proj", keys)

    def qk_norms(self, block: Block, *query_steps: Step, module: str = "norm") -> Iterator[Rule]:
        shape = self.attention_sizes(block.index)[2:]
        yield block.weight("attn_q_norm", f"self_attn.q_{module}", shape, *self.norm_steps, *query_steps)
        yield block.weight("attn_k_norm", f"self_attn.k_{module}", shape, *self.norm_steps)

    def gated_ffn(
        self,
        block: Block,
        module: str,
        size: int,
        suffix: str = "",
        projections: tuple[str, str, str] = _PROJECTIONS,
    ) -> Iterator[Rule]:
        gate, up, down = (f"{module}.{projection}" for projection in projections)
        yield block.weight(f"ffn_gate{suffix}", gate, (size, self.width))
        yield block.weight(f"ffn_up{suffix}", up, (size, self.width))
        yield block.weight(f"ffn_down{suffix}", down, (self.width, size))

    @property
    def experts(self) -> int:
        given = [key for key in self.expert_keys if key in self.config]
        return self.config.count((given or self.expert_keys)[0])

    def expert_hyperparameters(self) -> Hyperparameters:
        used = self.config.count(self.used_experts_key)
        if used > self.experts:
            raise self.config.invalid(self.used_experts_key, f"at most the {self.experts} experts")
        return {"expert_count": self.experts, "expert_used_count": used}

    def routed_ffn(
        self, block: Block, module: str, size: int, projections: tuple[str, str, str] = _PROJECTIONS
    ) -> Iterator[AnyRule]:
        yield block.weight("ffn_gate_inp", f"{module}.gate", (self.experts, self.width))
        yield from self.routed_experts(block, f"{block.source}.{module}.experts", size, projections)

    def routed_experts(
        self, block: Block, prefix: str, size: int, projections: tuple[str, str, str] = _PROJECTIONS
    ) -> Iterator[AnyRule]:
        gate, up, down = (f"{prefix}.{{}}.{projection}.weight" for projection in projections)
        inward, outward = (self.experts, size, self.width), (self.experts, self.width, size)
        yield ExpertsRule(block.name("ffn_gate_exps.weight"), gate, inward, f"{prefix}.gate_up_proj", 0, 2)
        yield ExpertsRule(block.name("ffn_up_exps.weight"), up, inward, f"{prefix}.gate_up_proj", 1, 2)
        yield ExpertsRule(block.name("ffn_down_exps.weight"), down, outward, f"{prefix}.down_proj")

    def for_each_layer(
        self, key: str, usual: Callable[[int], Kind], meanings: Mapping[Any, Kind]
    ) -> list[Kind]:
        """What each entry of a list in the config means."""
        given = self.config.get(key)
        if given is None:
            return [usual(layer) for layer in range(self.layers)]
        if not (
            isinstance(given, list) and len(given) == self.layers and all(own in [*meanings] for own in given)
        ):
            raise self.config.invalid(
                key, f"{' or '.join(map(str, meanings))} for each of the {self.layers} layers"
            )
        return [meanings[own] for own in given]

    def sliding_layers(self, usual: Callable[[int], bool]) -> list[bool]:
        return self.for_each_layer("layer_types", usual, {"sliding_attention": True, "full_attention": False})

    def warn_if_tied(self) -> None:
        if self.is_tied:
            self.warnings.append(
                f"llama.cpp does not load a {self.name} with tie_word_embeddings; blockscale runs the output"
            )

    def full_attention_period(self, usual: int, other: str) -> int:
        """For architectures whose GGUF describes a mix of layers only as "every n-th has full attention"."""
        kinds = self.config.get("layer_types")
        if kinds is None:
            return usual
        if isinstance(kinds, list) and len(kinds) == self.layers:
            kinds = ["full_attention" if kind in self.full_attention_names else kind for kind in kinds]
            full = [layer for layer, kind in enumerate(kinds, start=1) if kind == "full_attention"]
            period = full[0] if full else max(usual, self.layers + 1)
            if kinds == [other if layer % period else "full_attention" for layer in range(1, len(kinds) + 1)]:
                return period
        raise self.config.invalid(
            "layer_types", f"{other} for each layer, with full_attention at even intervals"
        )

    def note_ignored_window(self) -> None:
        if "sliding_window" in self.config and (window := self.config.count("sliding_window")) < self.context:
            self.notes.append(
                f"llama.cpp ignores this model's sliding_window: results differ beyond {window} tokens"
            )
