"""The Algebra in torch. Products are in full float32: see `exact_products`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch
from torch import Tensor

from blockscale.array_api import beside, on_host
from blockscale.backends.device import PanelRounder
from blockscale.backends.torch.memory import is_out_of_memory
from blockscale.backends.torch.rounding import TorchRounder
from blockscale.errors import BlockscaleError
from blockscale.formats import BlockFormat
from blockscale.progress import Observer


@contextmanager
def exact_products() -> Iterator[None]:
    """Whatever the caller has set. TF32 keeps 10 bits, too few to factorize or to judge a fine type."""
    backends = [getattr(own, "matmul", None) for own in (torch.backends.cuda, torch.backends.mkldnn)]
    by_backend = {own: own.fp32_precision for own in backends if own and hasattr(own, "fp32_precision")}
    overall = "highest"
    with suppress(RuntimeError):  # it has no answer once a backend's own setting has been used
        overall = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for backend, precision in by_backend.items():
            backend.fp32_precision = precision


class TorchAlgebra:
    def __init__(self, device: torch.device, observer: Observer) -> None:
        self._device, self._observer = device, observer
        self._rounders: dict[BlockFormat, PanelRounder] = {}
        self._tries_triton = device.type not in ("cpu", "mps") or os.environ.get("TRITON_INTERPRET") == "1"

    def alone(self) -> "TorchAlgebra":
        return self

    def narrowed(self, x: Tensor) -> Tensor:
        return x

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b

    def transposed_product(self, a: Tensor, b: Tensor) -> Tensor:
        return a.T @ b

    def cholesky(self, matrix: Tensor) -> Tensor:
        lower, flaw = torch.linalg.cholesky_ex(matrix)
        if flaw:  # damping has made the matrix positive definite by a wide margin
            raise BlockscaleError(f"{self._device} failed to factorize a sound matrix; try another --device")
        return lower.T

    def solve(self, upper: Tensor, right: Tensor) -> Tensor:
        halfway = torch.linalg.solve_triangular(upper.T, right, upper=False)
        return torch.linalg.solve_triangular(upper, halfway, upper=True)

    def row_squares(self, x: Tensor) -> np.ndarray:
        return self.row_sums(x.square())

    def column_squares(self, x: Tensor, weights: np.ndarray | None = None) -> np.ndarray:
        return on_host(x.square().sum(0) if weights is None else beside(x, weights) @ x.square())

    def row_sums(self, x: Tensor) -> np.ndarray:
        return on_host(x.sum(-1))

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1)

    def decode(self, data: Tensor, fmt: BlockFormat) -> Tensor:
        return fmt.decode(data)

    def panel_rounder(self, fmt: BlockFormat) -> PanelRounder:
        if fmt not in self._rounders:
            reference = TorchRounder(fmt, self._device)
            self._rounders[fmt] = (self._tries_triton and self._proven_kernel(fmt, reference)) or reference
        return self._rounders[fmt]

    def _proven_kernel(self, fmt: BlockFormat, reference: PanelRounder) -> PanelRounder | None:
        """Triton compiles for hardware that no test has seen, so each kernel has to pass a trial."""
        try:
            from blockscale.gpu.rounding import panel_rounder

            kernel = panel_rounder(fmt)
            if _agree(kernel, reference, fmt, self._device):
                return kernel
            cause = f"its {fmt.label} kernel gives wrong codes here"
        except Exception as error:  # no Triton, no C compiler for its launcher, or a GPU that it lacks
            if isinstance(error, RuntimeError) and is_out_of_memory(error):
                raise
            cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        self._tries_triton = False
        self._observer.noted(f"rounding is slower without Triton, which cannot be used: {cause}")
        return None


def _agree(kernel: PanelRounder, reference: PanelRounder, fmt: BlockFormat, device: torch.device) -> bool:
    """In most rows: fused arithmetic may settle a near tie the other way, which changes the rest of a row."""
    random, width, rows = np.random.default_rng(0), max(2 * fmt.group_size, fmt.block_size), 32
    weights, carried = random.normal(0, [[[0.1]], [[0.01]]], (2, width, rows))
    feedback, costs = np.triu(random.normal(0, 0.05, (width, width)), 1), random.uniform(0.5, 1, width)
    inputs = [
        torch.from_numpy(own.astype(np.float32)).to(device) for own in (weights, carried, feedback, costs)
    ]

    def results(rounder: PanelRounder) -> Tensor:
        errors, levels = torch.zeros_like(inputs[0]), torch.zeros_like(inputs[0], dtype=torch.int8)
        parameters, losses = errors.new_zeros(width // fmt.group_size, 4, rows), errors.new_zeros(rows)
        rounder(*inputs, errors, levels, parameters, losses)
        return torch.cat([errors, levels.float(), parameters.flatten(end_dim=1), losses[None]])

    return int(results(kernel).isclose(results(reference), 1e-4, 1e-6).all(0).sum()) >= rows - 4
