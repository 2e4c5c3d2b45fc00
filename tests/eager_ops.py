"""The Ops protocol in plain torch, for one sequence: the slow, obvious reference for the back ends."""

import torch
import torch.nn.functional as F

FUNCTIONS = {"gelu": lambda x: F.gelu(x, approximate="tanh"), "silu": F.silu, "sigmoid": torch.sigmoid}


def by_head(x, size):
    return x.unflatten(-1, (-1, size))


class EagerOps:
    """A value is [tokens, width], or if it is routed, [tokens, used, width]."""

    def __init__(self, tensors, tokens):
        self.tensors, self.tokens, self.positions = tensors, torch.tensor(tokens), torch.arange(len(tokens))

    def run(self, network):
        streams = (network.embed(self, None),)
        for layer in range(network.layers):
            for sublayer in network.sublayers(layer):
                streams = sublayer(self, *streams)
        return network.head(self, None, *streams)

    def of(self, parameter):
        return self.tensors[parameter.name].reshape(parameter.shape) if parameter else 0

    def embed(self, table, by_position=False):
        return self.of(table)[self.positions if by_position else self.tokens]

    def linear(self, x, weight, bias):
        return x @ self.of(weight).T + self.of(bias)

    def norm(self, x, epsilon, weight, bias, centred):
        normed = (F.layer_norm if centred else F.rms_norm)(
            by_head(x, *weight.shape), weight.shape, eps=epsilon
        )
        return (normed * self.of(weight) + self.of(bias)).flatten(-2)

    def add(self, x, y):
        return x + y

    def scale(self, x, factor):
        return x * factor

    def activate(self, x, function):
        return FUNCTIONS[function](x)

    def gate(self, x, gates, function):
        return x * FUNCTIONS[function](gates)

    def cap(self, x, limit):
        return torch.tanh(x / limit) * limit

    def take(self, x, start, size, heads=1):
        return x.unflatten(-1, (heads, -1))[..., start : start + size].flatten(-2)

    def join(self, x, y, heads=1):
        return torch.cat([own.unflatten(-1, (heads, -1)) for own in (x, y)], -1).flatten(-2)

    def rotate(self, x, rotation):
        pairs = len(rotation.frequencies)
        first = torch.arange(pairs) * (2 if rotation.neighbours else 1)
        second = first + (1 if rotation.neighbours else pairs)
        angles = (self.positions[:, None, None] * torch.tensor(rotation.frequencies)).to(x.dtype)
        turned = torch.complex(x[..., first], x[..., second]) * torch.exp(1j * angles) * rotation.gain
        return x.index_copy(-1, first, turned.real).index_copy(-1, second, turned.imag)

    def attend(self, q, k, v, cache, rotation, scale, window):
        q, k = (self.rotate(by_head(own, cache.key_size), rotation) for own in (q, k))
        age = self.positions[:, None] - self.positions
        seen = (age >= 0) & (age < (window or len(age)))
        heads = (own.transpose(0, 1) for own in (q, k, by_head(v, cache.value_size)))
        return (
            F.scaled_dot_product_attention(*heads, seen, scale=scale, enable_gqa=True)
            .transpose(0, 1)
            .flatten(1)
        )

    def convolve(self, x, weight, cache):
        return F.silu(
            F.conv1d(F.pad(x.T, (cache.taps - 1, 0)), self.of(weight)[:, None], groups=cache.channels).T
        )

    def scan(self, qk, v, alphas, betas, rates, cache):
        qk = by_head(qk, cache.key_size)
        q, k = (qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).chunk(2, dim=1)
        q, k = (own.repeat(1, cache.heads // own.shape[1], 1) for own in (q, k))
        decays, v = torch.exp(self.of(rates) * F.softplus(alphas)), by_head(v, cache.value_size)
        memory, answers = v.new_zeros(cache.heads, cache.key_size, cache.value_size), []
        for t in self.positions:
            memory = memory * decays[t, :, None, None]
            correction = (v[t] - torch.einsum("hk,hkv->hv", k[t], memory)) * betas[t, :, None].sigmoid()
            memory = memory + k[t, :, :, None] * correction[:, None]
            answers.append(torch.einsum("hk,hkv->hv", q[t], memory) * cache.key_size**-0.5)
        return torch.stack(answers).flatten(1)

    def route(self, logits, used):
        return logits.topk(used)

    def spread(self, x, routing):
        return x[:, None].expand(-1, routing.indices.shape[1], -1)

    def experts(self, x, routing, weight):
        return torch.einsum("tuc,turc->tur", x, self.of(weight)[routing.indices])

    def mix(self, x, routing):
        return (x * routing.values.softmax(-1)[..., None]).sum(1)
