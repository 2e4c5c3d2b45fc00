"""Experts that each have their own tokens. Those with about as many are one batched product."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from blockscale.array_api import beside, on_host
from blockscale.backends.torch.batch import Batch
from blockscale.models.ops import Parameter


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


def route(_: Batch, logits: Tensor, used: int) -> Slots:
    """The groups' shapes depend on the choices, so those come down."""
    best, indices = logits.topk(used)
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
        best.softmax(-1),
    )


def spread(_: Batch, x: Tensor, slots: Slots) -> Tensor:
    return x[slots.order]


def experts(b: Batch, x: Tensor, slots: Slots, weight: Parameter) -> Tensor:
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
    return torch.cat([own.flatten(end_dim=1) for own in results])


def mix(_: Batch, x: Tensor, slots: Slots) -> Tensor:
    return (x[slots.chosen] * slots.shares[..., None]).sum(1)
