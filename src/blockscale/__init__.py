"""Block-scaled low-precision numbers: GGUF quantization and the kernels under it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from blockscale.errors import BlockscaleError

if TYPE_CHECKING:
    from blockscale.ops.codec import decode, encode
    from blockscale.pipeline.quantize import quantize_model

__version__ = "0.1.0"
__all__ = ["BlockscaleError", "decode", "encode", "quantize_model"]

# Imported on first use, so that `blockscale --help` loads neither NumPy nor LLVM.
_HOMES = {
    "ops.codec": ("decode", "encode"),
    "pipeline.quantize": ("quantize_model",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            globals()[name] = value = getattr(import_module(f"blockscale.{module}"), name)
            return value
    raise AttributeError(f"module 'blockscale' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
