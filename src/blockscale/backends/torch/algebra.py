"""The Algebra in torch. Products are in full float32: see `exact_products`."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch
from torch import Tensor

from blockscale.array_api import beside, on_host
from blockscale.backends.device import PanelRounder
from blockscale.backends.torch.kernels import Kernels
from blockscale.errors import BlockscaleError
from blockscale.formats import BlockFormat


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
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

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
            raise BlockscaleError(f"{matrix.device} failed to factorize a sound matrix; try another --device")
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
        return self._kernels.panel_rounder(fmt)
