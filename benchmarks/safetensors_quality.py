"""Mean KL divergence of FP4 safetensors folders from the 16-bit model, beside torchao's plain rounding.

    python benchmarks/safetensors_quality.py MODEL eval.txt --calibration-text other.txt

transformers loads and runs every model, in float32. Only weights are quantized, the same ones in each.
The target is at most half of torchao's KLD, with calibration.
"""

import argparse
import copy
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from judging import CONTEXT, Divergences, judged_chunks
from measuring import TARGET_HEADER, at_most, print_table
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

import blockscale

TARGET = 0.5


def load(model: str | Path, **options: object) -> torch.nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, **options).eval()


def rounded_by_torchao(base: torch.nn.Module, kind: str, names: list[str]) -> torch.nn.Module:
    """With its default scale rule for MXFP4, and a global scale for each matrix in NVFP4."""
    model = copy.deepcopy(base)
    for weight in map(model.get_parameter, names):
        if kind == "NVFP4":
            scale = per_tensor_amax_to_scale(weight.abs().max())
            rounded = NVFP4Tensor.to_nvfp4(weight.data, per_tensor_scale=scale)
        else:
            rounded = MXTensor.to_mx(weight.data, torch.float4_e2m1fn_x2)
        weight.copy_(rounded.dequantize(torch.float32))
    return model


def log_probabilities(model: torch.nn.Module, chunk: torch.Tensor) -> torch.Tensor:
    """For the second half of the chunk."""
    logits = model(input_ids=chunk[None], use_cache=False, logits_to_keep=CONTEXT // 2).logits
    return logits[0].log_softmax(-1)


def divergences(
    base: torch.nn.Module, models: list[torch.nn.Module], chunks: torch.Tensor
) -> list[Divergences]:
    means = []
    for chunk in chunks:
        p = log_probabilities(base, chunk)
        means.append([(p.exp() * (p - log_probabilities(model, chunk))).sum(-1).mean() for model in models])
    return [Divergences(column) for column in torch.tensor(means).numpy().T]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a hub id or a checkpoint folder")
    parser.add_argument("text", type=Path, help="the prose to evaluate on")
    parser.add_argument("--calibration-text", type=Path, help="default: the model writes its own")
    parser.add_argument("--calibration-tokens", type=int)
    parser.add_argument("-t", "--type", dest="kinds", choices=["NVFP4", "MXFP4"], action="append")
    return parser.parse_args()


@torch.no_grad()
def measure(arguments: argparse.Namespace, scratch: Path) -> Iterator[tuple]:
    chunks, base = torch.tensor(judged_chunks(arguments.model, arguments.text)).long(), load(arguments.model)
    calibration = {
        "calibrate": True,
        "calibration_text": arguments.calibration_text,
        "calibration_tokens": arguments.calibration_tokens,
    }

    for kind in arguments.kinds or ["NVFP4", "MXFP4"]:
        models = []
        for options in ({}, calibration):
            folder = scratch / f"{kind}-{len(models)}"
            result = blockscale.quantize_model(
                arguments.model, folder, kind, container="safetensors", **options
            )
            dense = transformers.CompressedTensorsConfig(dequantize=True)
            models.append(load(folder, quantization_config=dense))
        names = [tensor.name for tensor in result.tensors if tensor.type == kind]
        plain, own, theirs = divergences(base, [*models, rounded_by_torchao(base, kind, names)], chunks)
        ratio = own.mean / theirs.mean
        yield at_most(
            f"{kind}, calibrated / torchao", f"{own} (uncalibrated {plain})", str(theirs), ratio, TARGET
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print_table(TARGET_HEADER, measure(parse_arguments(), Path(folder)))
