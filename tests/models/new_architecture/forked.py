"""Qwen2 with what no known architecture has.

A second matrix reads attention's norm, and gates its result. Later layers attend to the first one's
keys and values. A third sublayer reads its own norm's output both through a matrix and directly.
"""

from blockscale.models.architectures.qwen2 import Qwen2
from blockscale.models.network import Network
from blockscale.models.ops import KeyValues, Sublayer


class ForkedNetwork(Network):
    def __init__(self, settings, parameters):
        super().__init__(settings, parameters)
        self.cache = KeyValues(self.kv_heads[0], self.head_size, self.head_size)

    def sublayers(self, layer):
        return [
            Sublayer(self.attention, layer, (self.cache,)),
            Sublayer(self.ffn, layer),
            Sublayer(self.echo, layer),
        ]

    def attention(self, ops, at, x, *kv):
        normed = self.norm(ops, x, f"{at.block}.attn_norm")
        kv = kv or [self.linear(ops, normed, f"{at.block}.attn_{part}") for part in "kv"]
        q = self.linear(ops, normed, f"{at.block}.attn_q")
        mixed = ops.attend(q, *kv, self.cache, *self.attention_options(at))
        gated = ops.gate(mixed, self.linear(ops, normed, f"{at.block}.side"), "sigmoid")
        return ops.add(x, self.linear(ops, gated, f"{at.block}.attn_output")), *kv

    def ffn(self, ops, at, x, *kv):
        return self.feed_forward(ops, at, x), *kv

    def echo(self, ops, at, x, *kv):
        normed = self.norm(ops, x, f"{at.block}.echo_norm")
        return ops.add(x, ops.gate(self.linear(ops, normed, f"{at.block}.echo"), normed, "sigmoid")), *kv

    def head(self, ops, at, x, *kv):
        return super().head(ops, at, x)


class Forked(Qwen2):
    name = "forked"
    model_types = ("forked",)
    network = ForkedNetwork

    def attention(self, block):
        unused = ("attn_k", "attn_v") if block.index else ()
        yield from (rule for rule in super().attention(block) if rule.name.split(".")[2] not in unused)
        yield block.weight("side", "side", (self.width, self.width))
        yield block.weight("echo", "echo", (self.width, self.width))
        yield block.weight("echo_norm", "echo_norm", (self.width,))
