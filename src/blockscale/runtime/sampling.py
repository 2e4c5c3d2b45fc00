"""The next token from logits, in llama.cpp's order: the repeat penalty, top-k, top-p, min-p, temperature.

Nothing here sorts, or sums cumulatively, over the whole vocabulary unless the filters keep most of it.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from blockscale.array_api import Array, namespace, on_host
from blockscale.errors import BlockscaleError

_GROUPS = 1024
_FIRST_NUCLEUS = 256


class _UnknownKeywordError(BlockscaleError, TypeError):
    pass


@dataclass(frozen=True, kw_only=True)
class Sampling:
    temperature: float = 0.8  # 0 takes the likeliest token
    top_k: int = 40  # 0 keeps all
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0  # 1 changes nothing
    repeat_last_n: int = 64  # tokens that it looks back on; -1 is all
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, limit in ("temperature", math.inf), ("top_p", 1), ("min_p", 1):
            value = getattr(self, name)
            if not isinstance(value, Real) or not 0 <= float(value) <= limit or math.isinf(value):
                wanted = "from 0 to 1" if limit == 1 else "of 0 or more"
                raise BlockscaleError(f"{name.replace('_', '-')} must be a number {wanted}, not {value!r}")
        if not isinstance(self.repeat_penalty, Real) or not 1e-3 <= float(self.repeat_penalty) <= 1e3:
            raise BlockscaleError(
                f"repeat-penalty must be a number from 0.001 to 1000, not {self.repeat_penalty!r}"
            )
        check_count("top-k", self.top_k)
        check_count("repeat-last-n", self.repeat_last_n, -1)
        if self.seed is not None:
            check_count("the seed", self.seed)

    def changed(self, keywords: Mapping[str, Any], others: Sequence[str] = ()) -> "Sampling":
        """`others` are the keywords that the caller takes besides."""
        known = [*others, *(field.name for field in fields(self))]
        for name in keywords:
            if name not in known:
                raise _UnknownKeywordError(f"there is no keyword {name!r}; choose from {', '.join(known)}")
        return replace(self, **keywords)

    def chooser(
        self, prompt: Sequence[int], random: np.random.Generator, suppressed: Sequence[int] = ()
    ) -> Callable[[np.ndarray], int]:
        """For the tokens of one sequence, in turn. It changes the logits that it is given."""
        recent = deque(prompt, None if self.repeat_last_n < 0 else min(int(self.repeat_last_n), 2**31))

        def choose(logits: np.ndarray) -> int:
            if suppressed:
                logits[list(suppressed)] = -np.inf
            if self.repeat_penalty != 1:
                own, penalty = logits[tokens := list(set(recent))], float(self.repeat_penalty)
                logits[tokens] = np.where(own > 0, own / penalty, own * penalty)
            recent.append(token := self.choose(logits, random))
            return token

        return choose

    def choose(self, logits: np.ndarray, random: np.random.Generator) -> int:
        best = int(logits.argmax())  # a NaN wins
        if not math.isfinite(peak := logits[best]):
            raise BlockscaleError("the model's logits hold a NaN or Inf; try `blockscale inspect --check`")
        if self.temperature == 0:
            return best
        tokens = self._candidates(logits, peak)
        gaps = (logits if tokens is None else logits[tokens]) - peak
        with np.errstate(over="ignore", under="ignore"):
            gaps *= np.float32(min(1 / self.temperature, 1e30))
            index = _draw(np.exp(gaps, out=gaps), random)
        return index if tokens is None else int(tokens[index])

    def _candidates(self, logits: np.ndarray, peak: float) -> np.ndarray | None:
        """None stands for all tokens."""
        floor = peak + math.log(self.min_p) if self.min_p else -math.inf
        if 0 < self.top_k < len(logits):
            tokens = _largest(logits, self.top_k)
            mass = np.exp(logits[tokens] - peak, dtype=np.float64).cumsum()
            needed = self.top_p * mass[-1]
        elif self.top_p < 1:
            needed, count = self.top_p * float(np.exp(logits - peak).sum()), _FIRST_NUCLEUS
            while True:
                tokens = _largest(logits, count)
                mass = np.exp(logits[tokens] - peak, dtype=np.float64).cumsum()
                if mass[-1] >= needed or logits[tokens[-1]] < floor or count >= len(logits):
                    break
                count *= 8
        else:
            return np.flatnonzero(logits >= floor) if self.min_p else None
        tokens = tokens[: mass.searchsorted(needed) + 1]
        return tokens[logits[tokens] >= floor]


def check_count(name: str, value: object, least: int = 0) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise BlockscaleError(f"{name} must be a whole number of {least} or more, not {value!r}")


def _largest(logits: np.ndarray, count: int) -> np.ndarray:
    """Their indices, the largest first."""
    groups = max(_GROUPS, 4 * count)
    # At least `count` logits reach the count-th largest of the groups' maxima, and few others do.
    rows = len(logits) // groups
    peaks = logits[: rows * groups].reshape(rows, groups).max(axis=0) if rows else logits
    rank = max(0, len(peaks) - count)
    tokens = np.flatnonzero(logits >= np.partition(peaks, rank)[rank])
    return tokens[np.argsort(-logits[tokens], kind="stable")[:count]]


def _draw(weights: np.ndarray, random: np.random.Generator) -> int:
    """An index in proportion to its weight: first a run of them, then one within it."""
    if len(weights) <= _GROUPS:
        mass = weights.cumsum(dtype=np.float64)
        return int(mass.searchsorted((1 - random.random()) * mass[-1]))
    start = _GROUPS * _draw(np.add.reduceat(weights, range(0, len(weights), _GROUPS)), random)
    return start + _draw(weights[start : start + _GROUPS], random)


def draw_unfiltered(logits: Array, random: np.random.Generator) -> int:
    """From the model's own distribution, or from an even one if that has overflowed.

    The logits may be on a device, and stay there: only the runs' sums and one run come down.
    """
    xp, peak = namespace(logits), logits.max()
    weights = xp.exp(logits - peak) if xp.isfinite(peak) else xp.ones_like(logits)
    if xp is np or len(weights) <= _GROUPS:
        return _draw(on_host(weights), random)
    padding = xp.zeros_like(weights[: -len(weights) % _GROUPS])
    runs = xp.concat([weights, padding]).reshape(-1, _GROUPS)
    run = _draw(on_host(runs.sum(axis=1)), random)
    return _GROUPS * run + _draw(on_host(runs[run]), random)
