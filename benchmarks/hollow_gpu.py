"""The tests' fake GPU without its arithmetic: tensors have shapes and no values, so any size is quick."""

import math
import time

import torch
from fake_gpu import FakeGpu
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten


class HollowGpu(FakeGpu):
    """It also counts flops, the traffic in its memory, and the seconds that it took to skip the work."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        start, before = time.perf_counter(), self.counts["launches"] + self.counts["views"]
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if self.counts["launches"] + self.counts["views"] > before:
            self.counts["skipped_seconds"] += time.perf_counter() - start
        return result

    def compute(self, op, args, kwargs, stays):
        if op is aten._local_scalar_dense.default:
            return _plausible(args[0]).item()
        if not stays:
            return args[0].copy_(_plausible(args[1])) if op is aten.copy_.default else _plausible(args[0])
        args, kwargs = tree_map_only(torch.Tensor, lambda own: own.to("meta"), (args, kwargs))
        result = op(*args, **kwargs | ({"device": "meta"} if kwargs.get("device") else {}))
        if not op.is_view:
            touched = [own for own in tree_leaves((args, result)) if isinstance(own, torch.Tensor)]
            touched = touched[1:] + touched[-1:] if op is aten.index.Tensor else touched
            self.counts.update(traffic=sum(own.nbytes for own in touched), flops=_flops(op, *args))
        return result

    def panel_rounder(self, fmt):
        return lambda *arrays: self.counts.update(launches=1, panels=1)

    def rough_product(self, x, data, fmt, chosen):
        self.counts.update(traffic=len(x) * data[0].nbytes, flops=2 * x.numel() * data.shape[1])
        return x.bfloat16().new_empty(*x.shape[:2], data.shape[1], dtype=x.dtype)


def _plausible(like: torch.Tensor) -> torch.Tensor:
    """Sums of 1, checks that pass, and codes of 0."""
    return torch.full(like.shape, like.is_floating_point() or like.dtype == torch.bool, dtype=like.dtype)


def _flops(op: object, a: object = None, b: object = None, *_: object) -> int:
    if op in (aten.mm.default, aten.bmm.default):
        return 2 * math.prod(a.shape) * b.shape[-1]
    if op is aten.linalg_solve_triangular.default:
        return math.prod(b.shape) * a.shape[-1]
    return a.shape[-1] ** 3 // 3 if op is aten.linalg_cholesky_ex.default else 0
