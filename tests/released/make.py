"""Wrote the files beside it, under the first release. See README.md."""

import pickle
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
from calibrating import prose
from quantizing import VOCABULARY, add_byte_tokenizer, digests, exit_code, gaussian, write_model
from tiny_models import save_tiny_model

import blockscale
import blockscale.torch
from blockscale import mx, tiling
from blockscale.errors import ResumableError
from blockscale.formats import FORMATS, format_with_id
from blockscale.formats.microscaling import MICRO_FORMATS
from blockscale.models.architecture import UnknownArchitectureError
from blockscale.pipeline.observer import Observer

WIDTH = 32


def dump(name, content):
    Path(f"{name}.pickle").write_bytes(pickle.dumps(content))


def model():
    keys = {"block_count": 1, "context_length": 128, "embedding_length": WIDTH, "feed_forward_length": 64}
    keys |= {"attention.head_count": 1, "attention.head_count_kv": 1}
    keys |= {"attention.layer_norm_rms_epsilon": 1e-6}
    shapes = dict.fromkeys(("token_embd", "output"), (VOCABULARY, WIDTH))
    shapes |= {f"blk.0.attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
    shapes |= {"blk.0.ffn_gate": (64, WIDTH), "blk.0.ffn_up": (64, WIDTH), "blk.0.ffn_down": (WIDTH, 64)}
    tensors = {
        f"{name}.weight": gaussian(*shape, seed=seed, sigma=0.2).astype(np.float16)
        for seed, (name, shape) in enumerate(shapes.items())
    }
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        tensors[f"{name}.weight"] = 1 + gaussian(WIDTH)
    write_model(Path("model.gguf"), tensors, "llama", keys, add_byte_tokenizer)
    Path("text.txt").write_text(prose(300), encoding="utf-8")


class Planned(Observer):
    def planned(self, plan):
        self.plan = plan


def jobs():
    def quantized(*arguments, **options):
        observer = Planned()
        result = blockscale.quantize_model("model.gguf", "out.gguf", *arguments, observer=observer, **options)
        found = {"result": result, "plan": observer.plan, "digests": digests(Path("out.gguf"))}
        Path("out.gguf").unlink()
        return found

    target = {"target_bpw": 6, "calibration_tokens": 512, "save_mix": "mix.txt"}
    runs = {
        "text": quantized(calibration_text="text.txt", statistics="statistics.json", **target),
        "mix": quantized(tensor_type_file="mix.txt"),
        "fallback": quantized("NVFP4"),
    }
    for kind in ("gguf", "dat"):
        flags = "--text", "text.txt", "-c", 64, "--chunks", 4, "--output-format", kind
        assert exit_code("imatrix", "model.gguf", "-o", f"imatrix.{kind}", *flags) == 0
        runs[kind] = quantized(imatrix=f"imatrix.{kind}")
    dump("runs", runs)


def folder_plan():
    save_tiny_model("llama", Path("checkpoint"))
    observer, options = Planned(), {"container": "safetensors", "dry_run": True}
    result = blockscale.quantize_model("checkpoint", "out", "MXFP8", observer=observer, **options)
    shutil.rmtree("checkpoint")
    dump("safetensors", {"result": result, "plan": observer.plan})


def quantized_tensors():
    x, weight, found = gaussian(2, 256, seed=1), gaussian(2, 256), {}
    for name in (*FORMATS, "torch"):
        tensor = blockscale.pack(*((torch.tensor(weight), "q8_0") if name == "torch" else (weight, name)))
        found[name] = tensor, np.asarray(tensor.dequantize()), blockscale.linear(x, tensor)
    dump("quantized", {"x": x, "tensors": found})


def tilings():
    a, b = gaussian(4, 8), gaussian(8, 4)
    small = dict.fromkeys(("step_m", "step_n", "step_ka", "step_kb", "depth_a", "depth_b"), 1)
    plan = tiling.Plan(base_m=2, base_n=16, base_k=32, core_m=2, core_n=16, **small)  # suits every CPU
    prepared = [tiling.prepare(a, b, **how) for how in ({}, {"tiling": plan}, {"bounds": (8, 8, 8)})]
    dump("tiling", {"a": a, "b": b, "plan": plan, "prepared": prepared})


def microscaling(name, x):
    quantizer = mx.MXFP8Quantizer(mx.DType.kFloat8E5M2)
    quantizer.optimize_for_gemm = True
    tensors = {"swizzled": quantizer(x), "compact": mx.MXFP8Quantizer(mx.DType.kFloat8E4M3)(x)}
    tensors |= {format: mx.quantize(x[:2], format) for format in MICRO_FORMATS}
    found = {key: (tensor, tensor.dequantize()) for key, tensor in tensors.items()}
    dump(name, {"x": x, "quantizer": quantizer, "tensors": found})


def layer():
    torch.manual_seed(0)
    linear = blockscale.torch.MXLinear(32, 32, grad_dtype=mx.DType.kFloat8E5M2)
    x = torch.randn(2, 32, requires_grad=True)
    y = linear(x)
    (dx,) = torch.autograd.grad(y.square().sum(), x)
    torch.save(linear, "mxlinear.pt")
    torch.save({"state": linear.state_dict(), "x": x.detach(), "y": y.detach(), "dx": dx}, "state.pt")


def names():
    modules = blockscale, mx, tiling, blockscale.torch
    public = {(module.__name__, key): getattr(module, key) for module in modules for key in module.__all__}
    dump("names", {"public": public, "dtypes": list(mx.DType), "observer": Observer()})
    errors = blockscale.BlockscaleError, ResumableError, UnknownArchitectureError
    dump("errors", [kind("cause; remedy") for kind in errors])
    dump("formats", {**FORMATS, "q2_k": format_with_id(10)})


if __name__ == "__main__":
    model()
    jobs()
    folder_plan()
    quantized_tensors()
    tilings()
    microscaling("mx-numpy", gaussian(32, 32).astype(ml_dtypes.bfloat16))
    microscaling("mx-torch", torch.tensor(gaussian(32, 32)).bfloat16())
    layer()
    names()
