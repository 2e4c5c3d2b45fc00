"""Rounds one panel of columns in plain torch: the Triton kernel's reference, and the way without Triton.

A column at a time, for all rows and all candidate scales at once.
"""

import numpy as np
import torch
from torch import Tensor

from blockscale.formats import BlockFormat
from blockscale.formats.iq3 import Iq3Format
from blockscale.formats.quads import SHORTLIST_MESH
from blockscale.formats.rocm import LAST_SCALE, SCALES
from blockscale.formats.search import search_for

Pair = tuple[Tensor, Tensor]


class RunRounder:
    """As kernels/feedback/runs.py. Aims and levels are [8, candidate, row]."""

    def __init__(self, fmt: Iq3Format, device: torch.device) -> None:
        self._fmt, self._shortlists = fmt, torch.from_numpy(fmt.shortlists).to(device)
        self._places = torch.arange(8, device=device)[:, None, None]

    def __call__(
        self, aims: Tensor, weights: Tensor, feedback: Tensor, costs: Tensor, inverse: Tensor
    ) -> Tensor:
        targets = aims.clone()
        for i in range(7):
            targets[i + 1 :] += (weights[i] - targets[i]) * feedback[i, i + 1 :, None, None]
        targets *= inverse
        negative = targets < 0
        if self._fmt.has_parity:
            cheapest = (targets.abs() * costs[:, None, None]).min(0).indices
            negative ^= (self._places == cheapest) & (negative.sum(0) % 2 == 1)
        quads = torch.where(negative, -targets, targets).unflatten(0, (2, 4))
        cells = (quads / self._fmt.magnitudes[0]).nan_to_num().clamp(0, SHORTLIST_MESH - 1).int()
        entries = self._shortlists[sum(cells[:, i] * SHORTLIST_MESH**i for i in range(4))]
        errors: Tensor | int = 0
        for i in range(4):
            misses = entries[..., i] - quads[:, i, ..., None]
            errors = errors + misses * costs[i::4, None, None, None] * misses
        assert isinstance(errors, Tensor)
        best = entries.take_along_dim(errors.min(-1).indices[..., None, None], -2)[..., 0, :]
        magnitudes = best.permute(0, 3, 1, 2).flatten(end_dim=1).float()
        return torch.where(negative, -magnitudes, magnitudes)


class TorchRounder:
    def __init__(self, fmt: BlockFormat, device: torch.device) -> None:
        self._size, self._search = fmt.group_size, search_for(fmt)
        self._numbers = torch.arange(self._search.candidates, device=device)[:, None]
        self._runs = RunRounder(fmt, device) if isinstance(fmt, Iq3Format) else None
        self._table = torch.from_numpy(self._search.table[..., None]).to(device)
        self._scales = torch.from_numpy(SCALES[: LAST_SCALE + 1]).to(device)
        # Levels are whole numbers, so the nearest changes only at multiples of a half.
        levels = np.array(self._search.levels or [0], np.float32)
        halves = np.arange(2 * levels[0], 2 * levels[-1] + 1)
        self._nearest = torch.from_numpy(levels[np.searchsorted(levels[:-1] + levels[1:], halves)]).to(device)

    def __call__(
        self, weights: Tensor, carried: Tensor, feedback: Tensor, costs: Tensor, units: Tensor,
        errors: Tensor, levels: Tensor, parameters: Tensor, losses: Tensor,
    ) -> None:  # fmt: skip
        aims = weights + carried
        for group, first in enumerate(range(0, len(weights), self._size)):
            own, later = slice(first, first + self._size), slice(first + self._size, None)
            scales, offsets = self._candidates(aims[own].amin(0), aims[own].amax(0), units)
            tried, loss = self._try(aims[own], weights[own], feedback[own, own], costs[own], scales, offsets)
            least, best = loss.nan_to_num(torch.inf, torch.inf).min(0, keepdim=True)
            scale, offset = (x.gather(0, best)[0] for x in (scales, offsets))
            chosen = tried.gather(1, best.expand(self._size, 1, -1))[:, 0]
            levels[own], errors[own] = chosen, weights[own] - (chosen * scale + offset)
            parameters[group] = torch.stack([scale, offset])
            losses += least[0]
            aims[later] += feedback[own, later].T @ errors[own]

    def _try(
        self, aims: Tensor, weights: Tensor, feedback: Tensor, costs: Tensor, scales: Tensor, offsets: Tensor
    ) -> Pair:
        """A group's levels [column, candidate, row], and its loss [candidate, row]."""
        x, loss = aims[:, None].repeat(1, len(scales), 1), torch.zeros_like(scales)
        inverse = torch.where(scales == 0, 0, 1 / scales)
        for i, aim in enumerate(x):
            if self._runs and i % 8 == 0:
                run = slice(i, i + 8)
                chosen = self._runs(x[run], weights[run], feedback[run, run], costs[run], inverse)
            level = chosen[i % 8] if self._runs else self._level((aim - offsets) * inverse)
            value = level * scales + offsets
            miss = aim - value
            loss += miss * costs[i] * miss
            x[i + 1 :] += (weights[i] - value) * feedback[i, i + 1 :, None, None]
            x[i] = level
        return x, loss

    def _level(self, t: Tensor) -> Tensor:
        search = self._search
        if not search.levels:
            return t.clamp(search.low, search.top).round()
        first, last = search.levels[0], search.levels[-1]
        halves = (2 * (t.abs() if search.is_mirrored else t).nan_to_num().clamp(first, last)).ceil()
        level = self._nearest[halves.int() - 2 * first]
        return level.copysign(t) if search.is_mirrored else level

    def _candidates(self, low: Tensor, high: Tensor, units: Tensor) -> Pair:
        """Scales and offsets that the format can store: [candidate, row]."""
        search, number, peak = self._search, self._numbers, torch.maximum(-low, high)
        places, shifts, scale_moves, offset_moves = self._table
        if search.kind == "affine":
            low = low.clamp(max=0) if search.most else low
            scales = self._storable((high - low) / places, units[0], 0, scale_moves)
            offsets = (high + low) * 0.5 + scales * (shifts - search.top / 2)
            return scales, -self._storable(-offsets, units[1], 0, offset_moves)
        if search.kind == "symmetric":
            scales = self._storable(torch.where(high > -low, high, low) / places, units[0], -search.most, 0)
        elif search.kind == "odd":
            halves = (peak / places / units[0] * 0.5 - 0.5).round() + scale_moves
            scales = units[0] * (halves.clamp(0, search.most // 2) * 2 + 1)
        elif search.kind == "e8m0":
            exponents = (peak.view(torch.int32) >> 23) - 3 - search.below + number.int()
            scales = (exponents.clamp(1, 250) << 23).view(torch.float32)
        else:
            nearest = 1 + torch.searchsorted((self._scales[1:-1] + self._scales[2:]) / 2, peak / search.top)
            scales = self._scales[(nearest - search.below + number).clamp(1, LAST_SCALE)]
        return scales, torch.zeros_like(scales)

    def _storable(self, x: Tensor, unit: Tensor, least: int, moves: Tensor | int) -> Tensor:
        most = self._search.most
        return unit * ((x / unit).round() + moves).clamp(least, most) if most else x.half().float()
