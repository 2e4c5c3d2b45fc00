"""What is made of a device's own reports: its memory and its errors, in the words of torch's back ends."""

from types import SimpleNamespace

import pytest
import torch

from blockscale import BlockscaleError, Observer
from blockscale.backends.choice import open_device
from blockscale.backends.torch import finding
from blockscale.backends.torch.memory import free_bytes
from blockscale.errors import ResumableError


def raising(error):
    def call(*_):
        raise error

    return call


@pytest.mark.parametrize(
    ("kind", "host", "free", "total", "properties", "expected"),
    [
        ("cuda", 64, 20, 24, {"is_integrated": 0}, 20),
        ("cuda", 128, 3, 128, {"is_integrated": 1}, 48),  # the page cache fills it
        ("cuda", 128, 16, 16, {"is_integrated": 1}, 16),
        ("cuda", 32, 90, 96, {"is_integrated": 1}, 90),  # set aside by the firmware
        ("xpu", 32, 30, 30, {"is_integrated_gpu": True}, 12),
        ("xpu", 64, None, 16, {"total_memory": 16}, 12),
        ("mps", 128, None, 40, {}, 38),
        ("mps", 32, None, 24, {}, 12),
    ],
)
def test_free_memory(kind, host, free, total, properties, expected, monkeypatch):
    """Half of the host's is available."""
    module = SimpleNamespace(
        mem_get_info=(lambda _: (free, total)) if free else raising(RuntimeError("not supported")),
        get_device_properties=lambda _: SimpleNamespace(**properties),
        memory_reserved=lambda _: 0,
        memory_allocated=lambda _: 0,
        recommended_max_memory=lambda: total,
        driver_allocated_memory=lambda: 2,
    )
    monkeypatch.setattr(torch, "get_device_module", lambda _: module)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=host, available=host // 2))
    assert free_bytes(torch.device(kind)) == expected


@pytest.mark.parametrize(
    ("message", "words"),
    [
        ("HIP out of memory. Tried to allocate 2 GiB", "smallest batches"),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "smallest batches"),
        (
            "cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR, when calling `cusolverDnCreate(handle)`",
            "smallest",
        ),
        ("Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)", "smallest batches"),
        ("Invalid buffer size: 9.00 GB", "smallest batches"),
        ("DefaultCPUAllocator: can't allocate memory", "smallest batches"),
        (
            "HIP error: unspecified launch failure\nFor debugging",
            "failed: HIP error: unspecified launch failure; repeat",
        ),
        ("The operator 'aten::x' is not currently implemented for the MPS device.", "another --device"),
    ],
)
def test_an_error_of_the_device_is_one_message_and_keeps_the_work(message, words, monkeypatch):
    monkeypatch.setattr("blockscale.backends.torch.memory._MOST_HALVINGS", 1)
    with pytest.raises(ResumableError, match=words):
        open_device("torch", 1, Observer()).persist(raising(RuntimeError(message)))


def test_an_error_of_our_own_stays_as_it_is():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        open_device("torch", 1, Observer()).persist(lambda: torch.ones(2, 3) @ torch.ones(2, 3))


@pytest.mark.parametrize(
    ("trial", "words"),
    [
        (raising(RuntimeError("HIP error: invalid device function")), "device function"),
        (lambda _: torch.rand(9), "wrong results"),
    ],
)
def test_a_gpu_that_does_not_work_is_refused_or_passed_over(trial, words, monkeypatch):
    monkeypatch.setattr(finding, "_count", lambda kind: 1)
    monkeypatch.setattr(finding, "_trial", trial)
    with pytest.raises(BlockscaleError, match=f"cuda does not work .*{words}.*install the build"):
        open_device("cuda", 1, Observer())
    notes = []
    assert open_device("auto", 1, SimpleNamespace(noted=notes.append)).name == "cpu" and words in notes[0]


def test_tf32_is_off_while_it_works_and_is_then_restored():
    device = open_device("torch", 1, Observer())
    torch.set_float32_matmul_precision("medium")
    try:
        assert device.persist(lambda: torch.backends.cuda.matmul.allow_tf32) is False
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
