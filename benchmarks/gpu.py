"""MXFP8 on a GPU: the casts beside a copy and compiled torchao, a call's host time, and MXLinear.

    python benchmarks/gpu.py [--size 16384] [--features 8192] [--rounds 15]

Times are medians of interleaved rounds of public calls, after a warm-up that compiles everything.
The targets are for an H100 at the default sizes.
"""

import argparse
import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from measuring import TARGET_HEADER, at_least, at_most, medians, print_table
from microscaling import E4M3, Cases, our_cases, peer_cases

from blockscale import mx
from blockscale.torch import MXLinear

BATCH = 20  # calls between two waits for the device
ONE_WAY = 2 + 1 + 1 / 32  # bytes read and written for each value
# A case, its bytes for each value, and the least share of a copy's bandwidth.
BANDWIDTHS = (
    ("row-wise", ONE_WAY, 0.85),
    ("row-wise, allocating", ONE_WAY, 0.85),
    ("cast-and-transpose", ONE_WAY + 1 / 32, 0.75),
    ("cast-and-transpose, swizzled", ONE_WAY + 1 / 32, 0.75),
    ("cast-and-transpose, allocating", ONE_WAY + 1 / 32, 0.75),
    ("column-wise", ONE_WAY, None),
    ("both directions", 2 * ONE_WAY - 2, None),
    ("dequantize", ONE_WAY, None),
)
EQUAL_WORK = (
    ("row-wise, allocating", "torchao row-wise"),
    ("scales, then cast-and-transpose, allocating", "torchao transpose"),
)
HOST_CASES = "row-wise", "row-wise, allocating", "cast-and-transpose", "cast-and-transpose, allocating"


@triton.jit
def bare_copy(source, target, count):
    at = tl.arange(0, 128)
    tl.store(target + at, tl.load(source + at, at < count), at < count)


def noise(*shape: int) -> torch.Tensor:
    return (4 * torch.randn(*shape, device="cuda")).bfloat16()


def cast_cases(x: torch.Tensor) -> Cases:
    quantizer = mx.MXFP8Quantizer(E4M3, columnwise=False)
    scales = quantizer.columnwise_scales(x)
    return our_cases(x) | {
        "cast-and-transpose, allocating": lambda: quantizer.quantize_rowwise_transpose(x, scales),
        "dequantize": quantizer(x).dequantize,
    }


def device_seconds(cases: Cases, rounds: int) -> dict[str, float]:
    def batch(case: Callable[[], object]) -> None:
        for _ in range(BATCH):
            case()
        torch.cuda.synchronize()

    seconds = medians({name: functools.partial(batch, case) for name, case in cases.items()}, rounds)
    return {name: taken / BATCH for name, taken in seconds.items()}


def report_casts(size: int, rounds: int) -> None:
    x = noise(size, size)
    peers = peer_cases(x)
    del peers["torchao transpose, swizzled"]
    seconds = device_seconds(cast_cases(x) | peers, rounds)
    shown, copy = {name: f"{taken * 1e6:.0f} µs" for name, taken in seconds.items()}, 4 / seconds["copy"]

    def row(name: str, moved: float, target: float | None) -> tuple:
        share = moved / seconds[name] / copy
        verdict = at_least(name, "", "", share, target)[-2:] if target else ("", "")
        return name, shown[name], f"{moved * x.numel() / seconds[name] / 1e12:.2f}", f"{share:.2f}×", *verdict

    header = f"{size} × {size} bf16", "Time", "TB/s", "Of a copy's", "Target", "Met"
    print_table(header, (row(*case) for case in (("copy", 4, None), *BANDWIDTHS)))
    print_table(
        ("Equal work", "blockscale", "Compiled torchao"),
        ((ours, shown[ours], shown[theirs]) for ours, theirs in EQUAL_WORK),
    )


def host_rows(rounds: int) -> list[tuple]:
    """The tensors are small enough for the device to keep up, so nothing waits for it."""
    x, copy = noise(128, 128), noise(128, 128)
    cases = {"bare": lambda: bare_copy[(1,)](x, copy, 128)} | cast_cases(x)
    seconds = medians({name: cases[name] for name in ("bare", *HOST_CASES)}, 4 * rounds, repeats=200)
    shown = {name: f"{taken * 1e6:.1f} µs" for name, taken in seconds.items()}
    return [
        at_most(f"Host time: {name}", shown[name], shown["bare"], seconds[name] / seconds["bare"], 3)
        for name in HOST_CASES
    ]


def linear_row(size: int, rounds: int) -> tuple:
    x, dy = noise(size, size).requires_grad_(), noise(size, size)

    def step(layer: torch.nn.Linear) -> Callable[[], object]:
        return lambda: torch.autograd.grad(layer(x), (x, *layer.parameters()), dy)

    layers = (kind(size, size, device=x.device, dtype=x.dtype) for kind in (MXLinear, torch.nn.Linear))
    ours, theirs = device_seconds({type(layer).__name__: step(layer) for layer in layers}, rounds).values()
    what = f"`MXLinear`, forward and backward, {size}³"
    return at_most(what, f"{ours * 1e3:.2f} ms", f"{theirs * 1e3:.2f} ms", ours / theirs, 1.3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=16384)
    parser.add_argument("--features", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}; torch {torch.__version__}; Triton {triton.__version__}.\n")
    print_table(TARGET_HEADER, [*host_rows(options.rounds), linear_row(options.features, options.rounds)])
    report_casts(options.size, options.rounds)


if __name__ == "__main__":
    main()
