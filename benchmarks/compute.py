"""matmul, the quantized matvec and the reductions, beside NumPy and torch."""

from collections.abc import Iterator
from functools import partial

from measuring import TARGET_HEADER, at_least, at_most, medians, print_table, use_two_threads

use_two_threads()

import numpy as np
import threadpoolctl
import torch
from limits import multiplier, readers

import blockscale

SETTLE = 0.15  # OpenBLAS's threads spin for about a tenth of a second


def faster(what: str, calls: dict, target: float, rounds: int = 11, repeats: int = 5) -> tuple:
    # torch takes seconds for a bf16 product on a CPU with no bf16 arithmetic.
    trial = medians(calls, 1)
    rivals = {
        name: call
        for name, call in calls.items()
        if trial[name] < 20 * trial["blockscale"] or len(calls) == 2
    }
    times = medians(rivals, rounds, repeats, SETTLE)
    own = times.pop("blockscale")
    peer = min(times, key=times.get)
    return at_least(
        what, f"{own * 1e3:.2f} ms", f"{peer} {times[peer] * 1e3:.2f} ms", times[peer] / own, target
    )


def product(shape: tuple[int, int, int], dtype: torch.dtype, target: float, repeats: int) -> tuple:
    m, n, k = shape
    a, b, out = torch.randn(m, k), torch.randn(k, n), torch.empty(m, n)
    narrow = a.to(dtype), b.to(dtype)
    calls = {
        "blockscale": partial(blockscale.matmul, *narrow, out=out.to(dtype)),
        "NumPy fp32": partial(np.matmul, a.numpy(), b.numpy(), out=out.numpy()),
        "torch fp32": partial(torch.matmul, a, b, out=out),
    }
    if dtype == torch.bfloat16:
        calls["torch bf16"] = partial(torch.matmul, *narrow, out=out.to(dtype))
    return faster(f"matmul {m} × {n} × {k}, {str(dtype)[6:]}", calls, target, repeats=repeats)


def share_of_peak(shape: tuple[int, int, int], dtype: torch.dtype) -> tuple:
    m, n, k = shape
    a, b, out = (torch.randn(*own).to(dtype) for own in ((m, k), (k, n), (m, n)))
    calls = {"blockscale": partial(blockscale.matmul, a, b, out=out), "registers": multiplier(m * n * k)}
    return faster(f"{m} × {n} × {k}, {str(dtype)[6:]} / the peak of multiply-adds", calls, 0.9, repeats=20)


def softmax_against_a_copy() -> Iterator[tuple]:
    x, out = torch.randn(2, 4096, 4096).bfloat16()
    calls = {f"dim {dim}": partial(blockscale.softmax, x, dim, out=out) for dim in (1, 0)}
    times = medians(calls | {"copy": partial(out.copy_, x)}, 15, 3, SETTLE)
    copy = times.pop("copy")
    for axis, own in times.items():
        shown = f"{own * 1e3:.2f} ms", f"{copy * 1e3:.2f} ms"
        yield at_most(f"Softmax, 4096², bfloat16, {axis} / a copy: time", *shown, own / copy, 2)


def matvec(name: str) -> tuple:
    """Read bandwidth is the best of four plain readers of as many bytes."""
    rng = np.random.default_rng(0)
    data = np.tile(blockscale.encode(rng.standard_normal((1024, 4096), np.float32), name), (256, 1))
    weight, x = blockscale.QuantizedTensor(data, name), rng.standard_normal(4096, np.float32)
    floats = np.ones((data.size // 4 // 4096, 4096), np.float32)
    calls = {
        "blockscale": partial(blockscale.linear, x, weight),
        **dict(zip(("a reading loop", "a prefetching loop"), readers(data), strict=True)),
        "torch.sum": torch.from_numpy(floats).sum,
        "NumPy's matvec": partial(np.dot, floats, x),
    }
    rates = {label: data.size / seconds / 1e9 for label, seconds in medians(calls, 11, 3, SETTLE).items()}
    own = rates.pop("blockscale")
    peer = max(rates, key=rates.get)
    what = f"{name} matvec over {data.size / 1e6:.0f} MB / read bandwidth"
    return at_least(what, f"{own:.1f} GB/s", f"{peer} {rates[peer]:.1f} GB/s", own / rates[peer], 0.8)


def reductions() -> Iterator[tuple]:
    for name, target in (("softmax", 2.5), ("log_softmax", 2.5), ("sum", 1.0), ("mean", 1.0)):
        for dtype in (torch.bfloat16, torch.float16):
            x = torch.randn(4096, 4096).to(dtype)
            for dim in (1, 0):
                calls = {
                    module.__name__: partial(getattr(module, name), x, dim) for module in (blockscale, torch)
                }
                yield faster(
                    f"{name}, 4096², {str(dtype)[6:]}, dim {dim}", calls, target, 7, 3 if target > 1 else 20
                )


def rows() -> Iterator[tuple]:
    for dtype in (torch.float16, torch.bfloat16):
        yield product((128, 30720, 64), dtype, 1.25, 20)
        yield share_of_peak((128, 30720, 64), dtype)
    yield product((2048, 2048, 2048), torch.float32, 0.9, 3)
    yield from map(matvec, ("q4_0_rocmfp4", "q4_0_rocmfp4_fast"))
    yield from softmax_against_a_copy()
    yield from reductions()


if __name__ == "__main__":
    print_table(TARGET_HEADER, rows())
    kernels = {pool.get("architecture") for pool in threadpoolctl.threadpool_info()} - {None}
    print(f"OpenBLAS ran its {', '.join(kernels)} kernels.")
