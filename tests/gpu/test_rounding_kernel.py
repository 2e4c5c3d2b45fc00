"""The Triton rounding kernel against plain torch, on a GPU or in Triton's interpreter."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from calibrating import correlated
from triton_runs import DEVICE, INTERPRETED, needs_a_gpu

from blockscale.backends.choice import open_device
from blockscale.backends.torch.rounding import TorchRounder
from blockscale.calibration.fitting.rounding import Hessian, round_rows
from blockscale.formats import BLOCK_FORMATS, Q4_0_ROCMFP4
from blockscale.formats.search import panel_width
from blockscale.progress import Observer

pytest.importorskip("triton")
pytestmark = needs_a_gpu


@pytest.fixture
def device():
    return open_device("torch" if INTERPRETED else DEVICE, 1, Observer())


def awkward_weights(rows, columns):
    random = np.random.default_rng(1)
    weights = random.standard_t(4, (rows, columns)) * 10 ** random.uniform(-3, 1, (rows, 1))
    weights[0], weights[1], weights[2, :32], weights[3] = 0, 0.25, 0, abs(weights[3])
    weights[4] *= 1e-9 / weights[4].std()
    return weights.astype(np.float32)


@pytest.mark.parametrize("fmt", BLOCK_FORMATS, ids=lambda fmt: fmt.name)
def test_the_codes_are_those_of_plain_torch(fmt, device):
    """A whole panel, and one more block. A near tie may go the other way, and change the rest of its row."""
    from blockscale.gpu.rounding import panel_rounder

    rows, columns = 16 if INTERPRETED else 1000, panel_width(fmt) + fmt.block_size
    factor = Hessian(device.put(correlated(columns)), 1024, device.algebra).factor(fmt)

    def rounded(rounder):
        algebra = SimpleNamespace(panel_rounder=lambda _: rounder, transposed_product=lambda a, b: a.T @ b)
        return round_rows(device.put(awkward_weights(rows, columns)), fmt, factor, algebra)

    found, expected = rounded(panel_rounder(fmt)), rounded(TorchRounder(fmt, torch.device(DEVICE)))
    differs = (found.data != expected.data).any(1)
    assert differs.sum() <= (0 if INTERPRETED else rows // 10)
    assert found.loss == pytest.approx(expected.loss, rel=1e-5 if INTERPRETED else 0.02)


def test_the_device_takes_the_kernel(device):
    assert not isinstance(device.algebra.panel_rounder(Q4_0_ROCMFP4), TorchRounder)


@pytest.mark.parametrize("fault", ["wrong codes", "no compiler"])
def test_a_kernel_that_fails_its_trial_is_not_used(fault, monkeypatch):
    def launch(*arrays):
        if fault == "no compiler":
            raise RuntimeError("no compiler\nand a long story")

    monkeypatch.setattr("blockscale.gpu.rounding.panel_rounder", lambda fmt: launch)
    notes = []
    device = open_device("torch" if INTERPRETED else DEVICE, 1, SimpleNamespace(noted=notes.append))
    assert all(isinstance(device.algebra.panel_rounder(fmt), TorchRounder) for fmt in BLOCK_FORMATS)
    [note] = notes
    assert fault in note and "story" not in note
