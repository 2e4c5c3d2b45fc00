"""MXFP8 on a GPU: the casts beside a copy and compiled torchao, a call's host time, and MXLinear.

    python benchmarks/gpu.py [--size 16384] [--features 8192] [--rounds 15] [--sweep]

Times are medians of interleaved rounds of public calls, after a warm-up that compiles everything.
The targets are for an H100 at the default sizes. `--sweep` then times other tiles, for gpu/tuning.py.
"""

import argparse
import contextlib
import functools
import time
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from measuring import TARGET_HEADER, at_least, at_most, medians, print_table
from microscaling import E4M3, Cases, our_cases, peer_cases

from blockscale import mx
from blockscale.formats.microscaling import MXFP8_E4M3, MXFP8_E5M2
from blockscale.gpu import launch
from blockscale.gpu.tuning import Tile, Tuning, tuning_for
from blockscale.mx.dtypes import FP8_RULES
from blockscale.mx.operations import quantize_operands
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
SWEEP_SECONDS = 15  # for each kernel, mostly to compile; tiles that do not get their turn are left out
TURNING_TILES = [(128, 64, 8), (128, 128, 8), (128, 128, 4), (128, 32, 4), (64, 64, 2), (128, 64, 4, 8)]
# For each field of a Tuning, the arguments of the Tiles to try beside the table's.
CANDIDATES = {
    "rowwise": [(32, 128, 4), (32, 256, 4), (32, 256, 8), (8, 512, 4), (4, 1024, 4), (8, 1024, 8)],
    "columnwise": [(128, 64, 4), (128, 128, 4), (128, 128, 8), (64, 128, 4), (32, 128, 2), (32, 256, 4)],
    "transposed": TURNING_TILES,
    "operands": TURNING_TILES,
    "dequantize": [(32, 128, 4), (32, 256, 4), (32, 256, 8), (8, 512, 4), (4, 1024, 4)],
    "matmul": [
        (128, 256, 8, 8, 4, 64),
        (256, 128, 8, 8, 3, 64),
        (128, 128, 4, 8, 3, 64),
        (128, 128, 8, 8, 2, 64),
        (256, 256, 8, 4, 2, 64),
        (128, 256, 8, 8, 2, 32),
        (128, 64, 4, 8, 2, 32),
    ],
    "scaled_matmul": [(128, 128, 4, 8, 3), (128, 128, 8, 8, 2), (128, 256, 8, 8, 2), (128, 256, 8, 8, 4)],
}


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


def use_tuning(tuning: Tuning) -> None:
    launch.tuning_for = lambda device: tuning
    for plan in vars(launch).values():
        if hasattr(plan, "cache_clear"):
            plan.cache_clear()


def sweep_cases(size: int, features: int) -> Cases:
    """A call for each field of a Tuning."""
    casts, x, rule = cast_cases(noise(size, size)), noise(features, features), FP8_RULES[E4M3]
    out, (codes, _) = torch.empty_like(x), quantize_operands(x, MXFP8_E4M3, rule, True, False, (False, False))
    decoded = tuning_for(x.device).scaled_matmul is None, False  # as in a forward pass
    return {
        "rowwise": casts["row-wise"],
        "columnwise": casts["both directions"],
        "transposed": casts["cast-and-transpose"],
        "operands": lambda: quantize_operands(x, MXFP8_E4M3, rule, True, True, decoded),
        "dequantize": casts["dequantize"],
        "matmul": lambda: launch.matmul(x, x, None, out),
        "scaled_matmul": lambda: launch.scaled_matmul((*codes, MXFP8_E5M2), (*codes, MXFP8_E4M3), None, out),
    }


def sweep_row(tuning: Tuning, field: str, case: Callable[[], object]) -> tuple:
    present, deadline, seconds = getattr(tuning, field), time.monotonic() + SWEEP_SECONDS, {}
    tiles = dict.fromkeys([present, *(Tile(*numbers) for numbers in CANDIDATES[field])])
    for tile in tiles:
        use_tuning(tuning._replace(**{field: tile}))
        with contextlib.suppress(triton.OutOfResources):
            seconds |= device_seconds({tile: case}, rounds=3)
        if time.monotonic() > deadline:
            break
    best = min(seconds, key=seconds.__getitem__)
    shown = (f"Tile{tuple(tile)}: {seconds[tile] * 1e6:.0f} µs" for tile in (present, best))
    return field, *shown, f"{len(seconds)} of {len(tiles)}"


def report_sweep(size: int, features: int) -> None:
    tuning, cases = tuning_for(torch.device("cuda")), sweep_cases(size, features)
    rows = (sweep_row(tuning, field, case) for field, case in cases.items() if getattr(tuning, field))
    print_table(("Kernel", "The table's tile", "The best", "Timed"), rows)
    use_tuning(tuning)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=16384)
    parser.add_argument("--features", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--sweep", action="store_true", help="also time other tiles, for about two minutes")
    options = parser.parse_args()
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}; torch {torch.__version__}; Triton {triton.__version__}.\n")
    print_table(TARGET_HEADER, [*host_rows(options.rounds), linear_row(options.features, options.rounds)])
    report_casts(options.size, options.rounds)
    if options.sweep:
        report_sweep(options.size, options.features)


if __name__ == "__main__":
    main()
