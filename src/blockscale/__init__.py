"""Block-scaled low-precision numbers: GGUF quantization and the kernels under it."""

from lazy_loader import attach_stub as _attach_stub

from blockscale import errors as errors

# The stub's names are imported on first use, so that `blockscale --help` loads neither NumPy nor LLVM.
__getattr__, _, _names = _attach_stub(__name__, __file__)
__all__ = [name for name in _names if name not in ("__version__", "mx", "tiling", "torch")]
__dir__ = __all__.copy  # or help() would import torch
