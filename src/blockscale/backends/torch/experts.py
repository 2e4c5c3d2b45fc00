"""Experts that each have their own tokens. Those with about as many are one batched product."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from blockscale.array_api import beside, on_host
from blockscale.backends.torch.batch import Batch
from blockscale.models.ops import Parameter, Router


class Slots(NamedTuple):
    """A routing. Each expert of a group has as many slots as the busiest, and spare slots hold token 0."""

    groups: list[np.ndarray]  # of the experts that are in use, in the order of their slots
    counts: np.ndarray  # each expert's tokens
    firsts: np.ndarray  # each expert's first slot
    order: Tensor  # each slot's token
    chosen: Tensor  # [tokens, used]: the slots
    shares: Tensor  # [tokens, used]

    def by_expert(self, x: Tensor) -> Iterator[tuple[int, Tensor]]:
        for expert in np.flatnonzero(self.counts).tolist():
            yield expert, x[self.firsts[expert] : self.firsts[expert] + self.counts[expert]]


def _choose(logits: Tensor, router: Router, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each token's experts, and their weights."""
    scores = logits.softmax(-1) if router.scoring == "softmax" else logits.sigmoid()
    ranks = scores if bias is None else scores + bias
    if router.groups_used < router.groups:
        by_group = ranks.unflatten(1, (router.groups, -1))
        merits = by_group.topk(1 if router.scoring == "softmax" else min(2, by_group.shape[2])).values.sum(2)
        is_out = torch.ones_like(merits, dtype=torch.bool).scatter(
            1, merits.topk(router.groups_used).indices, False
        )
        ranks = by_group.masked_fill(is_out[..., None], -torch.inf).flatten(1)
    indices = ranks.topk(router.used).indices
    shares = scores.gather(1, indices)
    return indices, router.scale * (
        shares / (shares.sum(1, keepdim=True) + 1e-20) if router.normalizes else shares
    )


def route(b: Batch, logits: Tensor, router: Router, bias: Parameter | None = None) -> Slots:
    """The groups' shapes depend on the choices, so those come down."""
    (indices, shares), used = _choose(logits, router, b.weights.array(bias) if bias else None), router.used
    choices = on_host(indices).ravel()
    counts = np.bincount(choices, minlength=logits.shape[1])
    ranked = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    groups = np.split(ranked, 1 + np.flatnonzero(np.diff(np.ceil(2 * np.log2(counts[ranked])))))
    heights = np.concatenate([np.full(len(group), counts[group[0]]) for group in groups])
    firsts = np.zeros_like(counts)
    firsts[ranked] = heights.cumsum() - heights

    by_expert, chosen = np.argsort(choices, kind="stable"), np.empty_like(choices)
    chosen[by_expert] = np.arange(len(choices)) + np.repeat(firsts - counts.cumsum() + counts, counts)
    order = np.zeros(heights.sum(), np.int64)
    order[chosen] = np.arange(len(choices)) // used
    return Slots(
        groups,
        counts,
        firsts,
        beside(logits, order),
        beside(logits, chosen.reshape(-1, used)),
        shares,
    )


def spread(_: Batch, x: Tensor, slots: Slots) -> Tensor:
    return x[slots.order]


def route_to_heads(b: Batch, heads: int) -> Slots:
    """Its slots are [head, token], and need no tables."""
    numbers, nothing = np.arange(heads), torch.empty(0)
    return Slots([numbers], np.full(heads, len(b.ids)), numbers * len(b.ids), nothing, nothing, nothing)


def split(_: Batch, x: Tensor, slots: Slots) -> Tensor:
    return x.unflatten(1, (len(slots.counts), -1)).transpose(0, 1).flatten(end_dim=1)


def gather(_: Batch, x: Tensor, slots: Slots) -> Tensor:
    return x.unflatten(0, (len(slots.counts), -1)).transpose(0, 1).flatten(1)


def experts(b: Batch, x: Tensor, slots: Slots, weight: Parameter, bias: Parameter | None = None) -> Tensor:
    sizes = [len(group) * int(slots.counts[group[0]]) for group in slots.groups]
    results = []
    for group, own in zip(slots.groups, x.split(sizes), strict=True):
        own = own.unflatten(0, (len(group), -1))
        if (rough := b.weights.rough_product(own, weight, group)) is not None:
            results.append(rough)
            continue
        for stack in b.weights.stacks(weight, group):
            results.append(own[: len(stack)] @ stack.mT)
            own = own[len(stack) :]
    products = torch.cat([own.flatten(end_dim=1) for own in results])
    if not bias:
        return products
    owners = np.concatenate([group.repeat(slots.counts[group[0]]) for group in slots.groups])
    return products + b.weights.array(bias)[beside(x, owners)]


def mix(_: Batch, x: Tensor, slots: Slots) -> Tensor:
    return (x[slots.chosen] * slots.shares[..., None]).sum(1)
