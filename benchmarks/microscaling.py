"""MXFP8 quantize and cast-and-transpose, beside a plain copy and torchao under torch.compile.

    python benchmarks/microscaling.py [--size 4096] [--threads 2] [--rounds 31]

Times are medians of interleaved rounds, after a warm-up that compiles everything. Every comparison is of
equal work, from the bf16 matrix to a payload and its scales. Against torchao both sides allocate their
outputs, and torchao takes the faster of its routes; against a copy neither allocates. The targets are for
the default size.
"""

import argparse
import math
import os
import statistics
import time
import tracemalloc
from collections.abc import Callable

import torch
from measuring import TARGET_HEADER, at_least, at_most, print_table
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.utils import to_blocked

from blockscale import mx
from blockscale.simd.isa import active_isa

E4M3 = mx.DType.kFloat8E4M3
PAUSE = 0.02  # seconds for the last case's threads to stop spinning
COPYING = ", copying first"
# A case, the case to compare it with, and the least speed-up; against a copy, the highest ratio of times.
TARGETS = (
    ("row-wise, allocating", "torchao row-wise", 3),
    ("row-wise", "copy", 2.5),
    ("scales, then cast-and-transpose, allocating", "torchao transpose", 25),
    ("scales, then cast-and-transpose", "copy", 2),
    ("scales, then cast-and-transpose, swizzled, allocating", "torchao transpose, swizzled", 25),
    ("scales, then cast-and-transpose, swizzled", "copy", 2),
    ("scales, then cast-and-transpose", "column-wise, then byte transpose", 1.0),
)
Cases = dict[str, Callable[[], object]]


def our_cases(x: torch.Tensor) -> Cases:
    quantizers = [
        mx.MXFP8Quantizer(E4M3, rowwise=rowwise, columnwise=columnwise)
        for rowwise, columnwise in ((True, False), (False, True), (True, True))
    ]
    by_rows, by_columns, by_both = quantizers
    rows, columns, both = (quantizer(x) for quantizer in quantizers)
    scales = by_columns.columnwise_scales(x)
    out, out_scales = columns._columnwise_data.t().contiguous(), scales.t().contiguous()

    def fused(scales: torch.Tensor, swizzled: bool = False) -> None:
        mx.mxfp8_scaling_transpose_cast(x, scales, out, out_scales, *x.shape, E4M3, swizzled)

    def allocating(swizzled: bool) -> object:
        found = by_columns.columnwise_scales(x)
        return by_rows.quantize_rowwise_transpose(x, found, with_gemm_swizzled_scales=swizzled)

    def unfused() -> None:
        by_columns(x, out=columns)
        out.copy_(columns._columnwise_data.t())
        out_scales.copy_(columns._columnwise_scale_inv.t())

    return {
        "row-wise": lambda: by_rows(x, out=rows),
        "row-wise, allocating": lambda: by_rows(x),
        "column-wise": lambda: by_columns(x, out=columns),
        "both directions": lambda: by_both(x, out=both),
        "cast-and-transpose": lambda: fused(scales),
        "cast-and-transpose, swizzled": lambda: fused(scales, swizzled=True),
        "scales, then cast-and-transpose": lambda: fused(by_columns.columnwise_scales(x)),
        "scales, then cast-and-transpose, allocating": lambda: allocating(False),
        "scales, then cast-and-transpose, swizzled": lambda: fused(by_columns.columnwise_scales(x), True),
        "scales, then cast-and-transpose, swizzled, allocating": lambda: allocating(True),
        "column-wise, then byte transpose": unfused,
    }


def torchao_quantize(source: torch.Tensor, swizzled: bool = False) -> object:
    scales, data = to_mx(source.contiguous(), torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL)
    # As bytes, since Inductor cannot move E8M0 on the CPU.
    return to_blocked(scales.view(torch.uint8)) if swizzled else scales, data


def peer_cases(x: torch.Tensor) -> Cases:
    copy = torch.empty_like(x)
    return {
        "copy": lambda: copy.copy_(x),
        "torchao row-wise": torch.compile(lambda: torchao_quantize(x)),
        "torchao transpose": torch.compile(lambda: torchao_quantize(x.t())),
        "torchao transpose, swizzled": torch.compile(lambda: torchao_quantize(x.t(), swizzled=True)),
    }


def peer_cases_that_copy_first(x: torch.Tensor) -> Cases:
    """On a CPU, Inductor's fused transpose can be far slower than torch's own."""
    quantize = torch.compile(torchao_quantize)
    return {
        "torchao transpose" + COPYING: lambda: quantize(x.t().contiguous()),
        "torchao transpose, swizzled" + COPYING: lambda: quantize(x.t().contiguous(), swizzled=True),
    }


def median_seconds(cases: Cases, rounds: int) -> dict[str, float]:
    """Each timed call follows an untimed one, which wakes its own thread pool."""
    times: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(rounds):
        for name, case in cases.items():
            time.sleep(PAUSE)
            case()
            start = time.perf_counter()
            case()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(samples) for name, samples in times.items()}


def extra_bytes(case: Callable[[], object]) -> int:
    """The peak of what one call allocates: NumPy's peak, plus all that torch is asked for."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        case()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return peak + sum(max(event.self_cpu_memory_usage, 0) for event in profile.function_events)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=4096)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=31)
    options = parser.parse_args()
    os.environ["BLOCKSCALE_THREADS"] = str(options.threads)
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)

    x = (4 * torch.randn(options.size, options.size)).bfloat16()
    ours = our_cases(x)
    seconds = median_seconds(peer_cases(x) | peer_cases_that_copy_first(x) | ours, options.rounds)
    in_place = {name: case for name, case in ours.items() if not name.endswith("allocating")}
    extras = {name: f"{extra_bytes(case) / x.nbytes:.2%}" for name, case in in_place.items()}
    machine = f"{active_isa().name}, {options.threads} threads"
    print(f"{options.size} × {options.size} bf16; {machine}; torch {torch.__version__}.\n")
    shown = {name: f"{taken * 1e3:.2f} ms" for name, taken in seconds.items()}

    def row(name: str, other: str, limit: float) -> tuple:
        other = min((other, other + COPYING), key=lambda route: seconds.get(route, math.inf))
        cells, ratio = (f"{name} / {other}", shown[name], shown[other]), seconds[name] / seconds[other]
        return at_most(*cells, ratio, limit) if other == "copy" else at_least(*cells, 1 / ratio, limit)

    print_table(TARGET_HEADER, (row(*target) for target in TARGETS))
    print_table(
        ("Case", "Time", "Extra memory (target 5 %)"), ((name, shown[name], extras[name]) for name in extras)
    )


if __name__ == "__main__":
    main()
