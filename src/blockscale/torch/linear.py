"""A linear layer whose three products are all TN GEMMs on row-wise MXFP8 operands."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from blockscale.arrays import check_float
from blockscale.errors import BlockscaleError
from blockscale.formats.microscaling import MXFP8_E4M3
from blockscale.mx import DType
from blockscale.mx.dtypes import FP8_RULES, fp8_format
from blockscale.mx.operations import quantize_operands
from blockscale.torch.gemm import Operand, multiplies_decoded, tn_matmul

_BLOCK = 32


class MXLinear(nn.Linear):
    """`nn.Linear`, with its parameters and `state_dict`, that multiplies in MXFP8.

    Inputs and weights are E4M3, and gradients `grad_dtype`. Only quantized tensors are kept for the
    backward pass. Both feature counts must be multiples of 32; the number of tokens is free.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        grad_dtype: DType = DType.kFloat8E4M3,
    ) -> None:
        if not _fits_blocks(in_features, out_features):
            raise BlockscaleError(
                f"MXLinear needs feature counts that are multiples of {_BLOCK}, "
                f"not {in_features} and {out_features}; keep nn.Linear for this layer"
            )
        fp8_format(grad_dtype)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.grad_dtype = DType(grad_dtype)

    @torch.compiler.disable
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if input.shape[-1:] != (self.in_features,):
            raise RuntimeError(
                f"input has shape {tuple(input.shape)}; its last size must be {self.in_features}"
            )
        if input.device != self.weight.device:
            raise RuntimeError(f"input is on {input.device} and the weight on {self.weight.device}; move one")
        if torch.is_autocast_enabled(input.device.type):
            dtype = torch.get_autocast_dtype(input.device.type)
        elif (dtype := input.dtype) != self.weight.dtype:
            raise RuntimeError(
                f"input is {dtype} and the weight {self.weight.dtype}; cast one, or use autocast"
            )
        return _Linear.apply(input, self.weight, self.bias, dtype, self.grad_dtype, torch.is_grad_enabled())

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, grad_dtype={self.grad_dtype.name}"


def swap_linear_layers(
    model: nn.Module,
    *,
    grad_dtype: DType = DType.kFloat8E4M3,
    include: Callable[[str, nn.Linear], bool] | None = None,
) -> list[str]:
    """Turn the `nn.Linear` layers of `model` into MXLinear in place, and return their names.

    Parameters, ties and hooks stay, so an existing optimizer still works. Left alone are subclasses,
    layers whose feature counts are not multiples of 32, and those that `include(name, layer)` refuses.
    """
    fp8_format(grad_dtype)
    swapped = []
    for name, layer in model.named_modules():
        fits = type(layer) is nn.Linear and _fits_blocks(layer.in_features, layer.out_features)
        if fits and (include is None or include(name, layer)):
            layer.__class__, layer.grad_dtype = MXLinear, DType(grad_dtype)
            swapped.append(name)
    for module in model.modules():
        _avoid_fused_inference(module)
    return swapped


def _avoid_fused_inference(module: nn.Module) -> None:
    """Without gradients, torch's encoder layers read their children's weights and never call them."""
    is_encoder = isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer)
    if is_encoder and any(isinstance(child, MXLinear) for child in module.modules()):
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
        else:
            vars(module)["activation_relu_or_gelu"] = 0  # only the fused path reads this


class _Linear(torch.autograd.Function):
    """Y = X Wᵀ, dX = dY (Wᵀ)ᵀ and dW = dYᵀ (Xᵀ)ᵀ, so that every block lies along the summed axis."""

    @staticmethod
    def forward(
        ctx: Any,
        input: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        dtype: torch.dtype,
        grad_dtype: DType,
        is_recording: bool,
    ) -> torch.Tensor:
        wants_dx, wants_dw = (is_recording and needed for needed in ctx.needs_input_grad[:2])
        x, x_turned = _operands(_as_whole_blocks(input), DType.kFloat8E4M3, True, wants_dw, saved=True)
        w, w_turned = _operands(weight, DType.kFloat8E4M3, True, wants_dx, saved=True)
        ctx.save_for_backward(*w_turned[:2], *x_turned[:2])
        ctx.input_shape, ctx.grad_dtype = input.shape, grad_dtype
        ctx.dtypes = input.dtype, weight.dtype
        y = tn_matmul(x, w, dtype, bias)
        # Detached, the result is not a view, which autograd would refuse to let anyone change in place.
        return _without_padding(y, input.shape).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        w_codes, w_scales, x_codes, x_scales = ctx.saved_tensors
        wants_dx, wants_dw, wants_db = ctx.needs_input_grad[:3]
        tokens, dx, dw, db = _as_whole_blocks(grad), None, None, None
        dy, dy_turned = _operands(tokens, ctx.grad_dtype, wants_dx, wants_dw, saved=False)
        if wants_dx:
            dx = tn_matmul(dy, Operand(w_codes, w_scales, MXFP8_E4M3), ctx.dtypes[0])
            dx = _without_padding(dx, ctx.input_shape)
        if wants_dw:
            dw = tn_matmul(dy_turned, Operand(x_codes, x_scales, MXFP8_E4M3), ctx.dtypes[1])
        if wants_db:
            db = tokens.sum(0, dtype=torch.float32)
        return dx, dw, db, None, None, None


def _fits_blocks(*features: int) -> bool:
    return all(count > 0 and count % _BLOCK == 0 for count in features)


def _as_whole_blocks(x: torch.Tensor) -> torch.Tensor:
    """A matrix of tokens. The rows of zeros that fill the last block change no scale and no sum."""
    tokens = x.reshape(-1, x.shape[-1])
    missing = -len(tokens) % _BLOCK
    return nn.functional.pad(tokens, (0, 0, 0, missing)) if missing else tokens.contiguous()


def _without_padding(tokens: torch.Tensor, input_shape: torch.Size) -> torch.Tensor:
    return tokens[: input_shape[:-1].numel()].reshape(*input_shape[:-1], tokens.shape[1])


def _operands(
    x: torch.Tensor, fp8_dtype: DType, plain: bool, transposed: bool, saved: bool
) -> tuple[Operand, Operand]:
    """The row-wise forms of `x` and of its transpose. One that is not asked for holds Nones.

    Where products take bf16, the cast decodes them at once, except for a transpose that will be `saved`.
    """
    check_float(x.dtype, "tensor")
    fmt, rule = fp8_format(fp8_dtype), FP8_RULES[fp8_dtype]
    decoded = multiplies_decoded(x, fmt)
    outputs = quantize_operands(x, fmt, rule, plain, transposed, (decoded, decoded and not saved))
    return Operand(*outputs[0], fmt), Operand(*outputs[1], fmt)
