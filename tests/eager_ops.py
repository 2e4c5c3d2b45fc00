"""The Ops protocol in plain torch, for one sequence: the slow, obvious reference for the back ends."""

import torch
import torch.nn.functional as F

from blockscale.backends.tensors import read_floats
from blockscale.models.architecture import network_for
from blockscale.models.ops import Sublayer

FUNCTIONS = {"gelu": lambda x: F.gelu(x, approximate="tanh"), "silu": F.silu, "sigmoid": torch.sigmoid}
FUNCTIONS |= {"identity": lambda x: x, "softplus": F.softplus}
FUNCTIONS["signed_root"] = lambda x: x.sign() * x.abs().clamp(min=1e-6).sqrt()


def by_head(x, size):
    return x.unflatten(-1, (-1, size))


def tensors_of(model):
    return {own.name: torch.tensor(read_floats(own, 0, own.rows)) for own in model.tensors}


def logits_of(model, tokens):
    return EagerOps(tensors_of(model), tokens).run(network_for(model)).numpy()


class EagerOps:
    """A value is [tokens, width], or if it is routed, [tokens, used, width]."""

    def __init__(self, tensors, tokens):
        self.tensors, self.tokens, self.positions = tensors, torch.tensor(tokens), torch.arange(len(tokens))

    def run(self, network):
        streams = Sublayer(network.embed)(self)
        for layer in range(network.layers):
            for sublayer in network.sublayers(layer):
                streams = sublayer(self, *streams)
        return network.head(self, None, *streams)

    def of(self, parameter):
        return self.tensors[parameter.name].reshape(parameter.shape) if parameter else 0

    def embed(self, table, by_position=False):
        return self.of(table)[self.positions if by_position else self.tokens]

    def embed_ngrams(self, table, ngrams, cache):
        rows, ranges = [], len(ngrams.sizes) // (cache.taps - 1)
        for t in self.positions.tolist():
            latest = self.tokens[: t + 1].tolist()[::-1] + [ngrams.separator] * cache.taps
            cut = latest.index(ngrams.separator, 1)
            latest[cut:], mixed = [ngrams.separator] * cache.taps, latest[0] * int(ngrams.multipliers[0])
            for back in range(1, cache.taps):
                mixed ^= latest[back] * int(ngrams.multipliers[back])
                own = range((back - 1) * ranges, back * ranges)
                rows += [mixed % int(ngrams.sizes[n]) + int(ngrams.firsts[n]) for n in own]
        return self.of(table)[rows].reshape(len(self.tokens), -1)

    def linear(self, x, weight, bias):
        return x @ self.of(weight).T + self.of(bias)

    def norm(self, x, epsilon, weight, bias, centred):
        normed = (F.layer_norm if centred else F.rms_norm)(
            by_head(x, *weight.shape), weight.shape, eps=epsilon
        )
        return (normed * self.of(weight) + self.of(bias)).flatten(-2)

    def normalize(self, x, epsilon, size):
        return F.rms_norm(by_head(x, size), (size,), eps=epsilon).flatten(-2)

    def weigh(self, x, weight):
        return self.gate(x, self.of(weight), "identity")

    def shift(self, x, bias):
        return x + self.of(bias)

    def clamp(self, x, low, high, offset=0.0):
        return x.clamp(low, high) + offset

    def total(self, x, size):
        return by_head(x, size).sum(-1)

    def add(self, x, y):
        return x + y

    def scale(self, x, factor):
        return x * factor

    def activate(self, x, function):
        return FUNCTIONS[function](x)

    def gate(self, x, gates, function):
        return x * FUNCTIONS[function](gates).repeat_interleave(x.shape[-1] // gates.shape[-1], -1)

    def cap(self, x, limit):
        return torch.tanh(x / limit) * limit

    def take(self, x, start, size, heads=1):
        return x.unflatten(-1, (heads, -1))[..., start : start + size].flatten(-2)

    def join(self, x, y, heads=1):
        return torch.cat([own.unflatten(-1, (heads, -1)) for own in (x, y)], -1).flatten(-2)

    def rotate(self, x, rotation, back=0):
        pairs = len(rotation.frequencies)
        first = torch.arange(pairs) * (2 if rotation.neighbours else 1)
        second = first + (1 if rotation.neighbours else pairs)
        angles = ((self.positions[:, None, None] - back) * torch.tensor(rotation.frequencies)).to(x.dtype)
        turned = torch.complex(x[..., first], x[..., second]) * torch.exp(1j * angles) * rotation.gain
        return x.index_copy(-1, first, turned.real).index_copy(-1, second, turned.imag)

    def repeat(self, x, times):
        return torch.cat([x] * times, -1)

    def attend(self, q, k, v, cache, rotation, scale, window, sinks=None, selection=None):
        q, k = (self.rotate(by_head(own, cache.key_size), rotation) for own in (q, k))
        k, v = (
            own.repeat_interleave(q.shape[1] // cache.heads, 1) for own in (k, by_head(v, cache.value_size))
        )
        age = self.positions[:, None] - self.positions
        seen = (age >= 0) & (age < (window or len(age))) & (True if selection is None else selection)
        scores = (torch.einsum("thk,shk->hts", q, k) * scale).masked_fill(~seen, -torch.inf)
        if sinks:
            scores = torch.cat([scores, self.of(sinks)[:, None, None].expand(-1, len(q), 1)], -1)
        return torch.einsum("hts,shv->thv", scores.softmax(-1)[..., : len(v)], v).flatten(1)

    def select(self, q, k, cache, rotation, count):
        q = self.rotate(by_head(q, cache.size), rotation)
        k = self.rotate(k[:, None], rotation, cache.block - 1)[cache.block - 1 :: cache.block, 0]
        selected = []
        for t, scores in enumerate((q @ k.T).relu().sum(1)):
            whole, blocks = (t + 1) // cache.block, self.positions // cache.block
            best = scores[:whole].argsort(descending=True, stable=True)[:count]
            selected.append(torch.isin(blocks, best) | (blocks >= whole))
        return torch.stack(selected)

    def convolve(self, x, weight, cache, function="silu", bias=None):
        taps = self.of(weight) if weight else x.new_ones(cache.channels, cache.taps) / cache.taps
        total = F.conv1d(
            F.pad(x.T, (cache.length, 0)), taps[:, None], dilation=cache.dilation, groups=cache.channels
        )
        return FUNCTIONS[function](total.T + self.of(bias))

    def scan(self, qk, v, decays, betas, cache):
        qk = by_head(qk, cache.key_size)
        q, k = (qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).chunk(2, dim=1)
        q, k = (own.repeat(1, cache.heads // own.shape[1], 1) for own in (q, k))
        decays, v = decays.exp().unflatten(1, (cache.heads, -1)), by_head(v, cache.value_size)
        memory, answers = v.new_zeros(cache.heads, cache.key_size, cache.value_size), []
        for t in self.positions:
            memory = memory * decays[t, :, :, None]
            correction = (v[t] - torch.einsum("hk,hkv->hv", k[t], memory)) * betas[t, :, None].sigmoid()
            memory = memory + k[t, :, :, None] * correction[:, None]
            answers.append(torch.einsum("hk,hkv->hv", q[t], memory) * cache.key_size**-0.5)
        return torch.stack(answers).flatten(1)

    def accumulate(self, q, k, v, decays, cache):
        sharing, v = cache.heads * cache.key_size // k.shape[1], by_head(v, cache.value_size)
        q, k = (by_head(own, cache.key_size).repeat_interleave(sharing, 1) for own in (q, k))
        memory, answers = 0, []
        for t in self.positions:
            memory = memory * decays[t, :, None, None].exp() + k[t, :, :, None] * v[t, :, None]
            answers.append(torch.einsum("hk,hkv->hv", q[t], memory))
        return torch.stack(answers).flatten(1)

    def route(self, logits, router, bias=None):
        scores = logits.softmax(-1) if router.scoring == "softmax" else logits.sigmoid()
        ranks = (scores + self.of(bias)).unflatten(1, (router.groups, -1))
        merits = ranks.sort(descending=True).values[..., : 1 + (router.scoring == "sigmoid")].sum(-1)
        is_out = merits < merits.topk(router.groups_used).values[:, -1:]
        indices = ranks.masked_fill(is_out[..., None], -torch.inf).flatten(1).topk(router.used).indices
        shares = scores.gather(1, indices)
        return indices, router.scale * shares / (shares.sum(1, keepdim=True) if router.normalizes else 1)

    def spread(self, x, routing):
        return x[:, None].expand(-1, routing[0].shape[1], -1)

    def experts(self, x, routing, weight, bias=None):
        chosen, factors = routing[0], self.tensors.get(weight.name.replace(".weight", ".scale"))
        product = torch.einsum("tuc,turc->tur", x, self.of(weight)[chosen])
        product = product if factors is None else product * factors.flatten()[chosen, None]
        return product + self.of(bias)[chosen] if bias else product

    def mix(self, x, routing):
        return (x * routing[1][..., None]).sum(1)

    def route_to_heads(self, heads):
        return torch.arange(heads).expand(len(self.tokens), -1), None

    def split(self, x, routing):
        return x.unflatten(1, (routing[0].shape[1], -1))

    def gather(self, x, routing):
        return x.flatten(1)
