"""Which devices torch has."""

import torch

from blockscale.errors import BlockscaleError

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
            else f"torch {torch.__version__} is not built for {_MAKERS[kind]}; "
            "install the build for your GPU from https://pytorch.org/get-started/locally/"
        )
        raise BlockscaleError(f"--device {name}: {cause}, or leave out --device")
    if int(number or 0) >= count:
        known = ", ".join(f"{kind}:{index}" for index in range(count))
        raise BlockscaleError(f"--device {name}: there is no such GPU; choose from {known}")
    return torch.device(kind, int(number or 0))


def _count(kind: str) -> int:
    module = torch.get_device_module(kind)
    return module.device_count() if module.is_available() else 0
