"""The activation functions."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from blockscale.kernels.layers import LEAST_UNDER_ROOT
from blockscale.models.ops import Activation

FUNCTIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "gelu": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "softplus": F.softplus,
    "signed_root": lambda x: x.abs().clamp(min=LEAST_UNDER_ROOT).sqrt() * x.sign(),
}
