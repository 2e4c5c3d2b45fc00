"""Qwen4-Exp: Qwen3.5's mixture over several residual streams, with sparse attention and an n-gram table."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, takewhile
from typing import ClassVar

import numpy as np

from blockscale.errors import BlockscaleError
from blockscale.files.lazy_array import Concatenated, LazyArray
from blockscale.files.model import Value as Entry
from blockscale.files.model import ValueType
from blockscale.models.architectures.qwen35moe import Qwen35Moe, Qwen35MoeNetwork
from blockscale.models.convert.base import Hyperparameters
from blockscale.models.convert.config import Config
from blockscale.models.convert.decoder import Block
from blockscale.models.convert.mapping import AnyRule, CheckpointWeights, Joined, Rule
from blockscale.models.convert.steps import AddOne, Pick
from blockscale.models.network import parts
from blockscale.models.ops import BlockKeys, Cache, History, NGrams, Ops, Selection, Sublayer, Value
from blockscale.models.parameters import Parameters
from blockscale.models.settings import Settings

_TABLE = "per_layer_token_embd"
_MOST_STREAMS, _LONGEST_NGRAM, _MOST_RANGES = 64, 8, 1024
_HASH_CONSTANTS = {
    "ple.layer_multipliers": "layer_multipliers",
    "ple.head_offsets": "ngram_heads_offsets",
    "ple.head_vocab_sizes": "ngram_heads_vocab_sizes",
}
_MERGED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


class Qwen4ExpNetwork(Qwen35MoeNetwork):
    """The residual streams lie side by side in one value. Each sublayer reads a mix, and adds to them all."""

    delta_gate = "sigmoid"

    def __init__(self, settings: Settings, parameters: Parameters) -> None:
        super().__init__(settings, parameters)
        self.streams = self.size("hyper_connection.count", most=_MOST_STREAMS)
        self.rank = settings.count("hyper_connection.low_rank")
        self.index_heads = self.size("attention.indexer.head_count", most=_MOST_STREAMS)
        self.index_size, self.budget = (
            self.size("attention.indexer.key_length"),
            settings.count("attention.indexer.top_k"),
        )
        self.block_sizes = settings.counts("attention.compress_ratios", self.blocks, least=0)
        if any(
            not (self.is_linear(n) or (0 < size <= 16 and self.budget % size == 0))
            for n, size in enumerate(self.block_sizes)
        ):
            raise settings.invalid(
                "attention.compress_ratios", "a divisor of top_k, up to 16, where there is attention"
            )
        if self.index_size < 2 * len(self.rotation.frequencies):
            raise settings.invalid("attention.indexer.key_length", "at least rope.dimension_count")
        self.ngram_layer = (
            settings.counts("ple.layers", 1, least=0)[0] if settings.peek("ple.layers") else None
        )
        if self.ngram_layer is not None:
            self.ngrams, self.ngram_taps = self._ngrams(), self.taps("ple.conv_kernel")
            self.ngram_columns = settings.count("embedding_length_per_layer_input")
            settings.get("ple.image_token_id")

    def _ngrams(self) -> NGrams:
        settings, length = self.settings, self.size("ple.ngram_size", most=_LONGEST_NGRAM)
        if length < 2:
            raise settings.invalid("ple.ngram_size", "at least 2")
        ranges = (length - 1) * self.size("ple.heads_per_ngram", most=_MOST_RANGES)
        multipliers, firsts, sizes = (
            np.array(settings.counts(key, size, least=least), np.int64)
            for key, size, least in zip(_HASH_CONSTANTS, (length, ranges, ranges), (0, 0, 1), strict=True)
        )
        if (sizes > (rows := self.parameters.rows(f"{_TABLE}.weight")) - firsts).any():
            raise settings.invalid(
                "ple.head_vocab_sizes", f"ranges within the {rows} rows of {_TABLE}.weight"
            )
        return NGrams(multipliers, firsts, sizes, settings.count("ple.eos_token_id", least=0))

    def embed(self, ops: Ops, at: Sublayer) -> Value:
        return ops.repeat(super().embed(ops, at), self.streams)

    def sublayers(self, layer: int) -> list[Sublayer]:
        sublayers = super().sublayers(layer)
        if layer == self.ngram_layer:
            length = len(self.ngrams.multipliers)
            caches = History(1, length), History(self.streams * self.width, self.ngram_taps, length)
            sublayers.insert(0, Sublayer(self.recall_ngrams, layer, caches))
        return sublayers + [Sublayer(self.last_mix, layer)] * (layer == self.layers - 1)

    def caches(self, layer: int) -> tuple[Cache, ...]:
        size, block = self.index_size, self.block_sizes[layer]
        return super().caches(layer) + (
            () if self.is_linear(layer) else (History(size, block), BlockKeys(size, block))
        )

    def attention(self, ops: Ops, at: Sublayer, x: Value) -> Value:
        mixed, gates = self.read(ops, at, x, "hc_attn")
        return self.write(ops, x, self.token_mixer(ops, at, mixed), gates)

    def feed_forward(self, ops: Ops, at: Sublayer, x: Value) -> Value:
        mixed, gates = self.read(ops, at, x, "hc_ffn")
        return self.write(ops, x, self.channel_mixer(ops, at, mixed), gates)

    def last_mix(self, ops: Ops, at: Sublayer, x: Value) -> tuple[Value, ...]:
        """An MTP head goes on from the streams themselves."""
        normed = self.norm_runs(ops, x, "output_hc_norm", self.streams)
        mixed = self.mix(ops, normed, self.linear(ops, normed, "output_hc_down", self.rank), "output_hc")
        return (mixed, x) if self.mtp_layers else (mixed,)

    def head(self, ops: Ops, at: Sublayer, x: Value, *_: Value) -> Value:
        return self.logits(ops, x)

    def mtp_input(self, ops: Ops, at: Sublayer, *streams: Value) -> Value:
        embedded, joined = self.next_token(ops, at), None
        hidden = self.norm_runs(ops, streams[1], f"{at.block}.nextn.hnorm", self.streams)
        for own in parts(ops, hidden, *[self.width] * self.streams):
            stream = self.linear(ops, ops.join(embedded, own), f"{at.block}.nextn.eh_proj", self.width)
            joined = stream if joined is None else ops.join(joined, stream)
        return joined

    def read(self, ops: Ops, at: Sublayer, x: Value, name: str) -> tuple[Value, Value]:
        """A sublayer's input, and a gate for each stream that it writes to."""
        normed = self.norm_runs(ops, x, f"{at.block}.{name}_norm", self.streams)
        rows = {f"{name}_down": self.rank, f"{name}_inject": self.streams}
        low, gates = self.linears(ops, at, normed, f"{name}_down_inject", **rows)
        return self.mix(ops, normed, low, f"{at.block}.{name}"), ops.scale(gates, 1 / self.streams)

    def mix(self, ops: Ops, normed: Value, low: Value, name: str) -> Value:
        low = ops.activate(ops.scale(low, 1 / self.streams), "silu")
        gated = ops.gate(normed, self.linear(ops, low, f"{name}_up", normed.shape[-1]), "sigmoid")
        total, *others = parts(ops, gated, *[self.width] * self.streams)
        for other in others:
            total = ops.add(total, other)
        return ops.scale(total, 1 / self.streams)

    def write(self, ops: Ops, x: Value, update: Value, gates: Value) -> Value:
        return ops.add(x, ops.gate(ops.repeat(ops.scale(update, 2), self.streams), gates, "sigmoid"))

    def selection(self, ops: Ops, at: Sublayer, x: Value) -> Selection:
        name, (_, history, keys) = f"{at.block}.indexer", at.caches
        q = self.linear(ops, x, f"{name}.q_proj", self.index_heads * keys.size)
        means = ops.convolve(self.linear(ops, x, f"{name}.k_proj", keys.size), None, history, "identity")
        q, k = self.norm(ops, q, f"{name}.q_norm", keys.size), self.norm(ops, means, f"{name}.k_norm")
        return ops.select(q, k, keys, self.rotation, self.budget // keys.block)

    def recall_ngrams(self, ops: Ops, at: Sublayer, x: Value) -> Value:
        name, (tokens, history), weight = f"{at.block}.ple", at.caches, f"{_TABLE}.weight"
        table = self.parameters.find(weight, self.parameters.rows(weight), self.ngram_columns)
        rows = ops.embed_ngrams(table, self.ngrams, tokens)
        if factor := self.parameters.optional(f"{_TABLE}.scale", 1):
            rows = ops.weigh(rows, factor)
        keys = self.linear(ops, rows, f"{name}_key", x.shape[-1])
        keys, queries = (
            self.norm_runs(ops, own, f"{name}_norm_{part}", self.streams)
            for own, part in ((keys, "key"), (x, "query"))
        )
        scores = ops.scale(ops.total(ops.gate(keys, queries, "identity"), self.width), self.width**-0.5)
        values = ops.repeat(self.linear(ops, rows, f"{name}_value", self.width), self.streams)
        gated = ops.gate(values, ops.activate(scores, "signed_root"), "sigmoid")
        normed = self.norm_runs(ops, gated, f"{name}_norm_conv", self.streams)
        return ops.add(
            ops.add(x, gated), ops.convolve(normed, self.kernel(f"{name}_conv1d", history), history)
        )


@dataclass(frozen=True)
class _Table:
    """Whole, or in numbered shards. Only the weights know its length."""

    module: str
    columns: int
    least_rows: int
    name = f"{_TABLE}.weight"

    @property
    def sources(self) -> dict[str, tuple[int, ...]]:
        return {f"{self.module}.weight": (self.least_rows, self.columns)}

    def to_gguf(self, weights: CheckpointWeights) -> LazyArray:
        shards = takewhile(
            weights.__contains__, (f"{self.module}.shard_{number}.weight" for number in count())
        )
        names = list(shards) or self.sources
        table = Concatenated(
            [weights.take(name, (weights.find(name)[1].rows, self.columns)) for name in names]
        )
        if table.rows < self.least_rows:
            raise BlockscaleError(
                f"{weights.source}: {self.module} has only {table.rows} rows, in {len(names)} shards; "
                "download it again"
            )
        return table

    def to_checkpoint(self, array: LazyArray) -> dict[str, LazyArray]:
        return dict.fromkeys(self.sources, array)


class Qwen4Exp(Qwen35Moe):
    name = "qwen4exp"
    network = Qwen4ExpNetwork
    model_types = ("qwen4_exp", "qwen4_exp_text")
    writes_safetensors = False
    defaults = Qwen35Moe.defaults | {
        "partial_rotary_factor": 1.0,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
        "output_gate_type": "silu",
        "hc_count": 4,
        "hc_lowrank": 320,
        "ple_conv_kernel_size": 4,
        "ngram_size": 3,
        "heads_per_ngram": 8,
        "ngram_vocab_size_base": 20_000_000,
    }
    # The checkpoint holds the hash constants that follow from these.
    harmless_keys = (
        *Qwen35Moe.harmless_keys,
        *("seed", "make_ngram_vocab_size_divisible_by", "split_ngram_parts", "number_of_conv_states"),
        "mtp",  # the head follows its tensors
    )
    delta_gates = ("sigmoid",)
    full_attention_names = ("indexed_attention", "qwen_sparse_attention")
    block_norms: ClassVar = {}

    def __init__(self, config: Config, mtp_layers: int = 0) -> None:
        super().__init__(config, mtp_layers)
        config = self.config
        self.streams, self.rank = config.count("hc_count", least=2), config.count("hc_lowrank")
        self.index_heads, self.index_size = config.count("indexer_n_heads"), config.count("indexer_head_dim")
        self.ngram_length, self.ranges = config.count("ngram_size", least=2), config.count("heads_per_ngram")
        self.ranges *= self.ngram_length - 1
        self.ngram_width, self.ngram_taps = (
            config.count("ple_embed_dim", self.width),
            config.count("ple_conv_kernel_size"),
        )
        self.range_size = config.count("ngram_vocab_size_base")
        config.require("indexer_kv_heads", 1)
        if not config.flag("norm_topk_prob"):
            raise config.invalid("norm_topk_prob", "true, since llama.cpp always normalizes the router")
        match config.get("ple_layer_ids", []):
            case []:
                self.ngram_layer = None
            case [int(number)] if 0 < number <= self.layers and number % self.period:
                self.ngram_layer = number - 1
                self.ngram_source = f"model.layers.{number - 1}.ple"
            case _:
                raise config.invalid(
                    "ple_layer_ids", "at most one layer, with linear attention, for llama.cpp"
                )

    def hyperparameters(self) -> Hyperparameters:
        config = self.config
        budget, block = config.count("indexer_budget"), config.count("indexer_compress_ratio", least=2)
        if budget % block:
            raise config.invalid("indexer_budget", "a multiple of indexer_compress_ratio")
        ratios = [0 if (layer + 1) % self.period else block for layer in range(self.layers)] + [
            block
        ] * self.mtp_layers
        keys: Hyperparameters = {
            **super().hyperparameters(),
            "hyper_connection.count": self.streams,
            "hyper_connection.low_rank": self.rank,
            "attention.indexer.head_count": self.index_heads,
            "attention.indexer.key_length": self.index_size,
            "attention.indexer.top_k": budget,
            "attention.compress_ratios": ratios,
            "attention.recurrent_layers": [not ratio for ratio in ratios],
        }
        if self.ngram_layer is None:
            return keys
        match config.get("eos_token_id"):
            case int(separator) | [int(separator), *_] if 0 <= separator < self.vocab_size:
                keys["ple.eos_token_id"] = separator
            case _:
                raise config.invalid("eos_token_id", "the token at which n-grams are cut")
        if type(image := config.outside.get("image_token_id")) is int and 0 <= image < 2**31:
            keys["ple.image_token_id"] = image
        return keys | {
            "ple.layers": [self.ngram_layer],
            "ple.ngram_size": self.ngram_length,
            "ple.heads_per_ngram": self.ranges // (self.ngram_length - 1),
            "ple.conv_kernel": self.ngram_taps,
            "embedding_length_per_layer_input": self.ngram_width // self.ranges,
        }

    def stored_hyperparameters(self, weights: CheckpointWeights) -> Hyperparameters:
        keys: Hyperparameters = {}
        sizes = () if self.ngram_layer is None else (self.ngram_length, self.ranges, self.ranges)
        for (key, name), size in zip(_HASH_CONSTANTS.items(), sizes, strict=False):
            numbers = weights.take(
                source := f"{self.ngram_source}.ple_embedding.{name}", (size,), "int64"
            ).read_all()
            if (numbers < 0).any():
                raise BlockscaleError(
                    f"{weights.source}: {source} holds a negative number; download it again"
                )
            keys[key] = Entry(ValueType.ARRAY, numbers.tolist(), ValueType.UINT64)
        return keys

    def outer_rules(self) -> Iterator[AnyRule]:
        yield from (rule for rule in super().outer_rules() if rule.name != "output_norm.weight")
        for rule in self.mixer(Block(0, "model.hyper_connection_mixer"), "output_hc"):
            yield replace(rule, name=rule.name.removeprefix("blk.0."))

    def mtp_rules(self, block: Block) -> Iterator[AnyRule]:
        halves = (
            block.weight("", module, (self.width, self.width)) for module in ("fc_embedding", "fc_hidden")
        )
        yield Joined(block.name("nextn.eh_proj.weight"), tuple(halves), (self.width, self.width), axis=-1)
        yield block.weight("nextn.enorm", "pre_fc_norm_embedding", (self.width,), AddOne())
        yield block.weight("nextn.hnorm", "pre_fc_norm_hidden", (self.streams * self.width,), AddOne())
        yield from self.mixer(block.inside("hyper_connection_mixer"), "nextn.hc_head")

    def layer(self, block: Block) -> Iterator[AnyRule]:
        yield from super().layer(block)
        for name, module in (("hc_attn", "attn_hyper_connection"), ("hc_ffn", "mlp_hyper_connection")):
            norm, down, up = self.mixer(own := block.inside(module), name)
            inject = own.weight("", "block_inject_weight", (self.streams, self.streams * self.width))
            yield from (norm, up, _stacked(block, f"{name}_down_inject", down, inject))
        if block.index == self.ngram_layer:
            yield from self.ngram_rules(block.inside("ple"))

    def mixer(self, block: Block, name: str) -> Iterator[Rule]:
        wide = self.streams * self.width
        yield block.weight(f"{name}_norm", "hc_norm", (wide,), AddOne())
        yield block.weight(f"{name}_down", "input_mix_weight_down", (self.rank, wide))
        yield block.weight(f"{name}_up", "input_mix_weight_up", (wide, self.rank))

    def delta_net(self, block: Block) -> Iterator[AnyRule]:
        rules = {rule.name: rule for rule in super().delta_net(block)}
        for name, members in _MERGED.items():
            yield _stacked(block, name, *(rules.pop(block.name(f"{member}.weight")) for member in members))
        yield from rules.values()

    def full_attention(self, block: Block) -> Iterator[AnyRule]:
        yield from super().full_attention(block)
        indexer, queries = block.inside("self_attn.indexer"), self.index_heads * self.index_size
        both = queries + self.index_size
        for part, rows in (("q", range(queries)), ("k", range(queries, both))):
            yield indexer.weight(
                f"indexer.{part}_proj", "index_qk_proj", (both, self.width), Pick(rows, both)
            )
            yield indexer.weight(f"indexer.{part}_norm", f"{part}_layernorm", (self.index_size,), AddOne())

    def ngram_rules(self, block: Block) -> Iterator[AnyRule]:
        wide, module = self.streams * self.width, f"{block.source}.ple_embedding.ngram_embedding"
        yield _Table(module, self.ngram_width // self.ranges, self.ranges * self.range_size)
        yield block.weight("ple_key", "key_proj", (wide, self.ngram_width))
        yield block.weight("ple_value", "value_proj", (self.width, self.ngram_width))
        yield block.kernel("ple_conv1d", "conv1d", wide, self.ngram_taps)
        for part in ("key", "query", "conv"):
            yield block.weight(f"ple_norm_{part}", f"norm_{part}", (wide,), AddOne())


def _stacked(block: Block, name: str, *rules: AnyRule) -> Joined:
    """Matrices that read the same input, which llama.cpp's converter makes one."""
    return Joined(
        block.name(f"{name}.weight"), rules, tuple(next(iter(rule.sources.values()))[0] for rule in rules)
    )
