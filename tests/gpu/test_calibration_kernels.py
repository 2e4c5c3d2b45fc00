"""Calibration's Triton kernels against plain torch, on a GPU or in Triton's interpreter."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from calibrating import correlated, tiny_gguf
from tiny_models import TOKENS
from triton_runs import DEVICE, INTERPRETED, needs_a_gpu

from blockscale import quantize_model
from blockscale.backends.choice import open_device
from blockscale.backends.runner import Runner
from blockscale.backends.torch.rounding import TorchRounder
from blockscale.calibration.fitting.rounding import Hessian, round_rows
from blockscale.evaluation.layerwise import through_body
from blockscale.formats import BLOCK_FORMATS, Q4_0, Q4_0_ROCMFP4, Q8_0
from blockscale.formats.search import panel_width
from blockscale.models.source import open_model
from blockscale.progress import Observer
from blockscale.runtime.engine import Engine

pytest.importorskip("triton")
pytestmark = needs_a_gpu


@pytest.fixture
def device():
    return open_device("torch" if INTERPRETED else DEVICE, 1, Observer())


@pytest.fixture
def same_products(monkeypatch):
    """The interpreter's and torch's sum in orders that vary with the CPU, which float64 hides."""
    if INTERPRETED:
        monkeypatch.setattr(np, "matmul", lambda a, b, dtype: (a.astype(np.float64) @ b).astype(dtype))
        monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: a.double().matmul(b.double()).float())


def awkward_weights(rows, columns):
    random = np.random.default_rng(1)
    weights = random.standard_t(4, (rows, columns)) * 10 ** random.uniform(-3, 1, (rows, 1))
    weights[0], weights[1], weights[2, :32], weights[3] = 0, 0.25, 0, abs(weights[3])
    weights[4] *= 1e-9 / weights[4].std()
    return weights.astype(np.float32)


@pytest.mark.parametrize("fmt", BLOCK_FORMATS, ids=lambda fmt: fmt.name)
def test_the_codes_are_those_of_plain_torch(fmt, device, same_products, monkeypatch):
    """A whole panel, and one more block. A GPU may settle a near tie the other way, which changes its row."""
    from blockscale.gpu.rounding import panel_rounder

    if INTERPRETED:  # which is slow
        monkeypatch.setattr("blockscale.calibration.fitting.units.HEADROOMS", [(1.1, 1.0)])
    rows, columns = (
        16 if INTERPRETED else 1000,
        panel_width(fmt) + fmt.block_size * (fmt.block_size < 256 or not INTERPRETED),
    )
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


@pytest.mark.parametrize("fault", ["wrong results", "no compiler"])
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


@pytest.mark.parametrize("fmt", [Q4_0, Q8_0], ids=lambda fmt: fmt.name)
@pytest.mark.parametrize(("tokens", "rows", "columns"), [(1, 1, 32), (36, 130, 96), (65, 64, 256)])
@pytest.mark.parametrize("experts", [None, [2, 0]])
def test_the_rough_product_is_that_of_bf16_operands(fmt, tokens, rows, columns, experts, device):
    from blockscale.gpu.rough import rough_product

    random = np.random.default_rng(0)
    data = fmt.encode(random.normal(0, 1, (3 * rows, columns)).astype(np.float32))
    weights = torch.from_numpy(fmt.decode(data)).unflatten(0, (3, rows))[experts or slice(None)]
    x = torch.from_numpy(random.normal(0, 1e5, (len(weights), tokens, columns)).astype(np.float32))
    chosen = experts and device.put(np.array(experts))
    found = rough_product(device.put(x), device.put(data).unflatten(0, (3, rows)), fmt, chosen)
    expected = x.bfloat16().double() @ weights.bfloat16().double().mT
    torch.testing.assert_close(found.cpu().double(), expected, rtol=0, atol=1e-5 * 1e5 * columns**0.5)


@pytest.mark.parametrize("memory", ["1GB", "100kB"], ids=["on the device", "on the host"])
def test_only_an_engine_is_rough(memory, monkeypatch, tmp_path):
    def states(name):
        model, device = open_model(file), open_device(name, 1, Observer())
        walked = through_body(Runner(model, device), np.array([TOKENS[:1]])).arrays[0]
        return walked.cpu(), Engine(model, device).session(8).feed(TOKENS[:4]).cpu()

    monkeypatch.setenv("BLOCKSCALE_DEVICE_MEMORY", memory)
    file = quantize_model(tiny_gguf("qwen3moe", tmp_path), tmp_path / "q8.gguf", "Q8_0").files[0]
    found = states("torch" if INTERPRETED else DEVICE)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    walked, fed = ((a - b).norm() / b.norm() for a, b in zip(found, states("torch"), strict=True))
    assert walked < 1e-5 and 5e-4 < fed < 0.03  # each rough operand errs by up to 2^-8
