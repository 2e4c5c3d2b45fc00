"""Training in MXFP8 with PyTorch. Importing this also registers the operators in `torch.ops.blockscale`."""

import blockscale.mx.torch_operator  # noqa: F401
from blockscale.torch.linear import MXLinear, swap_linear_layers

__all__ = ["MXLinear", "swap_linear_layers"]
