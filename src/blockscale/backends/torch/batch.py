"""The tokens of one pass, and the caches of their sequences."""

from functools import cached_property

import numpy as np
import torch

from blockscale.backends.torch.caches import Caches
from blockscale.backends.torch.weights import TorchWeights
from blockscale.models.ops import History, Memory


class Batch:
    """`places` is [runs, run]: the positions of neighbouring sequences, from `first_sequence` on."""

    def __init__(
        self, weights: TorchWeights, caches: Caches, ids: np.ndarray, first_sequence: int, places: np.ndarray
    ) -> None:
        self.weights, self.caches, self.ids, self.places = weights, caches, ids, places
        self.sequences = slice(first_sequence, first_sequence + len(places))
        self.is_whole = places.shape[1] == caches.context  # then there is nothing to recall, or to keep

    @cached_property
    def positions(self) -> torch.Tensor:
        """[runs, run], or [1, run] if all runs have the same."""
        distinct = self.places[:1] if (self.places == self.places[:1]).all() else self.places
        return torch.from_numpy(distinct.copy()).to(self.weights.device)

    def by_run(self, x: torch.Tensor, *shape: int) -> torch.Tensor:
        return x.reshape(*self.places.shape, *shape)

    def recalled(self, cache: History | Memory, like: torch.Tensor, *shape: int) -> torch.Tensor:
        """Each sequence's state, which is zero at its start."""
        if not self.places[:, 0].any():
            return like.new_zeros(len(self.places), *shape)
        has_begun = (self.positions[:, 0] > 0).reshape(-1, *[1] * len(shape))
        return torch.where(has_begun, self.caches.arrays[cache][0][self.sequences], 0)

    def keep(self, cache: History | Memory, state: torch.Tensor) -> None:
        if not self.is_whole:
            self.caches.arrays[cache][0][self.sequences] = state
