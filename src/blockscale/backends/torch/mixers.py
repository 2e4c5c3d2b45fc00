"""The operations that look back along a sequence: attention, convolution and the gated delta rule."""

import torch
import torch.nn.functional as F
from torch import Tensor

from blockscale.backends.torch.batch import Batch
from blockscale.models.ops import L2_NORM_EPSILON, History, KeyValues, Memory, Parameter, Rotation

_SCAN_CHUNK = 64
_LEAST_LOG_DECAY = -40.0  # all is forgotten by then, and lower ones would cost their sums precision


def attend(
    b: Batch, q: Tensor, k: Tensor, v: Tensor, cache: KeyValues, rotation: Rotation, scale: float,
    window: int | None,
) -> Tensor:  # fmt: skip
    q, k = (_rotated(b, b.by_run(own, -1, cache.key_size), rotation) for own in (q, k))
    v, seen = b.by_run(v, -1, cache.value_size), range(int(b.places.max()) + 1)
    if not b.is_whole:
        seen = seen[max(0, int(b.places.min()) - (window or len(seen)) + 1) :]
        k, v = (
            _with_earlier(b, stored[b.sequences], new, seen)
            for stored, new in zip(b.caches.arrays[cache], (k, v), strict=True)
        )
    age = b.positions[:, None, :, None] - torch.arange(seen.start, seen.stop, device=q.device)
    visible = (age >= 0) & (age < (window or seen.stop))
    # The queries that share a key head become more rows of one head, which every fused kernel can take.
    runs, run, heads, _ = q.shape
    stacked = q.transpose(1, 2).reshape(runs, cache.heads, -1, cache.key_size)
    answers = F.scaled_dot_product_attention(
        stacked,
        k.transpose(1, 2),
        v.transpose(1, 2),
        visible.repeat(1, 1, heads // cache.heads, 1),
        scale=scale,
    )
    return answers.reshape(runs, heads, run, -1).transpose(1, 2).reshape(runs * run, -1)


def _rotated(b: Batch, x: Tensor, rotation: Rotation) -> Tensor:
    if not (pairs := len(rotation.frequencies)):
        return x
    cosines, sines = b.caches.turns(rotation)[:, b.positions, None]
    shape, axis = ((pairs, 2), -1) if rotation.neighbours else ((2, pairs), -2)
    first, second = x[..., : 2 * pairs].unflatten(-1, shape).unbind(axis)
    turned = torch.stack([first * cosines - second * sines, first * sines + second * cosines], axis)
    return torch.cat([turned.flatten(-2), x[..., 2 * pairs :]], -1)


def _with_earlier(b: Batch, stored: Tensor, new: Tensor, seen: range) -> Tensor:
    stored[torch.arange(len(new), device=new.device)[:, None], b.positions] = new.to(stored.dtype)
    return stored[:, seen.start : seen.stop].to(new.dtype)


def convolve(b: Batch, x: Tensor, weight: Parameter, cache: History) -> Tensor:
    run, taps = b.places.shape[1], b.weights.array(weight)
    inputs = torch.cat([b.recalled(cache, x, cache.taps - 1, cache.channels), b.by_run(x, -1)], 1)
    b.keep(cache, inputs[:, run:])
    total = inputs[:, :run] * taps[:, 0]
    for tap in range(1, cache.taps):
        total = total.addcmul(inputs[:, tap : tap + run], taps[:, tap])
    return F.silu(total).flatten(end_dim=1)


def scan(
    b: Batch, qk: Tensor, v: Tensor, alphas: Tensor, betas: Tensor, rates: Parameter, cache: Memory
) -> Tensor:
    """A chunk of tokens at a time (Yang, Kautz and Hatamizadeh, "Gated Delta Networks", 2025).

    A token adds its key times a correction to the memory, and its correction depends linearly on the
    earlier ones. So one triangular system gives a chunk's, as a function of the memory at its start.
    """
    run = b.places.shape[1]
    size = min(run, _SCAN_CHUNK)

    def chunked(x: Tensor, width: int) -> Tensor:
        """[runs, heads, chunks, size, width]. The padding's tokens neither decay nor write."""
        return F.pad(b.by_run(x, -1, width).transpose(1, 2), (0, 0, 0, -run % size)).unflatten(2, (-1, size))

    qk = chunked(qk, cache.key_size)
    q, k = (qk * (qk.square().sum(-1, keepdim=True) + L2_NORM_EPSILON).rsqrt()).chunk(2, 1)
    q, k = (own.repeat(1, cache.heads // own.shape[1], 1, 1, 1) for own in (q * cache.key_size**-0.5, k))
    v, betas = chunked(v, cache.value_size), chunked(betas.sigmoid(), 1)
    logs = chunked((b.weights.array(rates) * F.softplus(alphas)).clamp(min=_LEAST_LOG_DECAY), 1).cumsum(3)
    since_start, until_end = logs.exp(), (logs[..., -1:, :] - logs).exp()
    between = (logs - logs.mT).tril().exp().tril()  # the decay from an earlier token, in a column

    wanted = betas * torch.cat([v, k * since_start], -1)
    if size > 1:
        wanted = torch.linalg.solve_triangular(
            betas * (k @ k.mT) * between, wanted, upper=False, unitriangular=True
        )
    own, recalling = wanted.split([cache.value_size, cache.key_size], -1)
    scores, q, k = (q @ k.mT) * between, q * since_start, k * until_end

    memory, answers = b.recalled(cache, v, cache.heads, cache.key_size, cache.value_size), []
    for chunk in range(v.shape[2]):
        corrections = own[:, :, chunk] - recalling[:, :, chunk] @ memory
        answers.append(q[:, :, chunk] @ memory + scores[:, :, chunk] @ corrections)
        memory = memory * since_start[:, :, chunk, -1:] + k[:, :, chunk].mT @ corrections
    b.keep(cache, memory)
    return torch.cat(answers, 2)[:, :, :run].transpose(1, 2).reshape(b.places.size, -1)
