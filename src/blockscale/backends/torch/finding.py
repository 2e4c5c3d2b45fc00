"""Which devices torch has, and whether they work."""

import torch
import torch.nn.functional as F

from blockscale.backends.device import INSTALL_TORCH
from blockscale.backends.torch.algebra import exact_products
from blockscale.backends.torch.faults import is_out_of_memory
from blockscale.errors import BlockscaleError, first_line

_MAKERS = {"cuda": "an NVIDIA or AMD GPU", "xpu": "an Intel GPU", "mps": "Apple silicon"}


def first_gpu() -> str | None:
    return next(filter(_count, _MAKERS), None)


def found_device(name: str) -> torch.device:
    if name == "torch":
        return torch.device("cpu")
    kind, _, number = name.partition(":")
    if not (count := _count(kind)):
        is_built = torch.xpu._is_compiled() if kind == "xpu" else getattr(torch.backends, kind).is_built()
        cause = (
            f"torch {torch.__version__} does not see {_MAKERS[kind]}; check its driver"
            if is_built
            else f"torch {torch.__version__} is not built for {_MAKERS[kind]}; {INSTALL_TORCH}"
        )
        raise BlockscaleError(f"--device {name}: {cause}, or leave out --device")
    if int(number or 0) >= count:
        known = ", ".join(f"{kind}:{index}" for index in range(count))
        raise BlockscaleError(f"--device {name}: there is no such GPU; choose from {known}")
    return torch.device(kind, int(number or 0))


def check_working(name: str, device: torch.device) -> None:
    """torch also lists a GPU that its build has no kernels for."""
    remedy = INSTALL_TORCH
    try:
        with exact_products():
            if torch.allclose(_trial(device), _trial(torch.device("cpu")), rtol=0, atol=1e-3):
                return
        cause = "it gives wrong results"
    except RuntimeError as error:
        cause = first_line(error)
        if is_out_of_memory(error):
            remedy = "close the programs that use it"
    raise BlockscaleError(
        f"--device {name} does not work with torch {torch.__version__} ({cause}); "
        f"{remedy}, or leave out --device"
    )


def _trial(device: torch.device) -> torch.Tensor:
    """An operation from each of the device's libraries that a run needs."""
    with torch.autocast(device.type, enabled=False):
        counts = torch.arange(4096, dtype=torch.float32, device=device).reshape(64, 64)
        x = counts.square().remainder(7) / 64
        lower = torch.linalg.cholesky_ex(x.T @ x + torch.eye(64, dtype=x.dtype, device=device))[0]
        y = torch.linalg.solve_triangular(lower, x, upper=False)[None, None]
        return (y + F.scaled_dot_product_attention(y, y, y, y < 1)).cpu()


def _count(kind: str) -> int:
    module = torch.get_device_module(kind)
    return module.device_count() if module.is_available() else 0
