"""Block-scaled low-precision numbers: GGUF quantization and the kernels under it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from blockscale.errors import BlockscaleError

if TYPE_CHECKING:
    from blockscale.jobs.quantize import quantize_model
    from blockscale.ops.codec import decode, encode
    from blockscale.ops.linear import linear
    from blockscale.ops.matmul import matmul
    from blockscale.ops.quantized import QuantizedTensor, pack
    from blockscale.ops.reductions import (
        cumsum,
        layer_norm,
        log_softmax,
        logsumexp,
        mean,
        rms_norm,
        row_kernel,
        softmax,
        sum,
        var,
    )
    from blockscale.runtime.language_model import LanguageModel, load

__version__ = "0.1.0"
__all__ = [
    "BlockscaleError",
    "LanguageModel",
    "QuantizedTensor",
    "cumsum",
    "decode",
    "encode",
    "layer_norm",
    "linear",
    "load",
    "log_softmax",
    "logsumexp",
    "matmul",
    "mean",
    "pack",
    "quantize_model",
    "rms_norm",
    "row_kernel",
    "softmax",
    "sum",
    "var",
]

# Imported on first use, so that `blockscale --help` loads neither NumPy nor LLVM.
_HOMES = {
    "ops.codec": "decode encode",
    "ops.linear": "linear",
    "ops.matmul": "matmul",
    "ops.quantized": "QuantizedTensor pack",
    "ops.reductions": "cumsum layer_norm log_softmax logsumexp mean rms_norm row_kernel softmax sum var",
    "jobs.quantize": "quantize_model",
    "runtime.language_model": "LanguageModel load",
}
_SUBMODULES = ("mx", "tiling", "torch")


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"blockscale.{name}")
    for module, names in _HOMES.items():
        if name in names.split():
            globals()[name] = value = getattr(import_module(f"blockscale.{module}"), name)
            return value
    raise AttributeError(f"module 'blockscale' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
