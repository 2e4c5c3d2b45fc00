"""A GPU without the hardware. Its tensors compute on the CPU, but keep apart from the host's as
a GPU's do. It counts what crosses over, and has only so much memory."""

import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from blockscale.backends.cpu.algebra import CpuAlgebra

aten, META = torch.ops.aten, torch.device("meta")  # the one other device that every build of torch knows
_TAKE_HOST_INDICES = {aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default}


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype, device=META
        )
        self.inner = inner
        return self

    def __repr__(self):
        return f"OnGpu({self.inner})"

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise AssertionError(f"{op} after the GPU has gone")


class FakeGpu(TorchDispatchMode):
    """`counts` has launches, panels, uploads and waits, and the bytes that went up and came down."""

    def __init__(self, memory):
        super().__init__()
        self.memory, self.held, self.peak, self.counts = memory, 0, 0, Counter()
        self._storages = weakref.WeakSet()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [own for own in tree_leaves((args, kwargs)) if isinstance(own, torch.Tensor)]
        ours = {id(own.inner): own for own in tensors if isinstance(own, OnGpu)}
        target = args[0].device if op is aten.copy_.default else kwargs.get("device")
        stays = target == META if target else bool(ours)
        assert all(isinstance(own, OnGpu) or not own.is_meta for own in tensors), (
            "index by a tensor, not a list"
        )
        if not (ours or stays):
            return op(*args, **kwargs)
        self._check_and_count(op, tensors, stays)
        args, kwargs = tree_map_only(OnGpu, lambda own: own.inner, (args, kwargs))
        result = self.compute(op, args, kwargs, stays)
        if not stays:
            return result
        return tree_map_only(
            torch.Tensor, lambda own: ours[id(own)] if id(own) in ours else self._new(own), result
        )

    def compute(self, op, args, kwargs, stays):
        return op(*args, **kwargs | ({"device": "cpu"} if kwargs.get("device") else {}))

    def _check_and_count(self, op, tensors, stays):
        strangers = [own for own in tensors if not isinstance(own, OnGpu) and own.dim()]
        if op in _TAKE_HOST_INDICES:
            indices = [own for own in tensors[1:] if not own.is_floating_point()]
            is_allowed = isinstance(tensors[0], OnGpu) and {*map(id, strangers)} <= {*map(id, indices)}
            waits = any(own.dtype == torch.bool for own in indices)
            if len(indices) > 1:  # a GPU spreads each to their common shape
                count = len(indices) * torch.broadcast_shapes(*(own.shape for own in indices)).numel()
                self._new(torch.empty(count, dtype=torch.int64))
        else:
            is_allowed = op in (aten.copy_.default, aten._to_copy.default) or not strangers
            waits = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags})
        assert is_allowed, f"{op} mixes tensors of the host and of the GPU"
        self.counts.update(views=op.is_view, launches=not op.is_view, waits=waits or not stays)
        if stays:
            self.counts.update(uploads=len(strangers), bytes_up=sum(own.nbytes for own in strangers))
        else:
            self.counts.update(bytes_down=tensors[-1].nbytes)

    def _new(self, inner):
        assert inner.dtype != torch.float64, "MPS has no float64"
        if (storage := inner.untyped_storage()) not in self._storages:
            if self.held + storage.nbytes() > self.memory:
                raise torch.OutOfMemoryError("CUDA out of memory")
            self._storages.add(storage)
            self._hold(storage.nbytes())
            weakref.finalize(storage, self._hold, -storage.nbytes())
        return OnGpu(inner)

    def _hold(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)

    def panel_rounder(self, fmt):
        kernel = CpuAlgebra(1).panel_rounder(fmt)

        def launch(*arrays):
            assert all(isinstance(own, OnGpu) and own.is_contiguous() for own in arrays)
            self.counts.update(launches=1, panels=1)
            kernel(*(own.inner.numpy() for own in arrays))

        return launch

    def rough_product(self, x, data, fmt, chosen):
        assert isinstance(data, OnGpu) and data.is_contiguous()
        self.counts.update(rough_products=1)
        stack = data if chosen is None else data[chosen]
        return x @ fmt.decode(stack.flatten(end_dim=1)).unflatten(0, stack.shape[:2]).mT


@contextmanager
def fake_gpu(memory=2**34, claims=None, kind=FakeGpu):
    """It answers to `cuda`. `claims` is the free memory that it reports, if that is not the truth."""
    gpu = kind(memory)
    module = SimpleNamespace(
        mem_get_info=lambda _: (claims or memory,) * 2,
        memory_reserved=lambda _: gpu.held,
        memory_allocated=lambda _: gpu.held,
        max_memory_allocated=lambda _: gpu.peak,
        reset_peak_memory_stats=lambda _: setattr(gpu, "peak", gpu.held),
        get_device_properties=lambda _: None,
        synchronize=lambda _: None,
        empty_cache=lambda: None,
    )
    with pytest.MonkeyPatch.context() as patch, gpu:
        patch.setattr("blockscale.backends.torch.finding.found_device", lambda name: META)
        patch.setattr("blockscale.backends.torch.finding.check_working", lambda *_: None)
        # These stand for the Triton kernels, and for their trials.
        patch.setattr("blockscale.backends.torch.kernels._rounder", lambda fmt, _: gpu.panel_rounder(fmt))
        patch.setattr("blockscale.backends.torch.kernels._product", lambda *_: gpu.rough_product)
        patch.setattr(torch, "get_device_module", lambda device: module)
        patch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
        yield gpu
