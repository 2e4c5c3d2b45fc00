"""The Triton kernels that a device can use. Triton compiles for hardware that no test has seen, so each
kernel has to agree with plain torch in a trial first."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from blockscale.backends.device import PanelRounder
from blockscale.backends.torch.faults import is_out_of_memory
from blockscale.backends.torch.rounding import TorchRounder
from blockscale.errors import first_line
from blockscale.formats import Q4_0, Q8_0, BlockFormat, Format
from blockscale.formats.search import search_for
from blockscale.progress import Observer

RoughProduct = Callable[..., Tensor]  # as in gpu/rough.py


class Kernels:
    def __init__(self, device: torch.device, observer: Observer) -> None:
        self._device, self._observer = device, observer
        self._has_triton = device.type not in ("cpu", "mps") or os.environ.get("TRITON_INTERPRET") == "1"
        self._proven: dict[tuple[str, Format], Any] = {}
        self._failed: set[str] = set()

    def panel_rounder(self, fmt: BlockFormat) -> PanelRounder:
        return self._tried("rounding", fmt, _rounder) or TorchRounder(fmt, self._device)

    def rough_product(self, fmt: Format) -> RoughProduct | None:
        return self._tried("writing text", fmt, _product) if fmt in (Q4_0, Q8_0) else None

    def _tried(self, work: str, fmt: Format, trial: Callable[[Any, torch.device], Any]) -> Any:
        if not self._has_triton or work in self._failed:
            return None
        if (work, fmt) not in self._proven:
            try:
                kernel, cause = trial(fmt, self._device), f"its {fmt.label} kernel gives wrong results here"
            except Exception as error:  # no Triton, no C compiler for its launcher, or a GPU that it lacks
                if is_out_of_memory(error):
                    raise
                kernel, cause = None, first_line(error)
            if not kernel:
                self._failed.add(work)
                self._observer.noted(f"{work} is slower without Triton, which cannot be used: {cause}")
            self._proven[work, fmt] = kernel
        return self._proven[work, fmt]


def _rounder(fmt: BlockFormat, device: torch.device) -> PanelRounder | None:
    """Most rows must agree: fused arithmetic may settle a near tie the other way, which changes the rest."""
    from blockscale.gpu.rounding import panel_rounder

    random, width, rows = np.random.default_rng(0), max(2 * fmt.group_size, fmt.block_size), 32
    weights, carried = random.normal(0, [[[0.1]], [[0.01]]], (2, width, rows))
    feedback, costs = np.triu(random.normal(0, 0.05, (width, width)), 1), random.uniform(0.5, 1, width)
    units = np.full((2, rows), 0.5 / (search_for(fmt).most or 1)) / [[fmt.level_range[1]], [1]]
    inputs = [_put(own, device) for own in (weights, carried, feedback, costs, units.astype(np.float16))]

    def results(rounder: PanelRounder) -> Tensor:
        errors, levels = torch.zeros_like(inputs[0]), torch.zeros_like(inputs[0], dtype=torch.int8)
        parameters, losses = errors.new_zeros(width // fmt.group_size, 2, rows), errors.new_zeros(rows)
        rounder(*inputs, errors, levels, parameters, losses)
        return torch.cat([errors, levels.float(), parameters.flatten(end_dim=1), losses[None]])

    kernel = panel_rounder(fmt)
    agrees = results(kernel).isclose(results(TorchRounder(fmt, device)), 1e-4, 1e-6).all(0)
    return kernel if agrees.sum() >= rows - 4 else None


def _product(fmt: Any, device: torch.device) -> RoughProduct | None:
    from blockscale.gpu.rough import rough_product

    weights, x = np.random.default_rng(0).normal(0, 1, (2, 80, 96))
    data = torch.from_numpy(fmt.encode(weights.astype(np.float32))).to(device)
    found, expected = (
        rough_product(_put(x, device)[None], data[None], fmt, None),
        _put(x, device) @ fmt.decode(data).T,
    )
    return rough_product if (found[0] - expected).norm() < 2**-7 * expected.norm() else None


def _put(values: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(values.astype(np.float32)).to(device)
