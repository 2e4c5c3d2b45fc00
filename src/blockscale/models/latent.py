"""Latent attention: all heads' keys and values are made from one short vector, which is what is cached."""

from blockscale.models.network import parts
from blockscale.models.ops import Cache, KeyValues, Ops, Sublayer, Value
from blockscale.models.parameters import Parameters
from blockscale.models.settings import Settings
from blockscale.models.sparse import SparseNetwork

_LATENT_EPSILON = 1e-6  # transformers', whatever the other norms have


class LatentNetwork(SparseNetwork):
    """The matrix for a head's keys multiplies its query instead, and that for its values, its answer.

    Older files have the two as one, attn_kv_b, and then every head has its own keys and values.
    """

    rotates_neighbours = True
    has_mtp = True

    def __init__(self, settings: Settings, parameters: Parameters) -> None:
        super().__init__(settings, parameters)
        self.rank, self.query_rank = (
            self.size("attention.kv_lora_rank"),
            settings.count("attention.q_lora_rank", 0, least=0),
        )
        self.is_absorbed = bool(settings.peek("attention.key_length_mla"))
        self.key_size = self.size("attention.key_length_mla") if self.is_absorbed else self.head_size
        self.value_size = self.size("attention.value_length" + "_mla" * self.is_absorbed)
        self.rotated, self.score_scale = 2 * len(self.rotation.frequencies), self.key_size**-0.5
        if self.rotated >= self.key_size:
            raise settings.invalid("rope.dimension_count", f"less than a key's {self.key_size} entries")

    def caches(self, layer: int) -> tuple[Cache, ...]:
        if self.is_absorbed:
            return (KeyValues(1, self.rotated + self.rank, self.rank),)
        return (KeyValues(self.heads[layer], self.key_size, self.value_size),)

    def attend(self, ops: Ops, at: Sublayer, x: Value) -> Value:
        """A checkpoint's heads end in their rotated part; here they start with it."""
        block, heads, still = at.block, self.heads[at.layer], self.key_size - self.rotated
        q, q_rotated = parts(
            ops, self.queries(ops, block, x, heads * self.key_size), still, self.rotated, heads=heads
        )
        both = self.linear(ops, x, f"{block}.attn_kv_a_mqa", self.rank + self.rotated)
        latent, k_rotated = parts(ops, both, self.rank, self.rotated)
        latent = self.norm(ops, latent, f"{block}.attn_kv_a_norm", epsilon=_LATENT_EPSILON)
        options = at.caches[0], self.rotation, self.score_scale, None
        if not self.is_absorbed:
            both = self.linear(ops, latent, f"{block}.attn_kv_b", heads * (still + self.value_size))
            k, v = parts(ops, both, still, self.value_size, heads=heads)
            return ops.attend(
                ops.join(q_rotated, q, heads), ops.join(ops.repeat(k_rotated, heads), k, heads), v, *options
            )
        routing = ops.route_to_heads(heads)

        def by_head(x: Value, name: str, rows: int) -> Value:
            weight = self.parameters.find(f"{block}.{name}.weight", heads, rows, x.shape[-1] // heads)
            return ops.gather(ops.experts(ops.split(x, routing), routing, weight), routing)

        q = ops.join(q_rotated, by_head(q, "attn_k_b", self.rank), heads)
        return by_head(
            ops.attend(q, ops.join(k_rotated, latent), latent, *options), "attn_v_b", self.value_size
        )

    def queries(self, ops: Ops, block: str, x: Value, size: int) -> Value:
        if not self.query_rank:
            return self.linear(ops, x, f"{block}.attn_q", size)
        latent = self.linear(ops, x, f"{block}.attn_q_a", self.query_rank)
        normed = self.norm(ops, latent, f"{block}.attn_q_a_norm", epsilon=_LATENT_EPSILON)
        return self.linear(ops, normed, f"{block}.attn_q_b", size)
