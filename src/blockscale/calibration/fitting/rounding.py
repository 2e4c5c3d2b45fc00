"""Round a matrix so that its outputs change least, given the second moments of its inputs."""

import itertools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from blockscale.calibration.fitting.cholesky import cholesky, solve
from blockscale.formats import BlockFormat
from blockscale.ops.matmul import product
from blockscale.simd.buffers import address_of
from blockscale.simd.cache import load_kernel

_DEAD = 1e-4  # of the median: the least energy that a column is taken to have
# Each diagonal entry of H grows by a share of itself, which rises with the columns per token.
_DAMPING, _DAMPING_PER_COLUMN = 0.1, 0.3
# It also grows by a share of the median entry. Otherwise a column with tiny inputs would be handed huge
# weights, which spoil its block's scale, and any other kind of text in which that column is active.
_EVEN_DAMPING, _EVEN_RIDGE = 0.2, 0.3
_CORRECTION = 0.6  # the share of a fitted correction that is applied: part of it is noise


@dataclass(frozen=True)
class Factor:
    """A damped H as M D Mᵀ, with the columns in the order in which they are rounded."""

    order: np.ndarray
    feedback: np.ndarray | None  # M; None for the identity
    costs: np.ndarray  # D, per token

    def rescaled(self, gains: np.ndarray) -> "Factor":
        """For inputs with the same correlations, whose columns are `gains` times as large."""
        gains = gains[self.order].astype(np.float32)
        feedback = None if self.feedback is None else self.feedback * gains[:, None] / gains
        return replace(self, feedback=feedback, costs=self.costs * gains**2)


def plain_factor(columns: int) -> Factor:
    return Factor(np.arange(columns), None, np.ones(columns, np.float32))


def floored(energies: np.ndarray) -> np.ndarray:
    alive = energies[energies > 0]
    return np.maximum(energies, _DEAD * np.median(alive)) if len(alive) else np.ones_like(energies)


class Hessian:
    """Kept as correlations and column sizes, which float32 can factorise whatever the range of the sizes."""

    def __init__(self, moments: np.ndarray, tokens: int, overflowed: int = 0, threads: int = 1) -> None:
        """Takes over the array. The fewer tokens for each column, the less its correlations are trusted."""
        self.columns, self.tokens = len(moments), max(int(tokens), 1)
        self.overflowed = overflowed  # tokens that were left out
        self._threads = threads
        self.sizes = np.sqrt(floored(moments.diagonal()))
        self._correlations = moments
        moments /= self.sizes
        moments /= self.sizes[:, None]
        self._damping = _DAMPING + _DAMPING_PER_COLUMN * self.columns / self.tokens
        self._factors: dict[tuple[int, ...], Factor] = {}

    def _damped(self, order: np.ndarray, even: float) -> np.ndarray:
        matrix = self._correlations.take(order, axis=0).take(order, axis=1)
        np.fill_diagonal(
            matrix, 1 + self._damping + even * np.median(self.sizes) ** 2 / self.sizes[order] ** 2
        )
        return matrix

    def solve(self, right: np.ndarray) -> np.ndarray:
        """H⁻¹ right, shrunk towards 0."""
        upper = cholesky(self._damped(np.arange(self.columns), _EVEN_RIDGE), self._threads)
        solution = solve(upper, right / self.sizes[:, None], self._threads)
        return np.multiply(solution, _CORRECTION / self.sizes[:, None], order="F")  # its transpose is used

    def factor(self, fmt: BlockFormat) -> Factor:
        return self._factor((fmt.group_size, fmt.block_size) if fmt.scale_bits else (fmt.group_size,))

    def common_factor(self) -> Factor:
        """One that serves every type, if not quite as well as its own."""
        return self._factor((16, 32, 256) if self.columns % 256 == 0 else (16, 32))

    def _factor(self, key: tuple[int, ...]) -> Factor:
        if key not in self._factors:
            order = self._order(key)
            lower = cholesky(self._damped(order[::-1], _EVEN_DAMPING), self._threads).T
            upper = lower[::-1, ::-1] * self.sizes[order, None]
            self._factors[key] = Factor(
                order, np.ascontiguousarray(upper / upper.diagonal()), upper.diagonal() ** 2 / self.tokens
            )
        return self._factors[key]

    def _order(self, nested_runs: tuple[int, ...]) -> np.ndarray:
        """Large columns first, while others can make up for them. Those that share a scale stay together."""
        order = np.arange(self.columns)
        for inner, outer in itertools.pairwise((1, *nested_runs, self.columns)):
            runs = order.reshape(-1, outer // inner, inner)
            ranks = np.argsort(-(self.sizes[runs] ** 2).sum(axis=2), axis=1, kind="stable")
            order = np.take_along_axis(runs, ranks[..., None], axis=1).ravel()
        return order


class Rounded(NamedTuple):
    data: np.ndarray  # [rows, row bytes]
    loss: float  # the squared change of the outputs, per token


def round_rows(weights: np.ndarray, fmt: BlockFormat, factor: Factor) -> Rounded:
    """On one thread. Each row's result depends on that row alone."""
    count, columns = weights.shape
    kernel, order = load_kernel("kernels.feedback.kernel:panel_rounder", fmt), factor.order
    rows, panel = -(-count // 16) * 16, max(128, fmt.block_size)
    w, errors = np.zeros((2, columns, rows), np.float32)
    w[:, :count] = weights.T[order]
    levels, losses = np.empty((columns, rows), np.int8), np.zeros(rows, np.float32)
    parameters = np.empty((columns // fmt.group_size, 4, rows), np.float32)
    unit = float(factor.costs.max())
    costs = (factor.costs / unit).astype(np.float32)
    for first in range(0, columns, panel):
        part = slice(first, first + panel)
        width = len(w[part])
        square, carried = np.zeros((width, width), np.float32), np.zeros((width, rows), np.float32)
        if factor.feedback is not None:
            square[...] = factor.feedback[part, part]
            if first:
                carried = product(np.ascontiguousarray(factor.feedback[:first, part].T), errors[:first], 1)
        results = errors[part], levels[part], parameters[first // fmt.group_size :], losses
        kernel(rows, width, *map(address_of, (w[part], carried, square, costs[part], *results)))

    levels = np.ascontiguousarray(levels[np.argsort(order), :count].T).reshape(-1, fmt.block_size)
    by_group = (
        parameters[np.argsort(order[:: fmt.group_size]), :, :count]
        .transpose(1, 2, 0)
        .reshape(4, -1, fmt.groups)
    )
    blocks = fmt.assemble(levels, by_group[0], by_group[1], by_group[2:, :, 0].T)
    return Rounded(
        blocks.view(np.uint8).reshape(count, -1), float(losses[:count].sum(dtype=np.float64)) * unit
    )
