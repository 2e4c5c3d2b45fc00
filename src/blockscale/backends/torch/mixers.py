"""Attention and convolution, which look back along a sequence."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from blockscale.array_api import beside
from blockscale.backends.torch.batch import Batch
from blockscale.backends.torch.functions import FUNCTIONS
from blockscale.models.ops import Activation, BlockKeys, History, KeyValues, Parameter, Rotation


def attend(
    b: Batch, q: Tensor, k: Tensor, v: Tensor, cache: KeyValues, rotation: Rotation, scale: float,
    window: int | None, sinks: Parameter | None = None, selection: Tensor | None = None,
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
    if selection is not None:
        visible = visible & selection[:, None, :, seen.start :]
    # The queries that share a key head become more rows of one head, which every fused kernel can take.
    runs, run, heads, _ = q.shape
    stacked = q.transpose(1, 2).reshape(runs, cache.heads, -1, cache.key_size)
    k, v, mask = k.transpose(1, 2), v.transpose(1, 2), visible.repeat(1, 1, heads // cache.heads, 1)
    if sinks:  # a position of zeros, whose score is all in the mask
        k, v = (F.pad(own, (0, 0, 0, 1)) for own in (k, v))
        scores = b.weights.array(sinks).repeat_interleave(run).reshape(cache.heads, -1, 1)
        hidden = q.new_zeros(len(mask), cache.heads, *mask.shape[2:]).masked_fill(~mask, -torch.inf)
        mask = torch.cat([hidden, scores.expand(len(mask), -1, -1, -1)], 3)
    answers = F.scaled_dot_product_attention(stacked, k, v, mask, scale=scale)
    return answers.reshape(runs, heads, run, -1).transpose(1, 2).reshape(runs * run, -1)


def _rotated(b: Batch, x: Tensor, rotation: Rotation, back: int = 0) -> Tensor:
    if not (pairs := len(rotation.frequencies)):
        return x
    cosines, sines = b.caches.turns(rotation)[
        :, (b.positions - back).clamp(min=0) if back else b.positions, None
    ]
    shape, axis = ((pairs, 2), -1) if rotation.neighbours else ((2, pairs), -2)
    first, second = x[..., : 2 * pairs].unflatten(-1, shape).unbind(axis)
    turned = torch.stack([first * cosines - second * sines, first * sines + second * cosines], axis)
    return torch.cat([turned.flatten(-2), x[..., 2 * pairs :]], -1)


def _with_earlier(b: Batch, stored: Tensor, new: Tensor, seen: range) -> Tensor:
    stored[torch.arange(len(new), device=new.device)[:, None], b.positions] = new.to(stored.dtype)
    return stored[:, seen.start : seen.stop].to(new.dtype)


def select(b: Batch, q: Tensor, k: Tensor, cache: BlockKeys, rotation: Rotation, count: int) -> Tensor | None:
    """[runs, run, positions] of flags, or None while every position is selected."""
    block, seen = cache.block, int(b.places.max()) + 1
    keys = _rotated(b, b.by_run(k, 1, cache.size), rotation, block - 1)[:, :, 0]
    if b.is_whole:
        keys = keys[:, block - 1 :: block]
    else:
        stored, ends = b.caches.arrays[cache][0][b.sequences], np.nonzero((b.places + 1) % block == 0)
        runs, steps, blocks = beside(keys, np.stack([*ends, b.places[ends] // block]))
        stored[runs, blocks] = keys[runs, steps]
        keys = stored[:, : seen // block]
    if seen // block <= count:
        return None
    scores = (_rotated(b, b.by_run(q, -1, cache.size), rotation) @ keys[:, None].mT).relu().sum(2)
    whole = (b.positions[..., None] + 1) // block
    is_unfinished = torch.arange(-(-seen // block), device=q.device) >= whole
    scores = scores.masked_fill(is_unfinished[..., : scores.shape[2]], -1)
    best = scores.argsort(dim=2, descending=True, stable=True)[..., :count]
    selected = is_unfinished.expand(len(best), -1, -1).scatter(2, best, True)
    return selected.repeat_interleave(block, 2)[..., :seen]


def convolve(
    b: Batch, x: Tensor, weight: Parameter | None, cache: History, function: Activation = "silu",
    bias: Parameter | None = None,
) -> Tensor:  # fmt: skip
    run, taps = (
        b.places.shape[1],
        b.weights.array(weight) if weight else x.new_full((1, cache.taps), 1 / cache.taps),
    )
    inputs = torch.cat([b.recalled(cache, x, cache.length, cache.channels), b.by_run(x, -1)], 1)
    b.keep(cache, inputs[:, run:])
    total = inputs[:, :run] * taps[:, 0]
    for tap in range(1, cache.taps):
        total = total.addcmul(inputs[:, tap * cache.dilation :][:, :run], taps[:, tap])
    return FUNCTIONS[function](total + b.weights.array(bias) if bias else total).flatten(end_dim=1)
